//! How a problem is cut into work.
//!
//! A thread takes one *panel* of queries for one KV head; its rows are those queries times the
//! group's heads. It loads the keys that the panel sees one *chunk* at a time, and multiplies in
//! *patches*: a few of the rows with just the keys of the chunk that they see. No size depends on
//! the number of threads, so neither does any sum.

use std::ops::Range;

use super::matrix::LINE;
use crate::DType;
use crate::device::kernels::{KeyBlock, Operands, Problem};
use crate::device::raw::Raw;
use crate::plan::span::Span;

/// Enough rows to repay loading and transposing a chunk.
const PANEL_ROWS: usize = 1024;
/// Few enough rows to follow a causal edge closely.
const PATCH_ROWS: usize = 96;
/// Products over fewer rows cost more to start than they save.
const LEAST_PATCH_ROWS: usize = 12;
/// Keeps a chunk and a patch's scores in the second-level cache.
pub(super) const CHUNK_KEYS: usize = 256;

pub(super) struct Tiling {
    pub problem: Problem,
    /// For each block.
    panels: Vec<Vec<Panel>>,
    patch_queries: usize,
    panel_queries: usize,
}

pub(super) struct Panel {
    pub queries: Range<usize>,
    /// Those that cross the panel.
    spans: Vec<Span>,
    /// All that the panel sees, in ascending runs.
    keys: Vec<Range<usize>>,
}

#[derive(Clone, Copy)]
pub(super) struct Task<'a> {
    pub panel: &'a Panel,
    pub kv_head: usize,
    pub group: usize,
}

/// One interval of keys that one query sees.
pub(super) struct Sight {
    pub query: usize,
    pub keys: Range<usize>,
}

/// A rectangle of scores. Rows count from the panel's first, and columns from the chunk's.
pub(super) struct Patch<'a> {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// The columns, widened to whole cache lines.
    pub lines: Range<usize>,
    /// Those of the patch's queries, sorted.
    pub sights: &'a [Sight],
}

impl Tiling {
    pub fn new(problem: Problem) -> Self {
        let patch_queries = (PATCH_ROWS / problem.group).max(1);
        let panel_queries = (PANEL_ROWS / problem.group).max(1).next_multiple_of(patch_queries);
        let cut = |block| cut_into_panels(block, problem.queries, panel_queries);
        let mut panels = Vec::from_iter(problem.blocks.iter().map(cut));
        // Only the first block has to write the rows that see nothing.
        panels[1..].iter_mut().for_each(|panels| panels.retain(|panel| !panel.keys.is_empty()));
        Self { problem, panels, patch_queries, panel_queries }
    }

    /// The most rows in a panel.
    pub fn panel_rows(&self) -> usize {
        self.panel_queries.min(self.problem.queries) * self.problem.group
    }

    /// The most rows in a patch.
    pub fn patch_rows(&self) -> usize {
        self.patch_queries.min(self.problem.queries) * self.problem.group
    }

    /// The most keys in a chunk of `block`, in whole cache lines.
    pub fn chunk_keys(&self, block: usize) -> usize {
        self.problem.blocks[block].keys.min(CHUNK_KEYS).next_multiple_of(LINE)
    }

    /// A launch's work. Late queries come first, since causal masks make them the longest.
    pub fn tasks(&self, operands: &Operands) -> impl Iterator<Item = Task<'_>> + Send {
        let (kv_heads, group) = (operands.k.heads, self.problem.group);
        let panels = self.panels[operands.block].iter().rev();
        panels
            .flat_map(move |panel| (0..kv_heads).map(move |kv_head| Task { panel, kv_head, group }))
    }

    /// The patches in which `panel`, whose sights these are, meets `chunk`.
    pub fn patches<'a>(
        &'a self,
        panel: &'a Panel,
        sights: &'a [Sight],
        chunk: &'a Range<usize>,
    ) -> impl Iterator<Item = Patch<'a>> {
        self.strips(sights).filter_map(move |sights| {
            let met = sights.iter().filter_map(|sight| {
                let keys = overlap(&sight.keys, chunk);
                (!keys.is_empty()).then_some((sight.query..sight.query + 1, keys))
            });
            let (queries, keys) = met.reduce(|a, b| (hull(a.0, b.0), hull(a.1, b.1)))?;
            let row = |query| (query - panel.queries.start) * self.problem.group;
            let columns = keys.start - chunk.start..keys.end - chunk.start;
            let lines = columns.start / LINE * LINE..columns.end.next_multiple_of(LINE);
            Some(Patch { rows: row(queries.start)..row(queries.end), columns, lines, sights })
        })
    }

    /// Groups sights by patch. One also ends where its queries' keys do, as at a document's end.
    fn strips<'a>(&self, mut sights: &'a [Sight]) -> impl Iterator<Item = &'a [Sight]> {
        std::iter::from_fn(move || {
            let first = sights.first()?.query;
            let ends_between = |pair: &[Sight]| {
                let (queries, is_apart) =
                    (pair[1].query - first, pair[0].keys.end <= pair[1].keys.start);
                let has_enough = queries * self.problem.group >= LEAST_PATCH_ROWS;
                pair[0].query != pair[1].query
                    && (queries >= self.patch_queries || is_apart && has_enough)
            };
            let length =
                sights.windows(2).position(ends_between).map_or(sights.len(), |last| last + 1);
            sights.split_off(..length)
        })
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

impl Panel {
    /// The keys that the panel sees, cut at the multiples of [`CHUNK_KEYS`].
    pub fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
        self.keys.iter().flat_map(|run| {
            let cells = run.start / CHUNK_KEYS..run.end.div_ceil(CHUNK_KEYS);
            cells.map(move |cell| overlap(run, &(cell * CHUNK_KEYS..(cell + 1) * CHUNK_KEYS)))
        })
    }

    /// Sorted by query, then by key.
    pub fn sights(&self) -> Vec<Sight> {
        let mut sights = Vec::with_capacity(self.queries.len());
        for span in &self.spans {
            let queries = overlap(&widen(&span.rows), &self.queries);
            sights.extend(queries.map(|query| Sight { query, keys: seen(span, query) }));
        }
        sights.sort_by_key(|sight| (sight.query, sight.keys.start));
        sights
    }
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
}

fn cut_into_panels(block: &KeyBlock, queries: usize, size: usize) -> Vec<Panel> {
    let mut panels = Vec::from_iter((0..queries).step_by(size).map(|first| Panel {
        queries: first..queries.min(first + size),
        spans: Vec::new(),
        keys: Vec::new(),
    }));
    for span in &block.visibility.by_query {
        let rows = widen(&span.rows);
        for panel in &mut panels[rows.start / size..rows.end.div_ceil(size)] {
            let rows = overlap(&rows, &panel.queries);
            panel.keys.push(hull(seen(span, rows.start), seen(span, rows.end - 1)));
            panel.spans.push(span.clone());
        }
    }
    for Panel { keys, .. } in &mut panels {
        keys.sort_unstable_by_key(|run| run.start);
        keys.dedup_by(|next, run| {
            let touches = next.start <= run.end;
            if touches {
                run.end = run.end.max(next.end);
            }
            touches
        });
    }
    panels
}

fn seen(span: &Span, query: usize) -> Range<usize> {
    widen(&span.interval(query as u32))
}

fn widen(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

fn hull(a: Range<usize>, b: Range<usize>) -> Range<usize> {
    a.start.min(b.start)..a.end.max(b.end)
}
