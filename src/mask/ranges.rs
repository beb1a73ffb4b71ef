//! Masks that are given as a list of ranges.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use super::Band;
use super::region::{FAR, Region};
use super::union::Union;
use crate::limits::{MAX_RANGE_CUTS, MAX_RANGES};
use crate::{Documents, Error, Result};

/// Some pairs of queries and keys, for [`Documents::with_ranges`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct MaskRange {
    /// Rows of q, in one document.
    pub queries: Range<usize>,
    /// Rows of k and v, in the same document or in one of its ancestors.
    pub keys: Range<usize>,
    /// Which pairs of that rectangle are visible.
    pub kind: RangeKind,
}

/// MagiAttention's four kinds of range. In a rectangle of `m` queries by `n` keys, they tell whether
/// query `i` sees key `j`, both counted from its corner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RangeKind {
    /// Always.
    Full,
    /// If `j - i <= n - m`: the last query sees up to the last key.
    Causal,
    /// If `j >= i`: the first query sees from the first key on.
    InverseCausal,
    /// If both hold, as in a sliding window.
    BiCausal,
}

impl MaskRange {
    /// The same as the struct's literal.
    pub fn new(queries: Range<usize>, keys: Range<usize>, kind: RangeKind) -> Self {
        Self { queries, keys, kind }
    }

    /// The range as a region, counted from the first query and the first key of its documents.
    fn region(&self, [first_query, first_key]: [u32; 2]) -> Option<Region> {
        let from = |first: u32, rows: &Range<usize>| {
            rows.start as i64 - i64::from(first)..rows.end as i64 - i64::from(first)
        };
        let (queries, keys) = (from(first_query, &self.queries), from(first_key, &self.keys));
        let (first_corner, last_corner) = (keys.start - queries.start, keys.end - queries.end);
        let diagonals = match self.kind {
            RangeKind::Full => [-FAR, FAR],
            RangeKind::Causal => [-FAR, last_corner],
            RangeKind::InverseCausal => [first_corner, FAR],
            RangeKind::BiCausal => [first_corner, last_corner],
        };
        Region::new(queries, keys, diagonals)
    }

    /// The documents of its queries and of its keys, or `None` if either is empty.
    fn locate(&self, index: usize, documents: &Documents) -> Result<Option<[u32; 2]>> {
        let of_queries = documents.query_document("the queries of ranges", index, &self.queries)?;
        let list = "the keys of ranges";
        let of_keys = documents.key_document(list, index, &self.keys)?;
        let Some((document, source)) = of_queries.zip(of_keys) else { return Ok(None) };
        if !documents.lineage(document).any(|ancestor| ancestor == source) {
            let rows = documents.key_rows_of(document);
            let others = documents.parent(document).map_or("", |_| ", or in an ancestor of it");
            let expected = format!("inside document {document}, which has rows {rows:?}{others}");
            return Err(Error::range(list, index, &self.keys, expected));
        }
        Ok(Some([document as u32, source as u32]))
    }
}

/// A checked list of ranges, and their union.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Ranges {
    pub given: Vec<MaskRange>,
    /// For each range that is not empty: the documents of its queries and of its keys, and its
    /// index. Sorted.
    located: Vec<([u32; 2], u32)>,
    /// The union for each such pair of documents, counted from their first query and key.
    bands: Vec<Band>,
    /// Each pair of documents, with its bands. Sorted.
    pairs: Vec<([u32; 2], Range<usize>)>,
}

/// Only the given ranges are hashed, since the other fields follow from them.
impl Hash for Ranges {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.given.hash(hasher);
    }
}

impl Ranges {
    pub fn new(given: Vec<MaskRange>, documents: &Documents) -> Result<Self> {
        let mut located = Vec::with_capacity(given.len());
        for (index, range) in given.iter().enumerate() {
            located.extend(range.locate(index, documents)?.map(|pair| (pair, index as u32)));
        }
        located.sort_unstable();

        let (mut union, mut pairs) = (Union::new(MAX_RANGES, MAX_RANGE_CUTS), Vec::new());
        for of_pair in located.chunk_by(|left, right| left.0 == right.0) {
            let pair @ [document, source] = of_pair[0].0;
            let corner = [
                documents.query_rows_of(document as usize).start,
                documents.key_rows_of(source as usize).start,
            ];
            let regions = of_pair.iter().filter_map(|&(_, at)| given[at as usize].region(corner));
            pairs.push((pair, union.append(regions)?));
        }
        Ok(Self { given, located, bands: union.into_bands(), pairs })
    }

    /// Those of the given ranges that have queries of `document`, each with its keys' document.
    pub fn of(&self, document: usize) -> impl Iterator<Item = (&MaskRange, usize)> {
        let first = self.located.partition_point(|([at, _], _)| (*at as usize) < document);
        let own =
            self.located[first..].iter().take_while(move |([at, _], _)| *at as usize == document);
        own.map(|&([_, source], index)| (&self.given[index as usize], source as usize))
    }

    /// What the queries of `document` see of the keys of `source`, as disjoint bands.
    pub(super) fn between(&self, document: usize, source: usize) -> &[Band] {
        let found =
            self.pairs.binary_search_by_key(&[document as u32, source as u32], |pair| pair.0);
        found.map_or(&[], |at| &self.bands[self.pairs[at].1.clone()])
    }
}
