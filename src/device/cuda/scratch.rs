//! Where the arrays of `AttentionParams` lie: sums in a call's scratch, and counters in the plan.

use super::params::{KEY_WARPS, SLICE_COLUMNS, UNIT_ROWS};
use super::tiles::{Lists, Shape};
use crate::device::kernels::Pass;

/// The sums of queries come first, and those of keys after them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scratch {
    /// Of the sums of one slice of out.
    pub slice_bytes: usize,
    pub key_sums: u64,
    pub bytes: usize,
}

impl Scratch {
    pub fn new(pass: Pass, shape: &Shape, lists: &Lists) -> Self {
        let [qk_dim, v_dim] = shape.dims;
        let rows = shape.packs() as usize * lists.units as usize * UNIT_ROWS as usize;
        let cut_keys = lists.cut_items * shape.kv_heads as usize * shape.tiling.keys as usize;
        let [of_queries, of_keys] = match pass {
            Pass::Forward if lists.blocks.len() == 1 => [0, 0],
            Pass::Forward => [rows * v_dim, 0],
            Pass::Backward => [rows * qk_dim, cut_keys * (qk_dim + v_dim)],
        }
        .map(|floats| floats * size_of::<f32>());
        let slice_bytes = of_queries / v_dim.div_ceil(SLICE_COLUMNS as usize);
        Self { slice_bytes, key_sums: of_queries as u64, bytes: of_queries + of_keys }
    }
}

/// The count of claims comes first. Each kernel leaves all of them at 0, as it found them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Counters {
    pub tickets: u64,
    pub piece_tickets: u64,
    pub bytes: usize,
}

impl Counters {
    pub fn new(shape: &Shape, lists: &Lists) -> Self {
        // Polls of a ticket would otherwise share a cache line with the claims.
        let tickets = 128;
        let piece_tickets =
            tickets + shape.packs() as usize * lists.units as usize * size_of::<i32>();
        let warps = lists.cut_items * shape.kv_heads as usize * KEY_WARPS as usize;
        let bytes = piece_tickets + warps * size_of::<i32>();
        Self { tickets: tickets as u64, piece_tickets: piece_tickets as u64, bytes }
    }
}
