//! A memory pool. Its context must be current in every call.

use cudarc::driver::sys::CUmemPool_attribute as Attribute;
use cudarc::driver::{CudaContext, result, sys};
use parking_lot::Mutex;

use super::failed;
use crate::{Error, Result};

/// What the pool keeps while no device is open, so that the next one starts fast.
const IDLE_BYTES: usize = 64 << 20;

pub(super) struct Pool {
    /// A `CUmemoryPool`.
    handle: usize,
    devices: Mutex<usize>,
}

impl Pool {
    pub fn new(context: &CudaContext) -> Result<Self> {
        if !context.has_async_alloc() {
            let what = "a GPU without stream-ordered memory allocation";
            return Err(Error::Unsupported(what.into()));
        }
        // SAFETY: zero is each field's default.
        let mut properties: sys::CUmemPoolProps = unsafe { std::mem::zeroed() };
        properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = location_of(context);
        // SAFETY: the properties are valid.
        let handle = unsafe { result::mem_pool::create(&properties) };
        let handle = handle.map_err(failed("cuMemPoolCreate"))? as usize;
        let pool = Self { handle, devices: Mutex::new(0) };
        // Otherwise the driver may make one stream wait for another's free, to reuse the memory.
        // SAFETY: this attribute is an `int`.
        unsafe { pool.set(Attribute::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0i32)? };
        Ok(pool)
    }

    pub fn handle(&self) -> sys::CUmemoryPool {
        self.handle as _
    }

    /// While a device is open the pool keeps all that is freed, so a warm call maps no memory.
    pub fn add_device(&self) -> Result<()> {
        let mut devices = self.devices.lock();
        if *devices == 0 {
            self.keep(u64::MAX)?;
        }
        *devices += 1;
        Ok(())
    }

    /// Once the last device has closed, memory goes back to the system: now, or at a
    /// synchronisation after its free.
    pub fn remove_device(&self) -> Result<()> {
        let mut devices = self.devices.lock();
        *devices -= 1;
        if *devices > 0 {
            return Ok(());
        }
        self.keep(IDLE_BYTES as u64)?;
        // SAFETY: this owns the pool, and a trim leaves live allocations alone.
        unsafe { result::mem_pool::trim_to(self.handle(), IDLE_BYTES) }
            .map_err(failed("cuMemPoolTrimTo"))
    }

    fn keep(&self, bytes: u64) -> Result<()> {
        // SAFETY: this attribute is a 64-bit integer.
        unsafe { self.set(Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, bytes) }
    }

    /// # Safety
    /// `T` is the attribute's type.
    unsafe fn set<T>(&self, attribute: Attribute, mut value: T) -> Result<()> {
        // SAFETY: the caller vouches for the type, and this owns the pool.
        unsafe {
            result::mem_pool::set_attribute(self.handle(), attribute, (&raw mut value).cast())
        }
        .map_err(failed("cuMemPoolSetAttribute"))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: this owns the pool. The driver keeps it until its last frees have run.
        _ = unsafe { result::mem_pool::destroy(self.handle()) };
    }
}

pub(super) fn location_of(context: &CudaContext) -> sys::CUmemLocation {
    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    // SAFETY: a location is these two integers in every version, though their names vary.
    unsafe { std::mem::transmute([kind as i32, context.cu_device()]) }
}
