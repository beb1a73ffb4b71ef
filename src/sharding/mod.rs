//! Which rank holds which tokens.
#![forbid(unsafe_code)]

mod balanced;
mod batch;
pub(crate) mod costs;

use std::ops::Range;
use std::sync::Arc;

pub use batch::Batch;

use crate::limits::{check_index, check_rank_count};
use crate::rows::Rows;
use crate::{Config, Documents, Error, Result};

/// An assignment of a sequence's tokens to ranks. Clones are cheap.
///
/// Each rank's tensors have [`rows_per_rank`](Self::rows_per_rank) rows: its tokens in ascending
/// order, then padding. No length has to divide anything. Every rank must make the same sharding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sharding {
    documents: Documents,
    owned: Arc<[Rows]>,
    rows_per_rank: usize,
}

impl Sharding {
    /// Evens out the attention cost of all of a model's kinds of layer, and keeps documents whole
    /// where it can, so that little has to travel. The one to use unless you have a reason not to.
    pub fn balanced(documents: &Documents, layers: &[&Config], ranks: usize) -> Result<Self> {
        check_ranks(documents, ranks)?;
        if layers.is_empty() {
            return Err(Error::invalid("the list of layers", "empty", "at least one config"));
        }
        layers.iter().try_for_each(|layer| layer.check())?;
        Ok(Self::new(documents, balanced::assign(documents, layers, ranks)))
    }

    /// Rank 0 holds the first rows, rank 1 the next, and so on.
    pub fn contiguous(documents: &Documents, ranks: usize) -> Result<Self> {
        check_ranks(documents, ranks)?;
        let (share, tokens) = (documents.rows().div_ceil(ranks), documents.tokens());
        let owned = (0..ranks).map(|rank| (rank * share..tokens.min((rank + 1) * share)).into());
        Ok(Self::new(documents, owned.collect()))
    }

    /// The sequence is cut into `2 × ranks` pieces, and rank `r` holds the `r`th from each end.
    /// That balances one long causal document.
    pub fn zigzag(documents: &Documents, ranks: usize) -> Result<Self> {
        check_ranks(documents, ranks)?;
        let tokens = documents.tokens();
        // Cutting by what the first `rank` ranks hold together keeps shares within one token.
        let cuts = |rank: usize| {
            let held = tokens * rank / ranks;
            (held.div_ceil(2) as u32, (tokens - held / 2) as u32)
        };
        let owned = (0..ranks).map(|rank| {
            let (outer, inner) = (cuts(rank), cuts(rank + 1));
            Rows::from_iter([outer.0..inner.0, inner.1..outer.1])
        });
        Ok(Self::new(documents, owned.collect()))
    }

    /// The sharding that your collator made: `owners[t]` is the rank that holds token `t`.
    pub fn from_owners(documents: &Documents, owners: &[usize], ranks: usize) -> Result<Self> {
        check_ranks(documents, ranks)?;
        if owners.len() != documents.tokens() {
            let expected = format!("{}, the number of tokens", documents.tokens());
            return Err(Error::invalid("the length of owners", owners.len(), expected));
        }
        let mut owned = vec![Rows::default(); ranks];
        for (token, &owner) in owners.iter().enumerate() {
            let wrong = || Error::entry("owners", token, owner as i128, format!("below {ranks}"));
            owned.get_mut(owner).ok_or_else(wrong)?.push(token as u32..token as u32 + 1);
        }
        Ok(Self::new(documents, owned))
    }

    /// Everything on one rank.
    pub(crate) fn whole(documents: &Documents) -> Self {
        Self::new(documents, vec![(0..documents.tokens()).into()])
    }

    fn new(documents: &Documents, owned: Vec<Rows>) -> Self {
        let even_share = documents.rows().div_ceil(owned.len());
        let rows_per_rank = owned.iter().map(Rows::len).fold(even_share, usize::max);
        Self { documents: documents.clone(), owned: owned.into(), rows_per_rank }
    }

    /// The documents that were sharded.
    pub fn documents(&self) -> &Documents {
        &self.documents
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.owned.len()
    }

    /// The number of rows in each rank's tensors, padding included.
    pub fn rows_per_rank(&self) -> usize {
        self.rows_per_rank
    }

    /// The tokens that `rank` holds, in ascending runs.
    pub fn tokens_of(&self, rank: usize) -> Result<Vec<Range<usize>>> {
        let runs = self.owned_by(rank)?.runs().iter();
        Ok(runs.map(|run| run.start as usize..run.end as usize).collect())
    }

    /// Picks `rank`'s rows from `values`, and fills up with `pad`.
    ///
    /// `values` holds the same number of elements, often one, for each row of the documents.
    pub fn shard<T: Clone>(&self, rank: usize, values: &[T], pad: T) -> Result<Vec<T>> {
        let width = row_width("the length of values", values.len(), self.documents.rows())?;
        let mut shard = Vec::with_capacity(self.rows_per_rank * width);
        for run in self.tokens_of(rank)? {
            shard.extend_from_slice(&values[run.start * width..run.end * width]);
        }
        shard.resize(self.rows_per_rank * width, pad);
        Ok(shard)
    }

    /// The inverse of [`shard`](Self::shard): puts all ranks' rows back in document order.
    pub fn unshard<T: Clone>(&self, shards: &[impl AsRef<[T]>], pad: T) -> Result<Vec<T>> {
        if shards.len() != self.ranks() {
            return Err(Error::invalid("the number of shards", shards.len(), self.ranks()));
        }
        let length = shards[0].as_ref().len();
        let width = row_width("the length of a shard", length, self.rows_per_rank)?;
        let mut values = vec![pad; self.documents.rows() * width];
        for (shard, owned) in shards.iter().map(AsRef::as_ref).zip(self.owned.iter()) {
            if shard.len() != length {
                return Err(Error::invalid("the length of a shard", shard.len(), length));
            }
            for (run, local) in owned.located_runs() {
                let length = run.len() * width;
                values[run.start as usize * width..][..length]
                    .clone_from_slice(&shard[local as usize * width..][..length]);
            }
        }
        Ok(values)
    }

    pub(crate) fn owned(&self) -> &[Rows] {
        &self.owned
    }

    pub(crate) fn owned_by(&self, rank: usize) -> Result<&Rows> {
        check_index("rank", rank, self.ranks())?;
        Ok(&self.owned[rank])
    }
}

fn check_ranks(documents: &Documents, ranks: usize) -> Result<()> {
    check_rank_count("ranks", ranks)?;
    if ranks > 1 && documents.has_separate_keys() {
        let what = format!("separate key offsets (cu_seqlens_k) on {ranks} ranks; use one rank");
        return Err(Error::Unsupported(what));
    }
    Ok(())
}

pub(crate) fn row_width(name: &'static str, length: usize, rows: usize) -> Result<usize> {
    let width = length.checked_div(rows).unwrap_or(0);
    if width * rows != length || (width == 0 && rows > 0) {
        return Err(Error::invalid(name, length, format!("a multiple of the {rows} rows")));
    }
    Ok(width)
}
