//! The choice of strategy and stride, which all ranks make alike.

use std::ops::Range;

use super::buffers::{Extents, RowBytes};
use super::cost::{RankCost, Share};
use super::heads::{HeadCount, Heads};
use super::part::{Part, SIDES};
use super::teams::Teams;
use crate::config::check_divisor;
use crate::{Batch, Config, DType, Error, Result, Strategy};

/// Without a budget, buffers may be this many times a rank's q, k, v and out, or this many bytes.
const DEFAULT_BUDGET: (usize, usize) = (4, 512 << 20);

/// How all ranks will run one kind of layer on one batch. It needs no device or communicator.
///
/// Unless the config fixes them, the strategy and `heads_k_stride` are those with the least modelled
/// time whose buffers fit the [memory budget](Config::memory_budget). With no budget, buffers stay
/// within four times a rank's q, k, v and out (or 512 MiB), or else are as small as they can be.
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
    pub(super) batch: Batch,
    pub(super) config: Config,
    pub(super) parts: Vec<Part>,
    /// One for each part.
    pub(super) teams: Vec<Teams>,
    pub(super) choice: Choice,
}

#[derive(Clone, Debug)]
pub(super) struct Choice {
    strategy: Strategy,
    stride: usize,
    /// Of each member of a team.
    pub heads: Vec<Heads>,
    all_heads: HeadCount,
    first_chunks: HeadCount,
    chunks: usize,
}

impl Choice {
    fn new(config: &Config, strategy: Strategy, members: usize, stride: usize) -> Self {
        let heads =
            Vec::from_iter((0..members).map(|member| Heads::of_member(config, member, members)));
        Self {
            strategy,
            stride,
            all_heads: heads.iter().map(Heads::count).sum(),
            first_chunks: heads.iter().map(|heads| heads.chunk(0, stride).count()).sum(),
            chunks: config.kv_heads.div_ceil(members).div_ceil(stride),
            heads,
        }
    }
}

/// What [`Extents`] needs to know of a rank's own tensors in one part.
#[derive(Clone, Copy)]
struct Local {
    rows: usize,
    has_gaps: bool,
}

impl Local {
    fn new(batch: &Batch, part: &Part, rank: usize) -> Self {
        let [(rows, queries), (_, keys)] = SIDES.map(|side| part.local_rows(batch, rank, side));
        let has_gaps =
            [queries, keys].iter().any(|real| real.runs().iter().any(|run| run.start > 0));
        Self { rows: rows.len(), has_gaps }
    }
}

impl Schedule {
    /// Schedules a [`Batch`], a [`Sharding`](crate::Sharding), or documents on a single rank.
    pub fn new(batch: impl Into<Batch>, config: &Config) -> Result<Self> {
        let batch = batch.into();
        config.check()?;
        let parts = Part::split(&batch, config);
        let (ranks, budget) = (batch.ranks(), budget(&batch, config));
        let locals = Vec::from_iter(
            parts
                .iter()
                .map(|part| Vec::from_iter((0..ranks).map(|rank| Local::new(&batch, part, rank)))),
        );

        let mut best = None;
        for (members, strategies) in candidates(config, ranks)? {
            let ranks_per_node = config.cluster.ranks_per_node;
            let teams =
                Vec::from_iter(parts.iter().map(|part| Teams::new(part, members, ranks_per_node)));
            let choices = strategies.into_iter().flat_map(|strategy| {
                strides(config).map(move |stride| Choice::new(config, strategy, members, stride))
            });
            let judged = choices.map(|choice| {
                let costs = (0..ranks).map(|rank| {
                    let parts = parts.iter().zip(&teams).zip(&locals);
                    let costs = parts.map(|((part, teams), locals)| {
                        Seat { config, part, teams, choice: &choice, rank }.cost(locals[rank])
                    });
                    costs.fold(RankCost::default(), RankCost::then)
                });
                let (bytes, time) = costs.fold(Default::default(), |(bytes, time), cost| {
                    (cost.buffer_bytes.max(bytes), cost.modelled_time.max(time))
                });
                ((bytes.max(budget as u64), time), choice)
            });
            if let Some((score, choice)) = judged.min_by_key(|(score, _)| *score)
                && best.as_ref().is_none_or(|(best, _, _)| score < *best)
            {
                best = Some((score, choice, teams));
            }
        }
        let Some(((bytes, _), choice, teams)) = best else {
            unreachable!("there is always a strategy and a stride");
        };
        if config.memory_budget.is_some() && bytes > budget as u64 {
            let expected =
                format!("at least {bytes} bytes, the least that an allowed choice needs");
            return Err(Error::invalid("memory_budget", budget, expected));
        }
        Ok(Self { batch, config: config.clone(), parts, teams, choice })
    }

    /// The strategy that was chosen or asked for.
    pub fn strategy(&self) -> Strategy {
        self.choice.strategy
    }

    /// How many KV heads travel at once.
    pub fn heads_k_stride(&self) -> usize {
        self.choice.stride
    }

    /// The work, traffic and memory of `rank`.
    pub fn cost(&self, rank: usize) -> Result<RankCost> {
        self.batch.shardings[0].owned_by(rank)?;
        let costs =
            self.seats(rank).map(|seat| seat.cost(Local::new(&self.batch, seat.part, rank)));
        Ok(costs.fold(RankCost::default(), RankCost::then))
    }

    /// The tokens whose keys `rank` reads, its own included, in ascending runs.
    /// In a batch, tokens are numbered from one sequence into the next.
    pub fn needed_by(&self, rank: usize) -> Result<Vec<Range<usize>>> {
        self.batch.shardings[0].owned_by(rank)?;
        let runs = self.teams.iter().flat_map(|teams| teams.of_rank(rank).needed.runs());
        Ok(runs.map(|run| run.start as usize..run.end as usize).collect())
    }

    pub(super) fn seats(&self, rank: usize) -> impl Iterator<Item = Seat<'_>> {
        let (config, choice) = (&self.config, &self.choice);
        let parts = self.parts.iter().zip(&self.teams);
        parts.map(move |(part, teams)| Seat { config, part, teams, choice, rank })
    }

    pub(super) fn extents(&self, seat: &Seat<'_>) -> Extents {
        seat.extents(Local::new(&self.batch, seat.part, seat.rank))
    }
}

/// One rank, in one part, under one choice.
pub(super) struct Seat<'a> {
    config: &'a Config,
    pub part: &'a Part,
    pub teams: &'a Teams,
    choice: &'a Choice,
    pub rank: usize,
}

impl Seat<'_> {
    fn heads(&self) -> &Heads {
        &self.choice.heads[self.rank % self.teams.members]
    }

    fn extents(&self, local: Local) -> Extents {
        let (team, choice) = (self.teams.of_rank(self.rank), self.choice);
        let extents = Extents {
            local_rows: local.rows,
            own: self.part.owned[self.rank].len(),
            held: team.held.len().max(self.part.keys_beside(&team.held).len()),
            members: self.teams.members,
            regroups: self.teams.members > 1 || local.has_gaps,
            gathers: choice.strategy == Strategy::AllGather,
            received: team.received,
            sent: team.sent,
            stride: choice.stride,
            chunks: choice.chunks,
            chunk: self.heads().chunk(0, choice.stride).count(),
            team_chunk: choice.first_chunks,
        };
        if extents.exchanges() || extents.regroups {
            return extents;
        }
        // With nothing to buffer, chunks would only add launches.
        let all = self.heads().count();
        Extents { stride: all.kv, chunks: 1, chunk: all, team_chunk: all, ..extents }
    }

    fn cost(&self, local: Local) -> RankCost {
        let (extents, heads) = (self.extents(local), self.heads().count());
        let rings = extents.exchanges() && !extents.gathers;
        let share = Share {
            pairs: self.teams.of_rank(self.rank).pairs,
            heads,
            other_heads: self.choice.all_heads.minus(heads),
            stages: 1 + if rings { self.teams.steps.len() } else { 0 },
        };
        RankCost::new(&extents, &share, self.config)
    }
}

/// The strategies to weigh, by the size of their teams. The first wins a tie.
fn candidates(config: &Config, ranks: usize) -> Result<Vec<(usize, Vec<Strategy>)>> {
    let hybrid = |ranks_per_node| (ranks_per_node, vec![Strategy::Hybrid { ranks_per_node }]);
    Ok(match config.strategy {
        Some(Strategy::Ulysses) => vec![(ranks, vec![Strategy::Ulysses])],
        Some(Strategy::Hybrid { ranks_per_node }) => {
            check_divisor("ranks_per_node", ranks_per_node, "the ranks", ranks)?;
            vec![hybrid(ranks_per_node)]
        }
        Some(strategy) => vec![(1, vec![strategy])],
        None if ranks == 1 => vec![(1, vec![Strategy::Ring])],
        None => {
            let node = config.cluster.ranks_per_node;
            let plain =
                [(1, vec![Strategy::Ring, Strategy::AllGather]), (ranks, vec![Strategy::Ulysses])];
            let has_nodes = node > 1 && node < ranks && ranks.is_multiple_of(node);
            plain.into_iter().chain(has_nodes.then(|| hybrid(node))).collect()
        }
    })
}

/// The strides to weigh, largest first.
fn strides(config: &Config) -> impl Iterator<Item = usize> {
    let allowed = |stride: &usize| config.heads_k_stride.is_none_or(|fixed| fixed == *stride);
    (1..=config.kv_heads)
        .rev()
        .filter(|stride| config.kv_heads.is_multiple_of(*stride))
        .filter(allowed)
}

fn budget(batch: &Batch, config: &Config) -> usize {
    config.memory_budget.unwrap_or_else(|| {
        let (row, heads) =
            (RowBytes::new(config, DType::Bf16), Heads::of_member(config, 0, 1).count());
        let sequences = if batch.sequential { 1 } else { batch.shardings.len() };
        let tensors =
            sequences * batch.rows_per_rank() * row.inputs(super::span::Pass::Backward, heads);
        (DEFAULT_BUDGET.0 * tensors).max(DEFAULT_BUDGET.1)
    })
}
