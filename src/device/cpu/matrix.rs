//! A thread's working matrices, and their products.

use std::ops::Range;

/// The f32s of a cache line, which is also the widest vector.
pub(super) const LINE: usize = 16;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LINE]);

/// Row-major f32s. Each row starts on a cache line.
pub(super) struct Matrix {
    lines: Vec<Line>,
    columns: usize,
    stride: usize,
}

/// A rectangle of a [`Matrix`], perhaps transposed.
#[derive(Clone, Copy)]
pub(super) struct Submatrix<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

/// A rectangle of a [`Matrix`] that a product goes into.
pub(super) struct SubmatrixMut<'a> {
    values: &'a mut [f32],
    shape: [usize; 2],
    stride: usize,
}

impl Matrix {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        // With an odd number of lines in a row, a column spreads over all sets of the cache.
        let lines = columns.div_ceil(LINE) | 1;
        Self { lines: vec![Line([0.0; LINE]); rows * lines], columns, stride: lines * LINE }
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[row * self.stride..][..self.columns]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[row * self.stride..][..self.columns]
    }

    pub fn clear(&mut self, rows: usize) {
        self.lines[..rows * self.stride / LINE].fill(Line([0.0; LINE]));
    }

    /// Makes this matrix's first columns the first `rows` rows of `source`.
    pub fn transpose_from(&mut self, source: &Self, rows: usize) {
        let values: &[f32] = bytemuck::cast_slice(&source.lines);
        let lines_per_row = self.stride / LINE;
        for (index, strip) in
            values[..rows * source.stride].chunks(LINE * source.stride).enumerate()
        {
            for (column, row) in self.lines.chunks_exact_mut(lines_per_row).enumerate() {
                let from = strip.chunks_exact(source.stride).map(|row| row[column]);
                row[index].0.iter_mut().zip(from).for_each(|(to, from)| *to = from);
            }
        }
    }

    pub fn submatrix(&self, rows: &Range<usize>, columns: &Range<usize>) -> Submatrix<'_> {
        let values = &bytemuck::cast_slice(&self.lines)[self.extent(rows, columns)];
        Submatrix { values, shape: [rows.len(), columns.len()], strides: [self.stride, 1] }
    }

    pub fn submatrix_mut(
        &mut self,
        rows: &Range<usize>,
        columns: &Range<usize>,
    ) -> SubmatrixMut<'_> {
        let extent = self.extent(rows, columns);
        let values = &mut bytemuck::cast_slice_mut(&mut self.lines)[extent];
        SubmatrixMut { values, shape: [rows.len(), columns.len()], stride: self.stride }
    }

    pub fn rows(&self, rows: &Range<usize>) -> Submatrix<'_> {
        self.submatrix(rows, &(0..self.columns))
    }

    pub fn rows_mut(&mut self, rows: &Range<usize>) -> SubmatrixMut<'_> {
        self.submatrix_mut(rows, &(0..self.columns))
    }

    pub fn columns(&self, columns: &Range<usize>) -> Submatrix<'_> {
        self.submatrix(&(0..self.lines.len() * LINE / self.stride), columns)
    }

    /// From the first element of a rectangle to its last.
    fn extent(&self, rows: &Range<usize>, columns: &Range<usize>) -> Range<usize> {
        assert!(!rows.is_empty() && !columns.is_empty() && columns.end <= self.columns);
        rows.start * self.stride + columns.start..(rows.end - 1) * self.stride + columns.end
    }
}

impl Submatrix<'_> {
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }
}

impl SubmatrixMut<'_> {
    /// `self = factor × left × right`.
    pub fn set_product(self, factor: f32, left: Submatrix<'_>, right: Submatrix<'_>) {
        self.multiply(false, factor, left, right);
    }

    /// `self += factor × left × right`.
    pub fn add_product(self, factor: f32, left: Submatrix<'_>, right: Submatrix<'_>) {
        self.multiply(true, factor, left, right);
    }

    fn multiply(self, accumulate: bool, factor: f32, left: Submatrix<'_>, right: Submatrix<'_>) {
        let ([rows, columns], depth) = (self.shape, left.shape[1]);
        assert!(left.shape[0] == rows && right.shape == [depth, columns]);
        // SAFETY: the shapes agree, and each part borrows every element of its shape.
        unsafe {
            gemm::gemm(
                rows,
                columns,
                depth,
                self.values.as_mut_ptr(),
                1,
                self.stride as isize,
                accumulate,
                left.values.as_ptr(),
                left.strides[1] as isize,
                left.strides[0] as isize,
                right.values.as_ptr(),
                right.strides[1] as isize,
                right.strides[0] as isize,
                1.0,
                factor,
                false,
                false,
                false,
                gemm::Parallelism::None,
            );
        }
    }
}
