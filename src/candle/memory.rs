//! Views of candle's memory.

use candle_core::backend::BackendDevice;
use candle_core::cpu_backend::CpuDevice;
#[cfg(feature = "candle-cuda")]
use candle_core::cuda::CudaStorageSlice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Result, Shape, Storage, StorageRef, Tensor};

use crate::device::kernels::RowCopy;
use crate::{AsView, Device, Error, Layout, View, ViewMut};

/// Makes a [`View`] or a [`ViewMut`] of whichever slice the storage holds.
macro_rules! view_storage {
    ($view:ident, $storage:expr, $layout:expr, $name:expr) => {
        match $storage {
            Storage::Cpu(CpuStorage::BF16(data)) => $view::from_slice(data, $layout),
            Storage::Cpu(CpuStorage::F16(data)) => $view::from_slice(data, $layout),
            Storage::Cpu(CpuStorage::F32(data)) => $view::from_slice(data, $layout),
            #[cfg(feature = "candle-cuda")]
            Storage::Cuda(candle_core::CudaStorage { slice, .. }) => match slice {
                CudaStorageSlice::BF16(data) => $view::from_cuda(data, $layout),
                CudaStorageSlice::F16(data) => $view::from_cuda(data, $layout),
                CudaStorageSlice::F32(data) => $view::from_cuda(data, $layout),
                _ => Err(Error::tensor($name, "another type", "bf16, f16 or f32")),
            },
            other => {
                let found = format!("type {:?} on {:?}", other.dtype(), other.device().location());
                Err(Error::tensor($name, found, "bf16, f16 or f32 on the device of the call"))
            }
        }
    };
}

/// A candle tensor, outside of the graph, that can be viewed as it lies.
pub(super) struct Operand {
    name: &'static str,
    tensor: Tensor,
    layout: Layout,
}

/// An [`Operand`] that nothing can write meanwhile.
pub(super) struct Locked<'a> {
    operand: &'a Operand,
    storage: StorageRef<'a>,
}

impl Operand {
    /// `tensor` as a dense tensor of `shape`. It is copied unless it is contiguous.
    pub fn dense(name: &'static str, tensor: &Tensor, shape: impl Into<Layout>) -> Result<Self> {
        let tensor = tensor.detach().contiguous()?;
        Ok(Self { name, layout: shape.into().at_offset(tensor.layout().start_offset()), tensor })
    }

    /// A `[rows, heads, dim]` or `[batch, rows, heads, dim]` tensor. It is copied only if attention
    /// on `device` cannot take its strides.
    pub fn strided(name: &'static str, tensor: &Tensor, device: &Device) -> Result<Self> {
        let shape = rows_heads_dim(name, tensor.dims())?;
        if let Some(layout) = strided_layout(tensor.layout(), shape) {
            let operand = Self { name, tensor: tensor.detach(), layout };
            let raw = operand.lock()?.view().on(device, name)?;
            if device.kernels.check_operand(name, &raw).is_ok() {
                return Ok(operand);
            }
        }
        Self::dense(name, &tensor.detach().force_contiguous()?, shape)
    }

    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    pub fn lock(&self) -> Result<Locked<'_>> {
        let locked = Locked { operand: self, storage: self.tensor.storage_and_layout().0 };
        locked.try_view()?;
        Ok(locked)
    }
}

impl Locked<'_> {
    fn try_view(&self) -> crate::Result<View<'_>> {
        view_storage!(View, &*self.storage, self.operand.layout, self.operand.name)
    }
}

impl AsView for Locked<'_> {
    fn view(&self) -> View<'_> {
        self.try_view().expect("the same view was made when the tensor was locked")
    }
}

/// The shape with its batch axis, if it has one, merged into the rows.
pub(super) fn rows_heads_dim(name: &'static str, dims: &[usize]) -> crate::Result<[usize; 3]> {
    match *dims {
        [rows, heads, dim] => Ok([rows, heads, dim]),
        [batch, rows, heads, dim] => Ok([batch.saturating_mul(rows), heads, dim]),
        _ => {
            let expected = "[rows, heads, dim] or [batch, rows, heads, dim]";
            Err(Error::tensor(name, format!("shape {dims:?}"), expected))
        }
    }
}

/// The layout, if the last axis is contiguous and one stride leads through all rows of the batch.
fn strided_layout(layout: &candle_core::Layout, shape: [usize; 3]) -> Option<Layout> {
    let (row_stride, head_stride) = match (layout.dims(), layout.stride()) {
        (_, &[row, head, 1]) | ([1, ..], &[_, row, head, 1]) | ([_, 1, ..], &[row, _, head, 1]) => {
            (row, head)
        }
        (&[_, rows, ..], &[batch, row, head, 1]) if batch == rows * row => (row, head),
        _ => return None,
    };
    Some(Layout::strided(shape, row_stride, head_stride).at_offset(layout.start_offset()))
}

/// Fresh memory of candle's, which an op fills before it becomes a tensor.
pub(super) struct Output {
    pub storage: Storage,
    pub shape: Shape,
}

impl Output {
    pub fn new(
        device: &candle_core::Device,
        dtype: DType,
        shape: impl Into<Shape>,
    ) -> Result<Self> {
        let shape = shape.into();
        let storage = match device {
            candle_core::Device::Cuda(gpu) => {
                // SAFETY: only kernels touch the memory, and each op writes all of its outputs.
                Storage::Cuda(unsafe { gpu.alloc_uninit(&shape, dtype)? })
            }
            _ => Storage::Cpu(CpuDevice.zeros_impl(&shape, dtype)?),
        };
        Ok(Self { storage, shape })
    }

    pub fn like(tensor: &Tensor) -> Result<Self> {
        Self::new(tensor.device(), tensor.dtype(), tensor.shape())
    }

    pub fn copy_of(device: &Device, name: &'static str, tensor: &Tensor) -> Result<Self> {
        let source = Operand::dense(name, tensor, [1, 1, tensor.elem_count()])?;
        Self::like(tensor)?.filled(device, source.lock()?)
    }

    /// Copies `source`, which has as many elements, into the memory.
    pub fn filled(mut self, device: &Device, source: impl AsView) -> Result<Self> {
        let (source, name) = (source.view(), "a result");
        let from = source.on(device, name)?;
        let target = self.view_mut(from.shape())?;
        let to = target.view().on(device, name)?;
        if !from.is_empty() {
            let copy = RowCopy { from: from.into(), to: to.into(), rows: from.rows, add: false };
            // SAFETY: both views are of one shape and borrowed meanwhile, and the target is fresh.
            unsafe { device.kernels.copy_rows(device.runtime.stream(), &copy)? };
        }
        drop(target);
        Ok(self)
    }

    pub fn view_mut(&mut self, layout: impl Into<Layout>) -> crate::Result<ViewMut<'_>> {
        view_storage!(ViewMut, &mut self.storage, layout, "a result")
    }

    pub fn into_tensor(self) -> Tensor {
        Tensor::from_storage(self.storage, self.shape, BackpropOp::none(), false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_strides_that_attention_cannot_take_are_copied() -> Result<()> {
        let (device, name) = (Device::cpu(), "q");
        let address =
            |operand: Operand| Result::Ok(operand.lock()?.view().on(&device, name)?.address);
        let source = Tensor::zeros((2, 6, 4, 8), DType::F32, &candle_core::Device::Cpu)?;
        let start = address(Operand::dense(name, &source, [source.elem_count()])?)?;
        let memory = start..start + 4 * source.elem_count() as u64;
        for (tensor, is_read_in_place) in [
            (source.clone(), true),
            (source.narrow(2, 1, 2)?, true),
            (source.get(1)?.transpose(0, 1)?, true),
            (source.narrow(0, 1, 1)?.transpose(1, 2)?, true),
            (source.narrow(1, 3, 1)?, true),
            (source.transpose(1, 2)?, false),
            (source.transpose(2, 3)?, false),
        ] {
            let address = address(Operand::strided(name, &tensor, &device)?)?;
            assert_eq!(memory.contains(&address), is_read_in_place, "{:?}", tensor.layout());
        }
        Ok(())
    }
}
