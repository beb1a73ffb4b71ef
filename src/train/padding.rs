//! From padded batches to packed rows, and back.

use std::ops::Range;

use super::check_length;
use super::positions::document_starts;
use crate::documents::wide;
use crate::limits::{self, MAX_DOCUMENTS, MAX_TOKENS};
use crate::rows::Rows;
use crate::sharding::row_width;
use crate::tensor::select::move_rows;
use crate::{AsView, Device, Documents, Error, Result, Tensor};

/// Which entries of a padded `[batch, tokens]` batch are real, and which documents they form.
///
/// Each row has at least one document, if only an empty one. Padding may be on the left, on the
/// right or in holes. Holes take up no positions.
///
/// ```
/// let mask = ringattn::train::PaddingMask::new(&[1, 1, 0, 0, 0, 1], [2, 3])?;
/// assert_eq!(mask.documents().cu_seqlens(), [0, 2, 3]);
/// assert_eq!(mask.unpad(&[7, 8, 0, 0, 0, 9])?, [7, 8, 9]);
/// # Ok::<(), ringattn::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PaddingMask {
    documents: Documents,
    real: Rows,
    entries: usize,
}

impl PaddingMask {
    /// `mask` holds 0 or `false` for padding, and 1 or `true` for a real token.
    ///
    /// A collator that packs may number the documents of each row instead, as in `1, 1, 2, 2, 0`.
    pub fn new<I: Copy + TryInto<i128>>(mask: &[I], shape: [usize; 2]) -> Result<Self> {
        Self::by_row("the length of the mask", mask.len(), shape, |row, real, lengths| {
            let (mut document, mut length) = (0, 0);
            for entry in row {
                let number = wide(mask[entry]);
                if number == 0 {
                    continue;
                }
                if number < document.max(1) {
                    let expected = format!("0, or at least {}", document.max(1));
                    return Err(Error::entry("mask", entry, number, expected));
                }
                if number > document && length > 0 {
                    lengths.push(std::mem::take(&mut length));
                }
                real.push(entry as u32..entry as u32 + 1);
                (document, length) = (number, length + 1);
            }
            lengths.push(length);
            Ok(())
        })
    }

    /// For a batch that is padded on the left, and whose rows are each as
    /// [`Documents::from_position_ids`] takes them.
    ///
    /// ```
    /// let mask = ringattn::train::PaddingMask::from_position_ids(&[0, 1, 0, 1, 1, 0], [2, 3])?;
    /// assert_eq!((mask.documents().cu_seqlens(), mask.indices()), (&[0, 2, 3, 4][..], vec![0, 1, 2, 5]));
    /// # Ok::<(), ringattn::Error>(())
    /// ```
    pub fn from_position_ids<I: Copy + TryInto<i128>>(
        position_ids: &[I],
        shape: [usize; 2],
    ) -> Result<Self> {
        Self::by_row(
            "the length of position_ids",
            position_ids.len(),
            shape,
            |row, real, lengths| {
                let mut offsets = document_starts(position_ids, row.clone())?;
                if offsets.is_empty() {
                    offsets.push(row.end);
                }
                offsets.push(row.end);
                real.push(offsets[0] as u32..row.end as u32);
                lengths.extend(offsets.array_windows().map(|[start, end]| end - start));
                Ok(())
            },
        )
    }

    /// `add_row` gets the entries of each row, and appends the real ones and its documents' lengths.
    fn by_row(
        name: &'static str,
        length: usize,
        [batch, tokens]: [usize; 2],
        add_row: impl Fn(Range<usize>, &mut Rows, &mut Vec<usize>) -> Result<()>,
    ) -> Result<Self> {
        limits::check("documents", batch, MAX_DOCUMENTS)?;
        let entries = limits::check("rows", batch as u128 * tokens as u128, MAX_TOKENS)?;
        check_length(name, length, "entries in its shape", entries)?;
        let (mut real, mut lengths) = (Rows::default(), Vec::new());
        for row in 0..batch {
            add_row(row * tokens..(row + 1) * tokens, &mut real, &mut lengths)?;
        }
        Ok(Self { documents: Documents::from_lengths(&lengths)?, real, entries })
    }

    /// The documents of the unpadded rows.
    pub fn documents(&self) -> &Documents {
        &self.documents
    }

    /// The real entries of the flattened batch, for a framework's own `index_select`.
    pub fn indices(&self) -> Vec<u32> {
        self.real.runs().iter().cloned().flatten().collect()
    }

    /// Keeps the real entries. `padded` holds equally many elements, often one, for each entry.
    pub fn unpad<T: Clone>(&self, padded: &[T]) -> Result<Vec<T>> {
        super::select_rows(padded, self.entries, &self.real)
    }

    /// The inverse of [`unpad`](Self::unpad), with `pad` in each entry of padding.
    ///
    /// With no real token at all, each entry gets one element.
    pub fn pad<T: Clone>(&self, packed: &[T], pad: T) -> Result<Vec<T>> {
        let width = row_width("the length of values", packed.len(), self.real.len())?.max(1);
        let mut padded = vec![pad; self.entries * width];
        for (entry, values) in self.real.iter().zip(packed.chunks(width)) {
            padded[entry * width..][..width].clone_from_slice(values);
        }
        Ok(padded)
    }

    /// [`unpad`](Self::unpad) on a device, from `[batch × tokens, heads, dim]`. Its gradient is
    /// [`pad_tensor`](Self::pad_tensor), and the reverse.
    pub fn unpad_tensor(&self, device: &Device, padded: impl AsView) -> Result<Tensor> {
        let (padded, tokens) = (padded.view(), self.real.len());
        check_rows("the padded tensor", padded.shape(), self.entries)?;
        move_rows(device, &padded, &self.real, &(0..tokens).into(), tokens)
    }

    /// [`pad`](Self::pad) on a device, with zeros.
    pub fn pad_tensor(&self, device: &Device, packed: impl AsView) -> Result<Tensor> {
        let (packed, tokens) = (packed.view(), self.real.len());
        check_rows("the packed tensor", packed.shape(), tokens)?;
        move_rows(device, &packed, &(0..tokens).into(), &self.real, self.entries)
    }
}

fn check_rows(name: &'static str, [rows, ..]: [usize; 3], expected: usize) -> Result<()> {
    if rows != expected {
        return Err(Error::tensor(name, format!("{rows} rows"), expected));
    }
    Ok(())
}
