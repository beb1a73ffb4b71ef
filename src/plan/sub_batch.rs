//! Sub-batches: the sequences of a batch that run together, joined into one.

use std::ops::Range;

use super::boundaries::Boundaries;
use super::holding::{Holding, Placed, Side, moved};
use super::restrict::{self, Axis};
use super::span::{KeyBlock, Token};
use crate::intervals::overlap;
use crate::mask::{Band, Bands, Numbering};
use crate::rows::Rows;
use crate::{Batch, Config, Documents, Sharding};

/// A whole packed batch, or one sequence of a sequential one.
///
/// Tokens are numbered through the whole batch, padding left out, so that dropout does not depend
/// on how a batch runs.
#[derive(Debug)]
pub(crate) struct SubBatch {
    /// By side, the rows of each rank's tensors that belong to the sub-batch.
    pub covered: [Range<usize>; 2],
    /// The mask, with queries as rows.
    bands: Bands,
    /// The sample of each query, and the document of each key.
    boundaries: [Boundaries; 2],
    /// What each rank holds. The keys are left out where they are the same as the queries.
    queries: Vec<Holding>,
    keys: Option<Vec<Holding>>,
    /// By side, each document's first token and its position. Empty unless an option needs them.
    starts: [Vec<(u32, i32)>; 2],
}

/// The queries of a rank's launches, with what each block needs to know of them.
pub(crate) struct Queries<'a> {
    pub placed: Placed<'a>,
    /// See [`Problem::samples`](crate::device::kernels::Problem::samples).
    pub samples: Vec<Range<u32>>,
    bands: Vec<&'a Band>,
}

impl SubBatch {
    pub fn split(batch: &Batch, config: &Config) -> Vec<Self> {
        let (size, strides) =
            (batch.sequences_at_once(), [batch.rows_per_rank(), batch.key_rows_per_rank()]);
        let mut offsets = [0, 0];
        let sub_batches = batch.shardings.chunks(size).enumerate().map(|(index, shardings)| {
            let covered = strides.map(|stride| index * size * stride..(index + 1) * size * stride);
            Self::new(shardings, config, covered, &mut offsets)
        });
        sub_batches.collect()
    }

    /// `offsets` count the queries and the keys of the sub-batches so far.
    fn new(
        shardings: &[Sharding],
        config: &Config,
        covered: [Range<usize>; 2],
        offsets: &mut [usize; 2],
    ) -> Self {
        let (mut bands, mut starts) = (Vec::new(), [Vec::new(), Vec::new()]);
        let (mut boundaries, first_tokens) = (<[Boundaries; 2]>::default(), *offsets);
        for documents in shardings.iter().map(Sharding::documents) {
            config.mask.bands(documents, *offsets, &mut bands);
            push_boundaries(documents, *offsets, &mut boundaries);
            if config.alibi_slopes.is_some() || config.dropout > 0.0 {
                push_starts(documents, *offsets, &mut starts);
            }
            *offsets = [offsets[0] + documents.tokens(), offsets[1] + documents.key_tokens()];
        }
        // Even if none of these sequences has separate keys, another in the batch may. The keys
        // here then have other numbers or rows than the queries.
        let is_moved = first_tokens[0] != first_tokens[1] || covered[0].len() != covered[1].len();
        let crosses = shardings.iter().any(|sharding| sharding.documents().has_separate_keys());
        let keys = (crosses || is_moved).then(|| {
            let keys = Vec::from_iter(shardings.iter().map(Sharding::keys));
            Holding::of_ranks(&keys, first_tokens[1])
        });
        let queries = Holding::of_ranks(shardings, first_tokens[0]);
        Self { covered, bands: Bands::new(bands), boundaries, queries, keys, starts }
    }

    /// What each rank holds of one side.
    pub fn holdings(&self, side: Side) -> &[Holding] {
        self.keys.as_ref().filter(|_| side == Side::Key).unwrap_or(&self.queries)
    }

    /// Whether a rank's keys may be other tokens than its queries.
    pub fn has_separate_keys(&self) -> bool {
        self.keys.is_some()
    }

    /// The keys that any of `queries` sees.
    pub fn needed_by(&self, queries: &Rows) -> Rows {
        let met = self.bands.meeting(queries);
        let mut reaches = Vec::with_capacity(met.len());
        for band in met {
            if let [run] = queries.runs() {
                reaches.push(band.reach(overlap(run, &band.rows)));
            } else if band.is_rectangle() {
                reaches.push(band.columns.clone());
            } else {
                reaches.extend(queries.within(band.rows.clone()).map(|(rows, _)| band.reach(rows)));
            }
        }
        Rows::union(reaches)
    }

    pub fn pairs(&self, queries: &Rows) -> u64 {
        let before = |row| self.bands.pairs_before(row);
        queries.runs().iter().map(|run| before(run.end) - before(run.start)).sum()
    }

    pub fn queries<'a>(&'a self, placed: Placed<'a>) -> Queries<'a> {
        let mut bands = self.bands.meeting(placed.tokens);
        // This puts the bands of completions onto one prompt side by side, so that their spans join.
        bands.sort_by_key(|band| band.columns.start);
        Queries { placed, samples: self.boundaries[0].runs(placed), bands }
    }

    pub fn block(&self, queries: &Queries<'_>, keys: Placed<'_>) -> KeyBlock {
        let documents = self.boundaries[1].runs(keys);
        let visibility = restrict::visibility(
            &queries.bands,
            Axis { placed: queries.placed, runs: &queries.samples },
            Axis { placed: keys, runs: &documents },
        );
        let tokens = self.tokens(Side::Key, keys);
        KeyBlock { keys: keys.rows.end(), documents, visibility, tokens }
    }

    /// The identity of each row, or nothing if no option depends on it.
    pub fn tokens(&self, side: Side, placed: Placed<'_>) -> Vec<Token> {
        let starts = &self.starts[side as usize];
        if starts.is_empty() {
            return Vec::new();
        }
        let mut current = 0;
        let mut identify = |index: usize| {
            let index = index as u32;
            if starts.get(current + 1).is_some_and(|&(first, _)| first <= index) {
                current = starts.partition_point(|&(first, _)| first <= index) - 1;
            }
            let (first, position) = starts[current];
            Token { index, position: position + (index - first) as i32 }
        };
        let mut tokens = vec![Token { index: 0, position: 0 }; placed.rows.end()];
        for (row, index) in placed.rows.iter().zip(placed.tokens.iter()) {
            tokens[row] = identify(index);
        }
        tokens
    }
}

/// Appends the boundaries of `documents`. A sample's id is its first query, and a document's id is
/// its first key.
fn push_boundaries(
    documents: &Documents,
    offsets: [usize; 2],
    [samples, keys]: &mut [Boundaries; 2],
) {
    samples.reserve(documents.count());
    keys.reserve(documents.count());
    let mut ids: Vec<Option<u32>> = vec![None; documents.count()];
    for document in 0..documents.count() {
        let root = documents.lineage(document).last();
        let queries = moved(documents.queries(document), offsets[0]);
        if !queries.is_empty() {
            let id = *ids[root.unwrap_or(document)].get_or_insert(queries.start);
            samples.push(queries, id);
        }
        let tokens = moved(documents.keys(document), offsets[1]);
        keys.push(tokens.clone(), tokens.start);
    }
}

fn push_starts(documents: &Documents, offsets: [usize; 2], starts: &mut [Vec<(u32, i32)>; 2]) {
    for document in 0..documents.count() {
        let queries = Numbering::queries(documents, document, offsets[0]);
        let keys = Numbering::keys(documents, document, offsets[1]);
        for (starts, numbering) in starts.iter_mut().zip([queries, keys]) {
            starts.push((numbering.first_token as u32, numbering.positions.start as i32));
        }
    }
}
