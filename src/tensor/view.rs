//! Borrowed tensors.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, SyncOnDrop};

use super::{Layout, Origin, OriginCell};
use crate::device::cuda::real::{address_in_capture, place_of};
use crate::device::raw::Raw;
use crate::device::runtime::Place;
use crate::{DType, Device, Element, Error, Result};

/// A borrowed `[rows, heads, dim]` tensor, on the host or a GPU.
#[derive(Clone)]
pub struct View<'a> {
    raw: Raw,
    place: Place,
    /// Tells cudarc, once the last view of a slice is gone, that the stream has used it.
    #[allow(dead_code, reason = "held for its drop")]
    usage: Option<Arc<SyncOnDrop<'a>>>,
    /// Where the owner keeps its origin, if this views all of a [`Tensor`](crate::Tensor).
    origin_cell: Option<&'a OriginCell>,
}

/// An exclusively borrowed tensor that a call writes into.
///
/// So an output cannot overlap an input, or another output:
///
/// ```compile_fail,E0502
/// use ringattn::{Attention, Inputs, Plan, Saved, Tensor};
///
/// fn in_place(attention: &Attention, plan: &Plan, mut q: Tensor, mut lse: Tensor) {
///     let saved = Saved::without_remainder(q.view_mut(), lse.view_mut());
///     attention.forward_into(plan, &Inputs::new(&q, &q, &q), saved).unwrap();
/// }
/// ```
#[derive(Debug)]
pub struct ViewMut<'a>(View<'a>);

/// What can be read as a tensor: [`Tensor`](crate::Tensor), [`View`] and [`ViewMut`].
pub trait AsView {
    /// Borrows the whole tensor.
    fn view(&self) -> View<'_>;
}

/// cudarc's slices and views. Unlike other types with its traits, they vouch for their memory.
pub trait CudaMemory<T>: DevicePtr<T> + sealed::Sealed {}

impl<T, M: DevicePtr<T> + sealed::Sealed> CudaMemory<T> for M {}

mod sealed {
    pub trait Sealed {}

    impl<T> Sealed for super::CudaSlice<T> {}
    impl<T> Sealed for super::CudaView<'_, T> {}
    impl<T> Sealed for super::CudaViewMut<'_, T> {}
}

impl<'a> View<'a> {
    /// Views host memory, for [`Device::cpu`].
    pub fn from_slice<T: Element>(data: &'a [T], layout: impl Into<Layout>) -> Result<Self> {
        let address = data.as_ptr().expose_provenance() as u64;
        Ok(Self::new(layout.into().place(address, T::DTYPE, data.len())?, Place::Host))
    }

    /// Views a cudarc slice or view, for a [`Device`] on its own stream.
    ///
    /// While that stream is being captured, the view leaves cudarc's events out of the graph, so
    /// order other streams against the graph yourself. Drop an older view only after the capture.
    pub fn from_cuda<T: Element>(
        data: &'a impl CudaMemory<T>,
        layout: impl Into<Layout>,
    ) -> Result<Self> {
        let (address, usage) = match address_in_capture(data) {
            Some(address) => (address, None),
            None => shared(data.device_ptr(data.stream())),
        };
        let raw = layout.into().place(address, T::DTYPE, data.len())?;
        Ok(Self { usage, ..Self::new(raw, place_of(data.stream())) })
    }

    /// Views memory that another framework owns.
    ///
    /// # Safety
    /// `address` is on `device`, and every element of `layout` is initialised memory there. In the
    /// order of the device's stream, it stays allocated and is not written until the work that was
    /// enqueued during `'a` has run.
    pub unsafe fn from_raw(
        device: &Device,
        address: u64,
        dtype: DType,
        layout: impl Into<Layout>,
    ) -> Result<Self> {
        let raw = layout.into().place(address, dtype, usize::MAX)?;
        if !raw.is_empty() && (address == 0 || !address.is_multiple_of(dtype.size() as u64)) {
            let expected = format!("a non-null multiple of {}", dtype.size());
            return Err(Error::tensor("a view", format!("address {address:#x}"), expected));
        }
        Ok(Self::new(raw, device.runtime.place()))
    }

    pub(super) fn new(raw: Raw, place: Place) -> Self {
        Self { raw, place, usage: None, origin_cell: None }
    }

    pub(super) fn with_origin_cell(self, origin_cell: &'a OriginCell) -> Self {
        Self { origin_cell: Some(origin_cell), ..self }
    }

    pub(crate) fn origin(&self) -> Option<Origin> {
        self.origin_cell?.get()
    }

    /// `[rows, heads, dim]`.
    pub fn shape(&self) -> [usize; 3] {
        self.raw.shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.raw.dtype
    }

    /// Some of the heads, such as q's in a fused QKV projection.
    pub fn heads(&self, heads: Range<usize>) -> Result<Self> {
        check_range("the range of heads", &heads, self.raw.heads)?;
        Ok(Self { raw: self.raw.slice_heads(heads), origin_cell: None, ..self.clone() })
    }

    /// Some of the rows.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        check_range("the range of rows", &rows, self.raw.rows)?;
        Ok(Self { raw: self.raw.slice_rows(rows), origin_cell: None, ..self.clone() })
    }

    /// The tensor's memory, if `device` may use it.
    pub(crate) fn on(&self, device: &Device, name: &'static str) -> Result<Raw> {
        let place = device.runtime.place();
        if self.place != place {
            let expected = format!("to be on {place:?}, the device and stream of the call");
            return Err(Error::tensor(name, format!("its memory on {:?}", self.place), expected));
        }
        Ok(self.raw)
    }
}

fn shared((address, usage): (u64, SyncOnDrop<'_>)) -> (u64, Option<Arc<SyncOnDrop<'_>>>) {
    (address, Some(Arc::new(usage)))
}

fn check_range(name: &'static str, range: &Range<usize>, extent: usize) -> Result<()> {
    if range.start > range.end || range.end > extent {
        return Err(Error::invalid(name, format!("{range:?}"), format!("within 0..{extent}")));
    }
    Ok(())
}

impl<'a> ViewMut<'a> {
    /// Views host memory, for [`Device::cpu`].
    pub fn from_slice<T: Element>(data: &'a mut [T], layout: impl Into<Layout>) -> Result<Self> {
        let (layout, address) = (layout.into(), data.as_mut_ptr().expose_provenance() as u64);
        Self::new(View::new(layout.place(address, T::DTYPE, data.len())?, Place::Host), layout)
    }

    /// Views GPU memory, as [`View::from_cuda`] does.
    pub fn from_cuda<T: Element>(
        data: &'a mut (impl CudaMemory<T> + DevicePtrMut<T>),
        layout: impl Into<Layout>,
    ) -> Result<Self> {
        let (layout, length) = (layout.into(), data.len());
        // SAFETY: the slice keeps its stream alive and unchanged for `'a`, and the stream is an
        // allocation of its own, which the exclusive borrow of the slice does not cover.
        let stream = unsafe { &*Arc::as_ptr(data.stream()) };
        let (address, usage) = match address_in_capture(data) {
            Some(address) => (address, None),
            None => shared(data.device_ptr_mut(stream)),
        };
        let view = View::new(layout.place(address, T::DTYPE, length)?, place_of(stream));
        Self::new(View { usage, ..view }, layout)
    }

    /// Views memory that another framework owns.
    ///
    /// # Safety
    /// As for [`View::from_raw`]; and meanwhile nothing else reads the elements, or views them.
    pub unsafe fn from_raw(
        device: &Device,
        address: u64,
        dtype: DType,
        layout: impl Into<Layout>,
    ) -> Result<Self> {
        let layout = layout.into();
        // SAFETY: the caller's promise includes this one.
        Self::new(unsafe { View::from_raw(device, address, dtype, layout)? }, layout)
    }

    pub(super) fn new(view: View<'a>, layout: Layout) -> Result<Self> {
        layout.check_exclusive()?;
        Ok(Self(view))
    }

    pub(super) fn dense(view: View<'a>) -> Self {
        Self(view)
    }

    pub(crate) fn set_origin(&self, origin: Option<Origin>) {
        if let Some(origin_cell) = self.0.origin_cell {
            origin_cell.set(origin);
        }
    }

    /// Lends the view for one call.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0.clone())
    }

    /// The heads before `head` and the rest, such as dQ and dKV in one fused buffer.
    pub fn split_heads(self, head: usize) -> Result<(Self, Self)> {
        self.set_origin(None);
        Ok((Self(self.0.heads(0..head)?), Self(self.0.heads(head..self.0.raw.heads)?)))
    }

    /// The rows before `row` and the rest.
    pub fn split_rows(self, row: usize) -> Result<(Self, Self)> {
        self.set_origin(None);
        Ok((Self(self.0.rows(0..row)?), Self(self.0.rows(row..self.0.raw.rows)?)))
    }
}

impl AsView for View<'_> {
    fn view(&self) -> View<'_> {
        self.clone()
    }
}

impl AsView for ViewMut<'_> {
    fn view(&self) -> View<'_> {
        self.0.clone()
    }
}

impl<T: AsView + ?Sized> AsView for &T {
    fn view(&self) -> View<'_> {
        (**self).view()
    }
}

impl std::fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?} on {:?}", self.raw.dtype, self.raw.shape(), self.place)
    }
}
