//! Finds the bands that some rows meet, in time that follows the number found.

use std::ops::Range;

use super::Band;
use crate::rows::Rows;

/// Disjoint bands, indexed by row.
#[derive(Debug)]
pub(crate) struct Bands {
    /// Sorted by first row.
    bands: Vec<Band>,
    /// For each band, one more than the index of the nearest earlier band that ends later, or 0 if
    /// there is none. A search backwards skips the bands in between.
    outlasted_by: Vec<u32>,
    /// The pairs of the first `i` bands.
    pairs: Vec<u64>,
}

impl Bands {
    pub fn new(mut bands: Vec<Band>) -> Self {
        bands.sort_by_key(|band| band.rows.start);
        let mut outlasted_by = Vec::with_capacity(bands.len());
        let (mut pairs, mut furthest) = (Vec::with_capacity(bands.len() + 1), 0);
        pairs.push(0);
        for (index, band) in bands.iter().enumerate() {
            let mut left = if band.rows.end < furthest { index } else { 0 };
            while left > 0 && bands[left - 1].rows.end <= band.rows.end {
                left = outlasted_by[left - 1] as usize;
            }
            outlasted_by.push(left as u32);
            pairs.push(pairs[index] + band.pairs());
            furthest = band.rows.end.max(furthest);
        }
        Self { bands, outlasted_by, pairs }
    }

    fn begun_before(&self, row: u32) -> usize {
        self.bands.partition_point(|band| band.rows.start < row)
    }

    /// Those of `indices` whose bands end after `row`, from the last to the first.
    fn ending_after(&self, row: u32, mut indices: Range<usize>) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            loop {
                let last = indices.next_back()?;
                if self.bands[last].rows.end > row {
                    return Some(last);
                }
                indices.end = self.outlasted_by[last] as usize;
            }
        })
    }

    /// Each band that has some of `rows`, once, by first row.
    pub fn meeting(&self, rows: &Rows) -> Vec<&Band> {
        let (mut met, mut next) = (Vec::new(), 0);
        for run in rows.runs() {
            let (known, begun) = (met.len(), self.begun_before(run.end));
            met.extend(self.ending_after(run.start, next..begun).map(|at| &self.bands[at]));
            met[known..].reverse();
            next = begun;
        }
        met
    }

    /// The number of pairs in the rows before `row`.
    pub fn pairs_before(&self, row: u32) -> u64 {
        let begun = self.begun_before(row);
        let still_to_come =
            |at: usize| self.pairs[at + 1] - self.pairs[at] - self.bands[at].pairs_before(row);
        self.pairs[begun] - self.ending_after(row, 0..begun).map(still_to_come).sum::<u64>()
    }
}
