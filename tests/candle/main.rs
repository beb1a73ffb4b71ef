//! The candle ops, against the same maths from candle's own ops in f64.
#![cfg(feature = "candle")]

mod attend;
mod checkpoint;
mod flash;
mod merge;
mod ranks;

use approx::assert_abs_diff_eq;
use candle_core::backprop::GradStore;
use candle_core::{D, DType, Device, Result, Shape, Tensor, Var};
use rand::{RngExt, SeedableRng};
use ringattn::{Attention, Communicator};
use ringattn_support::errors::assert_refused;

fn attention(communicator: impl Communicator) -> Result<Attention> {
    Ok(Attention::new(ringattn::candle::device(&Device::Cpu)?, communicator)?)
}

fn random(seed: u64, shape: impl Into<Shape>) -> Tensor {
    let (mut random, shape) = (rand_chacha::ChaCha8Rng::seed_from_u64(seed), shape.into());
    let values = (0..shape.elem_count()).map(|_| random.random_range(-1.0..1.0_f32));
    Tensor::from_vec(values.collect(), shape, &Device::Cpu).unwrap()
}

fn variable(seed: u64, shape: impl Into<Shape>) -> Tensor {
    Var::from_tensor(&random(seed, shape)).unwrap().into_inner()
}

/// A loss in which each element has a weight of its own.
fn loss_of(tensor: &Tensor) -> Result<Tensor> {
    (tensor.to_dtype(DType::F32)? * random(99, tensor.shape()))?.sum_all()
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor, bound: f64) {
    assert_eq!(found.dims(), expected.dims());
    for (found, expected) in values(found).into_iter().zip(values(expected)) {
        assert_abs_diff_eq!(found, expected, epsilon = bound);
    }
}

#[track_caller]
fn assert_gradients(found: &GradStore, expected: &GradStore, inputs: &[&Tensor], bound: f64) {
    for input in inputs {
        assert_close(found.get(input).unwrap(), expected.get(input).unwrap(), bound);
    }
}

/// Attention of one document, from its definition.
#[derive(Clone, Copy, Default)]
struct Plain<'a> {
    scale: f64,
    window: [Option<usize>; 2],
    softcap: Option<f64>,
    slopes: Option<&'a [f32]>,
    sinks: Option<&'a Tensor>,
}

impl Plain<'_> {
    fn causal(dim: usize) -> Self {
        Self { scale: (dim as f64).powf(-0.5), window: [None, Some(0)], ..Self::default() }
    }

    /// Out and LSE of the documents that these offsets of q and of k describe.
    fn packed(&self, [q, k, v]: [&Tensor; 3], [rows, keys]: [&[u32]; 2]) -> Result<[Tensor; 2]> {
        let (mut outs, mut lses) = (Vec::new(), Vec::new());
        for (rows, keys) in rows.windows(2).zip(keys.windows(2)) {
            let part =
                |x: &Tensor, at: &[u32]| x.narrow(0, at[0] as usize, (at[1] - at[0]) as usize);
            let [out, lse] = self.document([&part(q, rows)?, &part(k, keys)?, &part(v, keys)?])?;
            outs.push(out);
            lses.push(lse);
        }
        Ok([Tensor::cat(&outs, 0)?, Tensor::cat(&lses, 1)?])
    }

    fn document(&self, [q, k, v]: [&Tensor; 3]) -> Result<[Tensor; 2]> {
        let ((rows, heads, _), (keys, kv_heads, _)) = (q.dims3()?, k.dims3()?);
        let by_head = |x: &Tensor, group: usize| {
            let heads =
                Tensor::from_iter((0..heads).map(|head| (head / group) as u32), x.device())?;
            x.to_dtype(DType::F64)?.transpose(0, 1)?.contiguous()?.index_select(&heads, 0)
        };
        let group = heads / kv_heads;
        let mut scores = (by_head(q, 1)?.matmul(&by_head(k, group)?.t()?)? * self.scale)?;
        if let Some(cap) = self.softcap {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        let bias = (0..heads * rows * keys).map(|index| {
            let (head, row, key) = (index / (rows * keys), index / keys % rows, index % keys);
            let own_key = row + keys - rows;
            let distance = own_key.abs_diff(key);
            if self.window[usize::from(key > own_key)].is_some_and(|most| distance > most) {
                return f64::NEG_INFINITY;
            }
            self.slopes.map_or(0.0, |slopes| -f64::from(slopes[head]) * distance as f64)
        });
        let weights =
            (scores + Tensor::from_vec(bias.collect(), (heads, rows, keys), q.device())?)?.exp()?;
        let mut total = weights.sum_keepdim(D::Minus1)?;
        if let Some(sinks) = self.sinks {
            total =
                total.broadcast_add(&sinks.to_dtype(DType::F64)?.exp()?.reshape((heads, 1, 1))?)?;
        }
        let out = weights.broadcast_div(&total)?.matmul(&by_head(v, group)?)?;
        Ok([out.transpose(0, 1)?, total.log()?.squeeze(2)?])
    }
}
