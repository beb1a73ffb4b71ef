//! The addresses of cudarc's slices.
//!
//! cudarc gives one out only to a stream, which it makes wait for the slice's events, and records
//! an event afterwards. A stream that is being captured may wait for no event from before the
//! capture, and an event that it records is of no use after it.

use cudarc::driver::{CudaStream, DevicePtr};

use super::{bind, is_capturing};

/// Returns the slice's address without touching its events, if its stream is being captured and
/// cudarc tracks events. Otherwise returns `None`.
///
/// A driver that fails here fails the call that uses the slice too, which reports it.
pub(crate) fn address_in_capture<T>(slice: &impl DevicePtr<T>) -> Option<u64> {
    let (stream, context) = (slice.stream(), slice.stream().context());
    if !context.is_managing_stream_synchronization() || !is_captured(stream) {
        return None;
    }
    let other = context.new_stream().ok()?;
    let (address, recording) = slice.device_ptr(&other);
    std::mem::forget(recording);
    // If the slice was written within the capture, the wait has drawn the other stream into it.
    if is_captured(&other) {
        stream.join(&other).ok()?;
    }
    Some(address)
}

fn is_captured(stream: &CudaStream) -> bool {
    // SAFETY: the stream is borrowed, and its context has just been bound.
    bind(stream.context()).and_then(|()| unsafe { is_capturing(stream.cu_stream()) }) == Ok(true)
}
