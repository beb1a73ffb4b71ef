//! The CPU back end: the same plans as a GPU's, run in f32 on rayon's threads.

mod backward;
mod forward;
mod matrix;
mod memory;
mod remainder;
mod rowwise;
mod runtime;
mod scores;
mod tiling;
mod vector;
mod work;

use std::sync::Arc;

use tiling::Tiling;

use super::Device;
use super::kernels::{
    Backward, DeltaSource, Forward, Kernels, Partial, Pass, Prepared, Problem, RowCopy, Selection,
};
use super::raw::Raw;
use super::runtime::Stream;
use crate::Result;

/// Runs each call to its end before it returns, so streams and events mean nothing here.
struct Cpu;

pub(super) fn open() -> Device {
    Device { runtime: Arc::new(Cpu), kernels: Arc::new(Cpu) }
}

impl Kernels for Cpu {
    fn prepare(&self, problem: Problem) -> Result<Box<dyn Prepared>> {
        Ok(Box::new(Tiling::new(problem)))
    }

    unsafe fn copy_rows(&self, _: Stream, copies: &[RowCopy]) -> Result<()> {
        // SAFETY: the caller keeps the kernels' contract.
        copies.iter().for_each(|copy| unsafe { rowwise::copy(copy) });
        Ok(())
    }

    unsafe fn fill(&self, _: Stream, to: Selection, rows: usize, value: f32) -> Result<()> {
        // SAFETY: the caller keeps the kernels' contract.
        unsafe { rowwise::fill(to, rows, value) };
        Ok(())
    }

    unsafe fn deltas(&self, _: Stream, from: DeltaSource, d_out: Raw, delta: Raw) -> Result<()> {
        // SAFETY: the caller keeps the kernels' contract.
        unsafe { rowwise::deltas(from, d_out, delta) };
        Ok(())
    }

    unsafe fn sink_gradient(
        &self,
        _: Stream,
        sinks: u64,
        lse: Raw,
        delta: Raw,
        d_sinks: u64,
    ) -> Result<()> {
        // SAFETY: the caller keeps the kernels' contract.
        unsafe { rowwise::sink_gradient(sinks, lse, delta, d_sinks) };
        Ok(())
    }

    unsafe fn column_maxima(&self, _: Stream, table: Raw, maxima: u64) -> Result<()> {
        // SAFETY: the caller keeps the kernels' contract.
        unsafe { rowwise::column_maxima(table, maxima) };
        Ok(())
    }

    unsafe fn merge(&self, _: Stream, parts: [Partial; 2], merged: Partial) -> Result<()> {
        // SAFETY: the caller keeps the kernels' contract.
        unsafe { rowwise::merge(parts, merged) };
        Ok(())
    }
}

impl Prepared for Tiling {
    fn scratch_bytes(&self, pass: Pass) -> usize {
        match pass {
            Pass::Forward => self.carried_bytes(self.problem.v_dim),
            Pass::Backward => backward::scratch_bytes(self),
        }
    }

    unsafe fn forward(&self, _: Stream, launch: &Forward) -> Result<()> {
        // SAFETY: the caller keeps the kernels' contract.
        unsafe { forward::run(self, launch) };
        Ok(())
    }

    unsafe fn backward(&self, _: Stream, launch: &Backward) -> Result<()> {
        // SAFETY: the caller keeps the kernels' contract.
        unsafe { backward::run(self, launch) };
        Ok(())
    }
}
