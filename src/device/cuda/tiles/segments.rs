//! Cuts runs of rows into items, and finds the segments of columns that each meets.

use std::cmp::Reverse;
use std::iter::from_fn;
use std::ops::Range;

use super::run_at;
use super::tracks::Tracks;
use crate::device::cuda::params::{self, EDGE_MOVES};
use crate::intervals::overlap;
use crate::plan::span::{Edge, Span};

#[derive(Clone, Debug)]
pub(super) struct Item {
    /// An index into [`Cuts::row_runs`].
    pub run: usize,
    pub rows: Range<u32>,
    pub segments: Range<usize>,
}

#[derive(Clone, Debug)]
pub(super) struct Segment {
    /// An index into [`Cuts::column_runs`].
    pub run: usize,
    pub columns: Range<u32>,
    pub unmasked: Range<u32>,
    pub spans: Range<u32>,
}

impl Item {
    pub fn steps(&self, segments: &[Segment], width: u32) -> u64 {
        segments[self.segments.clone()].iter().map(|segment| u64::from(segment.steps(width))).sum()
    }
}

impl Segment {
    pub fn steps(&self, width: u32) -> u32 {
        (self.columns.len() as u32).div_ceil(width)
    }

    /// For a kernel that goes through `columns`, which hold the segment's own.
    pub fn encode(&self, columns: Range<u32>) -> params::Segment {
        params::Segment {
            first_span: self.spans.start as i32,
            end_span: self.spans.end as i32,
            start: columns.start as i32,
            end: columns.end as i32,
            unmasked_start: self.unmasked.start as i32,
            unmasked_end: self.unmasked.end as i32,
        }
    }
}

/// Where items and segments must end.
pub(super) struct Cuts<'a> {
    /// No item crosses the end of one of the first, and no segment of one of the second.
    pub row_runs: &'a [Range<u32>],
    pub column_runs: &'a [Range<u32>],
    /// The most in one item.
    pub rows: u32,
    /// A segment runs over at most this many columns that no row meets.
    pub gap: u32,
    /// Keys past an item's end would enter dQ, so they are masked like any others. And each query
    /// must meet one interval of them.
    pub rows_are_keys: bool,
}

/// Items ascend. Within each, a row's segments descend, as the steps within a segment do.
pub(super) struct Draft {
    pub items: Vec<Item>,
    pub segments: Vec<Segment>,
    pub spans: Vec<params::Span>,
}

impl Draft {
    pub fn new(spans: &[Span], cuts: &Cuts) -> Self {
        let items = cuts.row_runs.iter().enumerate().flat_map(|(run, rows)| {
            let firsts = rows.clone().step_by(cuts.rows as usize);
            firsts.map(move |first| Item {
                run,
                rows: first..rows.end.min(first + cuts.rows),
                segments: 0..0,
            })
        });
        let items = Vec::from_iter(items);
        let segments = Vec::with_capacity(items.len());
        let mut draft = Self { items, segments, spans: Vec::with_capacity(spans.len()) };
        if share_no_row(spans) {
            draft.add_shared(spans, cuts);
        } else {
            draft.add_in_tracks(spans, cuts);
        }
        draft
    }

    /// Gives each item its segments, from spans that share no row. Items share the spans.
    fn add_shared(&mut self, spans: &[Span], cuts: &Cuts) {
        self.spans.extend(spans.iter().map(encode));
        let (mut next, mut run) = (0, 0);
        for Item { rows, segments, .. } in &mut self.items {
            let first = self.segments.len();
            while let Some(upcoming) = spans.get(next).filter(|span| span.rows.start < rows.end) {
                if !cuts.column_runs[run].contains(&upcoming.start.column) {
                    run = run_at(cuts.column_runs, upcoming.start.column);
                }
                let segment = gather(spans[next..].iter(), next as u32, rows, run, cuts);
                next += segment.spans.len();
                self.segments.push(segment);
                if spans[next - 1].rows.end > rows.end {
                    next -= 1;
                    break;
                }
            }
            *segments = first..self.segments.len();
            self.segments[first..].sort_by_key(|segment| Reverse(segment.columns.end));
        }
    }

    /// The same for any spans. Each item gets a copy of its own, in the order of its tracks.
    fn add_in_tracks(&mut self, spans: &[Span], cuts: &Cuts) {
        let (mut upcoming, mut crossing) = (spans.iter().peekable(), Vec::<&Span>::new());
        let mut tracks = Tracks::default();
        for Item { rows, segments, .. } in &mut self.items {
            crossing.retain(|span| span.rows.end > rows.start);
            crossing.extend(from_fn(|| upcoming.next_if(|span| span.rows.start < rows.end)));
            let first = self.segments.len();
            for mut track in tracks.deal(&crossing, rows, cuts) {
                let run = run_at(cuts.column_runs, track[0].1.start.column);
                while !track.is_empty() {
                    let spans = track.iter().map(|(_, span)| span);
                    let segment = gather(spans.clone(), self.spans.len() as u32, rows, run, cuts);
                    self.spans.extend(spans.take(segment.spans.len()).map(encode));
                    track = &track[segment.spans.len()..];
                    self.segments.push(segment);
                }
            }
            *segments = first..self.segments.len();
        }
    }
}

/// `spans` are sorted by first row.
pub(super) fn share_no_row(spans: &[Span]) -> bool {
    spans.is_sorted_by(|left, right| left.rows.end <= right.rows.start)
}

/// The segment that the first of `spans`, number `first_span`, begins within `rows`.
fn gather<'a>(
    spans: impl Iterator<Item = &'a Span>,
    first_span: u32,
    rows: &Range<u32>,
    run: usize,
    cuts: &Cuts,
) -> Segment {
    let [mut start, mut end, mut unmasked_start, mut unmasked_end] = [u32::MAX, 0, 0, u32::MAX];
    let (mut used, mut rows_met) = (0, 0);
    // The row after the previous span's last, and the interval of that last one.
    let mut previous: Option<(u32, Range<u32>)> = None;
    for span in spans.take_while(|span| span.rows.start < rows.end) {
        let own = overlap(&span.rows, rows);
        // Edges never move back.
        let (lowest, highest) = (span.interval(own.start), span.interval(own.end - 1));
        if let Some((next_row, last)) = previous {
            let is_near = cuts.column_runs[run].contains(&lowest.start)
                && lowest.start <= end + cuts.gap
                && start <= highest.end + cuts.gap;
            // A column that earlier rows and this span may both meet must be met at their seam.
            let both = start.max(lowest.start)..end.min(highest.end);
            let has_both = |seam: &Range<u32>| seam.start <= both.start && both.end <= seam.end;
            let keeps_intervals =
                both.is_empty() || own.start == next_row && has_both(&last) && has_both(&lowest);
            if !is_near || (cuts.rows_are_keys && !keeps_intervals) {
                break;
            }
        }
        [start, end] = [start.min(lowest.start), end.max(highest.end)];
        [unmasked_start, unmasked_end] =
            [unmasked_start.max(highest.start), unmasked_end.min(lowest.end)];
        (used, rows_met) = (used + 1, rows_met + own.len() as u32);
        previous = Some((own.end, highest));
    }
    if rows_met < if cuts.rows_are_keys { cuts.rows } else { rows.len() as u32 } {
        unmasked_end = 0;
    }
    let (unmasked, spans) = (unmasked_start..unmasked_end, first_span..first_span + used);
    Segment { run, columns: start..end, unmasked, spans }
}

fn encode(span: &Span) -> params::Span {
    let edge = |edge: Edge| edge.column | if edge.moves { EDGE_MOVES } else { 0 };
    params::Span {
        first_row: span.rows.start as i32,
        end_row: span.rows.end as i32,
        start: edge(span.start),
        end: edge(span.end),
    }
}
