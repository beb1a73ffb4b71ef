//! The Hopper kernels of `cuda/sm90`. The sizes here repeat the `SIZES` of each kernel's file.

use bytemuck::Zeroable;

use super::driver::{Driver, TensorMapSpec};
use super::family::{Call, Instance, KernelSet, Resources, Role};
use super::params::{SM90_SHARED_BYTES, Sm90Params, Tensor, TensorMap};
use super::tiles::Tiling;
use crate::Result;

// Each has an entry for each of the native head dims.
const QUERY_TILES_IN_ITEM: [u32; 4] = [3, 2, 2, 2];
/// Of the plain variant, and of the general one.
const KEYS_IN_ITEM: [[u32; 4]; 2] = [[128, 128, 128, 64], [128, 128, 64, 64]];
pub(super) const KEYS_IN_FORWARD_STEP: [u32; 4] = [128, 128, 96, 80];
const KEYS_IN_BACKWARD_STEP: [u32; 4] = [64, 64, 80, 48];
const QUERY_TILES_IN_FUSED_STEP: [Option<u32>; 4] = [Some(2), Some(1), None, None];

/// The columns of one copy, which fill the widest swizzle.
const PANEL_COLUMNS: u32 = 64;

pub(super) struct Sm90;

impl KernelSet for Sm90 {
    fn prefix(&self) -> &'static str {
        "sm90"
    }

    fn tiling(&self, size: usize, general: bool) -> Tiling {
        Tiling {
            forward_tiles: QUERY_TILES_IN_ITEM[size],
            backward_tiles: QUERY_TILES_IN_ITEM[size],
            keys: KEYS_IN_ITEM[usize::from(general)][size],
            // The general variant has no registers to spare for dQ.
            fused_tiles: QUERY_TILES_IN_FUSED_STEP[size].filter(|_| !general),
        }
    }

    fn resources(&self, instance: Instance) -> Resources {
        let math_groups = match instance.role {
            Role::Forward | Role::BackwardQueries => QUERY_TILES_IN_ITEM[instance.size] as usize,
            Role::BackwardKeys | Role::BackwardFused => 2,
        };
        Resources {
            threads: 128 * (1 + math_groups),
            shared_memory: SM90_SHARED_BYTES as usize,
            blocks_per_multiprocessor: 1,
        }
    }

    unsafe fn launch(&self, driver: &dyn Driver, call: &Call) -> Result<()> {
        let Instance { role, dtype, size, general } = call.instance;
        let attention = call.params;
        let packing = attention.packing;

        // A map that no copy will use stays blank.
        let map = |tensor: Tensor, [heads, rows]: [u64; 2], [box_heads, box_rows]: [u32; 2]| {
            if tensor.address == 0 || rows == 0 {
                return Ok(TensorMap::zeroed());
            }
            let spec = TensorMapSpec {
                address: tensor.address,
                dtype,
                extents: [tensor.dim.into(), heads, rows],
                strides: [tensor.head_bytes, tensor.row_bytes],
                box_extents: [PANEL_COLUMNS, box_heads, box_rows],
                swizzle_bytes: 2 * PANEL_COLUMNS,
            };
            driver.encode_tensor_map(&spec).map(|opaque| TensorMap { opaque })
        };
        let kv_heads = call.kv_heads as u64;
        let of_queries = |tensor| {
            let heads = kv_heads * (packing.parts * packing.heads) as u64;
            let tile = [packing.heads as u32, packing.tokens as u32];
            map(tensor, [heads, attention.queries as u64], tile)
        };
        let keys_in_box = match role {
            Role::Forward => KEYS_IN_FORWARD_STEP[size],
            Role::BackwardQueries => KEYS_IN_BACKWARD_STEP[size],
            Role::BackwardKeys | Role::BackwardFused => KEYS_IN_ITEM[usize::from(general)][size],
        };
        let of_keys = |tensor| map(tensor, [kv_heads, attention.keys as u64], [1, keys_in_box]);

        let params = Sm90Params {
            q: of_queries(attention.q)?,
            k: of_keys(attention.k)?,
            v: of_keys(attention.v)?,
            out: of_queries(attention.out)?,
            d_out: of_queries(attention.d_out)?,
            d_q: of_queries(attention.d_q)?,
            attention: *attention,
            ..Zeroable::zeroed()
        };
        let bytes = bytemuck::bytes_of(&params);
        // SAFETY: every sm_90 kernel takes this struct, and its maps describe the caller's tensors.
        unsafe { driver.launch(call.stream, call.kernel, call.blocks, call.threads, bytes) }
    }
}
