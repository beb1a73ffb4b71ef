//! The largest inputs that the crate accepts. Anything larger is an [`Error::Limit`].

use crate::{Error, Result};

/// Rows of a batch, padding included, over all ranks.
pub const MAX_TOKENS: usize = 1 << 26;
/// Documents in one sequence of a batch, empty ones included.
pub const MAX_DOCUMENTS: usize = 1 << 24;
/// Query heads.
pub const MAX_HEADS: usize = 1024;
/// Elements of one head. GPUs stop at 512.
pub const MAX_HEAD_DIM: usize = 1024;
/// Ranks in one group.
pub const MAX_RANKS: usize = 4096;
/// Samples of one sampler.
pub const MAX_SAMPLES: usize = 1 << 30;
/// Ancestors of one document.
pub const MAX_PREFIX_DEPTH: usize = 64;
/// Ranges of one sequence's mask, and the disjoint parts into which their overlaps cut them.
pub const MAX_RANGES: usize = 1 << 24;
/// Bounds the time that the union of ranges takes. It counts, for each range, the queries inside it
/// at which some range begins, ends or crosses another. A mask of aligned blocks counts one for
/// each block.
pub const MAX_RANGE_CUTS: usize = 1 << 30;
/// Bounds a GPU's work lists. It counts the tiles of 128 keys (64 or 32 for wide heads) times the
/// separate runs of queries that see each, and likewise for tiles of queries. What lies side by
/// side is one run, so only scattered completions and sparse masks come near it.
pub const MAX_MEETINGS: usize = 1 << 23;

/// Returns `value` if it is at most `limit`.
pub(crate) fn check(what: &'static str, value: impl TryInto<u128>, limit: usize) -> Result<usize> {
    let value = value.try_into().unwrap_or(u128::MAX);
    if value > limit as u128 {
        return Err(Error::Limit { what, value, limit });
    }
    Ok(value as usize)
}

pub(crate) fn check_rank_count(name: &'static str, count: usize) -> Result<()> {
    if check("ranks", count, MAX_RANKS)? == 0 {
        return Err(Error::invalid(name, 0, "at least 1"));
    }
    Ok(())
}

pub(crate) fn check_index(name: &'static str, index: usize, count: usize) -> Result<()> {
    if index >= count {
        return Err(Error::invalid(name, index, format!("below {count}")));
    }
    Ok(())
}
