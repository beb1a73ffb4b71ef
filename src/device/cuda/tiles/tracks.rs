//! Deals the spans of one item into tracks, in each of which a row has at most one.
//!
//! A kernel goes through each track's columns once for all its rows. So spans that lie at the same columns
//! go into the same track where they can.

use std::cmp::Reverse;
use std::ops::Range;

use super::run_at;
use super::segments::Cuts;
use crate::plan::span::Span;

/// How many of the latest tracks a span may join. It bounds the time for each span.
const TRACKS_TRIED: usize = 8;

/// One value serves all items, so that its lists are allocated once.
#[derive(Default)]
pub(super) struct Tracks {
    /// The item's spans, from right to left.
    spans: Vec<Span>,
    /// Each span with its track, by track and then by row.
    dealt: Vec<(usize, Span)>,
    /// For each track, the leftmost column that a span must reach to join it.
    thresholds: Vec<u32>,
    /// For each row, the first track after those that have it.
    first_free: Vec<u32>,
}

impl Tracks {
    /// The parts of `spans` within `rows`, track by track.
    pub fn deal(
        &mut self,
        spans: &[&Span],
        rows: &Range<u32>,
        cuts: &Cuts,
    ) -> impl Iterator<Item = &[(usize, Span)]> {
        self.spans.clear();
        self.spans.extend(spans.iter().map(|span| span.within(rows)));
        self.spans.sort_unstable_by_key(|span| (Reverse(span.columns().end), span.rows.start));
        if !cuts.rows_are_keys {
            order_within_rows(&mut self.spans);
        }

        self.dealt.clear();
        self.thresholds.clear();
        self.first_free.clear();
        self.first_free.resize(rows.len(), 0);
        for span in self.spans.drain(..) {
            let [first, end] = [span.rows.start, span.rows.end].map(|row| row - rows.start);
            let first_free = &mut self.first_free[first as usize..end as usize];
            let (columns, count) = (span.columns(), self.thresholds.len());
            let earliest = match span.rows == *rows {
                true => count,
                false => first_free.iter().copied().fold(0, u32::max) as usize,
            };
            let tried = earliest.max(count.saturating_sub(TRACKS_TRIED))..count;
            let near = tried.filter(|&track| self.thresholds[track] <= columns.end);
            // The span joins the track that it would lengthen least.
            let track = near.min_by_key(|&track| self.thresholds[track]).unwrap_or(count);

            let run = &cuts.column_runs[run_at(cuts.column_runs, columns.start)];
            let threshold = columns.start.saturating_sub(cuts.gap).max(run.start + 1);
            match self.thresholds.get_mut(track) {
                Some(old) => *old = threshold.min(*old),
                None => self.thresholds.push(threshold),
            }
            first_free.fill(track as u32 + 1);
            self.dealt.push((track, span));
        }
        self.dealt.sort_unstable_by_key(|(track, span)| (*track, span.rows.start));
        self.dealt.chunk_by(|left, right| left.0 == right.0)
    }
}

/// Makes every row meet its own spans from right to left, so that a query adds up its keys in one
/// order whichever rows share its item. `spans` are sorted by their last column, which falls short
/// only where a moving end passes a span that had been to its right.
fn order_within_rows(spans: &mut Vec<Span>) {
    let may_pass = |[span, next]: &[Span; 2]| span.end.column < next.columns().end;
    if !spans.array_windows().any(may_pass) {
        return;
    }
    let (mut ordered, mut is_placed) = (Vec::with_capacity(spans.len()), vec![false; spans.len()]);
    let mut waiting = Vec::new();
    for first in 0..spans.len() {
        waiting.extend((!is_placed[first]).then_some(first));
        while let Some(&last) = waiting.last() {
            let span = &spans[last];
            let mut near =
                (first..spans.len()).take_while(|&at| spans[at].columns().end > span.end.column);
            match near.find(|&at| !is_placed[at] && is_right_of(&spans[at], span)) {
                Some(right) => waiting.push(right),
                None => {
                    is_placed[last] = true;
                    ordered.extend(waiting.pop().map(|last| spans[last].clone()));
                }
            }
        }
    }
    *spans = ordered;
}

/// Whether they share rows, and `span` has the later columns there.
fn is_right_of(span: &Span, other: &Span) -> bool {
    let row = span.rows.start.max(other.rows.start);
    row < span.rows.end.min(other.rows.end) && span.interval(row).start >= other.interval(row).end
}
