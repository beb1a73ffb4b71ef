//! Copies from the host through a ring of pinned memory.
//!
//! From pageable memory the driver may first wait for the stream's earlier work.

use std::collections::VecDeque;

use cudarc::driver::result;
use cudarc::driver::sys::{CUevent, CUstream};
use parking_lot::Mutex;

use super::{failed, record_event};
use crate::Result;

/// A write waits only when this much is still on its way.
const RING_BYTES: usize = 16 << 20;
const LARGEST_SLICE: usize = RING_BYTES / 4;
/// Rounding slices up to this bounds the number of events.
const GRAIN: usize = 16 << 10;

/// The rings of a context that no device holds. The context must be current in every call.
///
/// None is ever freed: pinning memory is slow, and unpinning it waits for all streams.
#[derive(Default)]
pub(super) struct PinnedRings(Mutex<Vec<PinnedRing>>);

impl PinnedRings {
    /// A ring with no copy on its way, so that its holder never waits for another device's stream.
    pub fn take(&self) -> Result<PinnedRing> {
        let mut spare = self.0.lock();
        if let Some(index) = spare.iter().position(PinnedRing::is_idle) {
            return Ok(spare.swap_remove(index));
        }
        drop(spare);
        // SAFETY: the memory is written before it is read.
        let address = unsafe { result::malloc_host(RING_BYTES, 0) };
        let address = address.map_err(failed("cuMemHostAlloc"))? as usize;
        Ok(PinnedRing { address, position: 0, slices: VecDeque::new() })
    }

    pub fn give_back(&self, ring: PinnedRing) {
        self.0.lock().push(ring);
    }
}

pub(super) struct PinnedRing {
    address: usize,
    /// Counts bytes without wrapping around.
    position: usize,
    /// The position of each slice, and the event that follows its copy. Oldest first.
    slices: VecDeque<(usize, usize)>,
}

impl PinnedRing {
    /// # Safety
    /// As for [`Runtime::write`](crate::device::runtime::Runtime::write).
    pub unsafe fn write(&mut self, stream: CUstream, mut to: u64, from: &[u8]) -> Result<()> {
        for slice in from.chunks(LARGEST_SLICE) {
            if self.position % RING_BYTES + slice.len() > RING_BYTES {
                self.position = self.position.next_multiple_of(RING_BYTES);
            }
            let start = self.position;
            self.position += slice.len().next_multiple_of(GRAIN);
            self.retire_before(self.position.saturating_sub(RING_BYTES))?;
            let room = (self.address + start % RING_BYTES) as *mut u8;
            // SAFETY: `room` lies in the ring, and the copies that last read it have finished. The
            // caller vouches for the destination.
            unsafe {
                room.copy_from_nonoverlapping(slice.as_ptr(), slice.len());
                result::memcpy_htod_async(to, std::slice::from_raw_parts(room, slice.len()), stream)
            }
            .map_err(failed("cuMemcpyHtoDAsync"))?;
            self.slices.push_back((start, record_event(stream)? as usize));
            to += slice.len() as u64;
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        // SAFETY: this owns the events.
        let is_done = |event: usize| unsafe { result::event::query(event as CUevent) }.is_ok();
        self.slices.iter().rev().all(|&(_, event)| is_done(event))
    }

    fn retire_before(&mut self, position: usize) -> Result<()> {
        while let Some(&(_, event)) = self.slices.front().filter(|(start, _)| *start < position) {
            // SAFETY: this owns the event, and forgets it once it is destroyed.
            unsafe {
                result::event::synchronize(event as CUevent)
                    .and_then(|()| result::event::destroy(event as CUevent))
            }
            .map_err(failed("cuEventSynchronize"))?;
            self.slices.pop_front();
        }
        Ok(())
    }
}
