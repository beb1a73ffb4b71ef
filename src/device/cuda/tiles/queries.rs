//! The list of a kernel that owns queries: the forward kernel, or the split backward pass's dQ.

use std::cmp::Reverse;

use bytemuck::Zeroable;

use super::samples::Samples;
use super::segments::{Cuts, Draft, Item};
use super::shape::Shape;
use super::{List, Tables, are_short};
use crate::device::cuda::params::{Instance, QueryItem, Section};
use crate::device::kernels::KeyBlock;
use crate::rows::Rows;

/// An item goes to the front if it exceeds this fraction of a multiprocessor's work.
const URGENT_FRACTION: u64 = 32;

pub(super) struct QueryList {
    draft: Draft,
    sections: [Section; 2],
    is_of_short_items: bool,
}

impl QueryList {
    pub fn new(
        block: &KeyBlock,
        samples: &Samples,
        shape: &Shape,
        sizes: Instance,
        lists_empty_items: bool,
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
        draft.items.retain(|item| lists_empty_items || !item.segments.is_empty());
        // Steps count from the document's start. A row then sums the same keys together, and gets
        // the same bits, whichever rows share its item and wherever its document lies.
        for segment in &mut draft.segments {
            let start = &mut segment.columns.start;
            *start -= (*start - block.documents[segment.run].start) % keys;
        }
        let is_of_short_items = are_short(draft.items.iter().map(|item| {
            let segments = draft.segments[item.segments.clone()].iter();
            segments.map(|segment| segment.columns.len().div_ceil(keys as usize) as u64).sum()
        }));
        Self { sections: order(&mut draft, shape, block.keys), draft, is_of_short_items }
    }

    pub fn encode(self, samples: &Samples, deltas_from_out: &Rows, tables: &mut Tables) -> List {
        let Draft { items, segments, spans } = self.draft;
        let items = items.into_iter().map(|Item { run, rows, segments }| QueryItem {
            first_row: rows.start as i32,
            end_row: rows.end as i32,
            first_segment: segments.start as i32,
            end_segment: segments.end as i32,
            sums: samples.sums_at(run, rows.start),
            first_remainder: deltas_from_out
                .within(rows.clone())
                .next()
                .map_or(rows.end, |(run, _)| run.start) as i32,
            ..Zeroable::zeroed()
        });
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

/// Items that could hold up the end go first, longest first. The rest go from the last row to the
/// first, so that neighbours share their keys and the heads of a token are read together.
fn order(draft: &mut Draft, shape: &Shape, keys: usize) -> [Section; 2] {
    let Draft { items, segments, .. } = draft;
    let keys_of = |item: &Item| -> u64 {
        segments[item.segments.clone()].iter().map(|segment| segment.columns.len() as u64).sum()
    };
    let all_keys: u64 = items.iter().map(keys_of).sum();
    let threshold = all_keys * u64::from(shape.packs()) / shape.multiprocessors / URGENT_FRACTION;

    items.reverse();
    let mut urgent: Vec<_> = items.extract_if(.., |item| keys_of(item) > threshold).collect();
    urgent.sort_by_cached_key(|item| Reverse(keys_of(item)));

    // As many KV heads run together as fit the cache with the keys that are in use at one time.
    let section = |items: &[Item], keys_in_use: u64| {
        let bytes = keys_in_use * 2 * (shape.dims[0] + shape.dims[1]) as u64;
        let kv_heads = (shape.cache_bytes / bytes.max(1)).clamp(1, shape.kv_heads.into());
        Section { items: items.len() as u32, heads: kv_heads as u32 * shape.packing.parts as u32 }
    };
    let sections = [
        section(&urgent, urgent.iter().map(keys_of).sum::<u64>().min(keys as u64)),
        section(items, items.iter().map(keys_of).max().unwrap_or(0)),
    ];
    items.splice(..0, urgent);
    sections
}
