//! Small host values that pass between ranks while a communicator is set up.

use std::ffi::c_void;
use std::time::{Duration, Instant};

use super::bindings::{cudaStream_t, ncclComm_t, ncclUint8};
use super::library::Library;
use super::link::{Link, pause};
use crate::comm::{Exchange, Incoming, Message, Outgoing};
use crate::device::runtime::{Buffer, Stream};
use crate::{Device, Error, Result};

/// Every rank's `own` value, in rank order. Uses every pair of ranks in both directions.
pub(super) fn all_gather<const N: usize>(link: &Link, own: [u8; N]) -> Result<Vec<[u8; N]>> {
    let mut values = vec![own; link.members.len()];
    let staging = Staging::new(&link.device, values.as_flattened())?;
    let message = |peer: usize, index: usize| {
        let address = staging.buffer.address() + (index * N) as u64;
        Message { peer, address, bytes: N, device: &link.device, stream: staging.stream }
    };
    let peers = (0..values.len()).filter(|&peer| peer != link.rank);
    let sends = peers.clone().map(|peer| Outgoing(message(peer, link.rank))).collect();
    let receives = peers.map(|peer| Incoming(message(peer, peer))).collect();
    link.exchange(&Exchange { tag: 0, sends, receives })
        .inspect_err(|cause| link.job.abort(cause))?;
    link.drain()?;
    staging.read(values.as_flattened_mut())?;
    Ok(values)
}

/// Replaces `value` with rank 0's.
///
/// # Safety
/// `comm` is a live communicator on `device`'s GPU, which no other thread uses.
pub(super) unsafe fn broadcast(
    device: &Device,
    comm: ncclComm_t,
    value: &mut [u8],
    deadline: Duration,
) -> Result<()> {
    const CALL: &str = "ncclBroadcast";
    let library = Library::get()?;
    // The communicator is not ours to abort, so after a failure NCCL may yet use the memory.
    let staging = std::mem::ManuallyDrop::new(Staging::new(device, value)?);
    let (data, stream) =
        (staging.buffer.address() as *mut c_void, staging.stream.0 as cudaStream_t);
    let started = Instant::now();
    let wait_until = |is_done: &dyn Fn() -> Result<bool>| {
        while !is_done()? {
            if started.elapsed() > deadline {
                let waiting_for = "the other ranks of the given communicator".into();
                return Err(Error::Timeout { waiting_for, deadline });
            }
            pause(started);
        }
        Ok(())
    };
    // SAFETY: the caller vouches for `comm`, and the buffer is as long as `value`.
    unsafe {
        let broadcast = library.functions.ncclBroadcast;
        library.status(CALL, broadcast(data, data, value.len(), ncclUint8, 0, comm, stream))?;
        wait_until(&|| library.is_ready(CALL, comm))?;
    }
    wait_until(&*(library.probe)(device, staging.stream)?)?;
    std::mem::ManuallyDrop::into_inner(staging).read(value)
}

/// Device memory with a stream of its own. NCCL enqueues from another thread, where the caller's
/// stream, if it is the per-thread one, would be a different stream.
struct Staging<'a> {
    device: &'a Device,
    buffer: Buffer,
    stream: Stream,
}

impl<'a> Staging<'a> {
    fn new(device: &'a Device, data: &[u8]) -> Result<Self> {
        let buffer = Buffer::upload(&device.runtime, data)?;
        device.synchronize()?;
        Ok(Self { device, buffer, stream: device.runtime.create_stream()? })
    }

    fn read(&self, data: &mut [u8]) -> Result<()> {
        debug_assert_eq!(data.len(), self.buffer.bytes());
        // SAFETY: the lengths are equal, and only this stream writes the buffer.
        unsafe { self.device.runtime.read(self.stream, data, self.buffer.address()) }
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        _ = self.device.runtime.synchronize(self.stream);
        // SAFETY: this owns the stream.
        unsafe { self.device.runtime.destroy_stream(self.stream) }
    }
}
