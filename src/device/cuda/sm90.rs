//! The tensor maps through which the Hopper kernels move their tiles.

use bytemuck::Zeroable;

use super::driver::{Driver, TensorMapSpec};
use super::family::{Call, Role};
use super::params::{MAP_ROWS, Sm90Params, Tensor, TensorMap};
use super::tensors::STRIDE_BYTES_LIMIT;
use crate::Result;

/// The columns of one copy, which fill the widest swizzle.
const PANEL_COLUMNS: u32 = 64;

pub(super) fn with_maps(driver: &dyn Driver, call: &Call) -> Result<Sm90Params> {
    let attention = call.params;
    let packing = attention.packing;

    // `Tile::corner` in cuda/sm90/tile.cuh explains the three axes of rows. A map that no copy
    // will use stays blank.
    let map = |tensor: Tensor, [heads, rows]: [u64; 2], [box_heads, box_rows]: [u32; 2]| {
        if tensor.address == 0 || rows == 0 {
            return Ok(TensorMap::zeroed());
        }
        let spec = TensorMapSpec {
            address: tensor.address,
            dtype: call.dtype,
            extents: [tensor.dim.into(), heads, MAP_ROWS.into(), u64::from(MAP_ROWS) + 1, rows + 1],
            strides: [
                tensor.head_bytes,
                tensor.row_bytes,
                STRIDE_BYTES_LIMIT as u64 - tensor.row_bytes,
                tensor.row_bytes,
            ],
            box_extents: [PANEL_COLUMNS, box_heads, box_rows, 1, 1],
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
    // The backward kernel loads each half of its keys on its own, if there is one.
    let keys_in_box = if call.row.role == Role::Forward { call.row.sizes.keys as u32 } else { 64 };
    let of_keys = |tensor| map(tensor, [kv_heads, attention.keys as u64], [1, keys_in_box]);

    Ok(Sm90Params {
        q: of_queries(attention.q)?,
        k: of_keys(attention.k)?,
        v: of_keys(attention.v)?,
        out: of_queries(attention.out)?,
        d_out: of_queries(attention.d_out)?,
        d_q: of_queries(attention.d_q)?,
        attention: *attention,
        ..Zeroable::zeroed()
    })
}
