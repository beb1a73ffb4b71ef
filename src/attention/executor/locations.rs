//! Where each round's tensors lie: in the caller's own, or in a slot of the workspace.

use super::{Executor, Round, Tensors};
use crate::DType;
use crate::device::raw::Raw;
use crate::group::transfer::Arena;
use crate::plan::buffers::Slots;
use crate::plan::heads::Heads;

impl<const I: usize, const Q: usize, const K: usize> Executor<'_, I, Q, K> {
    pub(super) fn chunk_of(&self, heads: &Heads, round: Round<'_>) -> Heads {
        heads.chunk(round.chunk, self.resources.schedule.extents.stride)
    }

    /// The team's tokens for this rank's heads: a slice of `own`, or else a buffer.
    fn held<const A: usize, const B: usize>(
        &self,
        own: Tensors<A, B>,
        slots: Slots,
        round: Round<'_>,
    ) -> Tensors<A, B> {
        let schedule = self.resources.schedule;
        let (heads, mut arena) =
            (self.chunk_of(&schedule.heads, round), self.resources.arena(slots, round.chunk));
        own.map(|side, tensor| {
            let (rows, heads) = (schedule.held[side as usize], heads.of(side));
            if !schedule.extents.regroups {
                tensor.slice_rows(0..rows).slice_heads(heads)
            } else if tensor.dim == 1 {
                arena.tensor(tensor.dtype, [heads.len(), rows, 1]).transposed()
            } else {
                arena.tensor(tensor.dtype, [rows, heads.len(), tensor.dim])
            }
        })
    }

    pub(super) fn held_inputs(&self, round: Round<'_>) -> Tensors<I, 2> {
        self.held(self.inputs, self.resources.buffers.inputs, round)
    }

    pub(super) fn held_results(&self, round: Round<'_>) -> Tensors<Q, K> {
        let mut like = self.results;
        if self.resources.schedule.extents.shares_kv_heads {
            like.by_key = like.by_key.map(|gradient| Raw { dtype: DType::F32, ..gradient });
        }
        self.held(like, self.resources.buffers.results, round)
    }

    pub(super) fn buffers_like<const N: usize>(
        &self,
        like: [Raw; N],
        mut arena: Arena,
        dtype: DType,
        rows: usize,
    ) -> [Raw; N] {
        like.map(|tensor| arena.tensor(dtype, [rows, tensor.heads, tensor.dim]))
    }

    /// The keys and values that the round attends to.
    pub(super) fn block(&self, round: Round<'_>) -> [Raw; 2] {
        self.in_block(self.held_inputs(round).by_key, self.resources.buffers.blocks, round)
    }

    pub(super) fn block_gradients(&self, round: Round<'_>) -> [Raw; K] {
        self.in_block(self.held_results(round).by_key, self.resources.buffers.partials, round)
    }

    /// `held` itself if the round has only the team's own keys, and else a buffer.
    fn in_block<const N: usize>(&self, held: [Raw; N], slots: Slots, round: Round<'_>) -> [Raw; N] {
        if round.is_first && !round.stage.receives() {
            return held;
        }
        let slot = self.resources.arena(slots, round.index);
        self.buffers_like(held, slot, self.resources.dtype, round.stage.keys)
    }

    /// The f32 dK and dV of the keys that go to several teams, while some have yet to come back.
    pub(super) fn key_sums(&self, round: Round<'_>) -> [Raw; K] {
        let slot = self.resources.arena(self.resources.buffers.sums, 0);
        let rows = self.resources.schedule.extents.summed_keys();
        self.buffers_like(self.held_results(round).by_key, slot, DType::F32, rows)
    }
}
