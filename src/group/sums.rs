//! Sums and maxima over a group. Sums add in rank order, so every run and rank gets the same bits.

use super::transfer::Transfer;
use super::{Group, fingerprint};
use crate::device::kernels::RowCopy;
use crate::device::raw::Raw;
use crate::tensor::select::Pick;
use crate::{AsView, DType, Error, Result, Tensor, ViewMut};

/// How many elements [`Group::sum`] handles at a time, which bounds its memory.
const SLAB: usize = 1 << 24;

impl Group {
    /// Replaces a dense tensor with its sum over all ranks, added in f32.
    pub fn sum(&self, tensor: ViewMut<'_>) -> Result<()> {
        self.guard(|| {
            let tensor = tensor.view().on(self.device(), "the summed tensor")?;
            if !tensor.is_dense() {
                let strides = format!("strides {:?}", [tensor.row_stride, tensor.head_stride]);
                return Err(Error::tensor("the summed tensor", strides, "a dense layout"));
            }
            if self.size() == 1 {
                return Ok(());
            }
            let (dtype, elements) = (tensor.dtype, tensor.bytes() / tensor.dtype.size());
            let (tag, whole) = (fingerprint(("sum", dtype, elements)), Pick::range(0..1));
            for first in (0..elements).step_by(SLAB) {
                let count = SLAB.min(elements - first);
                // Cuts at multiples of 8 elements keep the shares aligned for wide copies.
                let cut = |rank: usize| (count * rank / self.size()).next_multiple_of(8).min(count);
                let share = |rank: usize| {
                    let address = tensor.address + ((first + cut(rank)) * dtype.size()) as u64;
                    Raw::dense(address, dtype, [1, 1, cut(rank + 1) - cut(rank)])
                };
                let (mine, mut spread) = (share(self.rank()), Transfer::new(0));
                for rank in (0..self.size()).filter(|&rank| rank != self.rank()) {
                    spread.send(rank, mine, whole, dtype);
                    spread.receive(rank, share(rank), whole, dtype);
                }
                // SAFETY: the shares are disjoint parts of the exclusively borrowed tensor.
                unsafe {
                    self.sum_shares(0, |rank| (share(rank), whole), (mine, whole), tag)?;
                    self.transfer(&spread, tag)?;
                }
            }
            Ok(())
        })
    }

    /// Replaces each value with its sum over all ranks. Waits for the device.
    pub fn sum_scalars(&self, values: &mut [f64]) -> Result<()> {
        self.guard(|| {
            let all = self.gather_host(
                bytemuck::cast_slice(values),
                fingerprint(("scalars", values.len())),
            )?;
            let count = values.len();
            for (index, value) in values.iter_mut().enumerate() {
                *value = all[index..].iter().step_by(count).copied().map(f64::from_bits).sum();
            }
            Ok(())
        })
    }

    /// Replaces each of a few f32 values with its maximum over all ranks.
    ///
    /// # Safety
    /// `values` is dense. In the order of the caller's stream it is valid, and nothing else uses
    /// it.
    pub(crate) unsafe fn max(&self, values: Raw) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        let (device, count) = (self.device(), values.bytes() / size_of::<f32>());
        let (stream, table) =
            (device.runtime.stream(), self.result(DType::F32, [self.size(), 1, count])?);
        let own = Raw::dense(values.address, DType::F32, [1, 1, count]);
        let copy = RowCopy::new(own.into(), table.raw().into(), 1);
        // SAFETY: the caller vouches for the values, and the table is fresh.
        unsafe {
            device.kernels.copy_rows(stream, &[copy])?;
            self.gather_rows(&table, fingerprint(("max", count)))?;
            device.kernels.column_maxima(stream, table.raw(), own.address)
        }
    }

    /// Sends `share(rank)` to each rank, and writes the sum of what this one gets to the `real`
    /// rows of `target`.
    ///
    /// # Safety
    /// As for [`transfer`](Self::transfer). Each rank's share for this one has their shape.
    pub(super) unsafe fn sum_shares(
        &self,
        table: u64,
        share: impl Fn(usize) -> (Raw, Pick),
        (target, real): (Raw, Pick),
        tag: u64,
    ) -> Result<()> {
        let device = self.device();
        let total = Raw { rows: real.rows, ..target };
        let sums = Tensor::zeros(device, DType::F32, total.shape())?;
        let mut transfer = Transfer::new(table);
        for rank in 0..self.size() {
            let (tensor, rows) = share(rank);
            transfer.send(rank, tensor, rows, total.dtype);
            transfer.receive_and_add(rank, sums.raw(), Pick::range(0..total.rows), total.dtype);
        }
        // SAFETY: the caller vouches for the shares, and the sums are fresh.
        unsafe { self.transfer(&transfer, tag)? };
        if total.is_empty() {
            return Ok(());
        }
        let copy = RowCopy::new(sums.raw().into(), real.of(target, table), total.rows);
        // SAFETY: the shapes are equal, and the transfer has ended in this stream's order.
        unsafe { device.kernels.copy_rows(device.runtime.stream(), &[copy]) }
    }
}
