//! Turns a problem's spans into the work lists that kernels claim from.
//!
//! An item is listed once, whatever the number of heads, and nothing here takes time or space for
//! each token or each step. No tile crosses the end of a sample, and no step that of a document.
//! `cuda/params.h` describes the tables.

#![forbid(unsafe_code)]

mod convoys;
mod joins;
mod keys;
mod queries;
mod query_tail;
mod samples;
mod segments;
mod shape;
mod stretches;
#[cfg(test)]
mod tests;
mod tracks;
mod turns;

use std::ops::Range;

use bytemuck::Pod;
use keys::KeyList;
use queries::QueryList;
use samples::Samples;
pub(super) use shape::{Shape, Tiling};

use super::params::{Section, Span, Work};
use crate::Result;
use crate::device::kernels::{KeyBlock, Problem, Run, Selection};
use crate::device::raw::Raw;
use crate::limits::{self, MAX_MEETINGS};
use crate::plan::span;
use crate::rows::Rows;

/// Arrays of any type, one after another, for a single upload.
#[derive(Default)]
pub(super) struct Tables(Vec<u8>);

impl Tables {
    /// Returns the offset of the first entry.
    pub fn append<T: Pod>(&mut self, entries: impl IntoIterator<Item = T>) -> u64 {
        let (offset, entries) =
            (self.0.len().next_multiple_of(align_of::<Span>()), entries.into_iter());
        let end = offset + entries.size_hint().0 * size_of::<T>();
        if end > self.0.capacity() {
            // Doubling could leave half of the largest allocation of a plan unused.
            self.0.reserve_exact(end + end / 4 - self.0.len());
        }
        self.0.resize(offset, 0);
        entries.for_each(|entry| self.0.extend_from_slice(bytemuck::bytes_of(&entry)));
        offset as u64
    }

    fn append_rows(&mut self, rows: &Rows) -> RowList {
        let runs = rows.located_runs();
        let runs = runs.map(|(run, first_selected)| Run { first_selected, first_row: run.start });
        RowList { offset: self.append(runs), runs: rows.runs().len(), rows: rows.len() }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// A set of rows in [`Tables`].
#[derive(Clone, Copy, Debug)]
pub(super) struct RowList {
    offset: u64,
    runs: usize,
    pub rows: usize,
}

impl RowList {
    pub fn of(&self, tensor: Raw, tables: u64) -> Selection {
        Selection { tensor, runs: Some((tables + self.offset, self.runs)) }
    }
}

/// One kernel's work: offsets in [`Tables`], and the order of claims.
#[derive(Clone, Copy, Debug)]
pub(super) struct List {
    items: u64,
    segments: u64,
    spans: u64,
    sections: [Section; 2],
    /// They have two steps or fewer on average, and none many.
    pub is_of_short_items: bool,
}

impl List {
    pub fn len(&self) -> usize {
        self.sections.iter().map(|section| section.items as usize).sum()
    }

    /// What a kernel is told, but for its counter, given the address of the tables.
    pub fn at(&self, tables: u64, heads: u32) -> Work {
        Work {
            items: tables + self.items,
            segments: tables + self.segments,
            spans: tables + self.spans,
            sections: self.sections,
            heads,
            ..bytemuck::Zeroable::zeroed()
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct BlockLists {
    pub forward: List,
    /// Absent if the backward pass is fused.
    pub backward_queries: Option<List>,
    pub keys: List,
    /// No item has these keys, so their gradients are filled with zeros.
    pub unseen_keys: RowList,
}

pub(super) struct Lists {
    pub tables: Tables,
    pub blocks: Vec<BlockLists>,
    /// Units of sums for each pack.
    pub units: u32,
    /// The most items of keys that one block cuts into pieces.
    pub cut_items: usize,
    /// Block 0 is fused, and some tile meets none of its keys.
    pub has_blind_tiles: bool,
    /// The queries whose delta no step of the backward kernel can sum.
    pub deltas_from_out: RowList,
}

impl Lists {
    pub fn new(problem: &Problem, shape: &Shape) -> Result<Self> {
        let (mut samples, mut meetings) = (Samples::new(problem, shape), Meetings::default());
        let first_keys = KeyList::new(&problem.blocks[0], &samples, shape, &mut meetings)?;
        samples.place_sums(first_keys.shared_samples());
        let sums_deltas = shape.tiling.sums_deltas && problem.computes_delta;
        let summed = first_keys.lone_queries(&samples).filter(|_| sums_deltas);
        let deltas_from_out = Rows::from_iter(problem.samples.iter().cloned())
            .difference(&Rows::union(summed.collect()));

        let mut tables = Tables::default();
        let mut lists = Self {
            blocks: Vec::with_capacity(problem.blocks.len()),
            units: samples.units(),
            cut_items: 0,
            has_blind_tiles: first_keys.tiles_met().is_some_and(|met| met < samples.tiles()),
            deltas_from_out: tables.append_rows(&deltas_from_out),
            tables,
        };
        lists.push(&problem.blocks[0], first_keys, &samples, shape, &deltas_from_out);
        for (index, [previous, block]) in problem.blocks.array_windows().enumerate() {
            // Around a ring over a long document, most blocks look like the one before.
            let repeats = index > 0
                && (previous.keys, &previous.documents) == (block.keys, &block.documents)
                && previous.visibility.by_query == block.visibility.by_query;
            if repeats {
                lists.blocks.push(lists.blocks[index]);
            } else {
                let keys = KeyList::new(block, &samples, shape, &mut meetings)?;
                lists.push(block, keys, &samples, shape, &deltas_from_out);
            }
        }
        Ok(lists)
    }

    fn push(
        &mut self,
        block: &KeyBlock,
        keys: KeyList,
        samples: &Samples,
        shape: &Shape,
        deltas_from_out: &Rows,
    ) {
        let (is_first, tables) = (self.blocks.is_empty(), &mut self.tables);
        let mut list_queries = |sizes| {
            QueryList::new(block, samples, shape, sizes, is_first).encode(
                samples,
                deltas_from_out,
                tables,
            )
        };
        let forward = list_queries(shape.tiling.forward);
        let backward_queries =
            shape.tiling.backward_queries.filter(|_| !keys.is_fused()).map(list_queries);
        self.cut_items = self.cut_items.max(keys.cut_items);
        self.blocks.push(BlockLists {
            forward,
            backward_queries,
            unseen_keys: tables.append_rows(&keys.unseen),
            keys: keys.encode(samples, tables),
        });
    }
}

/// The counts towards [`MAX_MEETINGS`], over all blocks. They come before any list that they bound.
#[derive(Default)]
struct Meetings {
    of_queries: u64,
    of_keys: u64,
}

impl Meetings {
    /// `by_key` are the block's spans after they were joined, and an item has `keys` of their rows.
    fn add(&mut self, block: &KeyBlock, by_key: &[span::Span], keys: u32) -> Result<()> {
        let whole_tiles = |spans: &[span::Span], rows: u32| -> u64 {
            spans.iter().map(|span| span.rows.len() as u64 / u64::from(rows)).sum()
        };
        self.of_queries += whole_tiles(&block.visibility.by_query, 128);
        self.of_keys += whole_tiles(by_key, keys);
        for (what, count) in [
            ("meetings of a tile of keys with a run of queries", self.of_keys),
            ("meetings of a tile of queries with a run of keys", self.of_queries),
        ] {
            limits::check(what, count, MAX_MEETINGS)?;
        }
        Ok(())
    }
}

fn are_short(steps_of_items: impl ExactSizeIterator<Item = u64>) -> bool {
    let items = steps_of_items.len() as u64;
    let (all, most) =
        steps_of_items.fold((0, 0), |(all, most), steps| (all + steps, steps.max(most)));
    all <= 2 * items && most <= 16
}

/// The index of the run that holds `row`, among ascending runs.
fn run_at(runs: &[Range<u32>], row: u32) -> usize {
    runs.partition_point(|run| run.end <= row)
}
