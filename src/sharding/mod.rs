//! Which rank holds which tokens.
#![forbid(unsafe_code)]

mod balanced;
mod batch;
pub(crate) mod costs;
mod keys;

use std::ops::Range;
use std::sync::Arc;

pub use batch::Batch;

use crate::config::check_layers;
use crate::intervals::widen;
use crate::limits::{check_index, check_rank_count};
use crate::rows::Rows;
use crate::{Config, Documents, Error, Result};

/// An assignment of a sequence's tokens to ranks. Clones are cheap.
///
/// Each rank's tensors have [`rows_per_rank`](Self::rows_per_rank) rows: its rows of the
/// documents in ascending order, then padding. No length has to divide anything. Every rank must
/// make the same sharding.
///
/// [Padding between documents](Documents::with_seqused) is dealt out with the rows around it, except
/// by [`balanced`](Self::balanced) on several ranks, which leaves it out.
///
/// Keys with [offsets of their own](Documents::with_keys) have [a sharding of their own](Self::keys).
/// [`contiguous`](Self::contiguous) and [`zigzag`](Self::zigzag) cut them as they cut the queries.
/// The others give each rank an equal share, of its own queries' documents where they can.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sharding {
    documents: Documents,
    /// Each rank's rows of the documents, with the padding that lies between them.
    held: Arc<[Rows]>,
    /// The same for keys, if they have offsets of their own.
    held_keys: Option<Arc<[Rows]>>,
    /// The rows of each rank's q, and of its k and v.
    rows_per_rank: [usize; 2],
}

/// Consecutive rows of one rank, none of which is padding.
pub(crate) struct RealRun {
    /// Where they lie in a tensor of all rows.
    pub rows: Range<u32>,
    /// Where they lie in the rank's tensors.
    pub local_rows: Range<u32>,
    pub tokens: Range<u32>,
}

impl Sharding {
    /// Evens out the attention cost of all of a model's kinds of layer, and keeps documents whole
    /// where it can, so that little has to travel. The one to use unless you have a reason not to.
    pub fn balanced(documents: &Documents, layers: &[&Config], ranks: usize) -> Result<Self> {
        check_rank_count("ranks", ranks)?;
        check_layers(layers)?;
        if ranks == 1 {
            return Ok(Self::whole(documents));
        }
        let owned = balanced::assign(documents, layers, ranks);
        let held = owned.iter().map(|tokens| documents.real_rows().at(tokens));
        Self::new(documents, held.collect()).with_keys_by(Self::keys_near_queries)
    }

    /// Rank 0 holds the first rows, rank 1 the next, and so on.
    pub fn contiguous(documents: &Documents, ranks: usize) -> Result<Self> {
        check_rank_count("ranks", ranks)?;
        let (share, end) = (documents.rows().div_ceil(ranks), documents.last_offset());
        let held = (0..ranks).map(|rank| (rank * share..end.min((rank + 1) * share)).into());
        Self::new(documents, held.collect()).with_keys_by(|_, keys| Self::contiguous(keys, ranks))
    }

    /// The sequence is cut into `2 × ranks` parts, and rank `r` holds the `r`th from each end. That
    /// balances one long causal document.
    pub fn zigzag(documents: &Documents, ranks: usize) -> Result<Self> {
        check_rank_count("ranks", ranks)?;
        let rows = documents.last_offset();
        // Cutting by what the first `rank` ranks hold together keeps shares within one row.
        let cuts = |rank: usize| {
            let held = rows * rank / ranks;
            (held.div_ceil(2) as u32, (rows - held / 2) as u32)
        };
        let held = (0..ranks).map(|rank| {
            let (outer, inner) = (cuts(rank), cuts(rank + 1));
            Rows::from_iter([outer.0..inner.0, inner.1..outer.1])
        });
        Self::new(documents, held.collect()).with_keys_by(|_, keys| Self::zigzag(keys, ranks))
    }

    /// The sharding that your collator made: `owners[row]` is the rank that holds that row. The
    /// list ends at the last offset.
    pub fn from_owners(documents: &Documents, owners: &[usize], ranks: usize) -> Result<Self> {
        check_rank_count("ranks", ranks)?;
        if owners.len() != documents.last_offset() {
            let expected = format!(
                "{}, the number of tokens and of padding rows between them",
                documents.last_offset()
            );
            return Err(Error::invalid("the length of owners", owners.len(), expected));
        }
        let mut held = vec![Rows::default(); ranks];
        for (row, &owner) in owners.iter().enumerate() {
            let wrong = || Error::entry("owners", row, owner as i128, format!("below {ranks}"));
            held.get_mut(owner).ok_or_else(wrong)?.push(row as u32..row as u32 + 1);
        }
        Self::new(documents, held).with_keys_by(Self::keys_near_queries)
    }

    /// The same sharding for documents that differ only in their masks, as those of two layers may.
    pub fn for_documents(&self, documents: &Documents) -> Result<Self> {
        if !documents.has_rows_of(&self.documents) {
            let expected = "at the offsets of the sharding's, with the same padding";
            return Err(Error::invalid("the list of documents", "of other rows", expected));
        }
        Ok(Self { documents: documents.clone(), ..self.clone() })
    }

    /// Everything on one rank.
    pub(crate) fn whole(documents: &Documents) -> Self {
        let all_keys = || [(0..documents.last_key_offset()).into()].into();
        Self {
            held_keys: documents.has_separate_keys().then(all_keys),
            rows_per_rank: [documents.rows(), documents.key_rows()],
            ..Self::new(documents, vec![(0..documents.last_offset()).into()])
        }
    }

    /// A sharding in which each rank holds the keys of its own queries' rows.
    fn new(documents: &Documents, held: Vec<Rows>) -> Self {
        let even_share = documents.rows().div_ceil(held.len());
        let rows_per_rank = [held.iter().map(Rows::len).fold(even_share, usize::max); 2];
        Self { documents: documents.clone(), held: held.into(), held_keys: None, rows_per_rank }
    }

    /// The documents that were sharded.
    pub fn documents(&self) -> &Documents {
        &self.documents
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.held.len()
    }

    /// The number of rows in each rank's tensors, padding included.
    pub fn rows_per_rank(&self) -> usize {
        self.rows_per_rank[0]
    }

    /// The rows of the documents that `rank` holds, in ascending runs. The padding that it keeps
    /// between documents is among them.
    pub fn tokens_of(&self, rank: usize) -> Result<Vec<Range<usize>>> {
        let runs = self.held_by(rank)?.runs().iter();
        Ok(runs.map(widen).collect())
    }

    /// Picks `rank`'s rows from `values`, with `pad` in every row of padding.
    ///
    /// `values` holds the same number of elements, often one, for each row of the documents.
    pub fn shard<T: Clone>(&self, rank: usize, values: &[T], pad: T) -> Result<Vec<T>> {
        let width = row_width("the length of values", values.len(), self.documents.rows())?;
        let mut shard = Vec::with_capacity(self.rows_per_rank() * width);
        for run in self.real_runs(self.held_by(rank)?) {
            shard.resize(run.local_rows.start as usize * width, pad.clone());
            shard.extend_from_slice(&values[elements(run.rows, width)]);
        }
        shard.resize(self.rows_per_rank() * width, pad);
        Ok(shard)
    }

    /// The inverse of [`shard`](Self::shard): puts all ranks' rows back in document order.
    pub fn unshard<T: Clone>(&self, shards: &[impl AsRef<[T]>], pad: T) -> Result<Vec<T>> {
        if shards.len() != self.ranks() {
            return Err(Error::invalid("the number of shards", shards.len(), self.ranks()));
        }
        let length = shards[0].as_ref().len();
        let width = row_width("the length of a shard", length, self.rows_per_rank())?;
        let mut values = vec![pad; self.documents.rows() * width];
        for (shard, held) in shards.iter().map(AsRef::as_ref).zip(self.held.iter()) {
            if shard.len() != length {
                return Err(Error::invalid("the length of a shard", shard.len(), length));
            }
            for run in self.real_runs(held) {
                values[elements(run.rows, width)]
                    .clone_from_slice(&shard[elements(run.local_rows, width)]);
            }
        }
        Ok(values)
    }

    pub(crate) fn held_by(&self, rank: usize) -> Result<&Rows> {
        check_index("rank", rank, self.ranks())?;
        Ok(&self.held[rank])
    }

    /// For each rank, the runs of its rows that are not padding.
    pub(crate) fn all_real_runs(&self) -> impl Iterator<Item = impl Iterator<Item = RealRun>> {
        self.held.iter().map(|held| self.real_runs(held))
    }

    /// Where the tokens of `rank` lie in a tensor of all rows, and in its own.
    pub(crate) fn real_rows(&self, rank: usize) -> Result<[Rows; 2]> {
        let runs = Vec::from_iter(self.real_runs(self.held_by(rank)?));
        let rows = runs.iter().map(|run| run.rows.clone()).collect();
        Ok([rows, runs.into_iter().map(|run| run.local_rows).collect()])
    }

    fn real_runs(&self, held: &Rows) -> impl Iterator<Item = RealRun> {
        held.located_runs().flat_map(|(run, first_local)| {
            self.documents.real_rows().within(run.clone()).map(move |(rows, token)| {
                let (local, count) = (first_local + (rows.start - run.start), rows.len() as u32);
                RealRun { rows, local_rows: local..local + count, tokens: token..token + count }
            })
        })
    }
}

fn elements(rows: Range<u32>, width: usize) -> Range<usize> {
    rows.start as usize * width..rows.end as usize * width
}

pub(crate) fn row_width(name: &'static str, length: usize, rows: usize) -> Result<usize> {
    let width = length.checked_div(rows).unwrap_or(0);
    if width * rows != length || (width == 0 && rows > 0) {
        return Err(Error::invalid(name, length, format!("a multiple of the {rows} rows")));
    }
    Ok(width)
}
