//! A GPU's memory, streams and events.
//!
//! These are raw handles. cudarc's own streams would make it record events for every slice of the
//! caller's context.

use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::{DriverError, result, sys};

use super::context::Context;
use super::{Gpu, failed, handle_of, is_capturing, peers, place_of, record_event};
use crate::device::runtime::{Event, Place, Runtime, Stream};
use crate::{Error, Result};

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
        self.context.name.clone()
    }

    fn place(&self) -> Place {
        place_of(&self.stream)
    }

    fn stream(&self) -> Stream {
        handle_of(&self.stream)
    }

    fn is_capturing(&self) -> Result<bool> {
        self.context.bind()?;
        // SAFETY: this keeps the stream alive.
        unsafe { is_capturing(self.stream().0 as _) }
    }

    fn make_current(&self) -> Result<()> {
        self.context.bind()
    }

    fn ignore_captures(&self) -> Result<()> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        let code = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        code.result().map_err(failed("cuThreadExchangeStreamCaptureMode"))
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        // For more than the GPU has, the driver may report an invalid value and not a lack of
        // memory.
        if bytes > self.context.total_memory {
            return Err(Error::OutOfMemory { bytes });
        }
        self.context.bind()?;
        // SAFETY: this keeps the pool and the stream alive.
        match unsafe {
            result::mem_pool::alloc_async(self.context.pool.handle(), bytes, self.stream().0 as _)
        } {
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
        let mut held = self.ring.lock();
        let ring = held.take().map_or_else(|| self.context.rings.take(), Ok)?;
        // SAFETY: the caller vouches for the destination, and `is_capturing` bound the context.
        unsafe { held.insert(ring).write(stream.0 as _, to, from) }
    }

    unsafe fn read(&self, stream: Stream, to: &mut [u8], from: u64) -> Result<()> {
        // A graph would write to `to` at each replay, long after the borrow has ended.
        if self.is_capturing()? {
            return Err(Error::Unsupported("a copy to the host during graph capture".into()));
        }
        // A copy to pageable memory waits for the stream too, but may hold a lock of the driver
        // meanwhile, and so hold up the thread that the stream is waiting for.
        self.synchronize(stream)?;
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
        let (own, stream) = (&self.context.cuda, stream.0 as _);
        // The plain copy cannot reach another GPU's pool. If the source's GPU is unknown, as for
        // memory that a graph has yet to allocate, it counts as this one.
        let peer = self.call("cuPointerGetAttribute", || ordinal_of(from)).ok();
        let peer = peer.filter(|&ordinal| ordinal != own.ordinal()).and_then(Context::on);
        peer.map_or(Ok(()), |peer| peers::connect([self.context, peer]))?;
        // SAFETY: the caller vouches for both ranges.
        self.call("a copy on the device", || unsafe {
            match peer {
                None => result::memcpy_dtod_async(to, from, bytes, stream),
                Some(peer) => result::memcpy_peer_async(
                    own.cu_ctx(),
                    to,
                    peer.cuda.cu_ctx(),
                    from,
                    bytes,
                    stream,
                ),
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
        self.context.bind()?;
        Ok(Event(record_event(stream.0 as _)? as usize))
    }

    fn wait(&self, stream: Stream, event: Event) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: a handle is live until its owner destroys it, which is unsafe.
        self.call("cuStreamWaitEvent", || unsafe {
            result::stream::wait_event(stream.0 as _, event.0 as _, flags)
        })
    }

    fn is_passed(&self, event: Event) -> Result<bool> {
        // SAFETY: a handle is live until its owner destroys it, which is unsafe.
        match unsafe { result::event::query(event.0 as _) } {
            Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
            outcome => outcome.map(|()| true).map_err(failed("cuEventQuery")),
        }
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
