//! Sets of rows on a device, and copies between them.

use std::sync::Arc;

use super::Tensor;
use crate::device::kernels::{RowCopy, Run, Selection};
use crate::device::raw::Raw;
use crate::device::runtime::{Buffer, Runtime};
use crate::intervals::widen;
use crate::rows::Rows;
use crate::{Device, Result, View};

/// A set of rows whose runs, if there are several, are in a [`RunTable`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pick {
    pub rows: usize,
    first_row: usize,
    first_run: usize,
    runs: usize,
}

impl Pick {
    pub fn range(rows: std::ops::Range<usize>) -> Self {
        Self { rows: rows.len(), first_row: rows.start, ..Self::default() }
    }

    /// These rows of `tensor`. `table` is the device address of the table that made this pick.
    pub fn of(&self, tensor: Raw, table: u64) -> Selection {
        if self.runs == 0 {
            return tensor.slice_rows(self.first_row..self.first_row + self.rows).into();
        }
        let address = table + (self.first_run * size_of::<Run>()) as u64;
        Selection { tensor, runs: Some((address, self.runs)) }
    }
}

/// Collects the runs of many sets, so that they travel in one upload.
#[derive(Debug, Default)]
pub(crate) struct RunTable(Vec<Run>);

impl RunTable {
    pub fn pick(&mut self, rows: &Rows) -> Pick {
        match rows.runs() {
            [] => Pick::default(),
            [run] => Pick::range(widen(run)),
            runs => {
                let first_run = self.0.len();
                let located = rows.located_runs();
                self.0.extend(
                    located.map(|(run, local)| Run { first_selected: local, first_row: run.start }),
                );
                Pick { rows: rows.len(), first_row: 0, first_run, runs: runs.len() }
            }
        }
    }

    pub fn upload(&self, runtime: &Arc<dyn Runtime>) -> Result<Buffer> {
        Buffer::upload(runtime, bytemuck::cast_slice(&self.0))
    }
}

/// A new tensor of `rows` rows, with `source`'s rows `from` at its rows `to`, and zeros elsewhere.
///
/// # Panics
/// If the sets differ in size or do not fit their tensors: callers check shapes first.
pub(crate) fn move_rows(
    device: &Device,
    source: &View<'_>,
    from: &Rows,
    to: &Rows,
    rows: usize,
) -> Result<Tensor> {
    let source = source.on(device, "the tensor")?;
    assert!(from.len() == to.len() && from.end() <= source.rows && to.end() <= rows);
    let target = Tensor::zeros(device, source.dtype, [rows, source.heads, source.dim])?;
    if to.is_empty() || source.is_empty() {
        return Ok(target);
    }
    let mut table = RunTable::default();
    let (from, to) = (table.pick(from), table.pick(to));
    let table = table.upload(&device.runtime)?;
    let copy = RowCopy::new(
        from.of(source, table.address()),
        to.of(target.raw(), table.address()),
        to.rows,
    );
    // SAFETY: both sets fit, the target is fresh, and all is freed in the order of this stream.
    unsafe { device.kernels.copy_rows(device.runtime.stream(), &[copy])? };
    Ok(target)
}
