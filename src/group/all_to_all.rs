//! Ulysses' exchange of tokens for heads, for layers that are not this crate's.

use std::ops::Range;

use super::transfer::Transfer;
use super::{Group, fingerprint};
use crate::device::raw::Raw;
use crate::intervals::even_share;
use crate::{AsView, Error, Result, Sharding, Tensor};

#[derive(Clone, Copy, Hash)]
enum Towards {
    Heads,
    Tokens,
}

impl Group {
    /// Which of `heads` heads this rank gets from [`tokens_to_heads`](Self::tokens_to_heads). Shares
    /// follow each other in rank order and differ by at most one head, so some may be empty.
    pub fn head_share(&self, heads: usize) -> Range<usize> {
        even_share(heads, self.rank(), self.size())
    }

    /// An all-to-all from this rank's rows of all heads, `[rows_per_rank, heads, dim]`, to all rows
    /// of [its share](Self::head_share) of the heads, in document order. Padding rows are 0.
    pub fn tokens_to_heads(&self, sharding: &Sharding, local: &impl AsView) -> Result<Tensor> {
        self.guard(|| {
            let local = self.rows_of(sharding, local, sharding.rows_per_rank())?;
            let heads = self.head_share(local.heads).len();
            let whole = self.zeroed(sharding.documents().rows(), Raw { heads, ..local })?;
            // SAFETY: the shapes are checked, the source is borrowed, and the result is fresh.
            unsafe { self.all_to_all(sharding, local, whole.raw(), Towards::Heads)? };
            Ok(whole)
        })
    }

    /// The inverse of [`tokens_to_heads`](Self::tokens_to_heads), to `heads` heads in all. Each is
    /// also the other's adjoint, and so its backward pass. Padding rows are 0.
    pub fn heads_to_tokens(
        &self,
        sharding: &Sharding,
        whole: &impl AsView,
        heads: usize,
    ) -> Result<Tensor> {
        self.guard(|| {
            let whole = self.rows_of(sharding, whole, sharding.documents().rows())?;
            let share = self.head_share(heads).len();
            if whole.heads != share {
                let expected = format!("{share}, rank {}'s share of {heads}", self.rank());
                let found = format!("{} heads", whole.heads);
                return Err(Error::tensor("the per-token tensor", found, expected));
            }
            let local = self.zeroed(sharding.rows_per_rank(), Raw { heads, ..whole })?;
            // SAFETY: as above.
            unsafe { self.all_to_all(sharding, local.raw(), whole, Towards::Tokens)? };
            Ok(local)
        })
    }

    /// # Safety
    /// As for [`transfer`](Self::transfer). `local` has this rank's rows and `whole` all rows, and
    /// the latter has this rank's share of the former's heads.
    unsafe fn all_to_all(
        &self,
        sharding: &Sharding,
        local: Raw,
        whole: Raw,
        towards: Towards,
    ) -> Result<()> {
        let (owned, mine, table) = self.upload_owned(sharding)?;
        let mut transfer = Transfer::new(table.address());
        for (rank, &theirs) in owned.iter().enumerate() {
            let their_heads = local.slice_heads(even_share(local.heads, rank, self.size()));
            let (from, to) = match towards {
                Towards::Heads => ((their_heads, mine), (whole, theirs)),
                Towards::Tokens => ((whole, theirs), (their_heads, mine)),
            };
            transfer.send(rank, from.0, from.1, local.dtype);
            transfer.receive(rank, to.0, to.1, local.dtype);
        }
        let tag = fingerprint(("all-to-all", towards, sharding, local.dtype, local.shape()));
        // SAFETY: the caller vouches for the tensors, which the sharding's rows fit.
        unsafe { self.transfer(&transfer, tag) }
    }
}
