//! The executor: one pipeline for both passes and every strategy.
//!
//! A *round* is one stage for one chunk of heads. While a round computes, the transfer stream fetches
//! the next one's inputs and gives back the previous one's results. Each stream waits for the other
//! before it uses a slot again, so two slots of each buffer are enough.

mod locations;
mod transfers;

use super::plan::{Plan, SubPlan};
use crate::device::kernels::Pass;
use crate::device::raw::Raw;
use crate::group::Workspace;
use crate::group::streams::Streams;
use crate::group::transfer::Arena;
use crate::plan::buffers::{Buffers, Slots};
use crate::plan::heads::Heads;
use crate::plan::holding::Side;
use crate::plan::rank_schedule::{RankSchedule, Stage};
use crate::tensor::select::Pick;
use crate::{DType, Group, Result};

/// The inputs or the results of a pass: those with a row for each query, and for each key.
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

/// What one pass over one sub-batch works with: the group, the schedule and the device memory.
#[derive(Clone, Copy)]
pub(super) struct Resources<'a> {
    pub group: &'a Group,
    pub schedule: &'a RankSchedule<Pick>,
    pub buffers: Buffers,
    workspace: u64,
    pub run_table: u64,
    dtype: DType,
}

impl<'a> Resources<'a> {
    pub fn new(
        plan: &'a Plan,
        sub_plan: &'a SubPlan,
        workspace: &Workspace<'_>,
        dtype: DType,
        pass: Pass,
    ) -> Self {
        Self {
            group: &plan.0.group,
            schedule: &sub_plan.schedule,
            buffers: sub_plan.buffers(plan.config(), dtype, pass).0,
            workspace: workspace.address,
            run_table: plan.0.run_table.address(),
            dtype,
        }
    }

    pub fn arena(&self, slots: Slots, index: usize) -> Arena {
        Arena { address: self.workspace + slots.offset(index) as u64, bytes: slots.bytes }
    }

    pub fn open_streams(&self, workspace: &'a Workspace<'_>, tag: u64) -> Result<Streams<'a>> {
        Streams::open(self.group, workspace, self.schedule.extents.exchanges(), tag)
    }

    pub fn scratch(&self) -> u64 {
        self.workspace + self.buffers.bytes as u64
    }

    /// The rows of a whole batch's tensor that this sub-batch covers.
    pub fn covered(&self, side: Side, tensor: Raw) -> Raw {
        tensor.slice_rows(self.schedule.covered[side as usize].clone())
    }
}

/// One stage for one chunk of heads. `is_first` and `is_last` are its place among the stages.
#[derive(Clone, Copy)]
struct Round<'a> {
    index: usize,
    chunk: usize,
    stage: &'a Stage<Pick>,
    is_first: bool,
    is_last: bool,
}

/// Runs one pass over one sub-batch. `inputs` and `results` are the caller's, cut to its rows.
pub(super) struct Executor<'a, const I: usize, const Q: usize, const K: usize> {
    pub resources: Resources<'a>,
    pub streams: Streams<'a>,
    pub inputs: Tensors<I, 2>,
    pub results: Tensors<Q, K>,
}

impl<'a, const I: usize, const Q: usize, const K: usize> Executor<'a, I, Q, K> {
    /// Runs all rounds. `launch` enqueues a kernel on the compute stream.
    ///
    /// # Safety
    /// The tensors have the plan's shapes. In the order of the caller's stream they are valid,
    /// nothing else writes the inputs, and nothing else uses the results or the workspace.
    pub unsafe fn run(self, mut launch: impl FnMut(Launch<I, Q, K>) -> Result<()>) -> Result<()> {
        self.fetch(self.round(0))?;
        for index in 0..self.rounds() {
            let round = self.round(index);
            self.streams.await_transfers()?;
            // Transfers go first: once a persistent kernel has started, it leaves them no
            // multiprocessor. Those of later rounds run beside a launch that they need not await.
            let overlaps =
                self.transfer_beside(index)? || !(round.is_last || self.uses_slots(round));
            let spare = if overlaps { self.streams.multiprocessors() } else { 0 };
            self.launch_of(round, spare).map_or(Ok(()), &mut launch)?;
        }
        self.transfer_beside(self.rounds())?;
        self.streams.close()
    }

    /// Enqueues the fetch of the round after `index` and the return of the one before, and says
    /// whether another rank takes part.
    ///
    /// They wait for a launch only if they must. A rank may spend most of a pass on its own keys,
    /// and the others need those meanwhile.
    fn transfer_beside(&self, index: usize) -> Result<bool> {
        let previous = index.checked_sub(1).map(|index| self.round(index));
        let frees_slots = previous.is_some_and(|round| self.uses_slots(round));
        if frees_slots {
            self.streams.await_launches()?;
        }
        let fetches = index + 1 < self.rounds() && self.fetch(self.round(index + 1))?;
        let Some(previous) = previous else { return Ok(fetches) };
        // The gradients that come back are added to those of the home block.
        if !frees_slots && K > 0 && !previous.stage.hops.is_empty() {
            self.streams.await_launches()?;
        }
        Ok(self.give_back(previous)? || fetches)
    }

    /// Whether the round's launch has tensors in the workspace, and not only the caller's.
    fn uses_slots(&self, round: Round<'_>) -> bool {
        self.resources.schedule.extents.regroups || round.stage.receives()
    }

    fn rounds(&self) -> usize {
        self.resources.schedule.extents.chunks * self.resources.schedule.stages.len()
    }

    fn round(&self, index: usize) -> Round<'a> {
        let stages = &self.resources.schedule.stages;
        let (chunk, stage_index) = (index / stages.len(), index % stages.len());
        Round {
            index,
            chunk,
            stage: &stages[stage_index],
            is_first: stage_index == 0,
            is_last: stage_index + 1 == stages.len(),
        }
    }

    fn launch_of(&self, round: Round<'_>, spare_multiprocessors: usize) -> Option<Launch<I, Q, K>> {
        let heads = self.chunk_of(&self.resources.schedule.heads, round);
        let block = round.stage.block.filter(|_| !heads.kv.is_empty())?;
        Some(Launch {
            block,
            heads,
            inputs: Tensors { by_key: self.block(round), ..self.held_inputs(round) },
            results: Tensors { by_key: self.block_gradients(round), ..self.held_results(round) },
            spare_multiprocessors,
        })
    }
}
