//! The kernels of `cuda/sm80`. The sizes here follow from the `SIZES` of each kernel's file.

use super::driver::Driver;
use super::family::{Call, Instance, KernelSet, Resources, Role};
use super::tiles::Tiling;
use crate::Result;

pub(super) struct Sm80;

// Each array has an entry for each of the native head dims.
impl KernelSet for Sm80 {
    fn prefix(&self) -> &'static str {
        "sm80"
    }

    fn tiling(&self, size: usize, general: bool) -> Tiling {
        Tiling {
            forward_tiles: [2, 2, 2, 1][size],
            backward_tiles: [2, 2, 1, 1][size],
            keys: [128, 128, 64, 64][size],
            fused_tiles: [Some(1), Some(1), None, None][size].filter(|_| !general),
        }
    }

    /// Up to 99 KiB fits every GPU, and with up to 81 an A100 runs two blocks at once.
    fn resources(&self, instance: Instance) -> Resources {
        let (threads, kibibytes) = match instance.role {
            Role::Forward => ([128; 4], [32, 64, 78, 80]),
            Role::BackwardQueries => ([128; 4], [44, 80, 80, 96]),
            Role::BackwardKeys => ([128, 256, 128, 256], [49, 97, 81, 97]),
            Role::BackwardFused => ([128, 256, 0, 0], [81, 97, 0, 0]),
        };
        Resources {
            threads: threads[instance.size],
            shared_memory: kibibytes[instance.size] << 10,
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
