//! What all the devices opened in one CUDA context share.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice_attribute as Attribute;
use parking_lot::Mutex;

use super::failed;
use super::modules::KernelCache;
use super::pool::Pool;
use super::staging::PinnedRings;
use crate::Result;
use crate::device::cuda::driver::Properties;

pub(super) struct Context {
    pub cuda: Arc<CudaContext>,
    pub name: String,
    pub properties: Properties,
    pub total_memory: usize,
    pub kernels: KernelCache,
    pub pool: Pool,
    pub rings: PinnedRings,
}

/// Kept until the process ends, because kernels and copies may outlive the last device.
static CONTEXTS: Mutex<Vec<&'static Context>> = Mutex::new(Vec::new());

impl Context {
    /// Finds or makes the shared state of `cuda`, which must be current.
    pub fn of(cuda: &Arc<CudaContext>) -> Result<&'static Self> {
        let mut contexts = CONTEXTS.lock();
        if let Some(known) = contexts.iter().find(|context| context.cuda == *cuda) {
            return Ok(known);
        }
        let context = Box::leak(Box::new(Self {
            cuda: cuda.clone(),
            name: cuda.name().map_err(failed("cuDeviceGetName"))?,
            properties: properties(cuda)?,
            total_memory: cuda.total_mem().map_err(failed("cuDeviceTotalMem"))?,
            kernels: KernelCache::default(),
            pool: Pool::new(cuda)?,
            rings: PinnedRings::default(),
        }));
        contexts.push(context);
        Ok(context)
    }

    /// A context in which a device has been opened on GPU `ordinal`.
    pub fn on(ordinal: usize) -> Option<&'static Self> {
        CONTEXTS.lock().iter().copied().find(|context| context.cuda.ordinal() == ordinal)
    }

    pub fn bind(&self) -> Result<()> {
        super::bind(&self.cuda)
    }
}

fn properties(cuda: &CudaContext) -> Result<Properties> {
    let attribute = |attribute| cuda.attribute(attribute).map_err(failed("cuDeviceGetAttribute"));
    Ok(Properties {
        compute_capability: (
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? as u32,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)? as u32,
        ),
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        shared_memory: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
            as usize,
        l2_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
    })
}
