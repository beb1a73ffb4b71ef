//! A GPU's memory, streams and events.
//!
//! These are raw handles. cudarc's own streams would make it record events for every slice of the
//! caller's context.

use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::{CudaContext, DriverError, result, sys};

use super::modules::Library;
use super::{Gpu, failed, handle_of, place_of, record_event};
use crate::device::runtime::{Event, Place, Runtime, Stream};
use crate::{Error, Result};

/// A pool that keeps what is freed, so that a warm call never asks the system for memory.
pub(super) fn create_pool(context: &CudaContext) -> Result<usize> {
    if !context.has_async_alloc() {
        return Err(Error::Unsupported("a GPU without stream-ordered memory allocation".into()));
    }
    // SAFETY: zero is each field's default.
    let mut properties: sys::CUmemPoolProps = unsafe { std::mem::zeroed() };
    properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    let location =
        [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, context.cu_device()];
    // SAFETY: a location is these two integers in every version, though their names vary.
    unsafe { (&raw mut properties.location).cast::<[i32; 2]>().write(location) };

    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    let mut everything = u64::MAX;
    // SAFETY: the properties are valid, and the threshold is a 64-bit integer.
    unsafe {
        let pool = result::mem_pool::create(&properties).map_err(failed("cuMemPoolCreate"))?;
        result::mem_pool::set_attribute(pool, threshold, (&raw mut everything).cast())
            .map_err(failed("cuMemPoolSetAttribute"))?;
        Ok(pool as usize)
    }
}

/// The GPU that holds `address`.
fn ordinal_of(address: u64) -> Result<usize, DriverError> {
    let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
    let mut ordinal = 0i32;
    // SAFETY: this attribute is an integer, and the driver does not touch the address.
    unsafe { sys::cuPointerGetAttribute((&raw mut ordinal).cast(), attribute, address) }
        .result()?;
    Ok(ordinal as usize)
}

impl Runtime for Gpu {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn place(&self) -> Place {
        place_of(&self.stream)
    }

    fn stream(&self) -> Stream {
        handle_of(&self.stream)
    }

    fn is_capturing(&self) -> Result<bool> {
        // SAFETY: this keeps the stream alive.
        let status = self.call("cuStreamIsCapturing", || unsafe {
            result::stream::is_capturing(self.stream().0 as _)
        })?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        // Past this the driver may report an invalid value instead.
        if bytes > self.total_memory {
            return Err(Error::OutOfMemory { bytes });
        }
        self.bind()?;
        // SAFETY: this keeps the pool and the stream alive.
        match unsafe { result::mem_pool::alloc_async(self.pool as _, bytes, self.stream().0 as _) }
        {
            Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(Error::OutOfMemory { bytes })
            }
            outcome => outcome.map_err(failed("cuMemAllocFromPoolAsync")),
        }
    }

    unsafe fn free(&self, address: u64, _bytes: usize) {
        // SAFETY: the caller gives up a live allocation.
        let free = || unsafe { result::free_async(address, self.stream().0 as _) };
        if let Err(error) = self.call("cuMemFreeAsync", free) {
            tracing::warn!(%error, "device memory leaks");
        }
    }

    unsafe fn write(&self, stream: Stream, to: u64, from: &[u8]) -> Result<()> {
        // A graph would read the staged bytes again at each replay, long after they are gone.
        if self.is_capturing()? {
            let what =
                "a copy from the host during graph capture: plan and upload before it begins";
            return Err(Error::Unsupported(what.into()));
        }
        // SAFETY: the caller vouches for the destination, and `is_capturing` bound the context.
        unsafe { self.staging.lock().write(stream.0 as _, to, from) }
    }

    unsafe fn read(&self, stream: Stream, to: &mut [u8], from: u64) -> Result<()> {
        // A graph would write to `to` at each replay, long after the borrow has ended.
        if self.is_capturing()? {
            return Err(Error::Unsupported("a copy to the host during graph capture".into()));
        }
        // SAFETY: the caller vouches for the source, and `to` stays borrowed until the copy ends.
        self.call("cuMemcpyDtoHAsync", || unsafe {
            result::memcpy_dtoh_async(to, from, stream.0 as _)
        })?;
        self.synchronize(stream)
    }

    unsafe fn copy(&self, stream: Stream, to: u64, from: u64, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let (own, stream) = (&self.library.context, stream.0 as _);
        // The plain copy cannot reach another GPU's pool. A graph's own memory has no GPU yet.
        let peer = self.call("cuPointerGetAttribute", || ordinal_of(from)).ok();
        let peer = peer.filter(|&ordinal| ordinal != own.ordinal()).and_then(Library::context_on);
        // SAFETY: the caller vouches for both ranges.
        self.call("a copy on the device", || unsafe {
            match peer {
                None => result::memcpy_dtod_async(to, from, bytes, stream),
                Some(peer) => {
                    result::memcpy_peer_async(own.cu_ctx(), to, peer.cu_ctx(), from, bytes, stream)
                }
            }
        })
    }

    fn create_stream(&self) -> Result<Stream> {
        self.call("cuStreamCreateWithPriority", || {
            let (_, highest) = result::stream::get_priority_range()?;
            let stream = result::stream::create_with_priority(StreamKind::NonBlocking, highest)?;
            Ok(Stream(stream as usize))
        })
    }

    unsafe fn destroy_stream(&self, stream: Stream) {
        // SAFETY: the caller gives up a stream that `create_stream` made.
        self.call("cuStreamDestroy", || unsafe { result::stream::destroy(stream.0 as _) }).ok();
    }

    fn record(&self, stream: Stream) -> Result<Event> {
        self.bind()?;
        Ok(Event(record_event(stream.0 as _)? as usize))
    }

    fn wait(&self, stream: Stream, event: Event) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: a handle is live until its owner destroys it, which is unsafe.
        self.call("cuStreamWaitEvent", || unsafe {
            result::stream::wait_event(stream.0 as _, event.0 as _, flags)
        })
    }

    unsafe fn destroy_event(&self, event: Event) {
        // SAFETY: the caller gives up an event that `record` made.
        self.call("cuEventDestroy", || unsafe { result::event::destroy(event.0 as _) }).ok();
    }

    fn synchronize(&self, stream: Stream) -> Result<()> {
        // SAFETY: a handle is live until its owner destroys it, which is unsafe.
        self.call("cuStreamSynchronize", || unsafe { result::stream::synchronize(stream.0 as _) })
    }
}
