//! How a packed sequence divides into documents.

#![forbid(unsafe_code)]

mod lineage;
mod masks;
mod packing;

use std::ops::Range;
use std::sync::Arc;

use lineage::Descent;
use packing::Packing;

use crate::limits::{self, MAX_DOCUMENTS, MAX_TOKENS};
use crate::mask::Ranges;
use crate::rows::Rows;
use crate::{Error, Result};

/// The documents of one packed sequence. A token attends only within its own document and any
/// [ancestors](Self::with_parents) of it.
///
/// Lists of integers may be of any primitive type, and live on the host. Clones are cheap.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Documents {
    queries: Packing,
    keys: Option<Packing>,
    descents: Option<Arc<[Descent]>>,
    open_prefixes: Option<Arc<[u32]>>,
    /// Where the causal rule hides nothing, as ascending, non-empty runs of rows.
    bidirectional: Option<Arc<[Range<u32>]>>,
    ranges: Option<Arc<Ranges>>,
}

pub(crate) fn wide(value: impl TryInto<i128>) -> i128 {
    value.try_into().unwrap_or(i128::MAX)
}

impl Documents {
    /// Document `i` holds rows `cu_seqlens[i]..cu_seqlens[i + 1]`. Documents may be empty.
    pub fn from_cu_seqlens<I: Copy + TryInto<i128>>(cu_seqlens: &[I]) -> Result<Self> {
        Ok(Self::plain(Packing::new("cu_seqlens", cu_seqlens)?))
    }

    fn plain(queries: Packing) -> Self {
        let (descents, open_prefixes, bidirectional, ranges) = Default::default();
        Self { queries, keys: None, descents, open_prefixes, bidirectional, ranges }
    }

    /// Documents of these lengths, one after another.
    pub fn from_lengths<I: Copy + TryInto<i128>>(lengths: &[I]) -> Result<Self> {
        limits::check("documents", lengths.len(), MAX_DOCUMENTS)?;
        let mut offsets = vec![0];
        for (index, length) in lengths.iter().copied().map(wide).enumerate() {
            if length < 0 {
                return Err(Error::entry("lengths", index, length, "at least 0"));
            }
            let end = length.saturating_add(offsets[index] as i128);
            offsets.push(limits::check("tokens", end, MAX_TOKENS)?);
        }
        Self::from_cu_seqlens(&offsets)
    }

    /// States that tensors have `rows` rows. Those past the last offset are padding: they may hold
    /// NaN, and their outputs and gradients are 0.
    pub fn padded_to(mut self, rows: usize) -> Result<Self> {
        self.queries.pad("cu_seqlens", rows)?;
        Ok(self)
    }

    /// Keeps only the first `seqused[i]` rows between each pair of offsets. The rest are padding,
    /// which stays where it is and may hold NaN. Results are those of the documents packed tightly.
    ///
    /// This holds for k and v too, unless they have [offsets of their own](Self::with_keys).
    ///
    /// ```
    /// let documents = ringattn::Documents::from_cu_seqlens(&[0, 3, 7])?.with_seqused(&[2, 3])?;
    /// assert_eq!((documents.tokens(), documents.rows()), (5, 7));
    /// assert_eq!(documents.position_ids(), [0, 1, 0, 0, 1, 2, 0]);
    /// # Ok::<(), ringattn::Error>(())
    /// ```
    pub fn with_seqused<I: Copy + TryInto<i128>>(mut self, seqused: &[I]) -> Result<Self> {
        self.check_count("the length of seqused", seqused.len())?;
        self.queries.set_used("seqused", seqused)?;
        self.with_new_lengths()
    }

    /// As [`with_seqused`](Self::with_seqused), for keys that have
    /// [offsets of their own](Self::with_keys).
    pub fn with_seqused_k<I: Copy + TryInto<i128>>(mut self, seqused_k: &[I]) -> Result<Self> {
        self.check_count("the length of seqused_k", seqused_k.len())?;
        let missing = || Error::invalid("cu_seqlens_k", "missing", "given before seqused_k");
        self.keys.as_mut().ok_or_else(missing)?.set_used("seqused_k", seqused_k)?;
        self.with_new_lengths()
    }

    /// Gives k and v offsets of their own, and `rows` rows, as in cross-attention. Several ranks
    /// then have [a sharding for each side](crate::Sharding::keys).
    ///
    /// Masks align each document's last query with its last key.
    pub fn with_keys<I: Copy + TryInto<i128>>(
        mut self,
        cu_seqlens_k: &[I],
        rows: usize,
    ) -> Result<Self> {
        let mut keys = Packing::new("cu_seqlens_k", cu_seqlens_k)?;
        self.check_count("the number of documents in cu_seqlens_k", cu_seqlens_k.len() - 1)?;
        keys.pad("cu_seqlens_k", rows)?;
        self.keys = Some(keys);
        self.with_new_lengths()
    }

    /// Gives k and v the rows that the queries of `other` have.
    pub(crate) fn with_keys_of(mut self, other: &Self) -> Result<Self> {
        self.check_count("the number of documents of the keys", other.count())?;
        self.keys = Some(other.queries.clone());
        self.with_new_lengths()
    }

    /// Some of the documents, packed tightly, with their parents and masks. `chosen` ascends, and
    /// has the parent of each document in it.
    pub fn select(&self, chosen: &[usize]) -> Result<Self> {
        if self.has_separate_keys() {
            return Err(Error::Unsupported("selecting documents with separate key offsets".into()));
        }
        let (mut parents, mut least) = (Vec::with_capacity(chosen.len()), 0);
        for (index, &document) in chosen.iter().enumerate() {
            let refuse = |expected| Error::entry("chosen", index, document as i128, expected);
            if !(least..self.count()).contains(&document) {
                return Err(refuse(format!("at least {least} and below {}", self.count())));
            }
            let place = |parent| {
                let place = chosen[..index].binary_search(&parent);
                place.map_err(|_| refuse(format!("chosen with its parent, {parent}")))
            };
            parents.push(self.parent(document).map(place).transpose()?.map_or(-1, wide));
            least = document + 1;
        }
        let lengths = Vec::from_iter(chosen.iter().map(|&document| self.queries(document).len()));
        let copies = (0..chosen.len()).filter(|&index| self.original(chosen[index]).is_some());
        Self::from_lengths(&lengths)?
            .with_parents(&parents)?
            .with_noised_copies(&Vec::from_iter(copies))?
            .with_masks_of(self, chosen)
    }

    fn check_count(&self, name: &'static str, count: usize) -> Result<()> {
        if count != self.count() {
            let expected = format!("{}, the number of documents", self.count());
            return Err(Error::invalid(name, count, expected));
        }
        Ok(())
    }

    /// The number of documents.
    pub fn count(&self) -> usize {
        self.queries.token_offsets.len() - 1
    }

    /// The offsets, as they were given.
    pub fn cu_seqlens(&self) -> &[u32] {
        &self.queries.row_offsets
    }

    /// The length of each document, without its padding.
    pub fn seqused(&self) -> Vec<u32> {
        (0..self.count()).map(|document| self.queries(document).len() as u32).collect()
    }

    /// The number of rows that are in a document.
    pub fn tokens(&self) -> usize {
        self.queries.real.len()
    }

    /// The number of rows, padding included.
    pub fn rows(&self) -> usize {
        self.queries.rows
    }

    /// The document's queries, as tokens.
    pub(crate) fn queries(&self, document: usize) -> Range<u32> {
        self.queries.tokens_of(document)
    }

    /// The document's keys, as tokens.
    pub(crate) fn keys(&self, document: usize) -> Range<u32> {
        self.key_packing().tokens_of(document)
    }

    pub(crate) fn query_rows_of(&self, document: usize) -> Range<u32> {
        self.queries.rows_of(document)
    }

    pub(crate) fn key_rows_of(&self, document: usize) -> Range<u32> {
        self.key_packing().rows_of(document)
    }

    /// See [`Packing::document_of`].
    pub(crate) fn query_document(
        &self,
        list: &'static str,
        index: usize,
        rows: &Range<usize>,
    ) -> Result<Option<usize>> {
        self.queries.document_of(list, index, rows)
    }

    pub(crate) fn key_document(
        &self,
        list: &'static str,
        index: usize,
        rows: &Range<usize>,
    ) -> Result<Option<usize>> {
        self.key_packing().document_of(list, index, rows)
    }

    /// The rows of q that are not padding. The `i`th of them is token `i`.
    pub(crate) fn real_rows(&self) -> &Rows {
        &self.queries.real
    }

    pub(crate) fn real_key_rows(&self) -> &Rows {
        &self.key_packing().real
    }

    /// The last entry of `cu_seqlens`. All rows from there on are padding.
    pub(crate) fn last_offset(&self) -> usize {
        self.queries.row_offsets[self.count()] as usize
    }

    pub(crate) fn last_key_offset(&self) -> usize {
        self.key_packing().row_offsets[self.count()] as usize
    }

    pub(crate) fn key_tokens(&self) -> usize {
        self.key_packing().real.len()
    }

    pub(crate) fn key_rows(&self) -> usize {
        self.key_packing().rows
    }

    pub(crate) fn has_separate_keys(&self) -> bool {
        self.keys.is_some()
    }

    /// The keys, as documents of their own.
    pub(crate) fn of_keys(&self) -> Self {
        Self::plain(self.key_packing().clone())
    }

    /// Whether its keys lie as the queries of `other` do.
    pub(crate) fn has_keys_at(&self, other: &Self) -> bool {
        *self.key_packing() == other.queries
    }

    /// Whether the two differ in their masks and parents at most.
    pub(crate) fn has_rows_of(&self, other: &Self) -> bool {
        (&self.queries, &self.keys) == (&other.queries, &other.keys)
    }

    /// The document that has this token among its queries.
    pub(crate) fn document_of_query(&self, token: u32) -> usize {
        self.queries.token_offsets.partition_point(|&offset| offset <= token) - 1
    }

    fn key_packing(&self) -> &Packing {
        self.keys.as_ref().unwrap_or(&self.queries)
    }
}
