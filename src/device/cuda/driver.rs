//! The seam between the launch code and a GPU, real or emulated.

use crate::device::runtime::{Runtime, Stream};
use crate::{DType, Result};

/// A set of CUDA kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Family {
    /// `mma.sync` and `cp.async`, for every GPU from Ampere on.
    Sm80,
    /// `wgmma` and TMA, for Hopper alone.
    Sm90,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Properties {
    pub compute_capability: (u32, u32),
    pub multiprocessors: usize,
    /// The most dynamic shared memory that one block may ask for, in bytes.
    pub shared_memory: usize,
    pub l2_bytes: usize,
}

/// A loaded kernel, valid while its driver lives.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Kernel {
    pub handle: usize,
    /// Dynamic shared memory for each block, in bytes.
    pub shared_memory: usize,
}

/// One run of a kernel, on a one-dimensional grid.
#[derive(Clone, Copy)]
pub(crate) struct Launch<'a> {
    pub kernel: Kernel,
    pub blocks: usize,
    pub threads: usize,
    /// The kernel's only parameter, which the driver copies at once.
    pub parameter: &'a [u8],
}

/// A 16-bit tensor of five axes, innermost first, and the box that one TMA copy moves.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TensorMapSpec {
    pub address: u64,
    pub dtype: DType,
    pub extents: [u64; 5],
    /// Of the outer four axes, in bytes.
    pub strides: [u64; 4],
    pub box_extents: [u32; 5],
    /// 32, 64 or 128.
    pub swizzle_bytes: u32,
}

/// The opaque bytes of a `CUtensorMap`.
pub(crate) type TensorMapBytes = [u64; 16];

pub(crate) trait Driver: Runtime {
    fn properties(&self) -> Properties;

    /// Whether this build has `family`'s kernels in a form that this GPU runs. The error says why not.
    fn check_family(&self, family: Family) -> Result<()>;

    /// Finds an `extern "C"` kernel of `family` and lets it use `shared_memory` bytes. Cached.
    fn kernel(&self, family: Family, name: &str, shared_memory: usize) -> Result<Kernel>;

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMapBytes>;

    /// # Safety
    /// The parameter is the struct that the kernel takes, and meets the kernel's requirements.
    unsafe fn launch(&self, stream: Stream, launch: Launch<'_>) -> Result<()>;

    /// # Safety
    /// The range is valid, and used by nothing else, when `stream` reaches this fill.
    unsafe fn zero(&self, stream: Stream, address: u64, bytes: usize) -> Result<()>;
}
