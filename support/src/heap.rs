//! Counts the bytes on the heap. A program that asks must make [`Metered`] its global allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

/// The system's allocator, with a count of what it hands out.
pub struct Metered;

static HELD: AtomicIsize = AtomicIsize::new(0);
static PEAK: AtomicIsize = AtomicIsize::new(0);

thread_local! {
    /// Negative if this thread has freed more than it allocated.
    static THREAD_HELD: Cell<isize> = const { Cell::new(0) };
    static THREAD_PEAK: Cell<isize> = const { Cell::new(0) };
}

fn count(change: isize) {
    PEAK.fetch_max(HELD.fetch_add(change, Relaxed) + change, Relaxed);
    THREAD_HELD.set(THREAD_HELD.get() + change);
    THREAD_PEAK.set(THREAD_PEAK.get().max(THREAD_HELD.get()));
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Metered {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: our caller makes the promises that the system's allocator needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The bytes that the whole program holds.
pub fn held() -> usize {
    let bytes = HELD.load(Relaxed);
    assert!(bytes > 0, "`Metered` is not the global allocator");
    bytes as usize
}

/// Runs `body`, and also returns the most bytes that the program held beyond those held before.
pub fn peak_of<T>(body: impl FnOnce() -> T) -> (T, usize) {
    let before = held();
    PEAK.store(before as isize, Relaxed);
    (body(), PEAK.load(Relaxed) as usize - before)
}

/// As [`peak_of`], for the calling thread alone, so that other tests may run at the same time.
pub fn thread_peak_of<T>(body: impl FnOnce() -> T) -> (T, usize) {
    THREAD_HELD.set(0);
    THREAD_PEAK.set(0);
    (body(), THREAD_PEAK.get() as usize)
}
