//! A schedule made ready for one rank's device.

use std::sync::Arc;

use crate::device::kernels::{Pass, Prepared, Problem};
use crate::device::runtime::Buffer;
use crate::group::fingerprint;
use crate::plan::buffers::{Buffers, remainder_dim};
use crate::plan::rank_schedule::RankSchedule;
use crate::tensor::select::{Pick, RunTable};
use crate::{Batch, Config, DType, Error, Group, RankCost, Result, Schedule, Strategy};

/// One rank's work for one kind of layer on one batch. Clones are cheap.
///
/// A plan never changes. Build it once, and use it for every such layer and for both passes, with
/// the [`Attention`](crate::Attention) that made it. Any number of plans can be alive at once.
#[derive(Clone)]
pub struct Plan(pub(super) Arc<Planned>);

pub(super) struct Planned {
    pub group: Group,
    config: Config,
    strategy: Strategy,
    cost: RankCost,
    rows: [usize; 2],
    pub fingerprint: u64,
    pub sub_plans: Vec<SubPlan>,
    pub run_table: Buffer,
    pub alibi_slopes: Option<Buffer>,
}

/// The plan for one sub-batch: this rank's schedule, and the kernels prepared for it.
pub(super) struct SubPlan {
    pub schedule: RankSchedule<Pick>,
    /// Absent if the rank has no queries or no heads to compute.
    pub kernels: Option<Box<dyn Prepared>>,
}

impl SubPlan {
    /// The exchange buffers, and the size of the workspace that holds them and then the scratch.
    pub fn buffers(&self, config: &Config, dtype: DType, pass: Pass) -> (Buffers, usize) {
        let buffers = Buffers::new(&self.schedule.extents, config, dtype, pass);
        let scratch = self.kernels.as_ref().map_or(0, |kernels| kernels.scratch_bytes(pass));
        (buffers, buffers.bytes + scratch)
    }
}

impl Plan {
    pub(super) fn new(group: &Group, batch: Batch, config: &Config) -> Result<Self> {
        let device = group.device();
        config.check()?;
        device.kernels.check_dims(config.qk_dim, config.v_dim)?;
        group.check_ranks(batch.ranks())?;
        let schedule = Schedule::new(&batch, config)?;
        let fingerprint = agree(group, &batch, config)?;

        let mut table = RunTable::default();
        let schedules = schedule.of_rank(group.rank(), |rows| table.pick(rows))?;
        let (strategy, cost) = (schedule.strategy(), schedule.cost(group.rank())?);
        // Freeing the schedule's bands first lowers the peak: the device's tables are about as
        // large.
        drop(schedule);
        let sub_plans = schedules.into_iter().map(|(schedule, work)| {
            let problem = Problem {
                queries: schedule.held[0],
                samples: work.samples,
                tokens: work.tokens,
                blocks: work.blocks,
                kv_heads: schedule.extents.chunk.kv,
                group: schedule.heads.group(),
                qk_dim: config.qk_dim,
                v_dim: config.v_dim,
                scale: config.scale,
                softcap: config.softcap,
                window: config.mask.window(),
                model_group: config.heads / config.kv_heads,
                computes_delta: !schedule.extents.regroups,
            };
            let computes = problem.queries > 0 && problem.kv_heads > 0;
            let kernels = computes.then(|| device.kernels.prepare(problem)).transpose()?;
            Ok(SubPlan { schedule, kernels })
        });
        let upload =
            |slopes: &Vec<f32>| Buffer::upload(&device.runtime, bytemuck::cast_slice(slopes));
        let plan = Self(Arc::new(Planned {
            group: group.clone(),
            config: config.clone(),
            strategy,
            cost,
            rows: [batch.rows_per_rank(), batch.key_rows_per_rank()]
                .map(|rows| rows * batch.shardings.len()),
            fingerprint,
            sub_plans: sub_plans.collect::<Result<_>>()?,
            run_table: table.upload(&device.runtime)?,
            alibi_slopes: config.alibi_slopes.as_ref().map(upload).transpose()?,
        }));
        tracing::debug!(?plan, "planned attention");
        Ok(plan)
    }

    /// The config that it was made from.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// The strategy that was chosen or asked for.
    pub fn strategy(&self) -> Strategy {
        self.0.strategy
    }

    /// The most KV heads that this rank takes at once. That is the config's stride or the automatic
    /// one, unless the rank has fewer heads, or exchanges nothing and so takes all that it has.
    pub fn heads_k_stride(&self) -> usize {
        self.0
            .sub_plans
            .iter()
            .map(|sub_plan| sub_plan.schedule.extents.chunk.kv)
            .fold(0, usize::max)
    }

    /// The number of rows in this rank's q.
    pub fn rows(&self) -> usize {
        self.0.rows[0]
    }

    /// The number of rows in this rank's k and v.
    pub fn key_rows(&self) -> usize {
        self.0.rows[1]
    }

    /// The shape of [`Saved::remainder`](crate::Saved::remainder), which has the inputs' type.
    /// For f32 it is empty.
    pub fn remainder_shape(&self, dtype: DType) -> [usize; 3] {
        [self.rows(), self.config().heads, remainder_dim(dtype, self.config().v_dim)]
    }

    /// This rank's work, traffic and buffers.
    pub fn cost(&self) -> &RankCost {
        &self.0.cost
    }

    /// The device memory that calls need besides their tensors. The handle keeps it between calls.
    pub fn scratch_bytes(&self, dtype: DType) -> usize {
        self.workspace_bytes(dtype, Pass::Forward).max(self.workspace_bytes(dtype, Pass::Backward))
    }

    pub(super) fn workspace_bytes(&self, dtype: DType, pass: Pass) -> usize {
        let sub_plans = self.0.sub_plans.iter();
        sub_plans.map(|sub_plan| sub_plan.buffers(self.config(), dtype, pass).1).max().unwrap_or(0)
    }
}

/// Compares what the ranks are about to plan, so that a difference is an error and not a hang.
/// Returns its hash.
fn agree(group: &Group, batch: &Batch, config: &Config) -> Result<u64> {
    let documents = Vec::from_iter(batch.shardings.iter().map(|sharding| sharding.documents()));
    let (subjects, mine): (Vec<_>, Vec<_>) = [
        ("the version of ringattn", fingerprint(env!("CARGO_PKG_VERSION"))),
        ("the documents", fingerprint(documents)),
        ("the sharding", fingerprint((&batch.shardings, batch.sequential))),
        ("the config", fingerprint(config.bits())),
    ]
    .into_iter()
    .unzip();
    for (rank, theirs) in group.gather_host(&mine, 0)?.chunks(mine.len()).enumerate() {
        if let Some(subject) = (0..mine.len()).find(|&subject| mine[subject] != theirs[subject]) {
            return Err(Error::Disagreement { rank, about: subjects[subject].into() });
        }
    }
    Ok(fingerprint(mine))
}

impl std::fmt::Debug for Plan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Plan")
            .field("group", &self.0.group)
            .field("rows", &self.rows())
            .field("strategy", &self.strategy())
            .field("heads_k_stride", &self.heads_k_stride())
            .field("cost", self.cost())
            .finish_non_exhaustive()
    }
}
