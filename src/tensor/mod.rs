//! Tensors: owned device memory, and borrowed views of anyone's.

mod layout;
mod origin;
pub(crate) mod select;
mod view;

use std::sync::Arc;

use half::{bf16, f16};
pub use layout::Layout;
pub(crate) use origin::Origin;
use origin::OriginCell;
pub use view::{AsView, CudaMemory, View, ViewMut};

use crate::device::raw::Raw;
use crate::device::runtime::Buffer;
use crate::{Communicator, DType, Device, Element, Error, Result};

/// A dense `[rows, heads, dim]` tensor that owns its memory on a device.
///
/// It may be dropped while work that uses it is still enqueued.
pub struct Tensor {
    device: Device,
    buffer: Buffer,
    raw: Raw,
    /// The group whose transfers fed this result. If they were aborted, it holds garbage.
    source: Option<Arc<dyn Communicator>>,
    origin_cell: OriginCell,
}

impl Tensor {
    /// Copies `data` to the device.
    pub fn from_slice<T: Element>(
        device: &Device,
        data: &[T],
        shape: impl Into<Layout>,
    ) -> Result<Self> {
        let shape = shape.into();
        let elements = dense_extent(shape, T::DTYPE)?;
        if data.len() != elements {
            let found = format!("{} elements", data.len());
            return Err(Error::tensor("the data", found, format!("{elements} for {shape}")));
        }
        let buffer = Buffer::upload(&device.runtime, bytemuck::cast_slice(data))?;
        Self::new(device, buffer, T::DTYPE, shape)
    }

    /// Rounds `data` to `dtype` and copies it to the device.
    pub fn from_f32(
        device: &Device,
        data: &[f32],
        dtype: DType,
        shape: impl Into<Layout>,
    ) -> Result<Self> {
        let values = data.iter().copied();
        match dtype {
            DType::Bf16 => {
                Self::from_slice(device, &Vec::from_iter(values.map(bf16::from_f32)), shape)
            }
            DType::F16 => {
                Self::from_slice(device, &Vec::from_iter(values.map(f16::from_f32)), shape)
            }
            DType::F32 => Self::from_slice(device, data, shape),
        }
    }

    /// A tensor of zeros.
    pub fn zeros(device: &Device, dtype: DType, shape: impl Into<Layout>) -> Result<Self> {
        Self::unwritten(device, dtype, shape)?.zeroed()
    }

    pub(crate) fn zeroed(self) -> Result<Self> {
        if !self.raw.is_empty() {
            // SAFETY: this owns the memory, which is used and freed in the order of this stream.
            unsafe {
                self.device.kernels.fill(
                    self.device.runtime.stream(),
                    self.raw.into(),
                    self.raw.rows,
                    0.0,
                )?
            };
        }
        Ok(self)
    }

    pub(crate) fn unwritten(
        device: &Device,
        dtype: DType,
        shape: impl Into<Layout>,
    ) -> Result<Self> {
        let shape = shape.into();
        let buffer = Buffer::new(&device.runtime, dense_extent(shape, dtype)? * dtype.size())?;
        Self::new(device, buffer, dtype, shape)
    }

    fn new(device: &Device, buffer: Buffer, dtype: DType, shape: Layout) -> Result<Self> {
        let raw = shape.place(buffer.address(), dtype, buffer.bytes() / dtype.size())?;
        Ok(Self {
            device: device.clone(),
            buffer,
            raw,
            source: None,
            origin_cell: OriginCell::default(),
        })
    }

    pub(crate) fn fed_by(self, source: &Arc<dyn Communicator>) -> Self {
        Self { source: Some(source.clone()), ..self }
    }

    pub(crate) fn raw(&self) -> Raw {
        self.raw
    }

    pub(crate) fn forget_origin(&mut self) {
        self.origin_cell.set(None);
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// `[rows, heads, dim]`.
    pub fn shape(&self) -> [usize; 3] {
        self.raw.shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.raw.dtype
    }

    /// The device address of the first element, for your own kernels on the device's stream.
    pub fn address(&self) -> u64 {
        self.raw.address
    }

    /// Borrows the whole tensor.
    pub fn view(&self) -> View<'_> {
        View::new(self.raw, self.device.runtime.place()).with_origin_cell(&self.origin_cell)
    }

    /// Borrows the whole tensor, to be written.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        self.forget_origin();
        ViewMut::dense(self.view())
    }

    /// Borrows the memory under another layout.
    pub fn view_as(&self, layout: impl Into<Layout>) -> Result<View<'_>> {
        let elements = self.buffer.bytes() / self.dtype().size();
        let raw = layout.into().place(self.address(), self.dtype(), elements)?;
        Ok(View::new(raw, self.device.runtime.place()))
    }

    /// Borrows the memory under another layout, to be written.
    pub fn view_mut_as(&mut self, layout: impl Into<Layout>) -> Result<ViewMut<'_>> {
        let layout = layout.into();
        self.forget_origin();
        ViewMut::new(self.view_as(layout)?, layout)
    }

    /// Waits for the device and copies to the host. Fails if the ranks that fed the tensor did.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if T::DTYPE != self.dtype() {
            return Err(Error::tensor("the tensor", format!("type {}", self.dtype()), T::DTYPE));
        }
        let runtime = &self.device.runtime;
        let mut values = vec![T::zeroed(); self.buffer.bytes() / size_of::<T>()];
        if !values.is_empty() {
            let bytes = bytemuck::cast_slice_mut(&mut values);
            // SAFETY: the lengths are equal, and every write to the buffer is ordered by this stream.
            unsafe { runtime.read(runtime.stream(), bytes, self.address())? };
        }
        self.source.as_ref().map_or(Ok(()), |source| source.check())?;
        Ok(values)
    }

    /// As [`to_vec`](Self::to_vec), but widens any type to f32.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        Ok(match self.dtype() {
            DType::Bf16 => self.to_vec()?.into_iter().map(bf16::to_f32).collect(),
            DType::F16 => self.to_vec()?.into_iter().map(f16::to_f32).collect(),
            DType::F32 => self.to_vec()?,
        })
    }
}

fn dense_extent(shape: Layout, dtype: DType) -> Result<usize> {
    if !shape.is_dense() {
        return Err(Error::tensor("a new tensor", shape, "a dense layout"));
    }
    shape.extent(dtype)
}

impl AsView for Tensor {
    fn view(&self) -> View<'_> {
        self.view()
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.view().fmt(f)
    }
}
