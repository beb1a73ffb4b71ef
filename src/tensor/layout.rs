//! Shapes and strides, and the checks that keep a view inside its memory.

use crate::device::raw::Raw;
use crate::{DType, Error, Result};

/// Where the elements of a `[rows, heads, dim]` tensor lie in a slice.
///
/// An array converts to a dense layout: `[n]` and `[a, b]` gain trailing axes of 1, and
/// `[batch, tokens, heads, dim]` becomes `[batch × tokens, heads, dim]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    shape: [usize; 3],
    strides: [usize; 2],
    offset: usize,
}

impl Layout {
    /// Strides count elements. The last axis is contiguous.
    pub fn strided(shape: [usize; 3], row_stride: usize, head_stride: usize) -> Self {
        Self { shape, strides: [row_stride, head_stride], offset: 0 }
    }

    /// Starts at element `offset` of the slice.
    #[must_use]
    pub fn at_offset(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// The elements from the slice's start to the tensor's end, if that many can exist.
    pub fn extent(&self, dtype: DType) -> Result<usize> {
        let fits = |elements: &u128| *elements <= (isize::MAX as usize / dtype.size()) as u128;
        let [rows, heads, dim] = self.shape.map(|extent| extent.max(1) as u128);
        let [row_stride, head_stride] = self.strides.map(|stride| stride as u128);
        let count = (rows * heads).saturating_mul(dim);
        let end = [(rows - 1) * row_stride, (heads - 1) * head_stride, dim, self.offset as u128]
            .into_iter()
            .fold(0, u128::saturating_add);
        if ![count, end, row_stride, head_stride].iter().all(fits) {
            return Err(Error::tensor("a tensor", self, "to fit in the address space"));
        }
        Ok(if self.shape.contains(&0) { 0 } else { end as usize })
    }

    /// Places the tensor in a slice of `available` elements at `address`.
    pub(super) fn place(&self, address: u64, dtype: DType, available: usize) -> Result<Raw> {
        let extent = self.extent(dtype)?;
        if extent > available {
            let found = format!("{available} elements");
            return Err(Error::tensor("a view's memory", found, format!("{extent} for {self}")));
        }
        let address = address.wrapping_add((self.offset * dtype.size()) as u64);
        let mut raw = Raw::dense(address, dtype, self.shape);
        // The stride of an axis with one entry means nothing, and frameworks leave anything there.
        if raw.heads > 1 {
            raw.head_stride = self.strides[1];
        }
        if raw.rows > 1 {
            raw.row_stride = self.strides[0];
        }
        Ok(raw)
    }

    /// Refuses a layout in which two indices may reach one element.
    pub(super) fn check_exclusive(&self) -> Result<()> {
        let mut axes = [0, 1].map(|axis| (self.strides[axis], self.shape[axis]));
        axes.sort_unstable();
        let mut covered = self.shape[2];
        for (stride, extent) in axes.into_iter().filter(|&(_, extent)| extent > 1) {
            if stride < covered && !self.shape.contains(&0) {
                return Err(Error::tensor("a mutable view", self, "elements that do not overlap"));
            }
            covered = covered.saturating_add(stride.saturating_mul(extent - 1));
        }
        Ok(())
    }

    pub(super) fn is_dense(&self) -> bool {
        *self == self.shape.into()
    }
}

impl std::fmt::Display for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { shape, strides, offset } = self;
        write!(f, "shape {shape:?} with strides {strides:?} at offset {offset}")
    }
}

impl From<[usize; 1]> for Layout {
    fn from([rows]: [usize; 1]) -> Self {
        [rows, 1, 1].into()
    }
}

impl From<[usize; 2]> for Layout {
    fn from([rows, columns]: [usize; 2]) -> Self {
        [rows, columns, 1].into()
    }
}

impl From<[usize; 3]> for Layout {
    fn from([rows, heads, dim]: [usize; 3]) -> Self {
        Self::strided([rows, heads, dim], heads.saturating_mul(dim), dim)
    }
}

impl From<[usize; 4]> for Layout {
    fn from([batch, tokens, heads, dim]: [usize; 4]) -> Self {
        [batch.saturating_mul(tokens), heads, dim].into()
    }
}
