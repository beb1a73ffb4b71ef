//! Sums and gathers over a group. They use plain sends and receives, so every communicator has
//! them, and they add in rank order, so every run and every rank gets the same bits.

use std::iter::successors;
use std::sync::atomic::Ordering::Relaxed;

use super::streams::Streams;
use super::transfer::{Arena, Transfer};
use super::{Group, fingerprint};
use crate::device::kernels::RowCopy;
use crate::device::raw::Raw;
use crate::device::runtime::Buffer;
use crate::tensor::select::{Pick, RunTable, move_rows};
use crate::{AsView, DType, Error, Result, Sharding, Tensor, ViewMut};

/// How many elements [`Group::sum`] handles at a time, which bounds its memory.
const SLAB: usize = 1 << 24;
/// In each round of `gather_rows`, a rank learns this many times as much as it knew.
const FAN: usize = 16;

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
                // Cuts at multiples of 8 elements keep the pieces aligned for wide copies.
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

    /// Gives every rank all rows of a per-token tensor, in document order. Padding rows are 0.
    pub fn gather(&self, sharding: &Sharding, local: &impl AsView) -> Result<Tensor> {
        self.guard(|| {
            let local = self.rows_of(sharding, local, sharding.rows_per_rank())?;
            let whole = self.zeroed(sharding.documents().rows(), local)?;
            let (owned, mine, table) = self.upload_owned(sharding)?;
            let mut transfer = Transfer::new(table.address());
            for (rank, &rows) in owned.iter().enumerate() {
                transfer.send(rank, local, mine, local.dtype);
                transfer.receive(rank, whole.raw(), rows, local.dtype);
            }
            let tag = fingerprint(("gather", sharding, local.dtype, local.shape()));
            // SAFETY: the sharding's rows fit both tensors, and the result is fresh.
            unsafe { self.transfer(&transfer, tag)? };
            Ok(whole)
        })
    }

    /// The adjoint of [`gather`](Self::gather): this rank's rows of the sum of all ranks' `whole`.
    ///
    /// It is the gradient of the *sum* of the ranks' losses. If every rank computes the same loss
    /// from the gathered tensor, and it should count once, use [`shard`](Self::shard) instead.
    pub fn gather_adjoint(&self, sharding: &Sharding, whole: &impl AsView) -> Result<Tensor> {
        self.guard(|| {
            let whole = self.rows_of(sharding, whole, sharding.documents().rows())?;
            let local = self.zeroed(sharding.rows_per_rank(), whole)?;
            let (owned, mine, table) = self.upload_owned(sharding)?;
            let real = (local.raw(), mine);
            let tag = fingerprint(("adjoint", sharding, whole.dtype, whole.shape()));
            // SAFETY: the sharding's rows fit both tensors, and the result is fresh.
            unsafe { self.sum_shares(table.address(), |rank| (whole, owned[rank]), real, tag)? };
            Ok(local)
        })
    }

    /// This rank's rows of a tensor in document order, with 0 as padding. Involves no other rank.
    pub fn shard(&self, sharding: &Sharding, whole: &impl AsView) -> Result<Tensor> {
        self.rows_of(sharding, whole, sharding.documents().rows())?;
        let [owned, local] = sharding.real_rows(self.rank())?;
        move_rows(self.device(), &whole.view(), &owned, &local, sharding.rows_per_rank())
    }

    /// Every rank's `values`, in rank order. Waits for the device if there are several.
    ///
    /// The ranks also compare their histories here. A transport that cannot compare tags, such as
    /// NCCL, would otherwise let different calls with messages of equal size pass unnoticed.
    pub(crate) fn gather_host(&self, values: &[u64], tag: u64) -> Result<Vec<u64>> {
        if self.size() == 1 {
            return Ok(values.to_vec());
        }
        let history = fingerprint((self.0.history.load(Relaxed), tag));
        let (me, ranks, width) = (self.rank(), self.size(), 1 + values.len());
        let mut all = [&[history], values].concat();
        all.resize(ranks * width, 0);
        let words = bytemuck::cast_slice::<u64, f32>(&all);
        let table = Tensor::from_slice(self.device(), words, [ranks, 1, 2 * width])?;
        self.gather_rows(&table, tag)?;
        bytemuck::cast_slice_mut(&mut all).copy_from_slice(&table.to_vec::<f32>()?);
        all.rotate_right(me * width);
        self.0.communicator.check()?;
        if let Some(rank) = all.chunks(width).position(|theirs| theirs[0] != history) {
            return Err(Error::Disagreement {
                rank,
                about: "the calls so far, or their arguments".into(),
            });
        }
        Ok(all.chunks(width).flat_map(|theirs| &theirs[1..]).copied().collect())
    }

    /// Replaces each of a few f32 values with its maximum over all ranks.
    ///
    /// # Safety
    /// `values` is dense. In the order of the caller's stream it is valid, and nothing else uses it.
    pub(crate) unsafe fn max(&self, values: Raw) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        let (device, count) = (self.device(), values.bytes() / size_of::<f32>());
        let (stream, table) =
            (device.runtime.stream(), self.result(DType::F32, [self.size(), 1, count])?);
        let own = Raw::dense(values.address, DType::F32, [1, 1, count]);
        let copy = RowCopy { from: own.into(), to: table.raw().into(), rows: 1, add: false };
        // SAFETY: the caller vouches for the values, and the table is fresh.
        unsafe {
            device.kernels.copy_rows(stream, &copy)?;
            self.gather_rows(&table, fingerprint(("max", count)))?;
            device.kernels.column_maxima(stream, table.raw(), own.address)
        }
    }

    /// Fills row `i` of a new f32 `table` with row 0 of the rank `i` places ahead. In that order each
    /// message is one run of rows (Bruck's gather).
    fn gather_rows(&self, table: &Tensor, tag: u64) -> Result<()> {
        let (me, ranks) = (self.rank(), self.size());
        for known in successors(Some(1), |known| Some(known * FAN)).take_while(|&n| n < ranks) {
            let mut transfer = Transfer::new(0);
            for distance in (known..ranks.min(known * FAN)).step_by(known) {
                let rows = |first| Pick::range(first..first + known.min(ranks - distance));
                transfer.send((me + ranks - distance) % ranks, table.raw(), rows(0), DType::F32);
                transfer.receive((me + distance) % ranks, table.raw(), rows(distance), DType::F32);
            }
            // SAFETY: the table is the caller's alone, and no row is both sent and received.
            unsafe { self.transfer(&transfer, tag)? };
        }
        Ok(())
    }

    pub(crate) fn check_ranks(&self, ranks: usize) -> Result<()> {
        if ranks != self.size() {
            let expected = format!("{}, the communicator's size", self.size());
            return Err(Error::invalid("the number of ranks in the sharding", ranks, expected));
        }
        Ok(())
    }

    pub(super) fn rows_of(
        &self,
        sharding: &Sharding,
        tensor: &impl AsView,
        rows: usize,
    ) -> Result<Raw> {
        self.check_ranks(sharding.ranks())?;
        let tensor = tensor.view().on(self.device(), "the per-token tensor")?;
        if tensor.rows != rows {
            return Err(Error::tensor(
                "the per-token tensor",
                format!("{} rows", tensor.rows),
                rows,
            ));
        }
        Ok(tensor)
    }

    /// Each rank's real rows, where this one keeps its own, and the run table that they point into.
    pub(super) fn upload_owned(&self, sharding: &Sharding) -> Result<(Vec<Pick>, Pick, Buffer)> {
        let mut table = RunTable::default();
        let rows = sharding.all_real_runs().map(|runs| runs.map(|run| run.rows).collect());
        let owned = Vec::from_iter(rows.map(|rows| table.pick(&rows)));
        let [_, local] = sharding.real_rows(self.rank())?;
        Ok((owned, table.pick(&local), table.upload(&self.device().runtime)?))
    }

    pub(super) fn zeroed(&self, rows: usize, like: Raw) -> Result<Tensor> {
        self.result(like.dtype, [rows, like.heads, like.dim])?.zeroed()
    }

    /// Sends `share(rank)` to each rank, and writes the sum of what this one gets to the `real`
    /// rows of `target`.
    ///
    /// # Safety
    /// As for [`transfer`](Self::transfer). Each rank's share for this one has their shape.
    unsafe fn sum_shares(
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
        let copy = RowCopy {
            from: sums.raw().into(),
            to: real.of(target, table),
            rows: total.rows,
            add: false,
        };
        // SAFETY: the shapes are equal, and the transfer has ended in this stream's order.
        unsafe { device.kernels.copy_rows(device.runtime.stream(), &copy) }
    }

    /// # Safety
    /// In the order of the caller's stream, the tensors and the run table are valid, nothing else
    /// writes what is sent, and nothing else uses the rows received.
    pub(super) unsafe fn transfer(&self, transfer: &Transfer, tag: u64) -> Result<()> {
        let bytes = transfer.staging_bytes(self.rank());
        let workspace = self.workspace(bytes)?;
        let streams = Streams::open(self, &workspace, true, tag)?;
        // SAFETY: the stream starts behind the caller's stream, which waits for it in the end.
        unsafe { streams.run(transfer, Arena { address: workspace.address, bytes })? };
        streams.close()
    }
}
