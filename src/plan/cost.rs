//! What a choice costs each rank: exact counts, and a model of the time.

use super::buffers::{Buffers, Extents, RowBytes};
use super::heads::HeadCount;
use super::span::Pass;
use super::teams::Flow;
use crate::{Config, DType};

/// One rank's share of one layer. Bytes are those of 16-bit tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RankCost {
    /// Visible query-key pairs, summed over the heads that the rank computes.
    pub pairs: u64,
    /// What arrives in the forward pass.
    pub forward_received_bytes: u64,
    /// What leaves in the forward pass.
    pub forward_sent_bytes: u64,
    /// What arrives in the backward pass.
    pub backward_received_bytes: u64,
    /// What leaves in the backward pass.
    pub backward_sent_bytes: u64,
    /// All exchange buffers of the pass that needs more, which is usually the backward pass.
    /// The kernels' own scratch is extra: see [`Plan::scratch_bytes`](crate::Plan::scratch_bytes).
    pub buffer_bytes: u64,
    /// The part of them that holds other ranks' keys and values: at most two blocks.
    pub key_block_bytes: u64,
    /// Both passes, by a model that assumes the config's [`Cluster`](crate::Cluster).
    pub modelled_time: std::time::Duration,
}

/// The two passes take 7 products, each with 2 operations for each element of one head dim. That
/// makes 7 for each element of the QK and V dims together.
const OPERATIONS_PER_PAIR_AND_DIM: u128 = 7;
// The rest are fitted to the simulator's estimates: see "Each rank's share" in docs/performance.md.
/// A query's masked scores, delta and results take as long as this many more keys would.
const EXTRA_KEYS_PER_QUERY: u128 = 160;
/// What it takes to start and end one round's launches, in both passes.
const ROUND_NANOSECONDS: u128 = 110_000;
/// A launch ends with much of a GPU idle for a part of an item's time: this many rows' worth.
const IDLE_ROWS_PER_LAUNCH: u128 = 32 * 132;

/// What the cost of a rank depends on besides its [`Extents`].
pub(super) struct Share {
    /// The visible query-key pairs of one head.
    pub pairs: u64,
    pub heads: HeadCount,
    /// The heads of the team's other members, a shared KV head once for each.
    pub other_heads: HeadCount,
    /// The stages over which a ring's keys cross. At least 1.
    pub crossing_stages: usize,
}

impl RankCost {
    pub(super) fn new(extents: &Extents, share: &Share, config: &Config) -> Self {
        let row = RowBytes::new(config, DType::Bf16, extents.shares_kv_heads);
        let (mine, others) = (
            share.heads.of_rows(extents.teammate_tokens()),
            share.other_heads.of_rows(extents.own),
        );
        // What arrives and what leaves within the team.
        let [forward, backward] = [Pass::Forward, Pass::Backward].map(|pass| {
            let received = row.inputs(pass, mine) + row.results(pass, others);
            let sent = row.results(pass, mine) + row.inputs(pass, others);
            [received, sent]
        });
        let [received, sent] =
            [extents.received, extents.sent].map(|flow| flow.rows * row.keys(share.heads));
        let buffers = Buffers::new(extents, config, DType::Bf16, Pass::Backward);
        // Only the forward pass regroups out's remainder.
        let forward_bytes = match extents.regroups {
            true => Buffers::new(extents, config, DType::Bf16, Pass::Forward).bytes,
            false => 0,
        };
        let team_bytes = (forward[0] + backward[0]).max(forward[1] + backward[1]);
        Self {
            pairs: share.pairs * share.heads.query as u64,
            forward_received_bytes: (forward[0] + received) as u64,
            forward_sent_bytes: (forward[1] + sent) as u64,
            backward_received_bytes: (backward[0] + received + sent) as u64,
            backward_sent_bytes: (backward[1] + sent + received) as u64,
            buffer_bytes: buffers.bytes.max(forward_bytes) as u64,
            key_block_bytes: buffers.blocks.total() as u64,
            modelled_time: modelled_time(extents, share, team_bytes as u128, config),
        }
    }

    /// Adds the cost of a sub-batch that runs afterwards, in the same buffers.
    pub(super) fn then(self, next: Self) -> Self {
        Self {
            pairs: self.pairs + next.pairs,
            forward_received_bytes: self.forward_received_bytes + next.forward_received_bytes,
            forward_sent_bytes: self.forward_sent_bytes + next.forward_sent_bytes,
            backward_received_bytes: self.backward_received_bytes + next.backward_received_bytes,
            backward_sent_bytes: self.backward_sent_bytes + next.backward_sent_bytes,
            buffer_bytes: self.buffer_bytes.max(next.buffer_bytes),
            key_block_bytes: self.key_block_bytes.max(next.key_block_bytes),
            modelled_time: self.modelled_time + next.modelled_time,
        }
    }
}

/// Compute and transfers overlap, except for the first round's fetch and the last one's return.
fn modelled_time(
    extents: &Extents,
    share: &Share,
    team_bytes: u128,
    config: &Config,
) -> std::time::Duration {
    let cluster = config.cluster;
    let (near, far) = (u128::from(cluster.node_gb_per_s), u128::from(cluster.network_gb_per_s));
    let launches = 1 + if extents.gathers { 0 } else { extents.blocks.count };
    let [chunks, launches] = [extents.chunks, launches].map(|count| count as u128);
    let dims = (config.qk_dim + config.v_dim) as u128;
    let rows = (extents.held[0] * share.heads.query) as u128;

    let pairs = u128::from(share.pairs) * share.heads.query as u128 + rows * EXTRA_KEYS_PER_QUERY;
    let operations = pairs * dims * OPERATIONS_PER_PAIR_AND_DIM;
    let arithmetic = operations / (u128::from(cluster.tflops) * 1000);
    let idle = arithmetic * chunks * IDLE_ROWS_PER_LAUNCH / rows.max(IDLE_ROWS_PER_LAUNCH);
    let compute = arithmetic + idle + chunks * launches * ROUND_NANOSECONDS;

    let key_row = RowBytes::new(config, DType::Bf16, false).keys(share.heads) as u128;
    let crossing = |flow: Flow| {
        (flow.rows - flow.far_rows) as u128 * key_row / near + flow.far_rows as u128 * key_row / far
    };
    // Keys cross in both passes, and their gradients once.
    let keys = 3 * crossing(extents.received).max(crossing(extents.sent));
    let team = team_bytes
        / if cluster.ranks_per_node.is_multiple_of(extents.members) { near } else { far };
    let exposed_keys =
        if extents.gathers { keys } else { keys / (3 * share.crossing_stages as u128) };
    let exposed = (team + exposed_keys) / chunks;
    let total = compute.max(keys + team - exposed) + exposed;
    std::time::Duration::from_nanos(total.try_into().unwrap_or(u64::MAX))
}
