//! Cuts spans into items of consecutive rows, and finds the segments of each.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::shape::{Shape, Step};
use crate::device::cuda::params::{self, EDGE_MOVES, Item, Segment, TILE_ROWS, Turn};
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
    /// The first row of each item, and then the number of rows.
    bounds: Vec<u32>,
    /// The rows that a kernel takes, if those that an item lacks must be masked.
    masked_rows: Option<u32>,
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
        let firsts = (0..shape.queries).step_by(shape.step(tiles).tokens as usize);
        let (bounds, gap) = (firsts.chain([shape.queries]).collect(), shape.tiling.keys as i32);
        Self::new(spans, &Grid { bounds, masked_rows: None, gap, lists_empty_items })
    }

    /// Keys past an item's end would enter dQ, so they are masked like any others.
    pub fn of_keys(spans: &[Span], shape: &Shape, bounds: Vec<u32>, step: Step) -> Self {
        let (masked_rows, gap) = (Some(shape.tiling.keys), step.tokens as i32);
        Self::new(spans, &Grid { bounds, masked_rows, gap, lists_empty_items: true })
    }

    /// Items ascend. Within each, segments descend, as the steps within a segment do.
    fn new(spans: &[Span], grid: &Grid) -> Self {
        let mut draft = Self {
            items: Vec::with_capacity(grid.bounds.len()),
            spans: Vec::with_capacity(spans.len()),
            ..Self::default()
        };
        let mut found = Vec::with_capacity(grid.bounds.len());
        if spans.is_sorted_by(|left, right| left.rows.end <= right.rows.start) {
            draft.add_layer(spans, grid, &mut found);
        } else {
            layers(spans).iter().for_each(|layer| draft.add_layer(layer, grid, &mut found));
        }
        found.sort_by_key(|(item, segment)| (*item, Reverse(segment.end)));

        let mut end = 0;
        for (index, rows) in grid.bounds.windows(2).enumerate() {
            let start = end;
            end += found[start..].iter().take_while(|(item, _)| *item == index).count();
            if start < end || grid.lists_empty_items {
                draft.items.push(Item {
                    first_row: rows[0] as i32,
                    end_row: rows[1] as i32,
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

    /// Adds segments to `found`, each with the index of its item, for spans that share no row.
    fn add_layer(&mut self, layer: &[Span], grid: &Grid, found: &mut Vec<(usize, Segment)>) {
        let base = self.spans.len();
        self.spans.extend(layer.iter().map(encode));
        let (mut next, mut item) = (0, 0);
        while let Some(upcoming) = layer.get(next) {
            if upcoming.rows.start >= grid.bounds[item + 1] {
                item = grid.bounds.partition_point(|&bound| bound <= upcoming.rows.start) - 1;
            }
            let rows = grid.bounds[item]..grid.bounds[item + 1];
            let (segment, used) = gather(&layer[next..], rows.clone(), grid);
            let (first_span, end_span) = ((base + next) as i32, (base + next + used) as i32);
            found.push((item, Segment { first_span, end_span, ..segment }));
            next += used;
            if layer[next - 1].rows.end > rows.end {
                (next, item) = (next - 1, item + 1);
            }
        }
    }
}

/// The first key of each item, and then `keys`.
///
/// An item that takes only the first few keys of a document must walk all its queries for them. It
/// ends before that document instead, if the steps saved outweigh the rows left unused.
pub(super) fn key_bounds(spans: &[Span], shape: &Shape, keys: u32) -> Vec<u32> {
    /// What starting and ending an item costs, in rows of queries.
    const ITEM_COST: u64 = TILE_ROWS as u64;
    let most = shape.tiling.keys;
    let mut bounds = Vec::with_capacity((keys / most) as usize + 2);
    let (mut first, mut next, mut rows_end) = (0, 0, 0);
    while first < keys {
        bounds.push(first);
        let full = keys.min(first + most);
        let mut fresh = None;
        while let Some(span) = spans.get(next).filter(|span| span.rows.start < full) {
            let columns = span.interval(span.rows.start);
            let continues = spans[..next].last().is_some_and(|before| {
                let shared = before.interval(before.rows.end - 1);
                shared.start < columns.end && columns.start < shared.end
            });
            if span.rows.start >= rows_end.max(first + 1) && !continues {
                fresh = Some((span.rows.start, columns.len() as u64));
            }
            (next, rows_end) = (next + 1, rows_end.max(span.rows.end));
        }
        let pays = |&(start, queries): &(u32, u64)| {
            let (used, unused) = (u64::from(start - first), u64::from(full - start));
            rows_end > full && queries * shape.group() * used > ITEM_COST * unused
        };
        first = fresh.filter(pays).map_or(full, |(start, _)| start);
    }
    bounds.push(keys);
    bounds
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
    if rows_met < grid.masked_rows.unwrap_or(rows.end - rows.start) {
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
