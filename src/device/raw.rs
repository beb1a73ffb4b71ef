//! An unchecked description of a tensor in device memory.

use std::ops::Range;

use crate::DType;

/// `[rows, heads, dim]` elements at an address. The last axis is contiguous.
///
/// A per-row statistic such as LSE has `dim` 1, a row stride of 1 and a head stride of many rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Raw {
    pub address: u64,
    pub dtype: DType,
    pub rows: usize,
    pub heads: usize,
    pub dim: usize,
    /// The distance to the next row, in elements.
    pub row_stride: usize,
    /// The distance to the next head, in elements.
    pub head_stride: usize,
}

impl Raw {
    pub fn dense(address: u64, dtype: DType, [rows, heads, dim]: [usize; 3]) -> Self {
        Self { address, dtype, rows, heads, dim, row_stride: heads * dim, head_stride: dim }
    }

    /// A dense f32 `[heads, rows]` matrix, seen as `[rows, heads, 1]`.
    pub fn statistic(address: u64, rows: usize, heads: usize) -> Self {
        Self::dense(address, DType::F32, [heads, rows, 1]).transposed()
    }

    pub fn shape(&self) -> [usize; 3] {
        [self.rows, self.heads, self.dim]
    }

    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    pub fn is_dense(&self) -> bool {
        (self.heads <= 1 || self.head_stride == self.dim)
            && (self.rows <= 1 || self.row_stride == self.heads * self.dim)
    }

    /// The size of the elements alone, without the gaps that strides leave.
    pub fn bytes(&self) -> usize {
        self.rows * self.heads * self.dim * self.dtype.size()
    }

    #[inline]
    pub fn address_of(&self, row: usize, head: usize) -> u64 {
        self.address
            + ((row * self.row_stride + head * self.head_stride) * self.dtype.size()) as u64
    }

    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        debug_assert!(rows.end <= self.rows);
        Self { address: self.address_of(rows.start, 0), rows: rows.len(), ..self }
    }

    pub fn slice_heads(self, heads: Range<usize>) -> Self {
        debug_assert!(heads.end <= self.heads);
        Self { address: self.address_of(0, heads.start), heads: heads.len(), ..self }
    }

    pub fn slice_dim(self, columns: Range<usize>) -> Self {
        debug_assert!(columns.end <= self.dim);
        let address = self.address + (columns.start * self.dtype.size()) as u64;
        Self { address, dim: columns.len(), ..self }
    }

    /// Swaps the first two axes.
    pub fn transposed(self) -> Self {
        let Self { rows, heads, row_stride, head_stride, .. } = self;
        Self { rows: heads, heads: rows, row_stride: head_stride, head_stride: row_stride, ..self }
    }
}
