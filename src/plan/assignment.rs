//! What a choice of strategy and stride assigns to one rank in one sub-batch: its team, its heads,
//! and the sizes and cost that follow.

use super::buffers::Extents;
use super::choice::Choice;
use super::cost::{RankCost, Share};
use super::heads::Heads;
use super::holding::SIDES;
use super::sub_batch::SubBatch;
use super::teams::{Team, Teams};
use crate::{Config, Strategy};

#[derive(Clone, Copy)]
pub(super) struct Assignment<'a> {
    config: &'a Config,
    pub sub_batch: &'a SubBatch,
    pub teams: &'a Teams,
    pub choice: &'a Choice,
    pub rank: usize,
}

impl<'a> Assignment<'a> {
    /// The rank's assignment in each sub-batch.
    pub fn all(
        config: &'a Config,
        sub_batches: &'a [SubBatch],
        teams: &'a [Teams],
        choice: &'a Choice,
        rank: usize,
    ) -> impl Iterator<Item = Self> {
        sub_batches.iter().zip(teams).map(move |(sub_batch, teams)| Self {
            config,
            sub_batch,
            teams,
            choice,
            rank,
        })
    }

    pub fn total_cost(assignments: impl Iterator<Item = Self>) -> RankCost {
        assignments.map(Self::cost).fold(RankCost::default(), RankCost::then)
    }

    pub fn team(self) -> &'a Team {
        self.teams.of_rank(self.rank)
    }

    pub fn heads(self) -> &'a Heads {
        &self.choice.heads[self.rank % self.teams.members]
    }

    pub fn extents(self) -> Extents {
        let Self { sub_batch, teams, choice, rank, .. } = self;
        let (team, regroups) = (self.team(), teams.members > 1);
        let extents = Extents {
            local_rows: sub_batch.covered[0].len(),
            own: SIDES.map(|side| sub_batch.holdings(side)[rank].tokens.len()),
            held: SIDES.map(|side| team.held(side).len()),
            members: teams.members,
            shares_kv_heads: teams.members > self.config.kv_heads,
            regroups,
            gathers: choice.strategy == Strategy::AllGather,
            received: team.received,
            sent: team.sent,
            blocks: team.blocks,
            stride: choice.stride,
            chunks: choice.chunks,
            chunk: self.heads().chunk(0, choice.stride).count(),
            team_chunk: choice.team_chunk,
        };
        if extents.exchanges() {
            return extents;
        }
        // With nothing to buffer, chunks would only add launches.
        let all = self.heads().count();
        Extents { stride: all.kv, chunks: 1, chunk: all, team_chunk: all, ..extents }
    }

    fn cost(self) -> RankCost {
        let (extents, heads) = (self.extents(), self.heads().count());
        let share = Share {
            pairs: self.team().pairs,
            heads,
            other_heads: self.choice.team_heads.minus(heads),
            crossing_stages: self.teams.remote_stages.max(1),
        };
        RankCost::new(&extents, &share, self.config)
    }
}
