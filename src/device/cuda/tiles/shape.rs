//! The choices that follow from a problem's sizes: how heads are packed, and which backward runs.

use crate::device::cuda::driver::Properties;
use crate::device::cuda::family::{Role, Row};
use crate::device::cuda::params::{Instance, Packing, SLICE_COLUMNS, TILE_ROWS};
use crate::device::kernels::Problem;
use crate::plan::span::{Span, Visibility};

/// Wider packs would save few keys, and make many items.
const MOST_PACKED_HEADS: u32 = 8;

/// How a family's kernels divide their work at one head dim.
#[derive(Clone, Copy, Debug)]
pub(in crate::device::cuda) struct Tiling {
    pub forward: Instance,
    /// Absent if there is no split backward pass.
    pub backward_queries: Option<Instance>,
    pub has_fused: bool,
    /// Keys in an item of the fused kernel.
    pub keys: u32,
    /// Whether the fused kernel can sum delta in a step that has all the keys of its queries.
    pub sums_deltas: bool,
}

impl Tiling {
    pub fn of(rows: &[&Row]) -> Self {
        let row = |role| rows.iter().find(|row| row.role == role);
        let sizes = |role| row(role).map(|row| row.sizes);
        Self {
            forward: sizes(Role::Forward).unwrap_or_default(),
            backward_queries: sizes(Role::BackwardQueries),
            has_fused: row(Role::BackwardFused).is_some(),
            keys: sizes(Role::BackwardFused).unwrap_or_default().keys as u32,
            // The condition of `sum_deltas` in cuda/sm90/backward_scores.cuh.
            sums_deltas: row(Role::BackwardFused)
                .is_some_and(|row| row.sizes.score_keys == row.sizes.keys),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(in crate::device::cuda) struct Shape {
    pub tiling: Tiling,
    pub packing: Packing,
    pub kv_heads: u32,
    /// The head dims of QK and V that the kernels were compiled for.
    pub dims: [usize; 2],
    pub multiprocessors: u64,
    /// How much data that is read again may be in use at once. L2 has two halves that may each
    /// hold a copy, and also passes everything that is read once.
    pub cache_bytes: u64,
}

impl Shape {
    pub fn new(problem: &Problem, dims: [usize; 2], tiling: Tiling, gpu: Properties) -> Self {
        let heads = packed_heads(problem, tiling);
        let tokens = TILE_ROWS / heads;
        Self {
            tiling,
            packing: Packing {
                heads: heads as i32,
                tokens: tokens as i32,
                parts: (problem.group as u32 / heads) as i32,
                units: 0,
                reciprocal: (1u32 << 16).div_ceil(heads) as i32,
            },
            kv_heads: problem.kv_heads as u32,
            dims,
            multiprocessors: gpu.multiprocessors as u64,
            cache_bytes: gpu.l2_bytes as u64 / 3,
        }
    }

    pub fn packs(&self) -> u32 {
        self.kv_heads * self.packing.parts as u32
    }

    /// Whether the forward kernel can merge the pieces of an item. Its blocks must claim their items,
    /// as only those with slots of keys do, and each piece must replace LSE, as a first slice does not.
    pub(super) fn cuts_query_items(&self) -> bool {
        self.tiling.forward.key_slots > 0 && self.dims[1] <= SLICE_COLUMNS as usize
    }

    pub(super) fn group(&self) -> u64 {
        (self.packing.heads * self.packing.parts) as u64
    }

    /// Whether the backward pass is fused. Where there is a choice, that is if it should be faster.
    ///
    /// It has five products to the split pass's seven and moves fewer bytes, but the items that add
    /// to one query tile run one after another. With few queries and many keys that chain is longer
    /// than any multiprocessor's share of the steps.
    pub(super) fn fuses(&self, visibility: &Visibility) -> bool {
        if !self.tiling.has_fused || self.tiling.backward_queries.is_none() {
            return self.tiling.has_fused;
        }
        let (keys, rows) = (u64::from(self.tiling.keys), u64::from(TILE_ROWS));
        let pairs: u64 = visibility.by_query.iter().map(Span::pairs).sum();
        let share = pairs / (keys * rows) * self.group() * u64::from(self.kv_heads);
        let longest_item = (widest(&visibility.by_key) * self.group()).div_ceil(rows);
        let chain = widest(&visibility.by_query) / keys;
        chain <= longest_item.max(share / self.multiprocessors)
    }
}

fn widest(spans: &[Span]) -> u64 {
    let at_ends = |span: &Span| [span.rows.start, span.rows.end - 1].map(|row| span.interval(row));
    spans.iter().flat_map(at_ends).map(|interval| interval.len() as u64).max().unwrap_or(0)
}

/// Packing more heads makes an item span fewer tokens, and so fewer keys that only some of its rows
/// see. It also fills the last tile of a sample better. But a count that does not divide the tile
/// leaves spare rows.
fn packed_heads(problem: &Problem, tiling: Tiling) -> u32 {
    let spans = problem.blocks.iter().flat_map(|block| &block.visibility.by_query);
    let (pairs, rows) =
        spans.fold((0, 0), |(pairs, rows), span| (pairs + span.pairs(), rows + span.rows.len()));
    let mean_keys = pairs / rows.max(1) as u64;
    let cost = |heads: u32| {
        let tokens = TILE_ROWS / heads;
        let tiles =
            problem.samples.iter().map(|run| u64::from((run.len() as u32).div_ceil(tokens)));
        let keys_met =
            mean_keys + u64::from(tiling.keys / 2 + tiling.forward.tiles as u32 * tokens);
        tiles.sum::<u64>() * keys_met * (problem.group as u64 / u64::from(heads))
    };
    let divisors =
        (1..=MOST_PACKED_HEADS).filter(|&heads| problem.group.is_multiple_of(heads as usize));
    let costs = Vec::from_iter(divisors.map(|heads| (heads, cost(heads))));
    let least = costs.iter().map(|&(_, cost)| cost).min().unwrap_or(0);
    // Of those within half a per cent, the narrowest has the shortest list.
    costs.iter().find(|&&(_, cost)| cost <= least + least / 200).map_or(1, |&(heads, _)| heads)
}
