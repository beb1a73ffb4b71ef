//! Host memory, as a device's.

use std::alloc::{self, Layout};
use std::ptr;

use super::Cpu;
use super::memory::pointer;
use crate::device::runtime::{ALIGNMENT, Event, Place, Runtime, Stream};
use crate::{Error, Result};

/// Leaves room to align by hand. Asked for the alignment, the allocator would clear every page
/// itself, on one thread, instead of taking zero pages from the system.
fn padded_layout(bytes: usize) -> Option<Layout> {
    Layout::array::<u8>(bytes.checked_add(ALIGNMENT)?).ok()
}

impl Runtime for Cpu {
    fn name(&self) -> String {
        "CPU".into()
    }

    fn place(&self) -> Place {
        Place::Host
    }

    fn stream(&self) -> Stream {
        Stream(0)
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let layout = padded_layout(bytes).ok_or(Error::OutOfMemory { bytes })?;
        // SAFETY: the layout is not empty.
        let base = unsafe { alloc::alloc_zeroed(layout) };
        if base.is_null() {
            return Err(Error::OutOfMemory { bytes });
        }
        if cfg!(debug_assertions) {
            // NaN in every float type, so that tests notice a read of what was never written.
            // SAFETY: this is the fresh allocation.
            unsafe { base.write_bytes(0xFF, layout.size()) };
        }
        // The last byte of the padding holds the number of bytes before it, for `free`.
        let skipped = ALIGNMENT - 1 - base.addr() % ALIGNMENT;
        // SAFETY: `skipped` is below the alignment, so this is within the padding.
        unsafe { base.add(skipped).write(skipped as u8) };
        Ok((base.expose_provenance() + skipped + 1) as u64)
    }

    unsafe fn free(&self, address: u64, bytes: usize) {
        let marker = pointer::<u8>(address - 1);
        // SAFETY: this undoes `allocate`, which made the same layout and wrote the marker.
        unsafe {
            let layout = padded_layout(bytes).unwrap_unchecked();
            alloc::dealloc(marker.sub(marker.read().into()), layout);
        }
    }

    unsafe fn write(&self, _: Stream, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller promises a valid destination that nothing else uses.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), pointer(to), from.len()) };
        Ok(())
    }

    unsafe fn read(&self, _: Stream, to: &mut [u8], from: u64) -> Result<()> {
        // SAFETY: the caller promises a valid source, and `to` is exclusive.
        unsafe { ptr::copy_nonoverlapping(pointer(from), to.as_mut_ptr(), to.len()) };
        Ok(())
    }

    unsafe fn copy(&self, _: Stream, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller promises valid, disjoint ranges.
        unsafe { ptr::copy_nonoverlapping(pointer::<u8>(from), pointer(to), bytes) };
        Ok(())
    }

    fn create_stream(&self) -> Result<Stream> {
        Ok(self.stream())
    }

    unsafe fn destroy_stream(&self, _: Stream) {}

    fn record(&self, _: Stream) -> Result<Event> {
        Ok(Event(0))
    }

    fn wait(&self, _: Stream, _: Event) -> Result<()> {
        Ok(())
    }

    fn is_passed(&self, _: Event) -> Result<bool> {
        Ok(true)
    }

    unsafe fn destroy_event(&self, _: Event) {}

    fn synchronize(&self, _: Stream) -> Result<()> {
        Ok(())
    }
}
