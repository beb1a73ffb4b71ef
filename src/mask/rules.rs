//! Cuts a region of positions down by one rule after another: windows, the causal rule, chunks.
//!
//! A rule looks only at the queries in which its edge crosses the region, so that many small
//! regions cost little. What it leaves to one query is one interval, or two with a gap between
//! them.

use std::ops::Range;

use super::region::{ALL, FAR, Region};
use super::{Mask, distance};
use crate::Documents;
use crate::intervals::overlap;

/// The rules as they hold for the queries of one document.
pub(super) struct Rules<'a> {
    mask: &'a Mask,
    document: usize,
    /// If the document is a noised copy, its original.
    original: Option<usize>,
    /// The causal rule hides no key before this position.
    prefix_end: i64,
    /// Ascending runs of rows inside which the causal rule hides nothing.
    bidirectional: &'a [Range<u32>],
    /// What to add to a row to get its position.
    row_shift: i64,
    /// How far past itself any query sees under the causal rule.
    lookahead: i64,
}

impl<'a> Rules<'a> {
    /// `first_query` is the position of the document's first query.
    #[inline]
    pub fn new(
        mask: &'a Mask,
        documents: &'a Documents,
        document: usize,
        first_query: i64,
    ) -> Self {
        let prefix_end =
            i64::from(documents.first_position(document) + documents.prefix_lm_length(document));
        let bidirectional = documents.bidirectional_rows(document);
        let widths = bidirectional.iter().map(|rows| rows.len() as i64);
        Self {
            mask,
            document,
            original: documents.original(document),
            prefix_end,
            bidirectional,
            row_shift: first_query - i64::from(documents.query_rows_of(document).start),
            lookahead: widths.fold(mask.block_size().max(prefix_end - first_query), i64::max) - 1,
        }
    }

    /// Gives `keep` what is visible of a region whose keys are those of `source`. Each part comes
    /// with the number of times that it [repeats](super::Band::repeated).
    pub fn apply(&self, source: usize, region: Region, keep: &mut impl FnMut(Region, u32)) {
        self.windows(region, &mut |region| {
            let next = &mut |region| self.chunks(region, keep);
            match self.original {
                Some(_) if source == self.document => self.own_block(&region, next),
                Some(original) if source == original => self.earlier_blocks(&region, next),
                _ if self.mask.causal => self.causal(&region, next),
                _ => next(region),
            }
        });
    }

    #[inline]
    fn windows(&self, region: Region, keep: &mut impl FnMut(Region)) {
        let (left, right) = (distance(self.mask.window_left), distance(self.mask.window_right));
        let global = distance(Some(self.mask.global_tokens));
        if global == 0 {
            return region.between(-left, right).into_iter().for_each(keep);
        }
        // From this query on, there is a gap between the global keys and the window.
        let apart = global + left + 1;
        let parts = [
            region.within(-FAR..global, ALL),
            region.within(global..apart, ALL).and_then(|part| part.between(-FAR, right)),
            region.within(apart..FAR, 0..global),
            region.within(apart..FAR, ALL).and_then(|part| part.between(-left, right)),
        ];
        parts.into_iter().flatten().for_each(keep);
    }

    fn causal(&self, region: &Region, keep: &mut impl FnMut(Region)) {
        let mut rest = region.between(-FAR, self.lookahead);
        while let Some(region) = rest {
            if region.diagonals[1] <= 0 {
                return keep(region);
            }
            let (next, keys_end) = self.stair(region.queries.start);
            let stair = match keys_end {
                Some(end) => region.within(-FAR..next, -FAR..end),
                None => region.within(-FAR..next, ALL).and_then(|part| part.between(-FAR, 0)),
            };
            stair.into_iter().for_each(&mut *keep);
            rest = region.within(next..FAR, ALL);
        }
    }

    /// One stair of the causal edge. Returns the end of the queries that the rule treats like
    /// `query`, and the end of the keys that they all see. If that is `None`, each query sees up to
    /// itself.
    fn stair(&self, query: i64) -> (i64, Option<i64>) {
        let (mut next, mut keys_end) = (FAR, None);
        let mut open = |positions: Range<i64>| {
            if positions.contains(&query) {
                (next, keys_end) = (next.min(positions.end), keys_end.max(Some(positions.end)));
            } else if positions.start > query {
                next = next.min(positions.start);
            }
        };
        open(-FAR..self.prefix_end);
        if self.mask.block_size() > 1 {
            open(self.block_at(query));
        }
        let position = |row: u32| i64::from(row) + self.row_shift;
        let passed = self.bidirectional.partition_point(|rows| position(rows.end) <= query);
        if let Some(rows) = self.bidirectional.get(passed) {
            open(position(rows.start)..position(rows.end));
        }
        (next, keys_end)
    }

    /// What a noised copy sees of itself.
    fn own_block(&self, region: &Region, keep: &mut impl FnMut(Region)) {
        let reach = self.mask.block_size() - 1;
        let mut rest = region.between(-reach, reach);
        while let Some(region) = rest {
            if region.diagonals == [0, 0] {
                return keep(region);
            }
            let block = self.block_at(region.queries.start);
            region.within(block.clone(), block.clone()).into_iter().for_each(&mut *keep);
            rest = region.within(block.end..FAR, ALL);
        }
    }

    /// What a noised copy sees of its original.
    fn earlier_blocks(&self, region: &Region, keep: &mut impl FnMut(Region)) {
        let mut rest = region.between(-FAR, -1);
        while let Some(region) = rest {
            if region.diagonals[1] <= -self.mask.block_size() {
                return keep(region);
            }
            let block = self.block_at(region.queries.start);
            region.within(block.clone(), -FAR..block.start).into_iter().for_each(&mut *keep);
            rest = region.within(block.end..FAR, ALL);
        }
    }

    fn block_at(&self, position: i64) -> Range<i64> {
        let start = position - position.rem_euclid(self.mask.block_size());
        start..start + self.mask.block_size()
    }

    #[inline]
    fn chunks(&self, region: Region, keep: &mut impl FnMut(Region, u32)) {
        if self.mask.chunk.is_none() {
            return keep(region, 1);
        }
        let size = distance(self.mask.chunk);
        let Some(region) = region.between(1 - size, size - 1) else { return };
        let (shared, [low, high]) = (overlap(&region.queries, &region.keys), region.diagonals);
        let mut start = shared.start / size * size;
        while start < shared.end {
            // Whole chunks can be one repeated band, but only if each fills a square, which takes
            // the main diagonal.
            let repeats = start >= shared.start && low <= 0 && 0 <= high;
            let count = if repeats { ((shared.end - start) / size).max(1) } else { 1 };
            if let Some(part) = region.within(start..start + size, start..start + size) {
                keep(part, count as u32);
            }
            start += count * size;
        }
    }
}
