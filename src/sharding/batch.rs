//! Several sequences in one call.

use std::sync::Arc;

use crate::limits::{self, MAX_TOKENS};
use crate::{Documents, Error, Result, Sharding};

/// Sequences that are sharded on their own and stacked as `[batch, tokens, heads, dim]`.
///
/// They may differ in length: each takes the rows of the longest, and the rest of those are padding.
/// Both ways to run a batch give the same results, up to rounding. A lone [`Sharding`], or
/// [`Documents`] on a single rank, converts to a batch of one.
#[derive(Clone, Debug)]
pub struct Batch {
    pub(crate) shardings: Arc<[Sharding]>,
    pub(crate) sequential: bool,
}

impl Batch {
    /// Runs all sequences at once. This is the faster way.
    pub fn packed(shardings: &[Sharding]) -> Result<Self> {
        let Some(first) = shardings.first() else {
            return Err(Error::invalid("the batch", "empty", "at least one sharding"));
        };
        if let Some(index) = shardings.iter().position(|other| other.ranks() != first.ranks()) {
            let ranks = shardings[index].ranks() as i128;
            return Err(Error::entry("the ranks of shardings", index, ranks, first.ranks()));
        }
        let documents = shardings.iter().map(Sharding::documents);
        let longest = documents.map(|documents| documents.rows().max(documents.key_rows())).max();
        limits::check("rows", shardings.len().saturating_mul(longest.unwrap_or(0)), MAX_TOKENS)?;
        let rows_per_rank = [0, 1].map(|side| {
            shardings.iter().map(|sharding| sharding.rows_per_rank[side]).fold(0, usize::max)
        });
        let padded =
            shardings.iter().map(|sharding| Sharding { rows_per_rank, ..sharding.clone() });
        Ok(Self { shardings: padded.collect(), sequential: false })
    }

    /// Runs one sequence at a time in one sequence's buffers, for when memory is short.
    pub fn sequential(shardings: &[Sharding]) -> Result<Self> {
        Ok(Self { sequential: true, ..Self::packed(shardings)? })
    }

    /// The rows that each sequence takes in a rank's tensors: the most that any of them needs.
    pub fn rows_per_rank(&self) -> usize {
        self.shardings[0].rows_per_rank()
    }

    /// The batch of its sequences' [keys](Sharding::keys), to [`shard`](Self::shard) k and v with.
    pub fn keys(&self) -> Self {
        Self { shardings: self.shardings.iter().map(Sharding::keys).collect(), ..*self }
    }

    /// The sequences' shardings, each padded to the batch's [`rows_per_rank`](Self::rows_per_rank).
    /// Their position ids, targets and gathers therefore fit the batch's tensors.
    pub fn shardings(&self) -> &[Sharding] {
        &self.shardings
    }

    /// [Shards](Sharding::shard) the values of each sequence, and stacks them as `rank`'s tensors do.
    pub fn shard<T: Clone>(
        &self,
        rank: usize,
        sequences: &[impl AsRef<[T]>],
        pad: T,
    ) -> Result<Vec<T>> {
        if sequences.len() != self.shardings.len() {
            return Err(Error::invalid(
                "the number of sequences",
                sequences.len(),
                self.shardings.len(),
            ));
        }
        let pairs = || self.shardings.iter().zip(sequences.iter().map(AsRef::as_ref));
        // An empty sequence does not tell how many elements a row has.
        let told = pairs()
            .find_map(|(sharding, values)| values.len().checked_div(sharding.documents().rows()));
        let (width, mut stacked) = (told.unwrap_or(0), Vec::new());
        for (index, (sharding, values)) in pairs().enumerate() {
            let (length, expected) = (values.len(), sharding.documents().rows() * width);
            if length != expected {
                return Err(Error::entry(
                    "the lengths of sequences",
                    index,
                    length as i128,
                    expected,
                ));
            }
            stacked.extend(sharding.shard(rank, values, pad.clone())?);
            stacked.resize((index + 1) * self.rows_per_rank() * width, pad.clone());
        }
        Ok(stacked)
    }

    pub(crate) fn key_rows_per_rank(&self) -> usize {
        self.shardings[0].rows_per_rank[1]
    }

    pub(crate) fn sequences_at_once(&self) -> usize {
        if self.sequential { 1 } else { self.shardings.len() }
    }

    pub(crate) fn ranks(&self) -> usize {
        self.shardings[0].ranks()
    }
}

impl From<&Sharding> for Batch {
    fn from(sharding: &Sharding) -> Self {
        Self { shardings: [sharding.clone()].into(), sequential: false }
    }
}

impl From<&Documents> for Batch {
    fn from(documents: &Documents) -> Self {
        (&Sharding::whole(documents)).into()
    }
}

impl From<&Batch> for Batch {
    fn from(batch: &Batch) -> Self {
        batch.clone()
    }
}
