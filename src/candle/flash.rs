//! The functions of candle-flash-attn, with a backward pass and on the CPU too.
//!
//! Replace `use candle_flash_attn` with `use ringattn::candle::flash`. The paged KV cache, which is
//! for inference, has no counterpart.
//!
//! These signatures leave no room for a handle, so each thread keeps its last few plans. `varlen`
//! functions read the offsets to the host, which waits for the GPU, and ignore `max_seqlen`. A
//! [`Tape`](super::Tape) and a plan of your own avoid that wait.
//!
//! ```
//! use candle_core::{Device, Var};
//! use ringattn::candle::flash::flash_attn;
//!
//! let x = Var::randn(0_f32, 1.0, (2, 10, 4, 16), &Device::Cpu)?; // batch, tokens, heads, dim
//! let gradients = flash_attn(&x, &x, &x, 0.25, true)?.sum_all()?.backward()?;
//! assert!(gradients.get(&x).is_some());
//! # Ok::<(), candle_core::Error>(())
//! ```
#![allow(clippy::too_many_arguments, unused_variables, reason = "candle-flash-attn's signatures")]

use candle_core::{DType, Result, Tensor};

use super::Candle;
use crate::adapter::flash::{Options, attend};
use crate::limits::{self, MAX_DOCUMENTS};

/// Attention over `[batch, tokens, heads, dim]` tensors.
pub fn flash_attn(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let options = options(None, softmax_scale, [None, causal.then_some(0)], 0.0)?;
    batched([q, k, v], options)
}

/// [`flash_attn`] within a window. A right window of 0 is causal.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let options = options(None, softmax_scale, [window_size_left, window_size_right], 0.0)?;
    batched([q, k, v], options)
}

/// [`flash_attn`] with one ALiBi slope for each query head.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let options = options(Some(alibi_slopes), softmax_scale, [None, causal.then_some(0)], 0.0)?;
    batched([q, k, v], options)
}

/// [`flash_attn_alibi`] within a window.
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let options =
        options(Some(alibi_slopes), softmax_scale, [window_size_left, window_size_right], 0.0)?;
    batched([q, k, v], options)
}

/// [`flash_attn`] with every option. A `softcap` of 0 is none.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let options =
        options(alibi_slopes, softmax_scale, [window_size_left, window_size_right], softcap)?;
    batched([q, k, v], options)
}

/// Attention over packed `[tokens, heads, dim]` tensors. `seqlens` are cumulative, from 0.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let options = options(None, softmax_scale, [None, causal.then_some(0)], 0.0)?;
    varlen([q, k, v], [seqlens_q, seqlens_k], options)
}

/// [`flash_attn_varlen`] within a window. A right window of 0 is causal.
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let options = options(None, softmax_scale, [window_size_left, window_size_right], 0.0)?;
    varlen([q, k, v], [seqlens_q, seqlens_k], options)
}

/// [`flash_attn_varlen`] with one ALiBi slope for each query head.
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let options = options(Some(alibi_slopes), softmax_scale, [None, causal.then_some(0)], 0.0)?;
    varlen([q, k, v], [seqlens_q, seqlens_k], options)
}

/// [`flash_attn_varlen_alibi`] within a window.
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let options =
        options(Some(alibi_slopes), softmax_scale, [window_size_left, window_size_right], 0.0)?;
    varlen([q, k, v], [seqlens_q, seqlens_k], options)
}

/// [`flash_attn_varlen`] with every option. A `softcap` of 0 is none.
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let options =
        options(alibi_slopes, softmax_scale, [window_size_left, window_size_right], softcap)?;
    varlen([q, k, v], [seqlens_q, seqlens_k], options)
}

fn batched([q, k, v]: [&Tensor; 3], options: Options) -> Result<Tensor> {
    let ((batch, queries, ..), (_, keys, ..)) = (q.dims4()?, k.dims4()?);
    limits::check("documents", batch, MAX_DOCUMENTS)?;
    let offsets = |length: usize| Vec::from_iter((0..=batch).map(|row| row.saturating_mul(length)));
    attend::<Candle, _>([q, k, v], [&offsets(queries), &offsets(keys)], options)
}

fn varlen([q, k, v]: [&Tensor; 3], seqlens: [&Tensor; 2], options: Options) -> Result<Tensor> {
    q.dims3().and(k.dims3())?;
    let [of_queries, of_keys] = seqlens.map(|seqlens| {
        seqlens.to_device(&candle_core::Device::Cpu)?.to_dtype(DType::I64)?.to_vec1::<i64>()
    });
    attend::<Candle, _>([q, k, v], [&of_queries?, &of_keys?], options)
}

fn options(
    alibi_slopes: Option<&Tensor>,
    scale: f32,
    window: [Option<usize>; 2],
    softcap: f32,
) -> Result<Options> {
    let alibi_slopes = alibi_slopes.map(Tensor::to_vec1).transpose()?;
    Ok(Options { scale: Some(scale), window, softcap, alibi_slopes, dropout: None })
}
