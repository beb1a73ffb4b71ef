//! The plan of all ranks, open to inspection.

use std::ops::Range;

use super::assignment::Assignment;
use super::choice::Choice;
use super::search::choose;
use super::sub_batch::SubBatch;
use super::teams::Teams;
use crate::intervals::widen;
use crate::rows::Rows;
use crate::{Batch, Config, RankCost, Result, Strategy};

/// How all ranks will run one kind of layer on one batch. It needs no device or communicator.
///
/// Unless the config fixes them, the strategy and `heads_k_stride` are those with the least modelled
/// time whose buffers fit the [memory budget](Config::memory_budget). With no budget, memory has a
/// price instead: buffers as large as a rank's q, k, v and out must save 4% of the time.
///
/// ```
/// use ringattn::{Config, Documents, Schedule, Sharding};
///
/// let config = Config::new(32, 8, 128).causal();
/// let documents = Documents::from_lengths(&[40_000, 9_000, 16_536])?;
/// let schedule = Schedule::new(&Sharding::balanced(&documents, &[&config], 4)?, &config)?;
/// println!("{}: {:?}", schedule.strategy(), schedule.cost(0)?);
/// # Ok::<(), ringattn::Error>(())
/// ```
#[derive(Debug)]
pub struct Schedule {
    batch: Batch,
    config: Config,
    sub_batches: Vec<SubBatch>,
    /// One for each sub-batch.
    teams: Vec<Teams>,
    choice: Choice,
}

impl Schedule {
    /// Schedules a [`Batch`], a [`Sharding`](crate::Sharding), or documents on a single rank.
    pub fn new(batch: impl Into<Batch>, config: &Config) -> Result<Self> {
        let batch = batch.into();
        config.check()?;
        let sub_batches = SubBatch::split(&batch, config);
        let (choice, teams) = choose(&batch, config, &sub_batches)?;
        Ok(Self { batch, config: config.clone(), sub_batches, teams, choice })
    }

    /// The strategy that was chosen or asked for.
    pub fn strategy(&self) -> Strategy {
        self.choice.strategy
    }

    /// The most KV heads that may travel at once, as it was chosen or asked for. See
    /// [`Plan::heads_k_stride`](crate::Plan::heads_k_stride) for what a rank makes of it.
    pub fn heads_k_stride(&self) -> usize {
        self.choice.stride
    }

    /// The work, traffic and memory of `rank`.
    pub fn cost(&self, rank: usize) -> Result<RankCost> {
        Ok(Assignment::total_cost(self.assignments(rank)?))
    }

    /// The rows of the documents whose keys `rank` reads, its own included, in ascending runs.
    /// In a batch, each sequence's rows are numbered on from the last offset of the one before.
    pub fn needed_by(&self, rank: usize) -> Result<Vec<Range<usize>>> {
        let (mut real, mut offset) = (Rows::default(), 0);
        for documents in self.batch.shardings.iter().map(|sharding| sharding.documents()) {
            for run in documents.real_key_rows().runs() {
                real.push(run.start + offset..run.end + offset);
            }
            offset += documents.last_key_offset() as u32;
        }
        let tokens = self.assignments(rank)?.flat_map(|assignment| assignment.team().needed.runs());
        let runs = tokens.flat_map(|tokens| real.select(tokens.clone()));
        Ok(runs.map(|run| widen(&run)).collect())
    }

    pub(super) fn assignments(&self, rank: usize) -> Result<impl Iterator<Item = Assignment<'_>>> {
        self.batch.shardings[0].held_by(rank)?;
        Ok(Assignment::all(&self.config, &self.sub_batches, &self.teams, &self.choice, rank))
    }
}
