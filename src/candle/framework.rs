//! candle's memory and ops, as the shared ops ask for them.

use candle_core::backend::BackendDevice;
use candle_core::backprop::GradStore;
use candle_core::cpu_backend::CpuDevice;
#[cfg(feature = "candle-cuda")]
use candle_core::cuda::CudaStorageSlice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, Result, Shape, Storage, StorageRef, Tensor};

use super::nodes::Chain;
use crate::adapter::{Description, Framework, Op};
use crate::{AsView, DType, Device, Error, Group, Layout, View, ViewMut};

/// candle, as a [`Framework`].
#[derive(Debug, Default)]
pub struct Candle {
    pub(super) chain: Chain,
}

/// Makes a [`View`] or a [`ViewMut`] of whichever slice the storage holds.
macro_rules! view_storage {
    ($view:ident, $storage:expr, $layout:expr) => {
        match $storage {
            Storage::Cpu(CpuStorage::BF16(data)) => $view::from_slice(data, $layout),
            Storage::Cpu(CpuStorage::F16(data)) => $view::from_slice(data, $layout),
            Storage::Cpu(CpuStorage::F32(data)) => $view::from_slice(data, $layout),
            #[cfg(feature = "candle-cuda")]
            Storage::Cuda(candle_core::CudaStorage { slice, .. }) => match slice {
                CudaStorageSlice::BF16(data) => $view::from_cuda(data, $layout),
                CudaStorageSlice::F16(data) => $view::from_cuda(data, $layout),
                CudaStorageSlice::F32(data) => $view::from_cuda(data, $layout),
                _ => Err(Error::tensor("a tensor", "another type", "bf16, f16 or f32")),
            },
            other => {
                let found = format!("type {:?} on {:?}", other.dtype(), other.device().location());
                Err(Error::tensor("a tensor", found, "bf16, f16 or f32 on the device of the call"))
            }
        }
    };
}

impl Framework for Candle {
    type Tensor = Tensor;
    type Device = candle_core::Device;
    type Storage = (Storage, Shape);
    type Gradients = GradStore;
    type Error = candle_core::Error;

    fn open(device: &Self::Device) -> crate::Result<Device> {
        super::device(device)
    }

    fn describe(_: &'static str, tensor: &Tensor) -> crate::Result<Description<Self::Device>> {
        let (shape, strides) = (tensor.dims().into(), tensor.stride().into());
        Ok(Description { shape, strides, device: tensor.device().clone() })
    }

    fn dtype(name: &'static str, tensor: &Tensor) -> crate::Result<DType> {
        match tensor.dtype() {
            candle_core::DType::BF16 => Ok(DType::Bf16),
            candle_core::DType::F16 => Ok(DType::F16),
            candle_core::DType::F32 => Ok(DType::F32),
            other => Err(Error::tensor(name, format!("type {other:?}"), "bf16, f16 or f32")),
        }
    }

    fn read(tensor: &Tensor, layout: Layout) -> crate::Result<impl AsView> {
        let layout = layout.at_offset(tensor.layout().start_offset());
        let locked = Locked { storage: tensor.storage_and_layout().0, layout };
        locked.try_view()?;
        Ok(locked)
    }

    fn allocate(device: &Self::Device, dtype: DType, shape: &[usize]) -> Result<Self::Storage> {
        let dtype = match dtype {
            DType::Bf16 => candle_core::DType::BF16,
            DType::F16 => candle_core::DType::F16,
            DType::F32 => candle_core::DType::F32,
        };
        let shape = Shape::from(shape);
        let storage = match device {
            candle_core::Device::Cuda(gpu) => {
                // SAFETY: only kernels touch the memory, and each op writes all of its outputs.
                Storage::Cuda(unsafe { gpu.alloc_uninit(&shape, dtype)? })
            }
            _ => Storage::Cpu(CpuDevice.zeros_impl(&shape, dtype)?),
        };
        Ok((storage, shape))
    }

    fn write((storage, _): &mut Self::Storage, layout: Layout) -> crate::Result<ViewMut<'_>> {
        view_storage!(ViewMut, storage, layout)
    }

    fn constant((storage, shape): Self::Storage) -> Tensor {
        Tensor::from_storage(storage, shape, BackpropOp::none(), false)
    }

    fn detach(tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.detach())
    }

    fn dense_copy(tensor: &Tensor) -> Result<Tensor> {
        tensor.detach().force_contiguous()
    }

    fn to_f32(tensor: &Tensor) -> Result<Tensor> {
        tensor.to_dtype(candle_core::DType::F32)
    }

    fn sum_by_index(values: &Tensor, indices: &[u32], count: usize) -> Result<Tensor> {
        let zeros = Tensor::zeros(count, candle_core::DType::F32, values.device())?;
        if indices.is_empty() {
            return Ok(zeros);
        }
        let indices = Tensor::new(indices, values.device())?;
        zeros.index_add(&indices, &Self::to_f32(values)?.contiguous()?, 0)
    }

    fn record(&self, group: &Group, op: Op<'_, Self>) -> Result<Vec<Tensor>> {
        self.chain.record(group, op)
    }

    fn backward(self, loss: &Tensor) -> Result<GradStore> {
        let gradients = match self.chain.last_link() {
            Some(link) => loss.broadcast_add(&link.to_dtype(loss.dtype())?)?.backward()?,
            None => loss.backward()?,
        };
        // Unless they are detached, the gradients keep the micro-batch's activations alive.
        let mut detached = GradStore::default();
        for &id in gradients.get_ids() {
            if let Some(gradient) = gradients.get_id(id) {
                detached.insert_id(id, gradient.detach());
            }
        }
        Ok(detached)
    }
}

/// A tensor's memory, which nothing can write meanwhile.
struct Locked<'a> {
    storage: StorageRef<'a>,
    layout: Layout,
}

impl Locked<'_> {
    fn try_view(&self) -> crate::Result<View<'_>> {
        view_storage!(View, &*self.storage, self.layout)
    }
}

impl AsView for Locked<'_> {
    fn view(&self) -> View<'_> {
        self.try_view().expect("the same view was made when the tensor was locked")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapter::memory::Operand;

    #[test]
    fn only_strides_that_attention_cannot_take_are_copied() -> Result<()> {
        let (device, name) = (Device::cpu(), "q");
        let address = |operand: Operand<Candle>| {
            Result::Ok(operand.read()?.view().on(&device, name)?.address)
        };
        let source =
            Tensor::zeros((2, 6, 4, 8), candle_core::DType::F32, &candle_core::Device::Cpu)?;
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
