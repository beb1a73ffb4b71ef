//! Joins the rectangles that lie side by side.
//!
//! Under a window each completion sees its prompt from a key of its own, and under a block-causal
//! mask each block of queries sees up to a key of its own. Each therefore has its own span, and
//! without this, every item of keys would list them all.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use super::run_at;
use super::segments::{Cuts, share_no_row};
use crate::plan::span::{Edge, Span};

/// The same pairs, sorted by first row, in at most a few times as many spans.
pub(super) fn joined<'a>(spans: &'a [Span], cuts: &Cuts) -> Cow<'a, [Span]> {
    if share_no_row(spans) {
        return spans.into();
    }
    let (mut sweep, mut events) = (Sweep::new(cuts), Vec::new());
    for span in spans {
        // Rows that begin within an item may go on from a span that moves, and are best walked with it.
        let first = next_item(span.rows.start, cuts);
        if span.start.moves || span.end.moves || first >= span.rows.end {
            sweep.spans.push(span.clone());
            continue;
        }
        sweep.push(span.rows.start..first, &span.columns());
        events.extend([(first, true, span.columns()), (span.rows.end, false, span.columns())]);
    }
    events.sort_unstable_by_key(|&(row, begins, _)| (row, begins));
    for (row, begins, columns) in events {
        if begins { sweep.add(row, columns) } else { sweep.remove(row, columns) }
    }
    sweep.spans.sort_unstable_by_key(|span| (span.rows.start, span.start.column));
    sweep.spans.into()
}

/// The first row from `row` on that begins an item, or would if its run went on.
fn next_item(row: u32, cuts: &Cuts) -> u32 {
    let start = cuts.row_runs[run_at(cuts.row_runs, row)].start;
    start + (row - start).next_multiple_of(cuts.rows)
}

/// Goes down the rows, and keeps the widest intervals that the current one meets.
struct Sweep<'a> {
    column_runs: &'a [Range<u32>],
    /// By first column: the end of an interval, and the row since which it has been as it is.
    open: BTreeMap<u32, (u32, u32)>,
    spans: Vec<Span>,
}

impl<'a> Sweep<'a> {
    fn new(cuts: &Cuts<'a>) -> Self {
        Self { column_runs: cuts.column_runs, open: BTreeMap::new(), spans: Vec::new() }
    }

    fn add(&mut self, row: u32, Range { mut start, mut end }: Range<u32>) {
        let run = &self.column_runs[run_at(self.column_runs, start)];
        if let Some((&left, &(left_end, _))) = self.open.range(run.start..start).next_back()
            && left_end == start
        {
            start = self.close(row, left).start;
        }
        if end < run.end && self.open.contains_key(&end) {
            end = self.close(row, end).end;
        }
        self.open.insert(start, (end, row));
    }

    fn remove(&mut self, row: u32, columns: Range<u32>) {
        let around = self.open.range(..=columns.start).next_back().map(|(&start, _)| start);
        let around = self.close(row, around.expect("they were added"));
        for rest in [around.start..columns.start, columns.end..around.end] {
            if !rest.is_empty() {
                self.open.insert(rest.start, (rest.end, row));
            }
        }
    }

    /// Ends the interval that begins at `start`, and returns it.
    fn close(&mut self, row: u32, start: u32) -> Range<u32> {
        let (end, since) = self.open.remove(&start).expect("it is open");
        self.push(since..row, &(start..end));
        start..end
    }

    fn push(&mut self, rows: Range<u32>, columns: &Range<u32>) {
        let [start, end] = [columns.start, columns.end].map(|column| Edge { column, moves: false });
        self.spans.extend((!rows.is_empty()).then_some(Span { rows, start, end }));
    }
}
