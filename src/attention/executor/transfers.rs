//! What the transfer stream does before and after each round.

use super::{Executor, Round};
use crate::device::kernels::RowCopy;
use crate::device::raw::Raw;
use crate::group::transfer::Transfer;
use crate::plan::holding::Side;
use crate::plan::rank_schedule::Stage;
use crate::tensor::select::Pick;
use crate::{DType, Result};

impl<const I: usize, const Q: usize, const K: usize> Executor<'_, I, Q, K> {
    /// Brings in what the round reads, and says whether another rank took part.
    pub(super) fn fetch(&self, round: Round<'_>) -> Result<bool> {
        let schedule = self.resources.schedule;
        let regrouped =
            round.is_first && schedule.extents.regroups && self.regroup_inputs(round)?;
        let Stage { sources, targets, .. } = round.stage;
        if sources.is_empty() && targets.is_empty() {
            return Ok(regrouped);
        }
        let mut transfer = Transfer::new(self.resources.run_table);
        for (own, block) in self.held_inputs(round).by_key.into_iter().zip(self.block(round)) {
            targets
                .iter()
                .for_each(|target| transfer.send(target.rank, own, target.rows, own.dtype));
            sources.iter().for_each(|source| {
                transfer.receive(source.rank, block, source.block_rows, own.dtype)
            });
            if round.is_first && !sources.is_empty() {
                self.copy((own, schedule.held_keys), (block, schedule.home_rows))?;
            }
        }
        Ok(self.run_transfer(&transfer)? || regrouped)
    }

    /// Takes the round's results to their owners, and says whether another rank took part.
    pub(super) fn give_back(&self, round: Round<'_>) -> Result<bool> {
        let (schedule, wire) = (self.resources.schedule, self.resources.dtype);
        let Stage { sources, targets, .. } = round.stage;
        let home = self.home_gradients(round);
        let mut transfer = Transfer::new(self.resources.run_table);
        for (partial, sums) in self.block_gradients(round).into_iter().zip(home) {
            sources
                .iter()
                .for_each(|source| transfer.send(source.rank, partial, source.block_rows, wire));
            targets.iter().for_each(|target| {
                transfer.receive_and_add(target.rank, sums, target.home_rows, wire)
            });
        }
        let returned = self.run_transfer(&transfer)?;
        if round.is_last && schedule.extents.sums_key_gradients() {
            for (sums, held) in home.into_iter().zip(self.held_results(round).by_key) {
                self.copy((sums, schedule.home_rows), (held, schedule.held_keys))?;
            }
        }
        Ok((round.is_last && schedule.extents.regroups && self.regroup_results(round)?) || returned)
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
        self.run_transfer(&transfer)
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
        let is_remote = self.run_transfer(&transfer)?;
        for (sums, own) in
            landing.by_key.into_iter().zip(self.results.by_key).filter(|_| shares_heads)
        {
            self.copy((sums, Pick::range(0..sums.rows)), (own, real_keys))?;
        }
        Ok(is_remote)
    }

    fn run_transfer(&self, transfer: &Transfer) -> Result<bool> {
        // SAFETY: `run`'s caller vouches for its tensors, and the rest lie in this call's workspace.
        // The compute stream is in another round, which writes other slots, or other heads.
        unsafe {
            self.streams.run(transfer, self.resources.arena(self.resources.buffers.staging, 0))
        }
    }

    fn copy(&self, from: (Raw, Pick), to: (Raw, Pick)) -> Result<()> {
        let rows = from.1.rows;
        if rows == 0 || from.0.is_empty() {
            return Ok(());
        }
        let [from, to] = [from, to].map(|(tensor, rows)| rows.of(tensor, self.resources.run_table));
        let copy = RowCopy { from, to, rows, add: false };
        // SAFETY: as in `run_transfer`.
        unsafe { self.resources.group.device().kernels.copy_rows(self.streams.transfer, &copy) }
    }
}
