//! Position ids, from documents and back.

use std::ops::Range;

use crate::documents::wide;
use crate::limits::{self, MAX_TOKENS};
use crate::{Documents, Error, Result, Sharding};

impl Documents {
    /// A document starts at each position 0, and counts up by one from there.
    ///
    /// Padding on the left may hold 1 or a negative number, as collators fill it. It stays in place,
    /// as a first document without tokens. Where it holds 0, each of its rows is a document of one
    /// token. For a batch of such rows, see [`PaddingMask::from_position_ids`].
    ///
    /// [`PaddingMask::from_position_ids`]: super::PaddingMask::from_position_ids
    pub fn from_position_ids<I: Copy + TryInto<i128>>(position_ids: &[I]) -> Result<Self> {
        limits::check("tokens", position_ids.len(), MAX_TOKENS)?;
        let mut offsets = document_starts(position_ids, 0..position_ids.len())?;
        offsets.push(position_ids.len());
        if offsets[0] == 0 {
            return Self::from_cu_seqlens(&offsets);
        }
        let lengths = offsets.array_windows().map(|[start, end]| end - start);
        let used = Vec::from_iter([0].into_iter().chain(lengths));
        Self::from_cu_seqlens(&[&[0], &*offsets].concat())?.with_seqused(&used)
    }

    /// Each row's position in its document, counted on from its parent's. Padding gets 0.
    pub fn position_ids(&self) -> Vec<u32> {
        let mut positions = Vec::with_capacity(self.rows());
        for document in 0..self.count() {
            positions.resize(self.query_rows_of(document).start as usize, 0);
            positions.extend((self.first_position(document)..).take(self.queries(document).len()));
        }
        positions.resize(self.rows(), 0);
        positions
    }
}

impl Sharding {
    /// The [position ids](Documents::position_ids) of `rank`'s rows, as rotary embeddings need them.
    pub fn position_ids(&self, rank: usize) -> Result<Vec<u32>> {
        self.shard(rank, &self.documents().position_ids(), 0)
    }
}

/// The entries of one `sequence` at which documents start. Those before the first are padding.
pub(super) fn document_starts<I: Copy + TryInto<i128>>(
    position_ids: &[I],
    sequence: Range<usize>,
) -> Result<Vec<usize>> {
    let mut starts = Vec::new();
    for entry in sequence {
        let position = wide(position_ids[entry]);
        let expected = match starts.last().map(|start| (entry - start) as i128) {
            _ if position == 0 => {
                starts.push(entry);
                continue;
            }
            Some(next) if position != next => format!("0 or {next}"),
            None if position > 1 => "0, or in padding 1 or a negative number".into(),
            _ => continue,
        };
        return Err(Error::entry("position_ids", entry, position, expected));
    }
    Ok(starts)
}
