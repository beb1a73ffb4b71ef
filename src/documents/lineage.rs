//! Documents that see others: completions of a shared prefix, and noised copies.

use super::{Documents, wide};
use crate::limits::{self, MAX_PREFIX_DEPTH};
use crate::{Error, Result};

const COPIES: &str = "noised copies";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Descent {
    parent: Option<u32>,
    /// Whether it is a noised copy, which has its parent's positions and does not follow them.
    is_copy: bool,
    depth: u32,
    first_position: u32,
}

impl Documents {
    /// For block diffusion: each length gives a clean document and then its
    /// [noised copy](Self::with_noised_copies).
    pub fn clean_and_noised<I: Copy + TryInto<i128>>(lengths: &[I]) -> Result<Self> {
        let lengths = Self::from_lengths(lengths)?.seqused();
        let pairs = Self::from_lengths(&Vec::from_iter(lengths.iter().flat_map(|&one| [one; 2])))?;
        let clean = (0..pairs.count() as i64).step_by(2);
        pairs
            .with_parents(&Vec::from_iter(clean.clone().flat_map(|clean| [-1, clean])))?
            .with_noised_copies(&Vec::from_iter(clean.map(|clean| clean + 1)))
    }

    /// Shares prefixes: each document names an earlier one as its parent, or -1 for none.
    ///
    /// A document behaves as if appended to its parent, for positions, windows and ALiBi too. A
    /// parent never sees its children, and its gradients are summed over them.
    pub fn with_parents<I: Copy + TryInto<i128>>(self, parents: &[I]) -> Result<Self> {
        self.check_count("the length of parents", parents.len())?;
        let mut descents = Vec::with_capacity(parents.len());
        for (index, parent) in parents.iter().copied().map(wide).enumerate() {
            if !(-1..index as i128).contains(&parent) {
                return Err(Error::entry("parents", index, parent, "-1 or an earlier document"));
            }
            let (parent, is_copy) = (parent.try_into().ok(), self.original(index).is_some());
            descents.push(Descent { parent, is_copy, ..Descent::default() });
        }
        self.with_descents(descents)
    }

    /// Block diffusion: each of these documents is a noised copy of its [parent](Self::with_parents),
    /// with the same length and the same positions.
    ///
    /// Under [`block_causal`](crate::Config::block_causal), a query of a copy sees its own block of
    /// the copy, the earlier blocks of the parent, and all of the parent's ancestors.
    pub fn with_noised_copies<I: Copy + TryInto<i128>>(self, copies: &[I]) -> Result<Self> {
        let mut descents = Vec::from_iter((0..self.count()).map(|document| Descent {
            parent: self.parent(document).map(|parent| parent as u32),
            ..Descent::default()
        }));
        for (index, copy) in copies.iter().copied().map(wide).enumerate() {
            let descent = usize::try_from(copy).ok().and_then(|copy| descents.get_mut(copy));
            let orphan = || Error::entry(COPIES, index, copy, "a document that has a parent");
            descent.filter(|descent| descent.parent.is_some()).ok_or_else(orphan)?.is_copy = true;
        }
        self.with_descents(descents)
    }

    /// Recomputes and rechecks what depends on the lengths, so that the `with_` methods may come in
    /// any order.
    pub(super) fn with_new_lengths(mut self) -> Result<Self> {
        let descents = self.descents.take().map_or(Vec::new(), |descents| descents.to_vec());
        self.with_descents(descents)
    }

    /// Fills in the depths and the positions.
    fn with_descents(mut self, mut descents: Vec<Descent>) -> Result<Self> {
        for document in 0..descents.len() {
            let Descent { parent, is_copy, .. } = descents[document];
            let refuse = |expected: String| {
                Err(Error::entry("parents", document, parent.map_or(-1, i128::from), expected))
            };
            let Some(parent) = parent.map(|parent| parent as usize) else {
                if is_copy {
                    return refuse("the original of this noised copy".into());
                }
                continue;
            };
            let (above, length) = (descents[parent], self.queries(parent).len());
            if above.is_copy {
                return refuse("a document that is not a noised copy".into());
            }
            if is_copy && length != self.queries(document).len() {
                let own = self.queries(document).len();
                return refuse(format!("of length {own} like its noised copy, and not {length}"));
            }
            limits::check("ancestors of one document", above.depth + 1, MAX_PREFIX_DEPTH)?;
            descents[document].depth = above.depth + 1;
            descents[document].first_position =
                above.first_position + if is_copy { 0 } else { length as u32 };
        }
        self.descents = descents.iter().any(|descent| descent.depth > 0).then(|| descents.into());
        if self.has_separate_keys() && self.descents.is_some() {
            return Err(Error::Unsupported("shared prefixes with separate key offsets".into()));
        }
        self.with_same_masks()
    }

    /// The document that `document` is appended to or is a copy of, if it exists and has one.
    pub fn parent(&self, document: usize) -> Option<usize> {
        Some(self.descents.as_ref()?.get(document)?.parent? as usize)
    }

    /// The document, then its parent, and so on.
    pub(crate) fn lineage(&self, document: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(document), |&child| self.parent(child))
    }

    /// The parent of a noised copy.
    pub(crate) fn original(&self, document: usize) -> Option<usize> {
        let descent = self.descents.as_ref()?[document];
        descent.parent.filter(|_| descent.is_copy).map(|parent| parent as usize)
    }

    /// The total length of the documents that it is appended to.
    pub(crate) fn first_position(&self, document: usize) -> u32 {
        self.descents.as_ref().map_or(0, |descents| descents[document].first_position)
    }
}
