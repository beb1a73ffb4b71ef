//! The memory of all emulated devices. A device address is a host address.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::device::runtime::ALIGNMENT;

/// Each allocation is filled, so a larger one could exhaust the host instead of failing.
const LARGEST_ALLOCATION: usize = 4 << 30;

/// Reads as NaN in every floating-point type.
const POISON: u8 = 0xFF;

/// The allocations that their streams have made and not yet freed, by address.
static LIVE: Mutex<BTreeMap<u64, Arc<Allocation>>> = Mutex::new(BTreeMap::new());

pub(super) struct Allocation {
    device: usize,
    address: u64,
    layout: Layout,
}

impl Allocation {
    /// Reserves addresses, which may not be used before [`make_live`](Self::make_live).
    pub fn reserve(device: usize, bytes: usize) -> Option<Self> {
        let layout = Layout::from_size_align(bytes, ALIGNMENT).ok();
        let layout = layout.filter(|_| (1..=LARGEST_ALLOCATION).contains(&bytes))?;
        // SAFETY: the size is not zero.
        let address = unsafe { alloc::alloc(layout) } as u64;
        (address != 0).then(|| Self { device, address, layout })
    }

    pub fn bounds(&self) -> [u64; 2] {
        [self.address, self.address + self.layout.size() as u64]
    }

    pub fn make_live(self) {
        // SAFETY: this owns the memory, and nothing else can find it yet.
        unsafe { (self.address as *mut u8).write_bytes(POISON, self.layout.size()) };
        LIVE.lock().insert(self.address, Arc::new(self));
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `reserve` allocated this address with this layout.
        unsafe { alloc::dealloc(self.address as *mut u8, self.layout) }
    }
}

pub(super) fn release(address: u64, bytes: usize) -> Result<(), String> {
    match LIVE.lock().remove(&address) {
        Some(allocation) if allocation.layout.size() == bytes => Ok(()),
        _ => Err(format!("{bytes} bytes at {address:#x} are freed, but are no allocation")),
    }
}

/// The live allocations of `device`, in order of address.
pub(super) fn live_on(device: usize) -> Vec<Arc<Allocation>> {
    LIVE.lock().values().filter(|allocation| allocation.device == device).cloned().collect()
}

/// Calls `access` with a pointer that is valid for `bytes` bytes meanwhile.
pub(super) fn with_range<T>(
    address: u64,
    bytes: usize,
    access: impl FnOnce(*mut u8) -> T,
) -> Result<T, String> {
    let holder = LIVE.lock().range(..=address).next_back().map(|(_, holder)| holder.clone());
    let end = address.saturating_add(bytes as u64);
    if bytes > 0 && holder.as_ref().is_none_or(|holder| end > holder.bounds()[1]) {
        return Err(format!(
            "out of bounds: {bytes} bytes at {address:#x} are in no live allocation"
        ));
    }
    Ok(access(address as *mut u8))
}
