//! The contract between the executor and a device's kernels.
//!
//! Kernels know nothing of masks or ranks. Of documents they know only where the rows lie.
//!
//! # Safety
//! Every `unsafe fn` here enqueues work on a stream. When the stream reaches it, each tensor and
//! address passed must be valid for the stated shape, no output may overlap another argument, and
//! nothing else may write an argument or read an output.

use std::ops::Range;

use super::raw::Raw;
use super::runtime::Stream;
use crate::Result;
use crate::dropout::Dropout;
pub(crate) use crate::plan::span::{KeyBlock, Pass, Token};

/// All that is fixed when a plan is made: one set of queries, and the blocks of keys they meet.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    /// The number of query rows, padding included. At least 1.
    pub queries: usize,
    /// Ascending, non-empty runs of query rows. Each lies in one sample (a document, or a prompt
    /// with its completions) and is as long as adjacency allows. Rows in none are padding: kernels
    /// never read them, and may write only 0, to dQ, there.
    pub samples: Vec<Range<u32>>,
    /// With ALiBi or dropout, the identity of each query row. Otherwise empty.
    pub tokens: Vec<Token>,
    /// The blocks of keys, in the order of their launches. There is at least one.
    pub blocks: Vec<KeyBlock>,
    /// The most KV heads in one launch. A launch may have fewer.
    pub kv_heads: usize,
    /// Query heads for each KV head.
    pub group: usize,
    pub qk_dim: usize,
    pub v_dim: usize,
    /// Positive and finite.
    pub scale: f32,
    pub softcap: Option<f32>,
    /// About the most keys that the mask lets a query see. The size of a step decides the bits of
    /// out, so it may depend on this and on `model_group`, but never on the batch.
    pub window: usize,
    /// The value of `group` before the ranks share out the heads.
    pub model_group: usize,
    /// Whether block 0's backward launch is given [`Backward::delta_from`]. If not, the forward
    /// pass writes the remainder of every row, for [`Kernels::deltas`].
    pub computes_delta: bool,
}

/// What both passes take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operands {
    /// An index into [`Problem::blocks`].
    pub block: usize,
    /// `[queries, kv heads × group, qk_dim]`.
    pub q: Raw,
    /// `[keys, kv heads, qk_dim]`.
    pub k: Raw,
    /// `[keys, kv heads, v_dim]`.
    pub v: Raw,
    /// The address of one f32 for each head of `q`.
    pub alibi_slopes: Option<u64>,
    pub dropout: Option<Dropout>,
    /// The model's index of the first head of `q`, for dropout.
    pub first_head: usize,
    /// The address of [`Prepared::scratch_bytes`] bytes with arbitrary contents.
    ///
    /// With several blocks, block 0 runs first and the rest follow in order with the same scratch,
    /// untouched in between. It carries the f32 sums of out or dQ, in any layout.
    pub scratch: u64,
    /// How many multiprocessors to leave to transfers that run meanwhile.
    pub spare_multiprocessors: usize,
}

/// Block 0 begins every sample's rows of `out` and `lse`: 0 and -inf (or the sink) where nothing is
/// seen. A later block merges its keys into the rows that see them. Blocks without pairs, other than
/// block 0, are never launched. The outputs hold the result once all others have been.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Forward {
    pub operands: Operands,
    /// The address of one f32 for each head of `q`. Counted by block 0 alone.
    pub sinks: Option<u64>,
    pub out: Raw,
    /// What rounding took from `out`: a byte for each element, in column order, carried as
    /// `[queries, heads, ⌈v_dim / 2⌉]` of out's 16-bit type. That of an f32 out is empty.
    ///
    /// For an f32 with bits `b` the byte is `((b + (1 << (S - 1))) >> S) & 0xFF`, with `S` = 9 for
    /// bf16 and 6 for f16. With `r` the f32 bits of the rounded out, that decodes to 0 if out is ±0,
    /// and else to `r + (((byte - (r >> S)) as i8) << S)`. A device may leave a row unwritten if
    /// its backward pass takes that row's delta from `Σ P × dP`.
    pub remainder: Option<Raw>,
    /// Natural logarithms, laid out as a [statistic](Raw::statistic).
    pub lse: Raw,
    /// The address of one f32 for each head of `q`, which is raised to the head's largest score.
    pub max_logits: Option<u64>,
}

/// `d_q` builds up over blocks as [`Forward::out`] does. Every document's rows of `d_k` and `d_v`
/// are written.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backward {
    pub operands: Operands,
    /// As in the forward pass.
    pub sinks: Option<u64>,
    pub d_out: Raw,
    /// The LSE of the finished forward pass, over all blocks. It may be -inf.
    pub lse: Raw,
    /// Laid out as a [statistic](Raw::statistic). See [`Kernels::deltas`].
    pub delta: Raw,
    /// If present (with block 0 only) the launch writes the samples' `delta`; else it reads it.
    pub delta_from: Option<DeltaSource>,
    pub d_q: Raw,
    /// It has the inputs' type, or f32.
    pub d_k: Raw,
    /// It has the type of `d_k`.
    pub d_v: Raw,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct DeltaSource {
    pub out: Raw,
    /// See [`Forward::remainder`]. It also vouches that out and LSE are this plan's own result.
    /// Without one, delta comes from `out` alone.
    pub remainder: Option<Raw>,
    /// Dropout's gain, or 1. A query with one key has `gain × v` for its out, which takes more bits
    /// than a remainder has. So where a decoded `x` is at most one step (`1 << S` in its bits) from
    /// `gain × round(x / gain)`, rounded to out's type, that takes its place, and dS cancels.
    pub gain: f32,
    /// The gradient of LSE, laid out as a [statistic](Raw::statistic).
    pub d_lse: Option<Raw>,
}

/// A [`Problem`] cut into one device's work. Its launches run one after another, on one stream.
pub(crate) trait Prepared: Send + Sync {
    /// Linear in tokens, and independent of the number of blocks once there are two.
    fn scratch_bytes(&self, pass: Pass) -> usize;

    unsafe fn forward(&self, stream: Stream, launch: &Forward) -> Result<()>;

    unsafe fn backward(&self, stream: Stream, launch: &Backward) -> Result<()>;
}

/// A run of selected rows. It lasts until the next run's `first_selected`, or the selection's end.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Run {
    /// How many selected rows come before this run. 0 for the first, then ascending.
    pub first_selected: u32,
    pub first_row: u32,
}

/// Some rows of a tensor, in order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Selection {
    pub tensor: Raw,
    /// The device address and length of a table of [`Run`]s. Without one, rows 0, 1, 2 and so on.
    pub runs: Option<(u64, usize)>,
}

impl From<Raw> for Selection {
    fn from(tensor: Raw) -> Self {
        Self { tensor, runs: None }
    }
}

/// Moves the first `rows` selected rows. The tensors agree in heads and dim, and may have any
/// strides, types and element-aligned addresses. Between equal types a plain copy keeps the bits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RowCopy {
    pub from: Selection,
    pub to: Selection,
    pub rows: usize,
    /// Is added on the way, in f32. It may be the destination itself.
    pub addend: Option<Selection>,
}

impl RowCopy {
    pub fn new(from: Selection, to: Selection, rows: usize) -> Self {
        Self { from, to, rows, addend: None }
    }

    pub fn adding(from: Selection, to: Selection, rows: usize) -> Self {
        Self { from, to, rows, addend: Some(to) }
    }
}

/// A partial result: out, and the statistic LSE.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Partial {
    pub out: Raw,
    pub lse: Raw,
}

/// No method is given an empty tensor, except `k`, `v`, `d_k` and `d_v` of a block without keys. By
/// default, the checks accept everything.
pub(crate) trait Kernels: Send + Sync {
    /// Refuses head dims that this device cannot run.
    fn check_dims(&self, _qk_dim: usize, _v_dim: usize) -> Result<()> {
        Ok(())
    }

    /// Refuses a type, stride or alignment that attention on this device cannot take. A slice of
    /// rows or heads of an accepted tensor is accepted too, as is a dense one in fresh memory.
    fn check_operand(&self, _name: &'static str, _tensor: &Raw) -> Result<()> {
        Ok(())
    }

    /// The same for a [remainder](Forward::remainder), which needs only half the alignment.
    fn check_remainder(&self, _tensor: &Raw) -> Result<()> {
        Ok(())
    }

    /// Cuts the problem into this device's work, and uploads any tables on the caller's stream.
    fn prepare(&self, problem: Problem) -> Result<Box<dyn Prepared>>;

    /// The copies run in any order, so none may write what another reads or writes.
    unsafe fn copy_rows(&self, stream: Stream, copies: &[RowCopy]) -> Result<()>;

    /// Fills the first `rows` selected rows. Any strides, type and element-aligned address.
    unsafe fn fill(&self, stream: Stream, to: Selection, rows: usize, value: f32) -> Result<()>;

    /// `delta = rowsum(out × d_out) - d_lse`.
    unsafe fn deltas(
        &self,
        stream: Stream,
        from: DeltaSource,
        d_out: Raw,
        delta: Raw,
    ) -> Result<()>;

    /// `d_sinks[h] = -Σ exp(sinks[h] - lse[row, h]) × delta[row, h]`, summed in a fixed order over
    /// the rows whose LSE is not -inf. Both addresses hold one f32 for each head.
    unsafe fn sink_gradient(
        &self,
        stream: Stream,
        sinks: u64,
        lse: Raw,
        delta: Raw,
        d_sinks: u64,
    ) -> Result<()>;

    /// Writes the maximum of each column of a dense f32 `[rows, 1, columns]` table to `maxima`.
    unsafe fn column_maxima(&self, stream: Stream, table: Raw, maxima: u64) -> Result<()>;

    /// Combines attention over two disjoint sets of keys. A side whose LSE is -inf adds nothing.
    /// The outs are of one type, with any strides and element-aligned addresses.
    unsafe fn merge(&self, stream: Stream, parts: [Partial; 2], merged: Partial) -> Result<()>;
}
