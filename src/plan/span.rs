//! What a device is told about a mask: an interval for each row, run-length encoded.

use std::ops::Range;

use crate::intervals::overlap;

/// One end of a span's intervals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Edge {
    /// The column for the span's first row.
    pub column: u32,
    /// Whether the column grows by one with each row, or stays.
    pub moves: bool,
}

impl Edge {
    #[inline]
    pub fn after(self, rows: u32) -> u32 {
        self.column + if self.moves { rows } else { 0 }
    }
}

/// Consecutive rows, each of which meets one non-empty interval of columns.
///
/// Rows are queries and columns keys, or the reverse. A causal document is one span either way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub rows: Range<u32>,
    pub start: Edge,
    pub end: Edge,
}

impl Span {
    /// The columns that `row`, one of this span's, meets.
    #[inline]
    pub fn interval(&self, row: u32) -> Range<u32> {
        let later = row - self.rows.start;
        self.start.after(later)..self.end.after(later)
    }

    /// The columns that any row meets.
    #[inline]
    pub fn columns(&self) -> Range<u32> {
        self.start.column..self.end.after(self.rows.len() as u32 - 1)
    }

    /// The part of the span inside `rows`, which must overlap it.
    #[inline]
    pub fn within(&self, rows: &Range<u32>) -> Self {
        let rows = overlap(&self.rows, rows);
        let skip = |edge: Edge| Edge { column: edge.after(rows.start - self.rows.start), ..edge };
        Self { start: skip(self.start), end: skip(self.end), rows }
    }

    /// The number of (row, column) pairs.
    pub fn pairs(&self) -> u64 {
        let width = |row| self.interval(row).len() as u64;
        (width(self.rows.start) + width(self.rows.end - 1)) * self.rows.len() as u64 / 2
    }
}

/// Which of a rank's queries see which keys of one block. Both lists describe the same pairs.
///
/// Each is sorted by first row. A row may be in no span, or in several, whose intervals are then
/// disjoint.
///
/// A span's queries lie in one run of the samples, and its keys in one run of the documents.
#[derive(Clone, Debug, Default)]
pub(crate) struct Visibility {
    pub by_query: Vec<Span>,
    pub by_key: Vec<Span>,
}

/// A row's identity in the batch, for the options that depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Token {
    /// The token's index in the batch, from which the dropout mask follows.
    pub index: u32,
    /// The token's position. ALiBi's distance is the difference between a query's and a key's.
    pub position: i32,
}

/// The keys that one launch attends to.
#[derive(Clone, Debug, Default)]
pub(crate) struct KeyBlock {
    /// The number of rows, padding included. May be 0.
    pub keys: usize,
    /// Ascending, non-empty runs of rows: one for each document, so a prompt and each of its
    /// completions have their own. Rows in none are padding, where kernels read nothing, and may
    /// write only 0.
    pub documents: Vec<Range<u32>>,
    pub visibility: Visibility,
    /// With ALiBi or dropout, the identity of each row. Otherwise empty.
    pub tokens: Vec<Token>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pass {
    Forward,
    Backward,
}
