//! Sets of rows, kept as ascending runs.

use std::ops::Range;

use crate::intervals::widen;

/// A set of rows. A tensor that holds just these rows keeps them in ascending order, so the `i`th
/// is at *local* row `i`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Rows {
    /// Ascending, non-empty and never touching.
    runs: Vec<Range<u32>>,
    /// The local row at which each run starts.
    locals: Vec<u32>,
    len: u32,
}

impl Rows {
    /// The union of ranges in any order.
    pub fn union(mut ranges: Vec<Range<u32>>) -> Self {
        ranges.sort_by_key(|range| range.start);
        ranges.into_iter().collect()
    }

    /// Adds a range that starts no earlier than the last one did.
    pub fn push(&mut self, range: Range<u32>) {
        if range.is_empty() {
            return;
        }
        match self.runs.last_mut() {
            Some(last) if range.start <= last.end => {
                self.len += range.end.saturating_sub(last.end);
                last.end = last.end.max(range.end);
            }
            _ => {
                self.locals.push(self.len);
                self.len += range.end - range.start;
                self.runs.push(range);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.len as usize
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// One past the last row.
    pub fn end(&self) -> usize {
        self.runs.last().map_or(0, |run| run.end as usize)
    }

    pub fn runs(&self) -> &[Range<u32>] {
        &self.runs
    }

    /// Each run, with its first local row.
    pub fn located_runs(&self) -> impl Iterator<Item = (Range<u32>, u32)> {
        self.located_runs_from(0)
    }

    fn located_runs_from(&self, first: usize) -> impl Iterator<Item = (Range<u32>, u32)> {
        self.runs[first..].iter().cloned().zip(self.locals[first..].iter().copied())
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.runs.iter().flat_map(widen)
    }

    /// The parts of the set inside `range`, each with its first local row.
    pub fn within(&self, range: Range<u32>) -> impl Iterator<Item = (Range<u32>, u32)> {
        let first = self.runs.partition_point(|run| run.end <= range.start);
        let clipped = self.located_runs_from(first).map(move |(run, local)| {
            let start = run.start.max(range.start);
            (start..run.end.min(range.end), local + (start - run.start))
        });
        clipped.take_while(|(run, _)| !run.is_empty())
    }

    /// The member at a local row.
    pub fn nth(&self, local: u32) -> u32 {
        let run = self.locals.partition_point(|&first| first <= local) - 1;
        self.runs[run].start + (local - self.locals[run])
    }

    /// The members at these local rows.
    pub fn select(&self, locals: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let first = self.locals.partition_point(|&local| local <= locals.start).saturating_sub(1);
        let clipped = self.located_runs_from(first).map(move |(run, local)| {
            let (skipped, wanted) =
                (locals.start.saturating_sub(local), locals.end.saturating_sub(local));
            run.start + skipped..run.end.min(run.start + wanted)
        });
        clipped.take_while(|run| !run.is_empty())
    }

    /// The members at the local rows in `locals`.
    pub fn at(&self, locals: &Self) -> Self {
        locals.runs.iter().flat_map(|run| self.select(run.clone())).collect()
    }

    /// The number of members below `row`, and how that number changes as `row` grows.
    pub fn count_below(&self, row: u32) -> Count {
        let index = self.runs.partition_point(|run| run.end <= row);
        let Some(run) = self.runs.get(index) else {
            return Count { value: self.len, grows: false, steady_for: u32::MAX };
        };
        let grows = run.start <= row;
        Count {
            value: self.locals[index] + row.saturating_sub(run.start),
            grows,
            steady_for: if grows { run.end - row } else { run.start - row },
        }
    }

    pub fn with(&self, other: &Self) -> Self {
        Self::union([self.runs(), other.runs()].concat())
    }

    pub fn intersection(&self, other: &Self) -> Self {
        other.runs.iter().flat_map(|run| self.within(run.clone())).map(|(run, _)| run).collect()
    }

    pub fn difference(&self, other: &Self) -> Self {
        let mut rest = Self::default();
        for run in &self.runs {
            let mut start = run.start;
            for (taken, _) in other.within(run.clone()) {
                rest.push(start..taken.start);
                start = taken.end;
            }
            rest.push(start..run.end);
        }
        rest
    }

    /// The local rows of those members that are in `other` too.
    pub fn locate(&self, other: &Self) -> Self {
        let parts = other.runs.iter().flat_map(|run| self.within(run.clone()));
        parts.map(|(run, local)| local..local + run.len() as u32).collect()
    }
}

/// See [`Rows::count_below`].
pub(crate) struct Count {
    pub value: u32,
    /// Whether the count grows with each row, or stays.
    pub grows: bool,
    /// For how many more rows it goes on like that.
    pub steady_for: u32,
}

impl From<Range<usize>> for Rows {
    fn from(range: Range<usize>) -> Self {
        std::iter::once(range.start as u32..range.end as u32).collect()
    }
}

/// From ranges in ascending order of their starts.
impl FromIterator<Range<u32>> for Rows {
    fn from_iter<I: IntoIterator<Item = Range<u32>>>(ranges: I) -> Self {
        let mut rows = Self::default();
        ranges.into_iter().for_each(|range| rows.push(range));
        rows
    }
}
