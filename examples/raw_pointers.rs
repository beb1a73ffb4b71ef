//! Attention on memory that another framework owns.
//!
//! All that crosses over is an address, a type, a shape and strides. `Foreign` stands in for the
//! framework's tensor, so that this runs on the CPU. For a GPU, see `docs/training.md`.

use anyhow::{Result, ensure};
use ringattn::{
    Attention, Config, DType, Device, Documents, Gradients, Inputs, Layout, Saved, Solo, View,
    ViewMut,
};

/// Stands in for a framework's f32 tensor.
struct Foreign {
    data: Vec<f32>,
    shape: [usize; 3],
}

impl Foreign {
    fn new(shape: [usize; 3], element: impl Fn(usize) -> f32) -> Self {
        Self { data: (0..shape.iter().product()).map(element).collect(), shape }
    }

    fn layout(&self) -> Layout {
        let [_, heads, dim] = self.shape;
        Layout::strided(self.shape, heads * dim, dim)
    }

    /// The result borrows `self`, so that the tensor outlives each call that reads it.
    fn view<'a>(&'a self, device: &Device) -> ringattn::Result<View<'a>> {
        let address = self.data.as_ptr().expose_provenance() as u64;
        // SAFETY: the layout is the tensor's own, and the borrow keeps it alive and unchanged.
        unsafe { View::from_raw(device, address, DType::F32, self.layout()) }
    }

    fn view_mut<'a>(&'a mut self, device: &Device) -> ringattn::Result<ViewMut<'a>> {
        let address = self.data.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: as in `view`, and the borrow is exclusive.
        unsafe { ViewMut::from_raw(device, address, DType::F32, self.layout()) }
    }
}

fn main() -> Result<()> {
    let (rows, heads, kv_heads, dim) = (8, 4, 2, 16);
    let device = Device::cpu();
    let attention = Attention::new(device.clone(), Solo)?;
    let config = Config::new(heads, kv_heads, dim).causal();
    let plan = attention.plan(&Documents::from_cu_seqlens(&[0, 3, rows])?, &config)?;

    // One fused projection holds q, k and v. Its slices need no copy.
    let qkv = Foreign::new([rows, heads + 2 * kv_heads, dim], |index| (index as f32).sin());
    let fused = qkv.view(&device)?;
    let (q, k) = (fused.heads(0..heads)?, fused.heads(heads..heads + kv_heads)?);
    let v = fused.heads(heads + kv_heads..heads + 2 * kv_heads)?;
    let inputs = Inputs::new(&q, &k, &v);

    // The forward half of an autograd function. It keeps the plan, qkv and all three results.
    let mut out = Foreign::new([rows, heads, dim], |_| f32::NAN);
    let mut lse = Foreign::new([heads, rows, 1], |_| f32::NAN);
    // In 16 bits this has half of out's size. In f32, as here, it is empty.
    let mut remainder = Foreign::new(plan.remainder_shape(DType::F32), |_| f32::NAN);
    let saved =
        Saved::new(out.view_mut(&device)?, lse.view_mut(&device)?, remainder.view_mut(&device)?);
    attention.forward_into(&plan, &inputs, saved)?;

    // The backward half, which writes one fused gradient.
    let d_out = Foreign::new(out.shape, |_| 1.0);
    let mut d_qkv = Foreign::new(qkv.shape, |_| f32::NAN);
    let (d_q, d_kv) = d_qkv.view_mut(&device)?.split_heads(heads)?;
    let (d_k, d_v) = d_kv.split_heads(kv_heads)?;
    let saved = Saved::new(out.view(&device)?, lse.view(&device)?, remainder.view(&device)?);
    let gradients = Gradients { q: d_q, k: d_k, v: d_v, sinks: None };
    attention.backward_into(&plan, &inputs, &saved, &d_out.view(&device)?, gradients)?;
    device.synchronize()?;

    // Each query's probabilities add up to 1, so dV adds up to what d_out does.
    let by_row = d_qkv.data.chunks((heads + 2 * kv_heads) * dim);
    let total: f32 = by_row.flat_map(|row| &row[(heads + kv_heads) * dim..]).sum();
    let expected = d_out.data.len() as f32;
    println!("dV adds up to {total:.2}, and d_out to {expected:.2}");
    ensure!(approx::abs_diff_eq!(total, expected, epsilon = 1e-2), "the sums differ");
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
