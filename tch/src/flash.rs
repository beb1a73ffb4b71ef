//! flash-attn's function for packed sequences.

use ringattn::adapter::Framework;
use ringattn::adapter::flash::{Options, attend};
use ringattn::{Error, Result};
use tch::{Device, Kind, Tensor};

use crate::{Libtorch, attempt};

/// The keyword arguments of [`flash_attn_varlen_func`], with flash-attn's names and defaults.
#[derive(Clone, Copy, Debug)]
pub struct FlashOptions<'a> {
    /// The share of probabilities to drop. The mask follows from `tch::manual_seed`.
    pub dropout_p: f32,
    /// The factor of `q·k`. The default is `head_dim^-0.5`.
    pub softmax_scale: Option<f32>,
    /// Whether later keys are hidden. The last query is aligned to the last key.
    pub causal: bool,
    /// How many earlier and later keys a query sees. -1 is all.
    pub window_size: (i64, i64),
    /// The bound on scaled scores, or 0 for none.
    pub softcap: f32,
    /// ALiBi's slopes, one for each query head.
    pub alibi_slopes: Option<&'a Tensor>,
}

impl Default for FlashOptions<'_> {
    fn default() -> Self {
        Self {
            dropout_p: 0.0,
            softmax_scale: None,
            causal: false,
            window_size: (-1, -1),
            softcap: 0.0,
            alibi_slopes: None,
        }
    }
}

/// Attention on one rank over packed `[tokens, heads, dim]` tensors. `max_seqlen` is ignored.
///
/// Each thread keeps its last few plans. The offsets and slopes are read on the host, so keep them
/// on the CPU: on a GPU that would wait for it.
///
/// ```
/// use ringattn_tch::{FlashOptions, flash_attn_varlen_func};
/// use tch::{Tensor, kind::FLOAT_CPU};
///
/// let x = Tensor::randn([10, 4, 16], FLOAT_CPU).set_requires_grad(true);
/// let offsets = Tensor::from_slice(&[0, 3, 10]);
/// let causal = FlashOptions { causal: true, ..FlashOptions::default() };
/// flash_attn_varlen_func(&x, &x, &x, &offsets, &offsets, 7, 7, causal)?.sum(None).backward();
/// assert!(x.grad().defined());
/// # Ok::<(), ringattn::Error>(())
/// ```
#[allow(clippy::too_many_arguments)]
pub fn flash_attn_varlen_func(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    cu_seqlens_q: &Tensor,
    cu_seqlens_k: &Tensor,
    max_seqlen_q: i64,
    max_seqlen_k: i64,
    options: FlashOptions<'_>,
) -> Result<Tensor> {
    let _ = (max_seqlen_q, max_seqlen_k);
    let offsets = [offsets("cu_seqlens_q", cu_seqlens_q)?, offsets("cu_seqlens_k", cu_seqlens_k)?];
    let (left, right) = options.window_size;
    let slopes = options.alibi_slopes.map(|slopes| {
        check_one_axis("alibi_slopes", slopes)?;
        attempt(|| slopes.try_into())
    });
    let draw_seed =
        || Tensor::f_randint(i64::MAX, [1], (Kind::Int64, Device::Cpu))?.f_int64_value(&[0]);
    let seed = (options.dropout_p != 0.0).then(|| attempt(draw_seed)).transpose()?;
    let options = Options {
        scale: options.softmax_scale,
        window: [left, if options.causal { 0 } else { right }].map(|keys| keys.try_into().ok()),
        softcap: options.softcap,
        alibi_slopes: slopes.transpose()?,
        dropout: seed.map(|seed| (options.dropout_p, seed as u64)),
    };
    attend::<Libtorch, _>([q, k, v], [&offsets[0], &offsets[1]], options)
}

fn offsets(name: &'static str, tensor: &Tensor) -> Result<Vec<i64>> {
    check_one_axis(name, tensor)?;
    match attempt(|| tensor.f_kind())? {
        Kind::Int | Kind::Int64 => attempt(|| tensor.try_into()),
        other => {
            let (found, expected) = (format!("type {other:?}"), "Int or Int64".into());
            Err(Error::Tensor { name, found, expected })
        }
    }
}

fn check_one_axis(name: &'static str, tensor: &Tensor) -> Result<()> {
    let shape = Libtorch::describe(name, tensor)?.shape;
    if shape.len() != 1 {
        let (found, expected) = (format!("shape {shape:?}"), "one axis".into());
        return Err(Error::Tensor { name, found, expected });
    }
    Ok(())
}
