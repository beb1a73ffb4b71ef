//! Per-token tensors: from the ranks' shards to all rows, and back.

use super::transfer::Transfer;
use super::{Group, fingerprint};
use crate::device::raw::Raw;
use crate::device::runtime::Buffer;
use crate::tensor::select::{Pick, RunTable, move_rows};
use crate::{AsView, Error, Result, Sharding, Tensor};

impl Group {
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
}
