//! A GPU's side of the [`Kernels`] contract: what it accepts, and which launch code serves each call.

use super::attention::Attention;
use super::family::Variant;
use super::gpu::Gpu;
use super::small;
use super::tensors::{VECTOR_BYTES, check_alignment};
use crate::device::kernels::{
    DeltaSource, Kernels, Partial, Prepared, Problem, RowCopy, Selection,
};
use crate::device::raw::Raw;
use crate::device::runtime::Stream;
use crate::{DType, Error, Result};

impl Kernels for Gpu {
    fn check_dims(&self, qk_dim: usize, v_dim: usize) -> Result<()> {
        self.family.dims_for([qk_dim, v_dim], Variant::Plain).map(drop)
    }

    fn check_operand(&self, name: &'static str, tensor: &Raw) -> Result<()> {
        if tensor.dtype == DType::F32 {
            return Err(Error::tensor(name, "type f32", "bf16 or f16 on a GPU"));
        }
        check_alignment(name, tensor, VECTOR_BYTES)
    }

    fn check_remainder(&self, tensor: &Raw) -> Result<()> {
        check_alignment("the remainder", tensor, VECTOR_BYTES / 2)
    }

    fn prepare(&self, problem: Problem) -> Result<Box<dyn Prepared>> {
        Ok(Box::new(Attention::new(self.clone(), &problem)?))
    }

    unsafe fn copy_rows(&self, stream: Stream, copies: &[RowCopy]) -> Result<()> {
        // SAFETY: the caller keeps the same contract.
        unsafe { small::copy_rows(self, stream, copies) }
    }

    unsafe fn fill(&self, stream: Stream, to: Selection, rows: usize, value: f32) -> Result<()> {
        // SAFETY: the caller keeps the same contract.
        unsafe { small::fill(self, stream, to, rows, value) }
    }

    unsafe fn deltas(
        &self,
        stream: Stream,
        from: DeltaSource,
        d_out: Raw,
        delta: Raw,
    ) -> Result<()> {
        // SAFETY: the caller keeps the same contract.
        unsafe { small::deltas(self, stream, from, d_out, delta.into(), delta.rows) }
    }

    unsafe fn sink_gradient(
        &self,
        stream: Stream,
        sinks: u64,
        lse: Raw,
        delta: Raw,
        d_sinks: u64,
    ) -> Result<()> {
        // SAFETY: the caller keeps the same contract.
        unsafe { small::sink_gradient(self, stream, sinks, lse, delta, d_sinks) }
    }

    unsafe fn column_maxima(&self, stream: Stream, table: Raw, maxima: u64) -> Result<()> {
        // SAFETY: the caller keeps the same contract.
        unsafe { small::column_maxima(self, stream, table, maxima) }
    }

    unsafe fn merge(&self, stream: Stream, parts: [Partial; 2], merged: Partial) -> Result<()> {
        // SAFETY: the caller keeps the same contract.
        unsafe { small::merge(self, stream, parts, merged) }
    }
}
