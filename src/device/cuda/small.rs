//! Launches the kernels of `cuda/common`, which both families share.
//!
//! # Safety
//! That of [`Kernels`](crate::device::kernels::Kernels), for each function here.

use bytemuck::Zeroable;

use super::gpu::{Gpu, SmallKernel};
use super::params::{
    self, COPIES_IN_LAUNCH, CopyParams, DeltaParams, Extent, FillParams, MaximaParams, MergeParams,
    Runs, SMALL_KERNEL_THREADS, SinkParams, TILE_ROWS, Tensor,
};
use super::tensors::VECTOR_BYTES;
use crate::Result;
use crate::device::kernels::{DeltaSource, Partial, RowCopy, Selection};
use crate::device::raw::Raw;
use crate::device::runtime::Stream;

/// `rows` rows of the heads of `tensors`, which agree in heads and dim.
fn extent(rows: usize, tensors: &[Raw]) -> Extent {
    let takes_vectors = |&raw: &Raw| {
        let Tensor { address, row_bytes, head_bytes, dim, .. } = raw.into();
        dim.is_multiple_of(8)
            && (address | row_bytes | head_bytes).is_multiple_of(VECTOR_BYTES as u64)
    };
    let width = if tensors.iter().all(takes_vectors) { 8 } else { 1 };
    Extent { rows: rows as u64, heads: tensors[0].heads as u32, width }
}

/// A thread for each `extent.width` elements, or as many as keep every multiprocessor busy.
fn blocks_for(gpu: &Gpu, extent: Extent, dim: usize) -> usize {
    let threads = extent.rows as usize * extent.heads as usize * dim / extent.width as usize;
    threads.div_ceil(SMALL_KERNEL_THREADS as usize).min(64 * gpu.properties.multiprocessors)
}

impl From<Selection> for params::Selection {
    fn from(selection: Selection) -> Self {
        let (address, count) = selection.runs.unwrap_or_default();
        Self { tensor: selection.tensor.into(), runs: Runs { address, count: count as u64 } }
    }
}

pub(super) unsafe fn copy_rows(gpu: &Gpu, stream: Stream, copies: &[RowCopy]) -> Result<()> {
    copies.chunks(COPIES_IN_LAUNCH as usize).try_for_each(|copies| {
        let (mut params, mut end_block) = (CopyParams::zeroed(), 0);
        for (entry, &RowCopy { from, to, rows, addend }) in params.copies.iter_mut().zip(copies) {
            let extent = extent(rows, &[from.tensor, to.tensor, addend.unwrap_or(to).tensor]);
            let first_block = end_block;
            end_block += blocks_for(gpu, extent, to.tensor.dim) as u32;
            let addend = addend.map_or(Zeroable::zeroed(), Into::into);
            let (from, to) = (from.into(), to.into());
            *entry = params::RowCopy { from, to, addend, extent, first_block, end_block };
        }
        // SAFETY: the caller vouches for the memory, and this is the kernel's struct.
        unsafe { gpu.launch_small(stream, SmallKernel::Copy, end_block as usize, &params) }
    })
}

pub(super) unsafe fn fill(
    gpu: &Gpu,
    stream: Stream,
    to: Selection,
    rows: usize,
    value: f32,
) -> Result<()> {
    let extent = extent(rows, &[to.tensor]);
    let params = FillParams { to: to.into(), extent, value, ..Zeroable::zeroed() };
    let blocks = blocks_for(gpu, extent, to.tensor.dim);
    // SAFETY: the caller vouches for the memory, and this is the kernel's struct.
    unsafe { gpu.launch_small(stream, SmallKernel::Fill, blocks, &params) }
}

pub(super) unsafe fn merge(
    gpu: &Gpu,
    stream: Stream,
    parts: [Partial; 2],
    merged: Partial,
) -> Result<()> {
    let extent = extent(merged.out.rows, &[merged.out, parts[0].out, parts[1].out]);
    let params = MergeParams {
        outs: parts.map(|part| part.out.into()),
        lses: parts.map(|part| part.lse.into()),
        out: merged.out.into(),
        lse: merged.lse.into(),
        extent,
    };
    let blocks = blocks_for(gpu, extent, merged.out.dim);
    // SAFETY: the caller vouches for the memory, and this is the kernel's struct.
    unsafe { gpu.launch_small(stream, SmallKernel::Merge, blocks, &params) }
}

/// Writes the first `rows` selected rows of `delta`, from the same rows of the others.
pub(super) unsafe fn deltas(
    gpu: &Gpu,
    stream: Stream,
    from: DeltaSource,
    d_out: Raw,
    delta: Selection,
    rows: usize,
) -> Result<()> {
    let params::Selection { tensor: delta, runs } = delta.into();
    let params = DeltaParams {
        out: from.out.into(),
        remainder: Tensor::if_present(from.remainder),
        d_out: d_out.into(),
        d_lse: Tensor::if_present(from.d_lse),
        delta,
        runs,
        extent: extent(rows, &[d_out, from.out]),
        gain: from.gain,
        inverse_gain: from.gain.recip(),
    };
    let blocks = (rows * d_out.heads).div_ceil(TILE_ROWS as usize);
    // SAFETY: the caller vouches for the memory, and this is the kernel's struct.
    unsafe { gpu.launch_small(stream, SmallKernel::Deltas, blocks, &params) }
}

pub(super) unsafe fn sink_gradient(
    gpu: &Gpu,
    stream: Stream,
    sinks: u64,
    lse: Raw,
    delta: Raw,
    d_sinks: u64,
) -> Result<()> {
    let rows = lse.rows as u64;
    let params = SinkParams { lse: lse.into(), delta: delta.into(), sinks, d_sinks, rows };
    // SAFETY: the caller vouches for the memory, and this is the kernel's struct.
    unsafe { gpu.launch_small(stream, SmallKernel::SinkGradient, lse.heads, &params) }
}

pub(super) unsafe fn column_maxima(
    gpu: &Gpu,
    stream: Stream,
    table: Raw,
    maxima: u64,
) -> Result<()> {
    let (rows, columns) = (table.rows as u32, table.dim as u32);
    let params = MaximaParams { table: table.address, maxima, rows, columns };
    let blocks = columns.div_ceil(SMALL_KERNEL_THREADS) as usize;
    // SAFETY: the caller vouches for the memory, and this is the kernel's struct.
    unsafe { gpu.launch_small(stream, SmallKernel::ColumnMaxima, blocks, &params) }
}
