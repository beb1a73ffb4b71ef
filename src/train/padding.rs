//! From padded batches to packed rows, and back.

use super::check_length;
use crate::documents::wide;
use crate::limits::{self, MAX_DOCUMENTS, MAX_TOKENS};
use crate::rows::Rows;
use crate::sharding::row_width;
use crate::tensor::select::move_rows;
use crate::{AsView, Device, Documents, Error, Result, Tensor};

/// Which entries of a padded `[batch, tokens]` batch are real. Each row is one document.
///
/// Padding may be on the left, on the right or in holes. Holes take up no positions.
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
    /// `mask` holds 1 or `true` for a real token, and 0 or `false` for padding.
    pub fn new<I: Copy + TryInto<i128>>(mask: &[I], [batch, tokens]: [usize; 2]) -> Result<Self> {
        limits::check("documents", batch, MAX_DOCUMENTS)?;
        let entries = limits::check("rows", batch as u128 * tokens as u128, MAX_TOKENS)?;
        check_length("the length of the mask", mask.len(), "entries in its shape", entries)?;
        let (mut real, mut lengths) = (Rows::default(), vec![0_u32; batch]);
        for (entry, value) in mask.iter().copied().map(wide).enumerate() {
            match value {
                0 => {}
                1 => {
                    real.push(entry as u32..entry as u32 + 1);
                    lengths[entry / tokens] += 1;
                }
                _ => return Err(Error::entry("mask", entry, value, "0 or 1")),
            }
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
