//! The list of a kernel that owns queries: the forward kernel, or the split backward pass's dQ.

use std::cmp::Reverse;

use super::query_tail::{self, QueryPiece};
use super::samples::Samples;
use super::segments::{Cuts, Draft, Item, Segment};
use super::shape::Shape;
use super::{List, Tables, are_short};
use crate::device::cuda::params::{Instance, QueryItem, Section, Span};
use crate::device::kernels::KeyBlock;
use crate::rows::Rows;

/// An item goes to the front if it exceeds this fraction of a multiprocessor's work.
const URGENT_FRACTION: u64 = 32;

pub(super) struct QueryList {
    /// These three are claimed in this order.
    urgent: Vec<Item>,
    tail: Vec<QueryPiece>,
    others: Vec<Item>,
    segments: Vec<Segment>,
    spans: Vec<Span>,
    sections: [Section; 2],
    is_of_short_items: bool,
}

impl QueryList {
    pub fn new(
        block: &KeyBlock,
        samples: &Samples,
        shape: &Shape,
        sizes: Instance,
        is_first: bool,
    ) -> Self {
        let keys = sizes.keys as u32;
        let cuts = Cuts {
            row_runs: samples.runs,
            column_runs: &block.documents,
            rows: (sizes.tiles * shape.packing.tokens) as u32,
            gap: keys,
            rows_are_keys: false,
        };
        let mut draft = Draft::new(&block.visibility.by_query, &cuts);
        // The first block also lists the queries that see nothing.
        draft.items.retain(|item| is_first || !item.segments.is_empty());
        // Steps count from the document's start. A row then sums the same keys together, and gets
        // the same bits, whichever rows share its item and wherever its document lies.
        for segment in &mut draft.segments {
            let start = &mut segment.columns.start;
            *start -= (*start - block.documents[segment.run].start) % keys;
        }
        let Draft { mut items, mut segments, spans } = draft;
        let is_of_short_items = are_short(items.iter().map(|item| item.steps(&segments, keys)));
        let mut urgent = take_urgent(&mut items, &segments, shape);
        let tail = match is_first || !shape.cuts_query_items() {
            true => Vec::new(),
            false => query_tail::cut(&mut urgent, &items, &mut segments, shape),
        };

        // As many KV heads run together as fit the cache with the keys that are in use at one time.
        let section = |items: usize, keys_in_use: u64| {
            let bytes = keys_in_use * 2 * (shape.dims[0] + shape.dims[1]) as u64;
            let kv_heads = (shape.cache_bytes / bytes.max(1)).clamp(1, shape.kv_heads.into());
            Section { items: items as u32, heads: kv_heads as u32 * shape.packing.parts as u32 }
        };
        let keys_of = |item| keys_of(item, &segments);
        let later = tail.iter().map(|piece| &piece.item).chain(&items);
        let sections = [
            section(urgent.len(), urgent.iter().map(keys_of).sum::<u64>().min(block.keys as u64)),
            section(tail.len() + items.len(), later.map(keys_of).max().unwrap_or(0)),
        ];
        Self { urgent, tail, others: items, segments, spans, sections, is_of_short_items }
    }

    pub fn encode(self, samples: &Samples, deltas_from_out: &Rows, tables: &mut Tables) -> List {
        let Self { urgent, tail, others, segments, spans, .. } = self;
        let whole = |items: Vec<Item>| items.into_iter().map(QueryPiece::from);
        let items = whole(urgent).chain(tail).chain(whole(others)).map(
            |QueryPiece { item, piece, pieces }| {
                let Item { run, rows, segments } = item;
                let mut sums = samples.sums_at(run, rows.start);
                let remainders = deltas_from_out.within(rows.clone()).next();
                let ticket = if piece + 1 < pieces { piece + 1 } else { 0 };
                if ticket != 0 {
                    (sums.last_key_block, sums.last_whole_block) = (u16::MAX, u16::MAX);
                }
                QueryItem {
                    first_row: rows.start as i32,
                    end_row: rows.end as i32,
                    first_segment: segments.start as i32,
                    end_segment: segments.end as i32,
                    sums,
                    first_remainder: remainders.map_or(rows.end, |(run, _)| run.start) as i32,
                    after: piece,
                    ticket,
                }
            },
        );
        List {
            items: tables.append(items),
            segments: tables
                .append(segments.iter().map(|segment| segment.encode(segment.columns.clone()))),
            spans: tables.append(spans),
            sections: self.sections,
            is_of_short_items: self.is_of_short_items,
        }
    }
}

fn keys_of(item: &Item, segments: &[Segment]) -> u64 {
    segments[item.segments.clone()].iter().map(|segment| segment.columns.len() as u64).sum()
}

/// Items that could hold up the end go first, longest first. The rest go from the last row to the
/// first, so that neighbours share their keys and the heads of a token are read together.
fn take_urgent(items: &mut Vec<Item>, segments: &[Segment], shape: &Shape) -> Vec<Item> {
    let keys_of = |item: &Item| keys_of(item, segments);
    let all_keys: u64 = items.iter().map(keys_of).sum();
    let threshold = all_keys * u64::from(shape.packs()) / shape.multiprocessors / URGENT_FRACTION;

    items.reverse();
    let mut urgent: Vec<_> = items.extract_if(.., |item| keys_of(item) > threshold).collect();
    urgent.sort_by_cached_key(|item| Reverse(keys_of(item)));
    urgent
}
