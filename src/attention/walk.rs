//! The executor: one pipeline for both passes and every strategy.
//!
//! A *round* is one stage for one chunk of heads. While a round computes, the transfer lane gives
//! back the previous round's results and fetches the next one's inputs. The lanes meet between
//! rounds, so two slots of each buffer are enough.

use super::plan::{Leg, Plan};
use crate::device::kernels::{Pass, RowCopy, Selection};
use crate::device::raw::Raw;
use crate::group::Workspace;
use crate::group::lanes::Lanes;
use crate::group::transfer::{Arena, Transfer};
use crate::plan::buffers::{Buffers, Slots};
use crate::plan::heads::Heads;
use crate::plan::itinerary::{Itinerary, Stage};
use crate::plan::part::Side;
use crate::tensor::select::Pick;
use crate::{DType, Group, Result};

/// The inputs or the results of a pass, by whose rows they have.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tensors<const QUERY: usize, const KEY: usize> {
    pub by_query: [Raw; QUERY],
    /// k and v, or their gradients, or nothing.
    pub by_key: [Raw; KEY],
}

impl<const QUERY: usize, const KEY: usize> Tensors<QUERY, KEY> {
    pub fn map(self, mut change: impl FnMut(Side, Raw) -> Raw) -> Self {
        Self {
            by_query: self.by_query.map(|tensor| change(Side::Query, tensor)),
            by_key: self.by_key.map(|tensor| change(Side::Key, tensor)),
        }
    }

    pub fn iter(self) -> impl Iterator<Item = (Side, Raw)> {
        let by_query = self.by_query.into_iter().map(|tensor| (Side::Query, tensor));
        by_query.chain(self.by_key.into_iter().map(|tensor| (Side::Key, tensor)))
    }
}

/// One launch, with the tensors that it reads and writes.
pub(super) struct Launch<const I: usize, const Q: usize, const K: usize> {
    pub block: usize,
    pub heads: Heads,
    pub inputs: Tensors<I, 2>,
    pub results: Tensors<Q, K>,
    pub spare_multiprocessors: usize,
}

/// Where one pass over one leg keeps things.
#[derive(Clone, Copy)]
pub(super) struct Site<'a> {
    pub group: &'a Group,
    pub itinerary: &'a Itinerary<Pick>,
    pub buffers: Buffers,
    workspace: u64,
    run_table: u64,
    dtype: DType,
}

impl<'a> Site<'a> {
    pub fn new(
        plan: &'a Plan,
        leg: &'a Leg,
        workspace: &Workspace<'_>,
        dtype: DType,
        pass: Pass,
    ) -> Self {
        Self {
            group: &plan.0.group,
            itinerary: &leg.itinerary,
            buffers: leg.buffers(plan.config(), dtype, pass).0,
            workspace: workspace.address,
            run_table: plan.0.run_table.address(),
            dtype,
        }
    }

    pub fn arena(&self, slots: Slots, turn: usize) -> Arena {
        Arena { address: self.workspace + slots.offset(turn) as u64, bytes: slots.bytes }
    }

    pub fn scratch(&self) -> u64 {
        self.workspace + self.buffers.bytes as u64
    }

    /// The rows of a whole batch's tensor that this leg covers.
    pub fn covered(&self, side: Side, tensor: Raw) -> Raw {
        tensor.slice_rows(self.itinerary.covered[side as usize].clone())
    }
}

#[derive(Clone, Copy)]
struct Round<'a> {
    index: usize,
    chunk: usize,
    stage: &'a Stage<Pick>,
    is_first: bool,
    is_last: bool,
}

/// One pass over one leg. `inputs` and `results` are the caller's, cut to the leg's rows.
pub(super) struct Walk<'a, const I: usize, const Q: usize, const K: usize> {
    pub site: Site<'a>,
    pub lanes: Lanes<'a>,
    pub inputs: Tensors<I, 2>,
    pub results: Tensors<Q, K>,
}

impl<'a, const I: usize, const Q: usize, const K: usize> Walk<'a, I, Q, K> {
    /// Runs all rounds. `launch` enqueues a kernel on the compute lane.
    ///
    /// # Safety
    /// The tensors have the plan's shapes. In the order of the caller's stream they are valid,
    /// nothing else writes the inputs, and nothing else uses the results or the workspace.
    pub unsafe fn run(self, mut launch: impl FnMut(Launch<I, Q, K>) -> Result<()>) -> Result<()> {
        let rounds = self.site.itinerary.extents.chunks * self.site.itinerary.stages.len();
        self.fetch(self.round(0))?;
        for index in 0..rounds {
            self.lanes.meet()?;
            // Transfers go first: a persistent kernel leaves no room to those that come after it.
            let returns = index > 0 && self.give_back(self.round(index - 1))?;
            let fetches = index + 1 < rounds && self.fetch(self.round(index + 1))?;
            let spare = if returns || fetches { self.lanes.multiprocessors() } else { 0 };
            self.launch_of(self.round(index), spare).map_or(Ok(()), &mut launch)?;
        }
        self.lanes.meet()?;
        self.give_back(self.round(rounds - 1))?;
        self.lanes.close()
    }

    fn round(&self, index: usize) -> Round<'a> {
        let stages = &self.site.itinerary.stages;
        let (chunk, step) = (index / stages.len(), index % stages.len());
        Round {
            index,
            chunk,
            stage: &stages[step],
            is_first: step == 0,
            is_last: step + 1 == stages.len(),
        }
    }

    fn chunk_of(&self, heads: &Heads, round: Round<'_>) -> Heads {
        heads.chunk(round.chunk, self.site.itinerary.extents.stride)
    }

    /// The team's tokens for this rank's heads: a slice of `own`, or else a buffer.
    fn held<const A: usize, const B: usize>(
        &self,
        own: Tensors<A, B>,
        slots: Slots,
        round: Round<'_>,
    ) -> Tensors<A, B> {
        let itinerary = self.site.itinerary;
        let (heads, mut arena) =
            (self.chunk_of(&itinerary.heads, round), self.site.arena(slots, round.chunk));
        own.map(|side, tensor| {
            let (rows, heads) = (itinerary.held[side as usize], heads.of(side));
            if !itinerary.extents.regroups {
                tensor.slice_rows(0..rows).slice_heads(heads)
            } else if tensor.dim == 1 {
                arena.tensor(tensor.dtype, [heads.len(), rows, 1]).transposed()
            } else {
                arena.tensor(tensor.dtype, [rows, heads.len(), tensor.dim])
            }
        })
    }

    fn held_inputs(&self, round: Round<'_>) -> Tensors<I, 2> {
        self.held(self.inputs, self.site.buffers.inputs, round)
    }

    fn held_results(&self, round: Round<'_>) -> Tensors<Q, K> {
        self.held(self.results, self.site.buffers.results, round)
    }

    fn buffers_like<const N: usize>(
        &self,
        like: [Raw; N],
        mut arena: Arena,
        dtype: DType,
        rows: usize,
    ) -> [Raw; N] {
        like.map(|tensor| arena.tensor(dtype, [rows, tensor.heads, tensor.dim]))
    }

    /// The keys and values that the round attends to.
    fn block(&self, round: Round<'_>) -> [Raw; 2] {
        let own = self.held_inputs(round).by_key;
        if round.is_first && round.stage.sources.is_empty() {
            return own;
        }
        self.buffers_like(
            own,
            self.site.arena(self.site.buffers.blocks, round.index),
            self.site.dtype,
            round.stage.keys,
        )
    }

    /// The gradients of the chunk's first block. Other teams' contributions are added to them.
    fn home_gradients(&self, round: Round<'_>) -> [Raw; K] {
        let (itinerary, last_stop) = (self.site.itinerary, self.held_results(round).by_key);
        if !itinerary.extents.sums_key_gradients() {
            return last_stop;
        }
        self.buffers_like(
            last_stop,
            self.site.arena(self.site.buffers.sums, round.chunk),
            DType::F32,
            itinerary.stages[0].keys,
        )
    }

    fn block_gradients(&self, round: Round<'_>) -> [Raw; K] {
        let home = self.home_gradients(round);
        if round.is_first {
            return home;
        }
        self.buffers_like(
            home,
            self.site.arena(self.site.buffers.partials, round.index),
            self.site.dtype,
            round.stage.keys,
        )
    }

    fn launch_of(&self, round: Round<'_>, spare_multiprocessors: usize) -> Option<Launch<I, Q, K>> {
        let heads = self.chunk_of(&self.site.itinerary.heads, round);
        let block = round.stage.block.filter(|_| !heads.kv.is_empty())?;
        Some(Launch {
            block,
            heads,
            inputs: Tensors { by_key: self.block(round), ..self.held_inputs(round) },
            results: Tensors { by_key: self.block_gradients(round), ..self.held_results(round) },
            spare_multiprocessors,
        })
    }

    /// Brings in what the round reads, and says whether another rank took part.
    fn fetch(&self, round: Round<'_>) -> Result<bool> {
        let itinerary = self.site.itinerary;
        let regrouped =
            round.is_first && itinerary.extents.regroups && self.regroup_inputs(round)?;
        let Stage { sources, targets, .. } = round.stage;
        if sources.is_empty() && targets.is_empty() {
            return Ok(regrouped);
        }
        let mut transfer = Transfer::new(self.site.run_table);
        for (own, block) in self.held_inputs(round).by_key.into_iter().zip(self.block(round)) {
            targets
                .iter()
                .for_each(|target| transfer.send(target.rank, own, target.rows, own.dtype));
            sources.iter().for_each(|source| {
                transfer.receive(source.rank, block, source.block_rows, own.dtype)
            });
            if round.is_first && !sources.is_empty() {
                self.copy(
                    own.into(),
                    itinerary.home_rows.of(block, self.site.run_table),
                    own.rows,
                )?;
            }
        }
        Ok(self.run_transfer(&transfer)? || regrouped)
    }

    /// Takes the round's results to their owners, and says whether another rank took part.
    fn give_back(&self, round: Round<'_>) -> Result<bool> {
        let (itinerary, wire) = (self.site.itinerary, self.site.dtype);
        let Stage { sources, targets, .. } = round.stage;
        let home = self.home_gradients(round);
        let mut transfer = Transfer::new(self.site.run_table);
        for (partial, sums) in self.block_gradients(round).into_iter().zip(home) {
            sources
                .iter()
                .for_each(|source| transfer.send(source.rank, partial, source.block_rows, wire));
            targets.iter().for_each(|target| {
                transfer.receive_and_add(target.rank, sums, target.home_rows, wire)
            });
        }
        let returned = self.run_transfer(&transfer)?;
        if round.is_last && itinerary.extents.sums_key_gradients() {
            for (sums, held) in home.into_iter().zip(self.held_results(round).by_key) {
                self.copy(
                    itinerary.home_rows.of(sums, self.site.run_table),
                    held.into(),
                    held.rows,
                )?;
            }
        }
        Ok((round.is_last && itinerary.extents.regroups && self.regroup_results(round)?)
            || returned)
    }

    /// From this rank's tokens for all heads, to the team's tokens for this rank's heads.
    fn regroup_inputs(&self, round: Round<'_>) -> Result<bool> {
        let itinerary = self.site.itinerary;
        let mut transfer = Transfer::new(self.site.run_table);
        for ((side, own), (_, held)) in self.inputs.iter().zip(self.held_inputs(round).iter()) {
            for member in &itinerary.team {
                let theirs = own.slice_heads(self.chunk_of(&member.heads, round).of(side));
                transfer.send(member.rank, theirs, itinerary.real[side as usize], own.dtype);
                transfer.receive(member.rank, held, member.rows[side as usize], own.dtype);
            }
        }
        self.run_transfer(&transfer)
    }

    /// The reverse. Where members share a KV head, its gradients are summed on the way.
    fn regroup_results(&self, round: Round<'_>) -> Result<bool> {
        let (itinerary, kernels) = (self.site.itinerary, &self.site.group.device().kernels);
        let real_keys = itinerary.real[Side::Key as usize];
        // Members that share KV heads have one each, so this is the only chunk.
        let shares_heads =
            self.results.by_key.first().is_some_and(|d_k| itinerary.team.len() > d_k.heads);
        let mut landing = self.results;
        if shares_heads {
            let arena = self.site.arena(self.site.buffers.shared_sums, 0);
            landing.by_key = self.buffers_like(landing.by_key, arena, DType::F32, real_keys.rows);
            for sums in landing.by_key.into_iter().filter(|sums| !sums.is_empty()) {
                // SAFETY: the slot is this lane's alone.
                unsafe { kernels.fill(self.lanes.transfer, sums, 0.0)? };
            }
        }
        let mut transfer = Transfer::new(self.site.run_table);
        for ((side, own), (_, held)) in landing.iter().zip(self.held_results(round).iter()) {
            for member in &itinerary.team {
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
                    transfer.receive(
                        member.rank,
                        theirs,
                        itinerary.real[side as usize],
                        held.dtype,
                    );
                }
            }
        }
        let is_remote = self.run_transfer(&transfer)?;
        for (sums, own) in
            landing.by_key.into_iter().zip(self.results.by_key).filter(|_| shares_heads)
        {
            self.copy(sums.into(), real_keys.of(own, self.site.run_table), sums.rows)?;
        }
        Ok(is_remote)
    }

    fn run_transfer(&self, transfer: &Transfer) -> Result<bool> {
        // SAFETY: `run`'s caller vouches for its tensors, and the rest lie in this call's workspace.
        // The compute lane is in another round, which writes other slots, or other heads.
        unsafe { self.lanes.run(transfer, self.site.arena(self.site.buffers.staging, 0)) }
    }

    fn copy(&self, from: Selection, to: Selection, rows: usize) -> Result<()> {
        if from.tensor.is_empty() {
            return Ok(());
        }
        let copy = RowCopy { from, to, rows, add: false };
        // SAFETY: as in `run_transfer`.
        unsafe { self.site.group.device().kernels.copy_rows(self.lanes.transfer, &copy) }
    }
}
