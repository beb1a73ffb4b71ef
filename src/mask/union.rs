//! The union of regions that may overlap, as disjoint bands that are as wide as can be.
//!
//! A sweep goes down the queries, and keeps the lines along which the number of regions over a key
//! changes. Where one region ends and the next begins, their lines cancel. The sweep stops only at
//! the queries where a line begins, ends or crosses another, so a mask of aligned blocks takes one
//! stop for each block.

use std::ops::Range;

use super::Band;
use super::region::{ALL, FAR, Region};
use crate::Result;
use crate::limits;

/// The key `offset` for all queries or, if it `moves`, the key `offset + query`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Line {
    offset: i32,
    moves: bool,
}

impl Line {
    fn at(self, query: i32) -> i32 {
        self.offset + if self.moves { query } else { 0 }
    }
}

/// How many more regions cover the keys from `line` on than the key before.
#[derive(Clone, Copy)]
struct Change {
    line: Line,
    regions: i32,
}

/// An interval of the union, and the query since which it has lain between these lines.
#[derive(Clone, Copy)]
struct Interval {
    lines: [Line; 2],
    since: i32,
}

pub(super) struct Union {
    bands: Vec<Band>,
    most_bands: usize,
    /// The lines that all stops so far have looked at. A region has two.
    lines_seen: usize,
    most_cuts: usize,
}

impl Union {
    pub fn new(most_bands: usize, most_cuts: usize) -> Self {
        Self { bands: Vec::new(), most_bands, lines_seen: 0, most_cuts }
    }

    pub fn into_bands(self) -> Vec<Band> {
        self.bands
    }

    /// Appends the bands of the union of `regions`, and returns their indices.
    pub fn append(&mut self, regions: impl Iterator<Item = Region>) -> Result<Range<usize>> {
        let mut events = Vec::from_iter(regions.flat_map(events_of));
        events.sort_unstable_by_key(|&(query, _)| query);
        let (first, mut events) = (self.bands.len(), events.into_iter().peekable());
        let (mut changes, mut open, mut crossing) = (Vec::new(), Vec::new(), None);
        while let Some(query) = events.peek().map(|event| event.0).into_iter().chain(crossing).min()
        {
            while let Some((_, change)) = events.next_if(|event| event.0 == query) {
                changes.push(change);
            }
            put_in_order(&mut changes, query);
            open = self.carry_over(open, intervals(&changes, query), query);
            crossing = next_crossing(&changes, query);

            self.lines_seen += changes.len();
            limits::check("cuts of one range by another", self.lines_seen / 2, self.most_cuts)?;
            limits::check("disjoint parts of ranges", self.bands.len(), self.most_bands)?;
        }
        Ok(first..self.bands.len())
    }

    /// The intervals that are open at `query`. Those of the `old` that are not among them end there.
    fn carry_over(
        &mut self,
        old: Vec<Interval>,
        new: impl Iterator<Item = [Line; 2]>,
        query: i32,
    ) -> Vec<Interval> {
        let (mut open, mut old) = (Vec::with_capacity(old.len()), old.into_iter().peekable());
        for lines in new {
            let is_passed =
                |old: &Interval| old.lines != lines && old.lines[0].at(query) <= lines[0].at(query);
            while let Some(passed) = old.next_if(is_passed) {
                self.close(passed, query);
            }
            let same = old.next_if(|old| old.lines == lines);
            open.push(same.unwrap_or(Interval { lines, since: query }));
        }
        old.for_each(|passed| self.close(passed, query));
        open
    }

    fn close(&mut self, Interval { lines: [start, end], since }: Interval, query: i32) {
        let (mut keys, mut diagonals) = (ALL, [-FAR, FAR]);
        *(if start.moves { &mut diagonals[0] } else { &mut keys.start }) = start.offset.into();
        match end.moves {
            true => diagonals[1] = i64::from(end.offset) - 1,
            false => keys.end = end.offset.into(),
        }
        let region = Region::new(since.into()..query.into(), keys, diagonals);
        self.bands.extend(region.as_ref().map(Band::new));
    }
}

/// The queries at which each of the region's lines begins and ends. Its left side runs down and then
/// along a diagonal, and its right side the other way round.
fn events_of(region: Region) -> impl Iterator<Item = (i32, Change)> {
    let Region { queries, keys, diagonals: [low, high] } = region;
    // A side's corner lies on both of its lines. If it is all that the side has of one line, the
    // other line alone describes the side.
    let left_corner = Some(keys.start - low).filter(|&at| at + 1 < queries.end);
    let (left_corner, right_corner) = (left_corner.unwrap_or(queries.end), keys.end - 1 - high);
    let right_corner = if right_corner > queries.start { right_corner + 1 } else { queries.start };
    let lines = [
        (queries.start..left_corner, keys.start, false, 1),
        (left_corner..queries.end, low, true, 1),
        (queries.start..right_corner, high + 1, true, -1),
        (right_corner..queries.end, keys.end, false, -1),
    ];
    let lines = lines.into_iter().filter(|(queries, ..)| !queries.is_empty());
    lines.flat_map(|(queries, offset, moves, regions)| {
        let line = Line { offset: offset as i32, moves };
        [(queries.start, regions), (queries.end, -regions)]
            .map(|(query, regions)| (query as i32, Change { line, regions }))
    })
}

/// Sorts by key, and leaves one change for each line, or none where they cancel.
fn put_in_order(changes: &mut Vec<Change>, query: i32) {
    changes.sort_by_key(|change| (change.line.at(query), change.line.moves));
    changes.dedup_by(|later, first| {
        let is_same = later.line == first.line;
        first.regions += if is_same { later.regions } else { 0 };
        is_same
    });
    changes.retain(|change| change.regions != 0);
}

/// The start and the end of each interval of keys that `query` sees.
fn intervals(changes: &[Change], query: i32) -> impl Iterator<Item = [Line; 2]> {
    let (mut regions, mut start) = (0, None);
    let by_key = changes.chunk_by(move |left, right| left.line.at(query) == right.line.at(query));
    by_key.filter_map(move |at_key| {
        let rise: i32 = at_key.iter().map(|change| change.regions).sum();
        let line = at_key.iter().find(|change| change.regions.signum() == rise.signum())?.line;
        regions += rise;
        if regions > 0 {
            start.get_or_insert(line);
            return None;
        }
        Some([start.take()?, line])
    })
}

/// The next query at which a line that moves reaches or leaves one that does not.
fn next_crossing(changes: &[Change], query: i32) -> Option<i32> {
    let after = changes.array_windows().filter_map(|[left, right]| {
        let [left, right] = [left.line, right.line];
        let gap = right.at(query) - left.at(query);
        if gap == 0 { Some(1) } else { (left.moves && !right.moves).then_some(gap) }
    });
    Some(query + after.min()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    fn bands_of(
        regions: impl Iterator<Item = Option<Region>>,
        limits: [usize; 2],
    ) -> Result<usize> {
        Ok(Union::new(limits[0], limits[1]).append(regions.flatten())?.len())
    }

    #[test]
    fn blocks_that_touch_become_one_band_in_one_step() {
        let block = |at: i64| at * 8..at * 8 + 8;
        let grid = (0..900).map(|at| Region::rectangle(block(at / 30), block(at % 30)));
        assert_eq!(bands_of(grid, [1, 30]), Ok(1));
        let by_keys = (0..500).map(|at| Region::rectangle(at * 8..4000, block(at)));
        assert_eq!(bands_of(by_keys, [500, 500]), Ok(500));
    }

    #[test]
    fn ranges_that_cut_each_other_too_often_are_refused() {
        let lattice = || {
            let strip = |at: i64| 2 * at..2 * at + 1;
            (0..100).flat_map(move |at| {
                [Region::rectangle(strip(at), 0..200), Region::rectangle(0..200, strip(at))]
            })
        };
        assert_eq!(bands_of(lattice(), [30_000; 2]), Ok(100 + 100 * 100));
        assert!(matches!(bands_of(lattice(), [999, 30_000]), Err(Error::Limit { limit: 999, .. })));
        assert!(matches!(bands_of(lattice(), [30_000, 999]), Err(Error::Limit { limit: 999, .. })));
    }
}
