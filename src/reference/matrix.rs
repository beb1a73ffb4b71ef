//! Just enough of a float64 matrix.

/// Dense and row-major.
pub(super) struct Matrix {
    values: Vec<f64>,
    rows: usize,
    columns: usize,
}

/// A matrix, perhaps transposed, as a factor of a product.
#[derive(Clone, Copy)]
pub(super) struct Factor<'a> {
    values: &'a [f64],
    shape: [usize; 2],
    strides: [isize; 2],
}

impl Matrix {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        Self { values: vec![0.0; rows * columns], rows, columns }
    }

    /// Some rows of `values`, which has `columns` elements in each.
    pub fn gather<T: Copy + Into<f64>>(
        values: &[T],
        columns: usize,
        rows: impl ExactSizeIterator<Item = usize>,
    ) -> Self {
        let mut matrix = Self::zeros(rows.len(), columns);
        for (to, from) in rows.enumerate() {
            let pairs = matrix.row_mut(to).iter_mut().zip(&values[from * columns..]);
            pairs.for_each(|(to, &from)| *to = from.into());
        }
        matrix
    }

    pub fn row(&self, row: usize) -> &[f64] {
        &self.values[row * self.columns..][..self.columns]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f64] {
        &mut self.values[row * self.columns..][..self.columns]
    }

    pub fn plain(&self) -> Factor<'_> {
        let shape = [self.rows, self.columns];
        Factor { values: &self.values, shape, strides: [self.columns as isize, 1] }
    }

    pub fn transposed(&self) -> Factor<'_> {
        let shape = [self.columns, self.rows];
        Factor { values: &self.values, shape, strides: [1, self.columns as isize] }
    }
}

impl std::ops::Mul for Factor<'_> {
    type Output = Matrix;

    fn mul(self, right: Self) -> Matrix {
        let ([rows, depth], columns) = (self.shape, right.shape[1]);
        assert_eq!(depth, right.shape[0]);
        let mut product = Matrix::zeros(rows, columns);
        let to = product.values.as_mut_ptr();
        let (a, [a_rows, a_columns]) = (self.values.as_ptr(), self.strides);
        let (b, [b_rows, b_columns]) = (right.values.as_ptr(), right.strides);
        // SAFETY: the shapes agree, and each matrix is dense.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                rows, columns, depth,
                to, 1, columns as isize, false,
                a, a_columns, a_rows,
                b, b_columns, b_rows,
                0.0, 1.0, false, false, false, gemm::Parallelism::None,
            );
        };
        product
    }
}
