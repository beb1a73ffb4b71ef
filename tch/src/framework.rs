//! libtorch's memory, ops and graph, as the shared ops ask for them.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use ringattn::adapter::{Backward, Description, Framework, Op, collective};
use ringattn::{AsView, DType, Device, Error, Group, Layout, Result, View, ViewMut};
use tch::{Kind, Tensor};

use crate::{attempt, shim};

/// libtorch, as a [`Framework`].
#[derive(Debug, Default)]
pub struct Libtorch {
    /// An extra, empty output of each op whose backward pass needs other ranks.
    links: RefCell<Vec<Tensor>>,
    /// Why a backward pass failed. libtorch passes on only an error's message, and not its kind.
    failure: Arc<OnceLock<Error>>,
}

/// A new tensor, whose memory nothing else refers to.
#[derive(Debug)]
pub struct Fresh(Tensor);

impl Framework for Libtorch {
    type Tensor = Tensor;
    type Device = tch::Device;
    type Storage = Fresh;
    /// Nothing: libtorch adds the gradients to each parameter's `grad()`.
    type Gradients = ();
    type Error = Error;

    fn open(device: &tch::Device) -> Result<Device> {
        crate::device(*device)
    }

    fn describe(name: &'static str, tensor: &Tensor) -> Result<Description<tch::Device>> {
        // This refuses the tensors at which tch's `size` and `stride` would panic.
        shim::memory(name, tensor)?;
        let unsigned = |list: Vec<i64>| list.into_iter().map(|entry| entry as usize).collect();
        let (shape, strides) = (unsigned(tensor.size()), unsigned(tensor.stride()));
        Ok(Description { shape, strides, device: tensor.device() })
    }

    fn dtype(name: &'static str, tensor: &Tensor) -> Result<DType> {
        shim::memory(name, tensor)?;
        match attempt(|| tensor.f_kind())? {
            Kind::BFloat16 => Ok(DType::Bf16),
            Kind::Half => Ok(DType::F16),
            Kind::Float => Ok(DType::F32),
            other => {
                let (found, expected) = (format!("type {other:?}"), "bf16, f16 or f32".into());
                Err(Error::Tensor { name, found, expected })
            }
        }
    }

    fn read(tensor: &Tensor, layout: Layout) -> Result<impl AsView> {
        let (device, address, dtype) = locate(tensor, layout)?;
        // SAFETY: the layout is within the storage, which the borrowed tensor keeps alive. libtorch
        // reuses memory only in the order of its stream, which is the device's.
        unsafe { View::from_raw(&device, address, dtype, layout) }
    }

    fn allocate(device: &tch::Device, dtype: DType, shape: &[usize]) -> Result<Fresh> {
        let kind = match dtype {
            DType::Bf16 => Kind::BFloat16,
            DType::F16 => Kind::Half,
            DType::F32 => Kind::Float,
            _ => return Err(Error::Unsupported(format!("{dtype} with tch"))),
        };
        let shape = Vec::from_iter(shape.iter().map(|&extent| extent as i64));
        attempt(|| match device {
            // Rust code on the host must not see uninitialised memory.
            tch::Device::Cpu => Tensor::f_zeros(shape, (kind, *device)),
            _ => Tensor::f_empty(shape, (kind, *device)),
        })
        .map(Fresh)
    }

    fn write(Fresh(tensor): &mut Fresh, layout: Layout) -> Result<ViewMut<'_>> {
        let (device, address, dtype) = locate(tensor, layout)?;
        // SAFETY: as in `read`, and the memory is borrowed exclusively.
        unsafe { ViewMut::from_raw(&device, address, dtype, layout) }
    }

    fn constant(Fresh(tensor): Fresh) -> Tensor {
        tensor
    }

    fn detach(tensor: &Tensor) -> Result<Tensor> {
        attempt(|| tensor.f_detach())
    }

    fn dense_copy(tensor: &Tensor) -> Result<Tensor> {
        attempt(|| {
            let mut copy = Tensor::f_empty(tensor.size(), (tensor.f_kind()?, tensor.device()))?;
            copy.f_copy_(&tensor.f_detach()?).map(|()| copy)
        })
    }

    fn to_f32(tensor: &Tensor) -> Result<Tensor> {
        attempt(|| tensor.f_to_kind(Kind::Float))
    }

    fn sum_by_index(values: &Tensor, indices: &[u32], count: usize) -> Result<Tensor> {
        let (values, device) = (Self::to_f32(values)?, values.device());
        let indices = Vec::from_iter(indices.iter().copied().map(i64::from));
        attempt(|| {
            let indices = Tensor::f_from_slice(&indices)?.f_to_device(device)?;
            let zeros = Tensor::f_zeros([count as i64], (Kind::Float, device))?;
            // `index_add` sums in a fixed order only on the CPU, and `index_put` only on a GPU.
            match device {
                tch::Device::Cpu => zeros.f_index_add(0, &indices, &values),
                _ => zeros.f_index_put(&[Some(indices)], &values, true),
            }
        })
    }

    fn record(&self, group: &Group, op: Op<'_, Self>) -> Result<Vec<Tensor>> {
        let Op { inputs, outputs, mut kept, keeps_outputs, backward, differentiate, .. } = op;
        let (mut inputs, mut outputs) =
            (inputs.to_vec(), Vec::from_iter(outputs.into_iter().map(Self::constant)));
        if keeps_outputs {
            kept.extend(outputs.iter().map(Tensor::shallow_clone));
        }
        let (output_count, device) = (outputs.len(), inputs[0].device());
        let empty = || Tensor::f_empty([0], (Kind::Float, device));
        let variable;
        if backward == Backward::AlwaysCollective {
            variable = attempt(|| empty()?.f_set_requires_grad(true))?;
            inputs.push(&variable);
        }
        if backward != Backward::Local {
            outputs.push(attempt(empty)?);
            // libtorch has one thread for each GPU's backward passes. Ranks that share a GPU would
            // wait there for each other. One thread also runs all nodes strictly last first.
            shim::differentiate_on_this_thread();
        }

        let (group, failure) = (group.clone(), self.failure.clone());
        let node = move |arguments: Result<shim::Arguments>| {
            let pass = || arguments.and_then(|(kept, upstream)| differentiate(&kept, &upstream));
            collective(&group, pass).inspect_err(|error| _ = failure.set(error.clone()))
        };
        shim::record(&inputs, &mut outputs, &kept, Box::new(node))?;
        self.links.borrow_mut().extend(outputs.drain(output_count..).filter(Tensor::requires_grad));
        Ok(outputs)
    }

    fn backward(self, loss: &Tensor) -> Result<()> {
        shim::memory("the loss", loss)?;
        let links = self.links.into_inner();
        let differentiate = || {
            let root = match links.is_empty() {
                true => loss.shallow_clone(),
                false => loss.f_add(&Tensor::f_cat(&links, 0)?.f_sum(Kind::Float)?)?,
            };
            if root.requires_grad() { root.f_backward() } else { Ok(()) }
        };
        attempt(|| tch::with_grad(differentiate))
            .map_err(|words| self.failure.get().cloned().unwrap_or(words))
    }
}

/// The device, address and type of a tensor whose storage holds `layout`.
fn locate(tensor: &Tensor, layout: Layout) -> Result<(Device, u64, DType)> {
    let name = "a tensor";
    let (memory, dtype) = (shim::memory(name, tensor)?, Libtorch::dtype(name, tensor)?);
    let needed = layout.extent(dtype)? * dtype.size();
    if needed > memory.bytes {
        let found = format!("{} bytes of storage", memory.bytes);
        return Err(Error::Tensor { name, found, expected: format!("{needed} for {layout}") });
    }
    Ok((crate::device(tensor.device())?, memory.address.expose_provenance() as u64, dtype))
}
