//! The Hopper kernels of `cuda/sm90`.

use bytemuck::Zeroable;

use super::driver::{Driver, TensorMapSpec};
use super::family::{Call, Instance, KernelSet, Resources, Role, at_size};
use super::params::*;
use super::tiles::Tiling;
use crate::Result;

/// The columns of one copy, which fill the widest swizzle.
const PANEL_COLUMNS: u32 = 64;

pub(super) struct Sm90;

impl KernelSet for Sm90 {
    fn prefix(&self) -> &'static str {
        "sm90"
    }

    fn tiling(&self, size: usize, general: bool) -> Tiling {
        Tiling {
            forward_tiles: at_size(SM90_QUERY_TILES, size),
            backward_tiles: at_size(SM90_QUERY_TILES, size),
            keys: at_size(
                if general { SM90_GENERAL_ITEM_KEYS } else { SM90_PLAIN_ITEM_KEYS },
                size,
            ),
            // The general variant has no registers to spare for dQ.
            fused_tiles: Some(at_size(SM90_FUSED_TILES, size))
                .filter(|&tiles| tiles > 0 && !general),
        }
    }

    fn resources(&self, instance: Instance) -> Resources {
        let math_groups = match instance.role {
            Role::Forward | Role::BackwardQueries => {
                at_size(SM90_QUERY_TILES, instance.size) as usize
            }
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
            Role::Forward => at_size(SM90_FORWARD_KEYS, size),
            Role::BackwardQueries => at_size(SM90_D_Q_KEYS, size),
            Role::BackwardKeys | Role::BackwardFused => self.tiling(size, general).keys,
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
