//! Cuts spans into items of consecutive rows, and finds the segments of each.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::shape::{Shape, Step};
use crate::device::cuda::params::{self, EDGE_MOVES, Item, Segment, Turn};
use crate::plan::span::{Edge, Span};

/// A list's tables, while they are being made.
#[derive(Default)]
pub(super) struct Draft {
    pub items: Vec<Item>,
    pub segments: Vec<Segment>,
    pub spans: Vec<params::Span>,
    pub turns: Vec<Turn>,
}

struct Grid {
    rows: u32,
    item_rows: u32,
    /// Rows from here on need no mask, because their results are dropped.
    masked_rows: u32,
    /// A segment runs over at most this many columns that no row meets.
    gap: i32,
    lists_empty_items: bool,
}

impl Item {
    pub(super) fn segments(&self) -> Range<usize> {
        self.first_segment as usize..self.end_segment as usize
    }
}

impl Segment {
    /// The steps of queries that cover it. They lie on one grid for all items.
    pub(super) fn steps(&self, step: Step) -> Range<u32> {
        self.start as u32 / step.tokens..(self.end as u32).div_ceil(step.tokens)
    }
}

impl Draft {
    pub fn of_queries(spans: &[Span], shape: &Shape, tiles: u32, lists_empty_items: bool) -> Self {
        let (rows, gap) = (shape.queries, shape.tiling.keys as i32);
        let item_rows = tiles * shape.packing.tokens as u32;
        Self::new(spans, &Grid { rows, item_rows, masked_rows: rows, gap, lists_empty_items })
    }

    /// Keys past the end read as zeros and would enter dQ, so they are masked like any others.
    pub fn of_keys(spans: &[Span], shape: &Shape, keys: usize, step: Step) -> Self {
        let (rows, item_rows, gap) = (keys as u32, shape.tiling.keys, step.tokens as i32);
        let grid = Grid { rows, item_rows, masked_rows: u32::MAX, gap, lists_empty_items: true };
        Self::new(spans, &grid)
    }

    /// Items ascend. Within each, segments descend, as the steps within a segment do.
    fn new(spans: &[Span], grid: &Grid) -> Self {
        let item_count = grid.rows.div_ceil(grid.item_rows) as usize;
        let mut draft = Self { spans: Vec::with_capacity(spans.len()), ..Self::default() };
        let mut found = Vec::with_capacity(item_count);
        if spans.is_sorted_by(|left, right| left.rows.end <= right.rows.start) {
            draft.add_layer(spans, grid, &mut found);
        } else {
            layers(spans).iter().for_each(|layer| draft.add_layer(layer, grid, &mut found));
        }
        found.sort_by_key(|(first_row, segment)| (*first_row, Reverse(segment.end)));

        draft.items.reserve(item_count);
        let mut end = 0;
        for first_row in (0..grid.rows).step_by(grid.item_rows as usize) {
            let start = end;
            end += found[start..].iter().take_while(|(row, _)| *row == first_row).count();
            if start < end || grid.lists_empty_items {
                draft.items.push(Item {
                    first_row: first_row as i32,
                    first_segment: start as i32,
                    end_segment: end as i32,
                    pieces: 1,
                    ..Item::default()
                });
            }
        }
        draft.segments = found.iter().map(|&(_, segment)| segment).collect();
        draft
    }

    /// Adds segments to `found`, each with its item's first row, for spans that share no row.
    fn add_layer(&mut self, layer: &[Span], grid: &Grid, found: &mut Vec<(u32, Segment)>) {
        let base = self.spans.len();
        self.spans.extend(layer.iter().map(encode));
        let (mut next, mut first_row) = (0, 0);
        while let Some(upcoming) = layer.get(next) {
            if upcoming.rows.start >= first_row + grid.item_rows {
                first_row = upcoming.rows.start - upcoming.rows.start % grid.item_rows;
            }
            let end_row = first_row + grid.item_rows;
            let (segment, used) = gather(&layer[next..], first_row..end_row, grid);
            let (first_span, end_span) = ((base + next) as i32, (base + next + used) as i32);
            found.push((first_row, Segment { first_span, end_span, ..segment }));
            next += used;
            if layer[next - 1].rows.end > end_row {
                (next, first_row) = (next - 1, end_row);
            }
        }
    }
}

/// Returns the segment that the first of `spans` begins within `rows`, and how many spans it takes.
fn gather(spans: &[Span], rows: Range<u32>, grid: &Grid) -> (Segment, usize) {
    let mut segment = Segment { start: i32::MAX, unmasked_end: i32::MAX, ..Segment::default() };
    let (mut used, mut rows_met) = (0, 0);
    for span in spans.iter().take_while(|span| span.rows.start < rows.end) {
        let (first, end) = (span.rows.start.max(rows.start), span.rows.end.min(rows.end));
        // Edges never move back.
        let (lowest, highest) = (span.interval(first), span.interval(end - 1));
        let (start, stop) = (lowest.start as i32, highest.end as i32);
        if used > 0 && (start > segment.end + grid.gap || stop + grid.gap < segment.start) {
            break;
        }
        segment.start = segment.start.min(start);
        segment.end = segment.end.max(stop);
        segment.unmasked_start = segment.unmasked_start.max(highest.start as i32);
        segment.unmasked_end = segment.unmasked_end.min(lowest.end as i32);
        rows_met += end - first;
        used += 1;
    }
    if rows_met < rows.end.min(grid.masked_rows) - rows.start {
        segment.unmasked_end = 0;
    }
    (segment, used)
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

/// Deals spans into lists whose spans share no row. Each goes to the first list that has room, so
/// that the spans by which siblings see their prefix stay together, and so do their own.
fn layers(spans: &[Span]) -> Vec<Vec<Span>> {
    let mut layers: Vec<Vec<Span>> = Vec::new();
    let (mut free, mut taken_until) = (BinaryHeap::new(), BinaryHeap::new());
    for span in spans {
        while let Some(&Reverse((end, layer))) = taken_until.peek()
            && end <= span.rows.start
        {
            taken_until.pop();
            free.push(Reverse(layer));
        }
        let Reverse(layer) = free.pop().unwrap_or_else(|| {
            layers.push(Vec::new());
            Reverse(layers.len() - 1)
        });
        layers[layer].push(span.clone());
        taken_until.push(Reverse((span.rows.end, layer)));
    }
    layers
}
