//! A framework's memory, as the inputs and outputs of calls.

use super::framework::Fallible;
use super::{Description, Framework};
use crate::device::kernels::RowCopy;
use crate::{AsView, DType, Device, Error, Layout, Result, ViewMut};

/// A tensor's device, type and shape: enough to allocate a dense one like it.
pub(crate) struct Form<F: Framework> {
    pub device: F::Device,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl<F: Framework> Form<F> {
    pub fn of(name: &'static str, tensor: &F::Tensor) -> Result<Self> {
        let Description { shape, device, .. } = F::describe(name, tensor)?;
        Ok(Self { device, dtype: F::dtype(name, tensor)?, shape })
    }

    pub fn with(&self, dtype: DType, shape: Vec<usize>) -> Self {
        Self { device: self.device.clone(), dtype, shape }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn allocate(&self) -> Fallible<Output<F>, F> {
        Ok(Output { storage: F::allocate(&self.device, self.dtype, &self.shape)? })
    }

    pub fn zeros(&self, device: &Device) -> Fallible<F::Tensor, F> {
        let mut output = self.allocate()?;
        let target = output.view_mut([1, 1, self.len()])?;
        let raw = target.view().on(device, "a result")?;
        if !raw.is_empty() {
            // SAFETY: the memory is fresh, and borrowed meanwhile.
            unsafe { device.kernels.fill(device.runtime.stream(), raw.into(), raw.rows, 0.0)? };
        }
        drop(target);
        Ok(output.into_tensor())
    }

    /// A copy of `source`, which has as many elements.
    pub fn filled(&self, device: &Device, source: impl AsView) -> Fallible<Output<F>, F> {
        let (source, name, mut output) = (source.view(), "a result", self.allocate()?);
        let from = source.on(device, name)?;
        let target = output.view_mut(from.shape())?;
        let to = target.view().on(device, name)?;
        if (to.shape(), to.dtype) != (from.shape(), from.dtype) {
            Err(Error::tensor(name, format!("{target:?}"), format!("{source:?}")))?;
        }
        if !from.is_empty() {
            let copy = RowCopy::new(from.into(), to.into(), from.rows);
            // SAFETY: both views are of one shape and borrowed meanwhile, and the target is fresh.
            unsafe { device.kernels.copy_rows(device.runtime.stream(), &[copy])? };
        }
        drop(target);
        Ok(output)
    }
}

impl<F: Framework> std::fmt::Display for Form<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "type {} and shape {:?}", self.dtype, self.shape)
    }
}

/// Fresh memory, which an op fills before it becomes a tensor.
pub(crate) struct Output<F: Framework> {
    pub storage: F::Storage,
}

impl<F: Framework> Output<F> {
    pub fn copy_of(device: &Device, name: &'static str, tensor: &F::Tensor) -> Fallible<Self, F> {
        let form = Form::of(name, tensor)?;
        let source = Operand::<F>::dense(name, tensor, [1, 1, form.len()])?;
        form.filled(device, source.read()?)
    }

    pub fn view_mut(&mut self, layout: impl Into<Layout>) -> Result<ViewMut<'_>> {
        F::write(&mut self.storage, layout.into())
    }

    pub fn into_tensor(self) -> F::Tensor {
        F::constant(self.storage)
    }
}

/// A tensor outside the graph, with a layout under which attention can read it in place.
pub(crate) struct Operand<F: Framework> {
    pub tensor: F::Tensor,
    layout: Layout,
}

impl<F: Framework> Operand<F> {
    /// `tensor` as a dense tensor of `shape`. It is copied unless it is dense.
    pub fn dense(
        name: &'static str,
        tensor: &F::Tensor,
        shape: impl Into<Layout>,
    ) -> Fallible<Self, F> {
        let is_dense = is_dense(&F::describe(name, tensor)?);
        F::dtype(name, tensor)?;
        let tensor = if is_dense { F::detach(tensor)? } else { F::dense_copy(tensor)? };
        Ok(Self { tensor, layout: shape.into() })
    }

    /// A `[rows, heads, dim]` or `[batch, rows, heads, dim]` tensor. It is copied only if attention
    /// on `device` cannot take its strides.
    pub fn strided(name: &'static str, tensor: &F::Tensor, device: &Device) -> Fallible<Self, F> {
        let description = F::describe(name, tensor)?;
        F::dtype(name, tensor)?;
        let shape = rows_heads_dim(name, &description.shape)?;
        if let Some(layout) = strided_layout(&description, shape) {
            let operand = Self { tensor: F::detach(tensor)?, layout };
            let raw = operand.read()?.view().on(device, name)?;
            if device.kernels.check_operand(name, &raw).is_ok() {
                return Ok(operand);
            }
        }
        Ok(Self { tensor: F::dense_copy(tensor)?, layout: shape.into() })
    }

    /// A tensor like LSE, as `[heads, rows]`.
    pub fn statistic(name: &'static str, tensor: &F::Tensor) -> Fallible<Self, F> {
        Self::dense(name, tensor, heads_rows(&F::describe(name, tensor)?.shape))
    }

    pub fn read(&self) -> Result<impl AsView> {
        F::read(&self.tensor, self.layout)
    }
}

/// The shape with its batch axis, if it has one, merged into the rows.
pub(crate) fn rows_heads_dim(name: &'static str, shape: &[usize]) -> Result<[usize; 3]> {
    match *shape {
        [rows, heads, dim] => Ok([rows, heads, dim]),
        [batch, rows, heads, dim] => Ok([batch.saturating_mul(rows), heads, dim]),
        _ => {
            let expected = "[rows, heads, dim] or [batch, rows, heads, dim]";
            Err(Error::tensor(name, format!("shape {shape:?}"), expected))
        }
    }
}

/// The shape as `[heads, rows]`: its first axis, and the product of all the others.
pub(crate) fn heads_rows(shape: &[usize]) -> [usize; 2] {
    shape.split_first().map_or([1, 1], |(&heads, rows)| [heads, rows.iter().product()])
}

fn is_dense<D>(Description { shape, strides, .. }: &Description<D>) -> bool {
    let mut axes = shape.iter().zip(strides).rev().filter(|&(&extent, _)| extent != 1);
    axes.try_fold(1, |dense, (extent, &stride)| (stride == dense).then(|| dense * extent)).is_some()
}

/// The layout, if the last axis is contiguous and one stride leads through all rows of the batch.
fn strided_layout<D>(description: &Description<D>, shape: [usize; 3]) -> Option<Layout> {
    let (row_stride, head_stride) = match (&*description.shape, &*description.strides) {
        (_, &[row, head, 1]) | ([1, ..], &[_, row, head, 1]) | ([_, 1, ..], &[row, _, head, 1]) => {
            (row, head)
        }
        (&[_, rows, ..], &[batch, row, head, 1]) if batch == rows * row => (row, head),
        _ => return None,
    };
    Some(Layout::strided(shape, row_stride, head_stride))
}
