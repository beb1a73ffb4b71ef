//! Where each array of `AttentionParams` lies in a call's scratch.

use super::params::{KEY_WARPS, TILE_ROWS, TileStatistics};
use super::tiles::{Lists, Shape};
use crate::device::kernels::Pass;
use crate::device::runtime::ALIGNMENT;

/// Offsets in bytes. Scratch begins with a counter of claims for each kernel of the pass.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scratch {
    pub query_turns: u64,
    pub key_turns: u64,
    /// All before this are counters, which each launch zeroes.
    pub statistics: u64,
    pub query_sums: u64,
    pub key_sums: u64,
    pub bytes: usize,
}

impl Scratch {
    pub fn new(pass: Pass, shape: &Shape, lists: &Lists) -> Self {
        let backward = pass == Pass::Backward;
        let fused = backward && lists.blocks.iter().any(|block| block.is_fused());
        let carries = lists.blocks.len() > 1;
        let [qk_dim, v_dim] = shape.dims;

        let tiles = shape.packs() as usize * shape.packing.tiles as usize;
        let most_cut = lists.blocks.iter().map(|block| block.cut_items).max().unwrap_or(0);
        let cut_items = if backward { most_cut * shape.kv_heads as usize } else { 0 };
        let tile_floats = TILE_ROWS as usize * if backward { qk_dim } else { v_dim };
        let item_floats = shape.tiling.keys as usize * (qk_dim + v_dim);

        let mut end = ALIGNMENT;
        let mut reserve = |needed: bool, bytes: usize| {
            let start = end;
            end += if needed { bytes.next_multiple_of(ALIGNMENT) } else { 0 };
            start as u64
        };
        Self {
            query_turns: reserve(fused, tiles * size_of::<i32>()),
            key_turns: reserve(backward, cut_items * KEY_WARPS as usize * size_of::<i32>()),
            statistics: reserve(backward, tiles * size_of::<TileStatistics>()),
            query_sums: reserve(fused || carries, tiles * tile_floats * size_of::<f32>()),
            key_sums: reserve(backward, cut_items * item_floats * size_of::<f32>()),
            bytes: end,
        }
    }
}
