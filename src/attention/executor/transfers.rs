//! What the transfer stream does before and after each round.

use super::{Executor, Round};
use crate::device::kernels::RowCopy;
use crate::device::raw::Raw;
use crate::group::transfer::{Arena, Transfer};
use crate::plan::holding::Side;
use crate::plan::rank_schedule::Hop;
use crate::plan::returns::Place;
use crate::tensor::select::Pick;
use crate::{DType, Result};

impl<const I: usize, const Q: usize, const K: usize> Executor<'_, I, Q, K> {
    /// Brings in what the round reads, and says whether another rank took part.
    pub(super) fn fetch(&self, round: Round<'_>) -> Result<bool> {
        let schedule = self.resources.schedule;
        let mut is_remote =
            round.is_first && schedule.extents.regroups && self.regroup_inputs(round)?;
        let (own, block) = (self.held_inputs(round).by_key, self.block(round));
        if round.is_first && round.stage.receives() {
            self.copy((own, schedule.held_keys), (block, schedule.home_rows))?;
        }
        for Hop { sources, targets } in &round.stage.hops {
            let mut transfer = Transfer::new(self.resources.run_table);
            for (own, block) in own.into_iter().zip(block) {
                for target in targets {
                    transfer.send(target.rank, own, target.rows, own.dtype);
                }
                for source in sources {
                    transfer.receive(source.rank, block, source.block_rows, own.dtype);
                }
            }
            is_remote |= self.run_transfer(&transfer, self.staging())?;
        }
        Ok(is_remote)
    }

    /// Takes the round's results to their owners, and says whether another rank took part.
    pub(super) fn give_back(&self, round: Round<'_>) -> Result<bool> {
        let (schedule, mut is_remote) = (self.resources.schedule, false);
        if round.is_first && round.stage.receives() {
            let held = self.held_results(round).by_key;
            self.copy(
                (self.block_gradients(round), schedule.home_rows),
                (held, schedule.held_keys),
            )?;
        }
        for hop in &round.stage.hops {
            is_remote |= self.return_gradients(round, hop)?;
        }
        Ok((round.is_last && schedule.extents.regroups && self.regroup_results(round)?)
            || is_remote)
    }

    /// Sends dK and dV back along a hop, and adds those that arrive to the team's own.
    fn return_gradients(&self, round: Round<'_>, hop: &Hop<Pick>) -> Result<bool> {
        let (wire, held) = (self.resources.dtype, self.held_results(round).by_key);
        let (mut transfer, mut staging) = (Transfer::new(self.resources.run_table), self.staging());
        let partials = self.block_gradients(round);
        for source in &hop.sources {
            for partial in partials {
                transfer.send(source.rank, partial, source.block_rows, wire);
            }
        }
        let messages = Vec::from_iter(hop.targets.iter().map(|target| {
            partials.map(|like| {
                let message = staging.tensor(wire, [target.rows.rows, like.heads, like.dim]);
                transfer.receive(target.rank, message, Pick::range(0..message.rows), wire);
                message
            })
        }));
        let is_remote = self.run_transfer(&transfer, staging)?;

        let (sums, table) = (self.key_sums(round), self.resources.run_table);
        let select = |place, tensor: usize| match place {
            Place::<Pick>::Result(rows) => rows.of(held[tensor], table),
            Place::Sums(rows) => rows.of(sums[tensor], table),
        };
        for (target, messages) in hop.targets.iter().zip(messages) {
            self.run_copies(target.additions.iter().flat_map(|addition| {
                (0..K).map(move |tensor| RowCopy {
                    from: addition.rows.of(messages[tensor], table),
                    addend: Some(select(addition.so_far, tensor)),
                    to: select(addition.to, tensor),
                    rows: addition.rows.rows,
                })
            }))?;
        }
        Ok(is_remote)
    }

    /// Trades this rank's tokens of all heads for the team's tokens of this rank's heads.
    fn regroup_inputs(&self, round: Round<'_>) -> Result<bool> {
        let schedule = self.resources.schedule;
        let mut transfer = Transfer::new(self.resources.run_table);
        for ((side, own), (_, held)) in self.inputs.iter().zip(self.held_inputs(round).iter()) {
            for member in &schedule.team {
                let theirs = own.slice_heads(self.chunk_of(&member.heads, round).of(side));
                transfer.send(member.rank, theirs, schedule.real[side as usize], own.dtype);
                transfer.receive(member.rank, held, member.rows[side as usize], own.dtype);
            }
        }
        self.run_transfer(&transfer, self.staging())
    }

    /// Trades the results back. Where members share a KV head, its gradients are summed on the way.
    fn regroup_results(&self, round: Round<'_>) -> Result<bool> {
        let (schedule, kernels) = (self.resources.schedule, &self.resources.group.device().kernels);
        let real_keys = schedule.real[Side::Key as usize];
        // Members that share KV heads have one each, so this is the only chunk.
        let shares_heads = schedule.extents.shares_kv_heads;
        let mut landing = self.results;
        if shares_heads {
            let arena = self.resources.arena(self.resources.buffers.shared_sums, 0);
            landing.by_key = self.buffers_like(landing.by_key, arena, DType::F32, real_keys.rows);
            for sums in landing.by_key.into_iter().filter(|sums| !sums.is_empty()) {
                // SAFETY: the slot is this stream's alone.
                unsafe { kernels.fill(self.streams.transfer, sums.into(), sums.rows, 0.0)? };
            }
        }
        let mut transfer = Transfer::new(self.resources.run_table);
        for ((side, own), (_, held)) in landing.iter().zip(self.held_results(round).iter()) {
            for member in &schedule.team {
                let theirs = own.slice_heads(self.chunk_of(&member.heads, round).of(side));
                transfer.send(member.rank, held, member.rows[side as usize], held.dtype);
                if shares_heads && side == Side::Key {
                    transfer.receive_and_add(
                        member.rank,
                        theirs,
                        Pick::range(0..own.rows),
                        held.dtype,
                    );
                } else {
                    transfer.receive(member.rank, theirs, schedule.real[side as usize], held.dtype);
                }
            }
        }
        let is_remote = self.run_transfer(&transfer, self.staging())?;
        if shares_heads {
            let all = Pick::range(0..real_keys.rows);
            self.copy((landing.by_key, all), (self.results.by_key, real_keys))?;
        }
        Ok(is_remote)
    }

    fn staging(&self) -> Arena {
        self.resources.arena(self.resources.buffers.staging, 0)
    }

    fn run_transfer(&self, transfer: &Transfer, staging: Arena) -> Result<bool> {
        // SAFETY: `run`'s caller vouches for its tensors, and the rest lie in this call's workspace.
        // The compute stream is in another round, which writes other slots, or other heads.
        unsafe { self.streams.run(transfer, staging) }
    }

    /// Copies these rows of each tensor to those of its counterpart.
    fn copy<const N: usize>(&self, from: ([Raw; N], Pick), to: ([Raw; N], Pick)) -> Result<()> {
        let table = self.resources.run_table;
        self.run_copies(from.0.into_iter().zip(to.0).map(|(source, target)| {
            RowCopy::new(from.1.of(source, table), to.1.of(target, table), from.1.rows)
        }))
    }

    fn run_copies(&self, copies: impl Iterator<Item = RowCopy>) -> Result<()> {
        let copies =
            Vec::from_iter(copies.filter(|copy| copy.rows > 0 && !copy.to.tensor.is_empty()));
        // SAFETY: as in `run_transfer`.
        unsafe { self.resources.group.device().kernels.copy_rows(self.streams.transfer, &copies) }
    }
}
