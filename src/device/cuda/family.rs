//! What the launch code needs to know about a family of attention kernels.

use super::driver::{Driver, Kernel};
use super::params::AttentionParams;
use super::tiles::Tiling;
use crate::device::runtime::Stream;
use crate::{DType, Result};

/// The QK and V head dims that kernels are compiled for. Others run on the first that holds them.
pub(super) const NATIVE_DIMS: [[usize; 2]; 4] = [[64, 64], [128, 128], [192, 128], [256, 256]];

/// Entry `size` of one of the tables in `cuda/sizes.h`.
pub(super) fn at_size(table: u32, size: usize) -> u32 {
    table.to_le_bytes()[size].into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Forward,
    /// The split backward pass's dQ.
    BackwardQueries,
    /// The split backward pass's dK and dV.
    BackwardKeys,
    BackwardFused,
}

/// One compiled attention kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Instance {
    pub role: Role,
    /// bf16 or f16.
    pub dtype: DType,
    /// An index into [`NATIVE_DIMS`].
    pub size: usize,
    /// Whether it can cap, bias and drop scores.
    pub general: bool,
}

impl Instance {
    pub const COUNT: usize = 4 * 2 * NATIVE_DIMS.len() * 2;

    pub fn index(self) -> usize {
        let kind = self.role as usize * 2 + usize::from(self.dtype == DType::F16);
        (kind * NATIVE_DIMS.len() + self.size) * 2 + usize::from(self.general)
    }

    /// Such as `sm90_forward_bf16_128_plain`.
    pub fn name(self, family: &str) -> String {
        let role = match self.role {
            Role::Forward => "forward",
            Role::BackwardQueries => "backward_queries",
            Role::BackwardKeys => "backward_keys",
            Role::BackwardFused => "backward_fused",
        };
        let variant = if self.general { "general" } else { "plain" };
        format!("{family}_{role}_{}_{}_{variant}", self.dtype, NATIVE_DIMS[self.size][0])
    }
}

/// What one block of a kernel takes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Resources {
    pub threads: usize,
    pub shared_memory: usize,
    /// Blocks claim items until none are left, so no more are launched than run at once.
    /// `usize::MAX` gives a block for each claim.
    pub blocks_per_multiprocessor: usize,
}

/// A launch, complete but for what a family adds to its parameter.
pub(super) struct Call<'a> {
    pub stream: Stream,
    pub instance: Instance,
    pub kernel: Kernel,
    pub blocks: usize,
    pub threads: usize,
    pub kv_heads: usize,
    pub params: &'a AttentionParams,
}

pub(super) trait KernelSet: Sync {
    /// How its kernels' names begin.
    fn prefix(&self) -> &'static str;

    /// `size` is an index into [`NATIVE_DIMS`].
    fn tiling(&self, size: usize, general: bool) -> Tiling;

    fn resources(&self, instance: Instance) -> Resources;

    /// # Safety
    /// `call.params` describes valid tensors, scratch and a work list made for this tiling.
    unsafe fn launch(&self, driver: &dyn Driver, call: &Call) -> Result<()>;
}
