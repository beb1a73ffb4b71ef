//! Where attention runs.

mod cpu;
pub(crate) mod cuda;
pub(crate) mod kernels;
pub(crate) mod raw;
pub(crate) mod runtime;

use std::sync::Arc;

pub use cuda::Family;
use cudarc::driver::CudaStream;
use kernels::Kernels;
use runtime::Runtime;

use crate::Result;

/// The CPU, or one stream of one GPU. Clones are cheap and share it.
#[derive(Clone)]
pub struct Device {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) kernels: Arc<dyn Kernels>,
}

impl Device {
    /// The host's cores, through rayon's thread pool.
    pub fn cpu() -> Self {
        cpu::open()
    }

    /// The default stream of GPU `ordinal`.
    ///
    /// Returns [`Error::Unavailable`](crate::Error::Unavailable), with the cause, if the crate was
    /// built without nvcc or there is no driver or no such GPU.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::cuda_on(cuda::real::default_stream(ordinal)?)
    }

    /// The GPU that owns `stream`. All work is ordered on that stream.
    pub fn cuda_on(stream: Arc<CudaStream>) -> Result<Self> {
        cuda::open(cuda::real::open(stream)?, None)
    }

    /// As [`cuda_on`](Self::cuda_on), but runs `family` instead of the GPU's best.
    pub fn cuda_with_family(stream: Arc<CudaStream>, family: Family) -> Result<Self> {
        cuda::open(cuda::real::open(stream)?, Some(family))
    }

    /// A GPU emulated on the host, which runs `family`'s kernels strictly and slowly. For tests.
    #[cfg(feature = "emulator")]
    pub fn emulated(family: Family) -> Result<Self> {
        cuda::open(cuda::emulated::open(family)?, Some(family))
    }

    /// A name for people, such as "NVIDIA H100 80GB HBM3".
    pub fn name(&self) -> String {
        self.runtime.name()
    }

    /// Waits for the work enqueued so far.
    pub fn synchronize(&self) -> Result<()> {
        self.runtime.synchronize(self.runtime.stream())
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
