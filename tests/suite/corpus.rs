//! The same documents, packed in different ways.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use ringattn::reference::Results;
use ringattn::{Documents, MaskRange};
use ringattn_support::expected::from_tensors;

use crate::harness::*;

#[derive(Clone, Debug, Default)]
pub struct Document {
    /// The number of its queries, and of its keys. `side` indexes such pairs.
    pub lengths: [usize; 2],
    pub parent: Option<usize>,
    /// The length of its prefix-LM prefix.
    pub open: usize,
    /// Whether it is a noised copy of its parent.
    pub is_copy: bool,
    /// Here and in `ranges`, rows count from the document's first.
    pub bidirectional: Vec<Range<usize>>,
    /// Each range comes with the index of the document that has its keys. Either all documents of a
    /// corpus have such a list, or none has.
    pub ranges: Option<Vec<(MaskRange, usize)>>,
}

#[derive(Clone)]
pub struct Corpus {
    pub documents: Vec<Document>,
    has_own_keys: bool,
    /// The problem that has all the documents in order, and no padding.
    pub tight: Problem,
}

/// Some of a corpus's documents, in some order.
pub struct Pack {
    pub problem: Problem,
    /// For each row of queries and of keys, its row in the tight problem. Padding has none.
    sources: [Vec<Option<usize>>; 2],
}

impl Corpus {
    pub fn new(
        documents: Vec<Document>,
        has_own_keys: bool,
        heads: Heads,
        seed: u64,
    ) -> Result<Self> {
        let lengths = |side: usize| {
            Documents::from_lengths(&Vec::from_iter(documents.iter().map(|one| one.lengths[side])))
        };
        let mut tight = Problem::random(lengths(0)?, heads, seed);
        if has_own_keys {
            let offsets = Vec::from_iter(lengths(1)?.cu_seqlens().iter().map(|&at| at as usize));
            tight = tight.with_keys(&offsets, 0)?;
        }
        let mut corpus = Self { documents, has_own_keys, tight };
        corpus.tight = corpus.pack(&corpus.all(), || 0, 0)?.problem;
        Ok(corpus)
    }

    /// Unrelated documents under full attention.
    pub fn of_lengths(lengths: &[usize], heads: Heads) -> Result<Self> {
        let document = |&length| Document { lengths: [length; 2], ..Document::default() };
        Self::new(lengths.iter().map(document).collect(), false, heads, 1)
    }

    pub fn all(&self) -> Vec<usize> {
        (0..self.documents.len()).collect()
    }

    /// The document and its ancestors, oldest first.
    pub fn lineage(&self, document: usize) -> Vec<usize> {
        let ancestors = std::iter::successors(Some(document), |&at| self.documents[at].parent);
        Vec::from_iter(ancestors).into_iter().rev().collect()
    }

    /// The document's rows of queries or of keys in the tight problem.
    pub fn rows_of(&self, document: usize, side: usize) -> Range<usize> {
        let start = self.documents[..document].iter().map(|one| one.lengths[side]).sum();
        start..start + self.documents[document].lengths[side]
    }

    /// `gap` gives the rows of NaN after each document, and `tail` those past the last offset.
    pub fn pack(
        &self,
        order: &[usize],
        mut gap: impl FnMut() -> usize,
        tail: usize,
    ) -> Result<Pack> {
        let mut lay_out = |side: usize| {
            let (mut sources, mut offsets) = (Vec::new(), vec![0]);
            for &document in order {
                sources.extend(self.rows_of(document, side).map(Some).chain(vec![None; gap()]));
                offsets.push(sources.len());
            }
            sources.extend(vec![None; tail]);
            (sources, offsets)
        };
        let (queries, offsets) = lay_out(0);
        let chosen = || order.iter().map(|&document| &self.documents[document]);
        let used = |side: usize| Vec::from_iter(chosen().map(|one| one.lengths[side]));
        let place = |parent| order.iter().position(|&other| Some(other) == parent);
        let parents = chosen().map(|one| place(one.parent).map_or(-1, |place| place as i64));
        let mut documents = Documents::from_cu_seqlens(&offsets)?
            .with_parents(&Vec::from_iter(parents))?
            .with_seqused(&used(0))?
            .padded_to(queries.len())?;
        let (mut keys, mut key_offsets) = (queries.clone(), offsets.clone());
        if self.has_own_keys {
            (keys, key_offsets) = lay_out(1);
            documents = documents.with_keys(&key_offsets, keys.len())?.with_seqused_k(&used(1))?;
        }
        let documents = self.with_masks(documents, order, &key_offsets)?;

        let Operands { q, k, v, d_out, d_lse, .. } = &self.tight.operands;
        let rows = |array: &Array, sources: &[Option<usize>]| Array {
            values: pick(&array.values, array.width(), sources, f32::NAN),
            shape: [sources.len(), array.shape[1], array.shape[2]],
            ..*array
        };
        let columns = |array: &Array| Array {
            values: by_head(&array.values, q.shape[1], |head| pick(head, 1, &queries, f32::NAN)),
            shape: [q.shape[1], queries.len(), 1],
            ..*array
        };
        let operands = Operands {
            q: rows(q, &queries),
            k: rows(k, &keys),
            v: rows(v, &keys),
            d_out: d_out.as_ref().map(|d_out| rows(d_out, &queries)),
            d_lse: d_lse.as_ref().map(columns),
            ..self.tight.operands.clone()
        };
        let problem = Problem { documents, operands, config: self.tight.config.clone() };
        Ok(Pack { problem, sources: [queries, keys] })
    }

    /// `packed` has the documents in `order`, and their keys at `key_offsets`.
    fn with_masks(
        &self,
        packed: Documents,
        order: &[usize],
        key_offsets: &[usize],
    ) -> Result<Documents> {
        let starts = Vec::from_iter(packed.cu_seqlens().iter().map(|&start| start as usize));
        let chosen = || order.iter().map(|&document| &self.documents[document]).zip(&starts);
        let moved = |rows: &Range<usize>, start: usize| start + rows.start..start + rows.end;
        let copies = (0..order.len()).filter(|&place| self.documents[order[place]].is_copy);
        let bidirectional = chosen()
            .flat_map(|(one, &start)| one.bidirectional.iter().map(move |rows| moved(rows, start)));
        let packed = packed
            .with_noised_copies(&Vec::from_iter(copies))?
            .with_prefix_lm(&Vec::from_iter(chosen().map(|(one, _)| one.open)))?
            .with_bidirectional(bidirectional)?;
        if self.documents.iter().all(|one| one.ranges.is_none()) {
            return Ok(packed);
        }
        let mut ranges = Vec::new();
        for (one, &start) in chosen() {
            for (MaskRange { queries, keys, kind }, source) in one.ranges.iter().flatten() {
                let place = order.iter().position(|other| other == source).context("no parent")?;
                ranges.push(MaskRange::new(
                    moved(queries, start),
                    moved(keys, key_offsets[place]),
                    *kind,
                ));
            }
        }
        Ok(packed.with_ranges(ranges)?)
    }
}

impl Pack {
    /// Rearranges the tight problem's results as this pack's, with 0 or -inf in the padding.
    pub fn rows_of(&self, tight: &Results) -> Results {
        let ([queries, keys], Operands { q, k, v, .. }) = (&self.sources, &self.problem.operands);
        let (heads, none) = (q.shape[1], f64::NEG_INFINITY);
        let gradient = |values: &[f64], like: &Array, sources| match self.problem.operands.d_out {
            Some(_) => pick(values, like.width(), sources, 0.0),
            None => Vec::new(),
        };
        from_tensors([
            pick(&tight.out, heads * v.shape[2], queries, 0.0),
            by_head(&tight.lse, heads, |head| pick(head, 1, queries, none)),
            gradient(&tight.d_q, q, queries),
            gradient(&tight.d_k, k, keys),
            gradient(&tight.d_v, v, keys),
            tight.d_sinks.clone(),
            tight.max_logit.clone(),
        ])
    }

    /// Runs the pack, and holds it to what is expected of the tight problem.
    pub fn check(&self, backend: Backend, setup: Setup, tight: &Expected) -> Result<Results> {
        let (exact, plain) = (self.rows_of(&tight.exact), self.rows_of(&tight.plain));
        let results = setup.check(backend, &self.problem, &Expected { exact, plain, ..*tight })?;
        let Operands { k, v, .. } = &self.problem.operands;
        for (gradient, width) in [(&results.d_k, k.width()), (&results.d_v, v.width())] {
            let mut padding =
                gradient.chunks(width).zip(&self.sources[1]).filter(|(_, at)| at.is_none());
            ensure!(
                padding.all(|(row, _)| row.iter().all(|&value| value == 0.0)),
                "padding is not 0"
            );
        }
        Ok(results)
    }
}

fn pick<T: Copy>(values: &[T], width: usize, sources: &[Option<usize>], pad: T) -> Vec<T> {
    let row = |&source: &Option<usize>| {
        (0..width).map(move |column| source.map_or(pad, |row| values[row * width + column]))
    };
    sources.iter().flat_map(row).collect()
}

/// Changes each head of a `[heads, rows]` statistic.
fn by_head<T>(values: &[T], heads: usize, change: impl Fn(&[T]) -> Vec<T>) -> Vec<T> {
    let rows = values.len() / heads;
    (0..heads).flat_map(|head| change(&values[head * rows..][..rows])).collect()
}
