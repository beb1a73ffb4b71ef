//! How a problem is cut into work.
//!
//! A thread takes one *panel* of queries for one KV head; its rows are those queries times the
//! group's heads. It loads the keys that the panel sees one *tile* at a time, and multiplies in
//! *patches*: a few of the rows with just the keys of the tile that they see. No size depends on
//! the number of threads, so neither does any sum.
//!
//! Tiles and patches are counted from their document's start, and end with it. So a document is
//! multiplied in the same way wherever it lies, and never with another's numbers, not even by 0.

use std::ops::Range;

use super::matrix::LINE;
use crate::DType;
use crate::device::kernels::{KeyBlock, Operands, Problem};
use crate::device::raw::Raw;
use crate::intervals::{overlap, widen};
use crate::plan::span::Span;
use crate::rows::Rows;

/// Enough rows to repay loading and transposing a tile.
const PANEL_ROWS: usize = 1024;
/// Few enough rows to follow a causal edge closely.
const PATCH_ROWS: usize = 96;
/// Products over fewer rows cost more to start than they save.
const LEAST_PATCH_ROWS: usize = 12;
/// Keeps a tile and a patch's scores in the second-level cache.
const TILE_KEYS: usize = 256;

pub(super) struct Tiling {
    pub problem: Problem,
    /// One for each block of keys.
    cuts: Vec<Cut>,
    /// The queries that see keys of any block but the first.
    revisited: Rows,
    patch_queries: usize,
    panel_queries: usize,
}

/// One block's share of the work.
struct Cut {
    /// The keys of each tile, ascending.
    tiles: Vec<Range<u32>>,
    panels: Vec<Panel>,
}

/// Whole documents, or parts of long ones, with no padding between them.
#[derive(Default)]
struct Panel {
    queries: Range<usize>,
    /// The first query of each document or part of one, ascending.
    starts: Vec<u32>,
    /// The indices of the block's spans that cross the panel.
    spans: Vec<u32>,
    /// The tiles of keys that the panel sees.
    tiles: Rows,
}

/// One panel for one KV head: what a thread takes at a time.
#[derive(Clone, Copy)]
pub(super) struct Task<'a> {
    panel: &'a Panel,
    block: usize,
    pub kv_head: usize,
    pub group: usize,
}

/// One interval of keys that one query sees.
pub(super) struct Sight {
    pub query: usize,
    pub keys: Range<usize>,
    /// The tiles that hold those keys.
    tiles: Range<u32>,
}

/// A panel's work, in order.
pub(super) struct Route {
    /// Sorted by query, then by key.
    sights: Vec<Sight>,
    /// For each patch, its tile and its part of the sights. Sorted.
    patches: Vec<(u32, Range<usize>)>,
}

/// A rectangle of scores. Rows count from the panel's first, and columns from the tile's.
pub(super) struct Patch<'a> {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// The columns, widened to whole cache lines.
    pub lines: Range<usize>,
    /// The sights of the patch's queries, sorted.
    pub sights: &'a [Sight],
}

impl Tiling {
    pub fn new(problem: Problem) -> Self {
        let patch_queries = (PATCH_ROWS / problem.group).max(1);
        let panel_queries = (PANEL_ROWS / problem.group).max(1).next_multiple_of(patch_queries);
        let cut = |block| Cut::new(block, &problem.samples, panel_queries);
        let mut cuts = Vec::from_iter(problem.blocks.iter().map(cut));
        // Only the first block has to write the rows that see nothing.
        cuts[1..].iter_mut().for_each(|cut| cut.panels.retain(|panel| !panel.spans.is_empty()));
        let later = problem.blocks[1..].iter().flat_map(|block| &block.visibility.by_query);
        let revisited = Rows::union(later.map(|span| span.rows.clone()).collect());
        Self { problem, cuts, revisited, patch_queries, panel_queries }
    }

    /// The most rows in a panel.
    pub fn panel_rows(&self) -> usize {
        self.panel_queries.min(self.problem.queries) * self.problem.group
    }

    /// The most rows in a patch.
    pub fn patch_rows(&self) -> usize {
        self.patch_queries.min(self.problem.queries) * self.problem.group
    }

    /// The most keys in a tile of `block`, in whole cache lines.
    pub fn tile_keys(&self, block: usize) -> usize {
        self.problem.blocks[block].keys.min(TILE_KEYS).next_multiple_of(LINE)
    }

    pub fn tile_count(&self, block: usize) -> usize {
        self.cuts[block].tiles.len()
    }

    /// A launch's work. Late queries come first, since causal masks make them the longest.
    pub fn tasks(&self, operands: &Operands) -> impl Iterator<Item = Task<'_>> + Send {
        let (block, kv_heads, group) = (operands.block, operands.k.heads, self.problem.group);
        let panels = self.cuts[block].panels.iter().rev();
        panels.flat_map(move |panel| {
            (0..kv_heads).map(move |kv_head| Task { panel, block, kv_head, group })
        })
    }

    pub fn route(&self, task: Task<'_>) -> Route {
        let (panel, spans) = (task.panel, &self.problem.blocks[task.block].visibility.by_query);
        let mut sights = Vec::with_capacity(panel.queries.len());
        for span in panel.spans.iter().map(|&index| &spans[index as usize]) {
            let tiles_of = self.cuts[task.block].tiles_of(span);
            sights.extend(overlap(&widen(&span.rows), &panel.queries).map(|query| {
                let keys = span.interval(query as u32);
                Sight { query, keys: widen(&keys), tiles: tiles_of(keys) }
            }));
        }
        sights.sort_by_key(|sight| (sight.query, sight.keys.start));

        let mut patches = Vec::new();
        let mut first = 0;
        while first < sights.len() {
            let strip = first..first + self.strip_length(panel, &sights[first..]);
            let seen = sights[strip.clone()].iter().map(|sight| sight.tiles.clone());
            patches.extend(
                Rows::union(seen.collect()).iter().map(|tile| (tile as u32, strip.clone())),
            );
            first = strip.end;
        }
        patches.sort_by_key(|&(tile, _)| tile);
        Route { sights, patches }
    }

    /// How many of `sights` form a strip: consecutive queries that share their patches. A strip
    /// ends with its document, at `patch_queries`, or where the next query's keys lie wholly after
    /// the last one's, as under a chunked mask.
    fn strip_length(&self, panel: &Panel, sights: &[Sight]) -> usize {
        let first = sights[0].query;
        let next_start =
            panel.starts.get(panel.starts.partition_point(|&start| start as usize <= first));
        let end =
            next_start.map_or(usize::MAX, |&start| start as usize).min(first + self.patch_queries);
        let ends_between = |[last, next]: &[Sight; 2]| {
            let (query, is_apart) = (next.query, last.keys.end <= next.keys.start);
            let has_enough = (query - first) * self.problem.group >= LEAST_PATCH_ROWS;
            last.query != query && (query >= end || is_apart && has_enough)
        };
        sights.array_windows().position(ends_between).map_or(sights.len(), |last| last + 1)
    }

    /// The keys of each of the task's [tiles](Task::tiles), and the patches in which it meets them.
    pub fn steps<'a>(
        &'a self,
        task: Task<'a>,
        route: &'a Route,
    ) -> impl Iterator<Item = (Range<usize>, impl Iterator<Item = Patch<'a>>)> {
        route.patches.chunk_by(|a, b| a.0 == b.0).map(move |patches| {
            let tile = widen(&self.cuts[task.block].tiles[patches[0].0 as usize]);
            let strips = patches.iter().map(|(_, strip)| &route.sights[strip.clone()]);
            (tile.clone(), strips.filter_map(move |sights| task.patch(sights, &tile)))
        })
    }

    /// Whether `query`, one of the patch's, sees no key of any other patch or block.
    pub fn sees_only(&self, patch: &Patch<'_>, query: usize) -> bool {
        let is_revisited = || self.revisited.count_below(query as u32).grows;
        matches!(patch.sights_of(query), [sight] if sight.tiles.len() == 1) && !is_revisited()
    }

    /// The scratch that carries the f32 sums of out or dQ from block to block.
    pub fn carried_bytes(&self, dim: usize) -> usize {
        let Problem { queries, kv_heads, group, ref blocks, .. } = self.problem;
        if blocks.len() == 1 { 0 } else { queries * kv_heads * group * dim * size_of::<f32>() }
    }

    /// Where the sums of `result` are carried: at the start of the scratch, if at all.
    pub fn carried(&self, operands: &Operands, result: &Raw) -> Option<Raw> {
        (self.problem.blocks.len() > 1)
            .then(|| Raw::dense(operands.scratch, DType::F32, result.shape()))
    }
}

impl Cut {
    fn new(block: &KeyBlock, samples: &[Range<u32>], panel_queries: usize) -> Self {
        let tiles = block.documents.iter().flat_map(|keys| split(keys.clone(), TILE_KEYS));
        let mut cut = Self { tiles: tiles.collect(), panels: Vec::new() };
        let mut starts = document_starts(block).into_iter().peekable();
        for sample in samples {
            let mut start = sample.start;
            while start < sample.end {
                while starts.next_if(|&next| next <= start).is_some() {}
                let end = starts.peek().map_or(sample.end, |&next| next.min(sample.end));
                split(start..end, panel_queries)
                    .for_each(|queries| cut.push(queries, panel_queries));
                start = end;
            }
        }

        let spans = &block.visibility.by_query;
        let mut first = 0;
        for (index, span) in spans.iter().enumerate() {
            let rows = widen(&span.rows);
            while cut.panels[first].queries.end <= rows.start {
                first += 1;
            }
            let crossed =
                cut.panels[first..].iter_mut().take_while(|panel| panel.queries.start < rows.end);
            crossed.for_each(|panel| panel.spans.push(index as u32));
        }
        for at in 0..cut.panels.len() {
            let Panel { queries, spans: crossing, .. } = &cut.panels[at];
            let seen = crossing.iter().map(|&index| {
                let span = &spans[index as usize];
                cut.tiles_of(span)(
                    span.within(&(queries.start as u32..queries.end as u32)).columns(),
                )
            });
            cut.panels[at].tiles = Rows::union(seen.collect());
        }
        cut
    }

    fn push(&mut self, queries: Range<u32>, most: usize) {
        let (start, queries) = (queries.start, widen(&queries));
        match self.panels.last_mut() {
            Some(last)
                if last.queries.end == queries.start
                    && queries.end - last.queries.start <= most =>
            {
                last.queries.end = queries.end;
                last.starts.push(start);
            }
            _ => self.panels.push(Panel { queries, starts: vec![start], ..Panel::default() }),
        }
    }

    /// Finds the tiles of any keys that `span` meets.
    fn tiles_of(&self, span: &Span) -> impl Fn(Range<u32>) -> Range<u32> + use<> {
        let first = self.tiles.partition_point(|tile| tile.end <= span.start.column);
        let first_key = self.tiles[first].start;
        let tile = move |key: u32| first as u32 + (key - first_key) / TILE_KEYS as u32;
        move |keys| tile(keys.start)..tile(keys.end - 1) + 1
    }
}

/// The first query to see each document, ascending. In a sample with completions these tell where
/// each completion's queries start, since no earlier query sees its keys.
fn document_starts(block: &KeyBlock) -> Vec<u32> {
    let (mut is_seen, mut starts) = (vec![false; block.documents.len()], Vec::new());
    for span in &block.visibility.by_query {
        let document = block.documents.partition_point(|keys| keys.end <= span.start.column);
        if !std::mem::replace(&mut is_seen[document], true) {
            starts.push(span.rows.start);
        }
    }
    starts
}

fn split(rows: Range<u32>, size: usize) -> impl Iterator<Item = Range<u32>> {
    rows.clone().step_by(size).map(move |start| start..rows.end.min(start + size as u32))
}

impl Task<'_> {
    /// The query and the head of one of the panel's rows.
    pub fn locate(&self, row: usize) -> (usize, usize) {
        (self.panel.queries.start + row / self.group, self.kv_head * self.group + row % self.group)
    }

    /// Each row, with its query and head.
    pub fn rows(&self) -> impl Iterator<Item = (usize, (usize, usize))> {
        (0..self.panel.queries.len() * self.group).map(|row| (row, self.locate(row)))
    }

    /// The index of each tile that the panel sees, ascending.
    pub fn tiles(&self) -> impl Iterator<Item = usize> {
        self.panel.tiles.iter()
    }

    fn patch<'a>(&self, sights: &'a [Sight], tile: &Range<usize>) -> Option<Patch<'a>> {
        let mut rest = sights;
        let by_query = std::iter::from_fn(|| {
            let own = leading(rest, rest.first()?.query);
            rest = &rest[own.len()..];
            Some(own)
        });
        let met = by_query.filter_map(|sights| {
            let met = meeting(sights, tile);
            let (first, last) = (met.first()?, met.last()?);
            Some((first.query..first.query + 1, overlap(&(first.keys.start..last.keys.end), tile)))
        });
        let (queries, keys) = met.reduce(|a, b| (hull(a.0, b.0), hull(a.1, b.1)))?;
        let row = |query| (query - self.panel.queries.start) * self.group;
        let columns = keys.start - tile.start..keys.end - tile.start;
        let lines = columns.start / LINE * LINE..columns.end.next_multiple_of(LINE);
        Some(Patch { rows: row(queries.start)..row(queries.end), columns, lines, sights })
    }
}

impl Patch<'_> {
    pub fn sights_of(&self, query: usize) -> &[Sight] {
        leading(&self.sights[self.sights.partition_point(|sight| sight.query < query)..], query)
    }
}

/// The sights of `query` with which the list begins. Most queries have one, and a few have thousands.
fn leading(sights: &[Sight], query: usize) -> &[Sight] {
    let is_own = |sight: &Sight| sight.query == query;
    let near =
        if sights.get(1).is_some_and(is_own) { sights } else { &sights[..sights.len().min(1)] };
    &near[..near.partition_point(is_own)]
}

/// Those of one query's sights that have some of `keys`.
pub(super) fn meeting<'a>(sights: &'a [Sight], keys: &Range<usize>) -> &'a [Sight] {
    let later = &sights[sights.partition_point(|sight| sight.keys.end <= keys.start)..];
    &later[..later.partition_point(|sight| sight.keys.start < keys.end)]
}

fn hull(a: Range<usize>, b: Range<usize>) -> Range<usize> {
    a.start.min(b.start)..a.end.max(b.end)
}
