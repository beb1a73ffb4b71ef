//! The sizes of a rank's exchange buffers. The cost model and the executor both read them here.

use super::heads::HeadCount;
use super::span::Pass;
use super::stages::BlockSizes;
use super::teams::Flow;
use crate::{Config, DType};

/// Tensors in a buffer start on a multiple of this.
pub(crate) const ALIGNMENT: usize = 256;
/// The most tensors that a pass moves at once: q, k, v, d_out, LSE and delta.
const TENSORS: usize = 6;

/// How many elements of out's type hold the remainder of one head: a byte for each of out's.
pub(crate) fn remainder_dim(dtype: DType, v_dim: usize) -> usize {
    if dtype == DType::F32 { 0 } else { v_dim.div_ceil(2) }
}

/// The bytes that one token takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RowBytes {
    qk: usize,
    v: usize,
    remainder: usize,
    /// One KV head's dK and dV, on their way from a member of the team to the owner.
    key_gradients: usize,
}

impl RowBytes {
    pub fn new(config: &Config, dtype: DType, shares_kv_heads: bool) -> Self {
        let gradient = if shares_kv_heads { DType::F32 } else { dtype };
        Self {
            qk: config.qk_dim * dtype.size(),
            v: config.v_dim * dtype.size(),
            remainder: remainder_dim(dtype, config.v_dim) * dtype.size(),
            key_gradients: (config.qk_dim + config.v_dim) * gradient.size(),
        }
    }

    /// The bytes of k and v, or of their gradients.
    pub fn keys(&self, heads: HeadCount) -> usize {
        heads.kv * (self.qk + self.v)
    }

    pub fn inputs(&self, pass: Pass, heads: HeadCount) -> usize {
        let upstream = if pass == Pass::Backward { self.v + 2 * size_of::<f32>() } else { 0 };
        heads.query * (self.qk + upstream) + self.keys(heads)
    }

    pub fn results(&self, pass: Pass, heads: HeadCount) -> usize {
        match pass {
            Pass::Forward => heads.query * (self.v + self.remainder + size_of::<f32>()),
            Pass::Backward => heads.query * self.qk + heads.kv * self.key_gradients,
        }
    }
}

/// What one rank does in one sub-batch, in numbers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extents {
    /// Rows of the rank's own tensors in this sub-batch, padding included.
    pub local_rows: usize,
    /// How many queries and keys the rank owns, and how many its whole team holds.
    pub own: [usize; 2],
    pub held: [usize; 2],
    pub members: usize,
    /// Whether members outnumber KV heads. Their shares of dK and dV then travel in f32: each is a
    /// sum over few query heads, and rounding it would add error where the shares cancel.
    pub shares_kv_heads: bool,
    /// Whether tokens move to the team before any attention.
    pub regroups: bool,
    /// Whether all remote keys arrive in one stage, among the team's own.
    pub gathers: bool,
    pub received: Flow,
    pub sent: Flow,
    /// The blocks in which the received keys arrive, unless they are gathered.
    pub blocks: BlockSizes,
    /// KV heads in a chunk, and the number of chunks.
    pub stride: usize,
    pub chunks: usize,
    /// The heads of this rank's largest chunk, and of all members' together.
    pub chunk: HeadCount,
    pub team_chunk: HeadCount,
}

impl Extents {
    pub fn exchanges(&self) -> bool {
        self.regroups || self.shares_keys()
    }

    /// How many queries and keys the team's other members own.
    pub fn teammate_tokens(&self) -> [usize; 2] {
        [self.held[0] - self.own[0], self.held[1] - self.own[1]]
    }

    /// A bound on the keys that go to several teams, and whose gradients therefore need f32 sums.
    pub fn summed_keys(&self) -> usize {
        let Flow { rows, largest, .. } = self.sent;
        self.held[1].min(rows / 2).min(rows - largest)
    }

    fn shares_keys(&self) -> bool {
        self.sent.rows + self.received.rows > 0
    }
}

/// One or two equal slots. With two, one is filled or drained while the other computes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slots {
    offset: usize,
    pub bytes: usize,
    count: usize,
}

impl Slots {
    /// Where the slot for the `index`th chunk or round begins.
    pub fn offset(&self, index: usize) -> usize {
        self.offset + index % self.count * self.bytes
    }

    pub fn total(&self) -> usize {
        self.count * self.bytes
    }
}

/// The layout of one pass's workspace.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffers {
    /// A chunk's regrouped inputs.
    pub inputs: Slots,
    /// A chunk's results, before they go back to their owners.
    pub results: Slots,
    /// A stage's keys and values.
    pub blocks: Slots,
    /// Their gradients, on their way to the owners.
    pub partials: Slots,
    /// A chunk's f32 dK and dV of the keys that go to several teams.
    pub sums: Slots,
    /// The f32 dK and dV of KV heads that several members share.
    pub shared_sums: Slots,
    /// Delta for the rank's own rows, and the sinks' gradient.
    pub statistics: Slots,
    /// Messages that cannot be sent or received in place.
    pub staging: Slots,
    pub bytes: usize,
}

impl Buffers {
    pub fn new(extents: &Extents, config: &Config, dtype: DType, pass: Pass) -> Self {
        let Extents { own, held, members, received, sent, blocks, chunk, .. } = *extents;
        let [row, wide_row] =
            [dtype, DType::F32].map(|dtype| RowBytes::new(config, dtype, extents.shares_kv_heads));
        let when = |needed: bool, bytes: usize| if needed { bytes } else { 0 };
        let backward = pass == Pass::Backward;

        let block_rows = match extents.gathers {
            true => when(received.rows > 0, held[1] + received.rows),
            false => blocks.largest,
        };
        // Keys that have a ring's block to themselves are received, and their gradients sent, in place.
        let (staged_keys, key_messages) = match extents.gathers {
            true => (sent.rows + received.rows, 2 * (sent.peers + received.peers)),
            false => (sent.largest + blocks.largest_joined, 4),
        };
        let regrouped = |heads| row.inputs(pass, heads).max(row.results(pass, heads));
        let team_bytes = regrouped(extents.team_chunk.minus(chunk).of_rows(own))
            + regrouped(chunk.of_rows(extents.teammate_tokens()));
        let all_keys = HeadCount { query: 0, kv: config.kv_heads };

        let mut bytes = 0;
        let mut slots = |count: usize, tensors: usize, size: usize| {
            let size = when(size > 0, size.next_multiple_of(ALIGNMENT) + tensors * ALIGNMENT);
            bytes += count * size;
            Slots { offset: bytes - count * size, bytes: size, count }
        };
        let by_chunk = extents.chunks.min(2);
        let by_round = if extents.gathers { by_chunk } else { blocks.count.clamp(1, 2) };
        Self {
            inputs: slots(
                by_chunk,
                TENSORS,
                when(extents.regroups, row.inputs(pass, chunk.of_rows(held))),
            ),
            results: slots(
                by_chunk,
                TENSORS,
                when(extents.regroups, row.results(pass, chunk.of_rows(held))),
            ),
            blocks: slots(by_round, 2, block_rows * row.keys(chunk)),
            partials: slots(by_round, 2, when(backward, block_rows * row.keys(chunk))),
            sums: slots(1, 2, when(backward, extents.summed_keys() * wide_row.keys(chunk))),
            shared_sums: slots(
                1,
                2,
                when(backward && extents.shares_kv_heads, own[1] * wide_row.keys(all_keys)),
            ),
            statistics: slots(
                1,
                2,
                when(backward, (extents.local_rows + 1) * config.heads * size_of::<f32>()),
            ),
            staging: slots(
                1,
                key_messages.max(2 * TENSORS * (members - 1)),
                team_bytes.max(staged_keys * row.keys(chunk)),
            ),
            bytes,
        }
    }
}
