//! How a packed sequence divides into documents.

use std::ops::Range;
use std::sync::Arc;

use crate::limits::{self, MAX_DOCUMENTS, MAX_PREFIX_DEPTH, MAX_TOKENS};
use crate::{Error, Result};

/// The documents of one packed sequence. A token attends within its own document only.
///
/// Lists of integers may be of any primitive type, and live on the host. Clones are cheap.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Documents {
    queries: Packing,
    keys: Option<Packing>,
    lineage: Option<Arc<[Lineage]>>,
    open_prefixes: Option<Arc<[u32]>>,
}

/// Offsets into a tensor whose rows past the last offset are padding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Packing {
    offsets: Arc<[u32]>,
    rows: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Lineage {
    parent: Option<u32>,
    depth: u32,
    first_position: u32,
}

pub(crate) fn wide(value: impl TryInto<i128>) -> i128 {
    value.try_into().unwrap_or(i128::MAX)
}

impl Packing {
    fn new<I: Copy + TryInto<i128>>(list: &'static str, offsets: &[I]) -> Result<Self> {
        let Some(documents) = offsets.len().checked_sub(1) else {
            return Err(Error::invalid(list, "empty", "at least [0]"));
        };
        limits::check("documents", documents, MAX_DOCUMENTS)?;
        let mut rows = 0;
        for (index, offset) in offsets.iter().copied().map(wide).enumerate() {
            if index == 0 && offset != 0 {
                return Err(Error::entry(list, 0, offset, "0"));
            }
            if offset < rows as i128 {
                let expected = format!("at least {rows}, the entry before it");
                return Err(Error::entry(list, index, offset, expected));
            }
            rows = limits::check("tokens", offset, MAX_TOKENS)?;
        }
        Ok(Self { offsets: offsets.iter().map(|&offset| wide(offset) as u32).collect(), rows })
    }

    fn pad(&mut self, list: &'static str, rows: usize) -> Result<()> {
        limits::check("rows", rows, MAX_TOKENS)?;
        let index = self.offsets.partition_point(|&offset| offset as usize <= rows);
        if let Some(&offset) = self.offsets.get(index) {
            let expected = format!("at most {rows}, the number of rows");
            return Err(Error::entry(list, index, offset.into(), expected));
        }
        self.rows = rows;
        Ok(())
    }

    fn tokens(&self) -> usize {
        self.offsets[self.offsets.len() - 1] as usize
    }
}

impl Documents {
    /// Document `i` holds rows `cu_seqlens[i]..cu_seqlens[i + 1]`. Documents may be empty.
    pub fn from_cu_seqlens<I: Copy + TryInto<i128>>(cu_seqlens: &[I]) -> Result<Self> {
        let queries = Packing::new("cu_seqlens", cu_seqlens)?;
        Ok(Self { queries, keys: None, lineage: None, open_prefixes: None })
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

    /// Gives k and v offsets of their own, and `rows` rows. For a single rank only.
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
        match self.open_prefixes.take() {
            Some(lengths) => self.with_prefix_lm(&lengths)?.check_combination(),
            None => self.check_combination(),
        }
    }

    /// Shares prefixes: each document names an earlier one as its parent, or -1 for none.
    ///
    /// A document behaves as if appended to its parent, for positions, windows and ALiBi too. A
    /// parent never sees its children, and its gradients are summed over them.
    pub fn with_parents<I: Copy + TryInto<i128>>(mut self, parents: &[I]) -> Result<Self> {
        self.check_count("the length of parents", parents.len())?;
        let mut lineage: Vec<Lineage> = Vec::with_capacity(parents.len());
        for (index, parent) in parents.iter().copied().map(wide).enumerate() {
            if !(-1..index as i128).contains(&parent) {
                return Err(Error::entry("parents", index, parent, "-1 or an earlier document"));
            }
            let entry = usize::try_from(parent).map_or(Lineage::default(), |parent| Lineage {
                parent: Some(parent as u32),
                depth: lineage[parent].depth + 1,
                first_position: lineage[parent].first_position + self.queries(parent).len() as u32,
            });
            limits::check("ancestors of one document", entry.depth, MAX_PREFIX_DEPTH)?;
            lineage.push(entry);
        }
        self.lineage = lineage.iter().any(|entry| entry.depth > 0).then(|| lineage.into());
        self.check_combination()
    }

    /// Prefix-LM: the causal rule does not hide the first `lengths[i]` keys of document `i`.
    /// Windows and chunks still apply to them.
    pub fn with_prefix_lm<I: Copy + TryInto<i128>>(mut self, lengths: &[I]) -> Result<Self> {
        self.check_count("the number of prefix lengths", lengths.len())?;
        let checked = lengths.iter().copied().map(wide).enumerate().map(|(index, length)| {
            let most = self.keys(index).len();
            let expected = || format!("from 0 to {most}, the document's length");
            let fits = (0..=most as i128).contains(&length);
            fits.then_some(length as u32)
                .ok_or_else(|| Error::entry("prefix lengths", index, length, expected()))
        });
        self.open_prefixes = Some(checked.collect::<Result<_>>()?);
        Ok(self)
    }

    fn check_count(&self, name: &'static str, count: usize) -> Result<()> {
        if count != self.count() {
            let expected = format!("{}, the number of documents", self.count());
            return Err(Error::invalid(name, count, expected));
        }
        Ok(())
    }

    fn check_combination(self) -> Result<Self> {
        if self.keys.is_some() && self.lineage.is_some() {
            return Err(Error::Unsupported("shared prefixes with separate key offsets".into()));
        }
        Ok(self)
    }

    /// The number of documents.
    pub fn count(&self) -> usize {
        self.queries.offsets.len() - 1
    }

    /// The offsets, from 0 to [`tokens`](Self::tokens).
    pub fn cu_seqlens(&self) -> &[u32] {
        &self.queries.offsets
    }

    /// The number of rows that are in a document.
    pub fn tokens(&self) -> usize {
        self.queries.tokens()
    }

    /// The number of rows, padding included.
    pub fn rows(&self) -> usize {
        self.queries.rows
    }

    /// The document that `document` is appended to, if it exists and has one.
    pub fn parent(&self, document: usize) -> Option<usize> {
        Some(self.lineage.as_ref()?.get(document)?.parent? as usize)
    }

    /// The total length of the document's ancestors.
    pub(crate) fn first_position(&self, document: usize) -> u32 {
        self.lineage.as_ref().map_or(0, |lineage| lineage[document].first_position)
    }

    pub(crate) fn prefix_lm_length(&self, document: usize) -> u32 {
        self.open_prefixes.as_ref().map_or(0, |lengths| lengths[document])
    }

    pub(crate) fn queries(&self, document: usize) -> Range<u32> {
        self.queries.offsets[document]..self.queries.offsets[document + 1]
    }

    pub(crate) fn keys(&self, document: usize) -> Range<u32> {
        self.key_offsets()[document]..self.key_offsets()[document + 1]
    }

    pub(crate) fn key_offsets(&self) -> &[u32] {
        &self.key_packing().offsets
    }

    pub(crate) fn key_tokens(&self) -> usize {
        self.key_packing().tokens()
    }

    pub(crate) fn key_rows(&self) -> usize {
        self.key_packing().rows
    }

    pub(crate) fn has_separate_keys(&self) -> bool {
        self.keys.is_some()
    }

    fn key_packing(&self) -> &Packing {
        self.keys.as_ref().unwrap_or(&self.queries)
    }
}
