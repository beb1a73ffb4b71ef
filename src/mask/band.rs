//! Bands: the one shape of which every mask is made.

use std::num::NonZero;
use std::ops::Range;

use super::region::Region;

/// The pairs of a rectangle that lie between two diagonals. No row or column of it is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Band {
    pub rows: Range<u32>,
    pub columns: Range<u32>,
    /// The least and the greatest `column - row`.
    pub diagonals: [i32; 2],
    /// If set, only equal squares of this side along the rectangle's diagonal have pairs. That keeps
    /// a document one band, however many chunks it has.
    square: Option<NonZero<u32>>,
}

impl Band {
    /// Converts a region, which must have no negative query or key.
    pub(super) fn new(region: &Region) -> Self {
        let narrow = |range: &Range<i64>| range.start as u32..range.end as u32;
        Self {
            rows: narrow(&region.queries),
            columns: narrow(&region.keys),
            diagonals: region.diagonals.map(|diagonal| diagonal as i32),
            square: None,
        }
    }

    /// Converts back to a region. The band must not repeat.
    pub(super) fn region(&self) -> Region {
        let widen = |range: &Range<u32>| range.start.into()..range.end.into();
        let diagonals = self.diagonals.map(i64::from);
        Region { queries: widen(&self.rows), keys: widen(&self.columns), diagonals }
    }

    /// `count` copies, each starting at the last one's far corner. For more than one, the band must
    /// be square.
    pub(super) fn repeated(self, count: u32) -> Self {
        if count == 1 {
            return self;
        }
        debug_assert_eq!(self.rows.len(), self.columns.len());
        let side = self.rows.len() as u32;
        let extend = |range: Range<u32>| range.start..range.start + count * side;
        let (rows, columns) = (extend(self.rows), extend(self.columns));
        // Copies of a single diagonal make a longer one.
        let square = NonZero::new(side).filter(|_| self.diagonals[0] < self.diagonals[1]);
        Self { rows, columns, square, ..self }
    }

    /// The copy that `row` is in, or all of a band that does not repeat.
    pub fn copy_at(&self, row: u32) -> Self {
        let Some(side) = self.square else { return self.clone() };
        let skipped = (row - self.rows.start) / side * side.get();
        let cut = |range: &Range<u32>| range.start + skipped..range.start + skipped + side.get();
        Self { rows: cut(&self.rows), columns: cut(&self.columns), square: None, ..*self }
    }

    pub fn transposed(&self) -> Self {
        let [low, high] = self.diagonals;
        Self {
            rows: self.columns.clone(),
            columns: self.rows.clone(),
            diagonals: [-high, -low],
            ..*self
        }
    }

    /// Where the interval of `row` would start and end without the rectangle.
    pub fn unclipped(&self, row: u32) -> Range<i32> {
        row as i32 + self.diagonals[0]..row as i32 + self.diagonals[1] + 1
    }

    /// The columns that any of `rows`, a non-empty part of the band's, meets.
    pub fn reach(&self, rows: Range<u32>) -> Range<u32> {
        let [first, last] = [rows.start, rows.end - 1];
        let start = self.unclipped(first).start.max(self.copy_at(first).columns.start as i32);
        let end = self.unclipped(last).end.min(self.copy_at(last).columns.end as i32);
        start as u32..end as u32
    }

    /// Whether every row meets all columns.
    pub fn is_rectangle(&self) -> bool {
        let meets_all = |row: u32| self.reach(row..row + 1) == self.columns;
        meets_all(self.rows.start) && meets_all(self.rows.end - 1)
    }

    pub(super) fn pairs(&self) -> u64 {
        self.pairs_before(self.rows.end)
    }

    /// The number of pairs in the rows before `row`.
    pub(super) fn pairs_before(&self, row: u32) -> u64 {
        let count = row.clamp(self.rows.start, self.rows.end) - self.rows.start;
        if let Some(side) = self.square {
            let copy = self.copy_at(self.rows.start);
            let whole = u64::from(count / side) * copy.pairs();
            return whole + copy.pairs_before(self.rows.start + count % side);
        }
        let count = i64::from(count);
        let first = self.unclipped(self.rows.start);
        // Each side of the rectangle cuts a triangle, or part of one, off a parallelogram.
        let triangle = |side: i64| side.max(0) * (side + 1) / 2;
        let left = i64::from(self.columns.start) - i64::from(first.start);
        let right = i64::from(first.end) - i64::from(self.columns.end);
        let cut_left = triangle(left) - triangle(left - count);
        let cut_right = triangle(right + count - 1) - triangle(right - 1);
        (count * first.len() as i64 - cut_left - cut_right) as u64
    }
}
