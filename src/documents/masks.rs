//! The parts of a mask that belong to a batch and not to a layer.

use std::ops::Range;

use super::{Documents, wide};
use crate::intervals::widen;
use crate::limits::{self, MAX_RANGES};
use crate::mask::Ranges;
use crate::{Error, MaskRange, Result};

const BIDIRECTIONAL: &str = "bidirectional rows";
const PREFIX_LENGTHS: &str = "prefix lengths";

impl Documents {
    /// Prefix-LM: the causal rule does not hide the first `lengths[i]` keys of document `i`.
    /// Windows and chunks still apply to them.
    pub fn with_prefix_lm<I: Copy + TryInto<i128>>(mut self, lengths: &[I]) -> Result<Self> {
        self.check_count("the number of prefix lengths", lengths.len())?;
        let checked = lengths.iter().copied().map(wide).enumerate().map(|(index, length)| {
            if self.original(index).is_some() && length != 0 {
                return Err(Error::entry(PREFIX_LENGTHS, index, length, "0 in a noised copy"));
            }
            let most = self.keys(index).len();
            let expected = || format!("from 0 to {most}, the document's length");
            let fits = (0..=most as i128).contains(&length);
            fits.then_some(length as u32)
                .ok_or_else(|| Error::entry(PREFIX_LENGTHS, index, length, expected()))
        });
        self.open_prefixes = Some(checked.collect::<Result<_>>()?);
        Ok(self)
    }

    /// The causal rule hides nothing inside each of these runs of rows, such as the tokens of an
    /// image. They ascend, and each lies in one document. Windows and chunks still apply to them.
    ///
    /// ```
    /// let documents = ringattn::Documents::from_lengths(&[700, 300])?;
    /// let with_images = documents.with_bidirectional([20..276, 400..656, 710..966])?;
    /// # Ok::<(), ringattn::Error>(())
    /// ```
    pub fn with_bidirectional(
        mut self,
        rows: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Self> {
        let mut checked: Vec<Range<u32>> = Vec::new();
        for (index, rows) in rows.into_iter().enumerate() {
            let Some(document) = self.query_document(BIDIRECTIONAL, index, &rows)? else {
                continue;
            };
            if let Some(last) = checked.last().filter(|last| rows.start < last.end as usize) {
                return Err(Error::range(BIDIRECTIONAL, index, &rows, format!("after {last:?}")));
            }
            if self.original(document).is_some() {
                return Err(Error::range(BIDIRECTIONAL, index, &rows, "outside noised copies"));
            }
            checked.push(rows.start as u32..rows.end as u32);
        }
        if self.has_separate_keys() && !checked.is_empty() {
            return Err(Error::Unsupported("bidirectional rows with separate key offsets".into()));
        }
        self.bidirectional = (!checked.is_empty()).then(|| checked.into());
        Ok(self)
    }

    /// Any mask: a query sees only the keys that some of these ranges give it. They may come in any
    /// order, be empty, and overlap, which counts once. The config's rules hold as well, so leave
    /// it at full attention to get just the ranges.
    ///
    /// Ranges are checked against the documents as they are, so call this last.
    ///
    /// ```
    /// use ringattn::{Documents, MaskRange, RangeKind};
    ///
    /// // Causal text, whose last 8 rows also see each other.
    /// let documents = Documents::from_lengths(&[40])?.with_ranges([
    ///     MaskRange::new(0..40, 0..40, RangeKind::Causal),
    ///     MaskRange::new(32..40, 32..40, RangeKind::Full),
    /// ])?;
    /// # Ok::<(), ringattn::Error>(())
    /// ```
    pub fn with_ranges(mut self, ranges: impl IntoIterator<Item = MaskRange>) -> Result<Self> {
        let ranges = ranges.into_iter();
        limits::check("ranges", ranges.size_hint().0, MAX_RANGES)?;
        let ranges = Vec::from_iter(ranges.take(MAX_RANGES + 1));
        limits::check("ranges", ranges.len(), MAX_RANGES)?;
        self.ranges = Some(Ranges::new(ranges, &self)?.into());
        Ok(self)
    }

    /// Checks the masks again, for documents that have changed.
    pub(super) fn with_same_masks(mut self) -> Result<Self> {
        if let Some(lengths) = self.open_prefixes.take() {
            self = self.with_prefix_lm(&lengths)?;
        }
        if let Some(rows) = self.bidirectional.take() {
            self = self.with_bidirectional(rows.iter().map(widen))?;
        }
        match self.ranges.take() {
            Some(ranges) => self.with_ranges(ranges.given.iter().cloned()),
            None => Ok(self),
        }
    }

    /// Copies the masks from `source`. The documents of `self` are the `chosen` ones of `source`.
    pub(super) fn with_masks_of(mut self, source: &Self, chosen: &[usize]) -> Result<Self> {
        let prefixes = Vec::from_iter(chosen.iter().map(|&old| source.prefix_lm_length(old)));
        if prefixes.iter().any(|&length| length > 0) {
            self = self.with_prefix_lm(&prefixes)?;
        }
        let starts = self.queries.row_offsets.clone();
        let moved = |old: usize, rows: Range<usize>| {
            let start = starts[chosen.partition_point(|&other| other < old)] as usize;
            let old_start = source.query_rows_of(old).start as usize;
            rows.start - old_start + start..rows.end - old_start + start
        };
        self = self.with_bidirectional(chosen.iter().flat_map(|&old| {
            source.bidirectional_rows(old).iter().map(move |rows| moved(old, widen(rows)))
        }))?;
        let Some(ranges) = source.ranges() else { return Ok(self) };
        self.with_ranges(chosen.iter().flat_map(|&old| {
            ranges.of(old).map(move |(MaskRange { queries, keys, kind }, of_keys)| {
                MaskRange::new(moved(old, queries.clone()), moved(of_keys, keys.clone()), *kind)
            })
        }))
    }

    pub(crate) fn prefix_lm_length(&self, document: usize) -> u32 {
        self.open_prefixes.as_ref().map_or(0, |lengths| lengths[document])
    }

    /// Those of the [bidirectional](Self::with_bidirectional) runs that lie in `document`.
    pub(crate) fn bidirectional_rows(&self, document: usize) -> &[Range<u32>] {
        let Some(all) = &self.bidirectional else { return &[] };
        let rows = self.query_rows_of(document);
        let before = |row: u32| all.partition_point(|run| run.start < row);
        &all[before(rows.start)..before(rows.end)]
    }

    pub(crate) fn ranges(&self) -> Option<&Ranges> {
        self.ranges.as_deref()
    }
}
