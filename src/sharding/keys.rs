//! The keys' side of a sharding, for documents whose keys have offsets of their own.

use std::ops::Range;

use super::Sharding;
use crate::intervals::even_share;
use crate::rows::Rows;
use crate::{Documents, Error, Result};

impl Sharding {
    /// Which rank holds which rows of k and v, to [`shard`](Self::shard) or gather them with.
    /// Unless they have [offsets of their own](Documents::with_keys), those are the rows of q.
    pub fn keys(&self) -> Self {
        let (documents, held) = match &self.held_keys {
            Some(held) => (self.documents.of_keys(), held),
            None => (self.documents.clone(), &self.held),
        };
        let rows_per_rank = [self.rows_per_rank[1]; 2];
        Self { documents, held: held.clone(), held_keys: None, rows_per_rank }
    }

    /// Cross-attention onto the documents of `keys`, which stay where that sharding has them, such
    /// as an encoder's. If these documents have [key offsets](Documents::with_keys) already, those
    /// must be the offsets of `keys`.
    pub fn with_keys(mut self, keys: &Self) -> Result<Self> {
        if keys.ranks() != self.ranks() {
            return Err(Error::invalid(
                "the number of ranks of the keys",
                keys.ranks(),
                self.ranks(),
            ));
        }
        if !self.documents.has_separate_keys() {
            self.documents = self.documents.with_keys_of(&keys.documents)?;
        } else if !self.documents.has_keys_at(&keys.documents) {
            let expected = "of documents at cu_seqlens_k, with the keys' padding";
            return Err(Error::invalid("the sharding of keys", "of other rows", expected));
        }
        let rows_per_rank = [self.rows_per_rank(), keys.rows_per_rank()];
        Ok(Self { held_keys: Some(keys.held.clone()), rows_per_rank, ..self })
    }

    /// If keys have offsets of their own, shards them as `shard` does their documents.
    pub(super) fn with_keys_by(
        self,
        shard: impl FnOnce(&Self, &Documents) -> Result<Self>,
    ) -> Result<Self> {
        if !self.documents.has_separate_keys() {
            return Ok(self);
        }
        let keys = shard(&self, &self.documents.of_keys())?;
        self.with_keys(&keys)
    }

    /// Equal shares of `keys`, so that as few as can be have to travel. A rank that holds some of a
    /// document's queries takes the same fraction of its keys, until its share is full.
    pub(super) fn keys_near_queries(&self, keys: &Documents) -> Result<Self> {
        let (tokens, ranks) = (keys.tokens(), self.ranks());
        if ranks == 1 {
            return Ok(Self::whole(keys));
        }
        let share = |rank: usize| even_share(tokens, rank, ranks).len() as u32;
        let near = self.all_real_runs().enumerate().map(|(rank, runs)| {
            let wanted = Rows::from_iter(runs.flat_map(|run| self.keys_beside(run.tokens)));
            Vec::from_iter(wanted.select(0..share(rank)))
        });
        let near = Vec::from_iter(near);
        let (spare, mut dealt) = (Rows::from(0..tokens).difference(&Rows::union(near.concat())), 0);
        let held = near.into_iter().enumerate().map(|(rank, mut own)| {
            let room = share(rank) - own.iter().map(|run| run.len() as u32).sum::<u32>();
            own.extend(spare.select(dealt..dealt + room));
            dealt += room;
            keys.real_rows().at(&Rows::union(own))
        });
        Ok(Self::new(keys, held.collect()))
    }

    /// The keys that lie as far through their documents as these queries do.
    fn keys_beside(&self, queries: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let documents = &self.documents;
        let met = documents.document_of_query(queries.start)
            ..=documents.document_of_query(queries.end - 1);
        met.filter(|&document| !documents.queries(document).is_empty()).map(move |document| {
            let (own, keys) = (documents.queries(document), documents.keys(document));
            let key_beside = |query: u32| {
                let passed = u64::from(query.clamp(own.start, own.end) - own.start);
                keys.start + (passed * keys.len() as u64 / own.len() as u64) as u32
            };
            key_beside(queries.start)..key_beside(queries.end)
        })
    }
}
