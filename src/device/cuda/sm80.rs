//! The kernels of `cuda/sm80`.

use super::driver::Driver;
use super::family::{Call, Instance, KernelSet, Resources, Role, at_size};
use super::params::*;
use super::tiles::Tiling;
use crate::Result;

pub(super) struct Sm80;

impl KernelSet for Sm80 {
    fn prefix(&self) -> &'static str {
        "sm80"
    }

    fn tiling(&self, size: usize, general: bool) -> Tiling {
        Tiling {
            forward_tiles: at_size(SM80_FORWARD_TILES, size),
            backward_tiles: at_size(SM80_D_Q_TILES, size),
            keys: at_size(SM80_ITEM_KEYS, size),
            fused_tiles: (at_size(SM80_FUSED_KIB, size) > 0 && !general).then_some(1),
        }
    }

    fn resources(&self, instance: Instance) -> Resources {
        let entry = |table| at_size(table, instance.size) as usize;
        let (warps, kibibytes) = match instance.role {
            Role::Forward => (4, SM80_FORWARD_KIB),
            Role::BackwardQueries => (4, SM80_D_Q_KIB),
            Role::BackwardKeys => (entry(SM80_ITEM_WARPS), SM80_D_KV_KIB),
            Role::BackwardFused => (entry(SM80_ITEM_WARPS), SM80_FUSED_KIB),
        };
        Resources {
            threads: 32 * warps,
            shared_memory: entry(kibibytes) << 10,
            // A block takes one item and ends, which also lets transfers in between.
            blocks_per_multiprocessor: usize::MAX,
        }
    }

    unsafe fn launch(&self, driver: &dyn Driver, call: &Call) -> Result<()> {
        let bytes = bytemuck::bytes_of(call.params);
        // SAFETY: every sm_80 kernel takes this struct, and the caller vouches for its contents.
        unsafe { driver.launch(call.stream, call.kernel, call.blocks, call.threads, bytes) }
    }
}
