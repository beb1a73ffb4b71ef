//! One rank, in one part, under one choice.

use super::buffers::Extents;
use super::choice::Choice;
use super::cost::{RankCost, Share};
use super::heads::Heads;
use super::part::{Part, SIDES, Side};
use super::teams::{Team, Teams};
use crate::{Config, Strategy};

#[derive(Clone, Copy)]
pub(super) struct Seat<'a> {
    config: &'a Config,
    pub part: &'a Part,
    pub teams: &'a Teams,
    pub choice: &'a Choice,
    pub rank: usize,
}

impl<'a> Seat<'a> {
    /// The rank's seat in each part.
    pub fn all(
        config: &'a Config,
        parts: &'a [Part],
        teams: &'a [Teams],
        choice: &'a Choice,
        rank: usize,
    ) -> impl Iterator<Item = Self> {
        parts.iter().zip(teams).map(move |(part, teams)| Self { config, part, teams, choice, rank })
    }

    pub fn total_cost(seats: impl Iterator<Item = Self>) -> RankCost {
        seats.map(Self::cost).fold(RankCost::default(), RankCost::then)
    }

    pub fn team(self) -> &'a Team {
        self.teams.of_rank(self.rank)
    }

    pub fn heads(self) -> &'a Heads {
        &self.choice.heads[self.rank % self.teams.members]
    }

    pub fn extents(self) -> Extents {
        let Self { part, teams, choice, rank, .. } = self;
        let (team, regroups) = (self.team(), teams.members > 1);
        let keys = &part.holdings(Side::Key)[rank].rows;
        let extents = Extents {
            local_rows: part.covered[0].len(),
            own: SIDES.map(|side| part.holdings(side)[rank].tokens.len()),
            held: SIDES.map(|side| team.held(side).len()),
            members: teams.members,
            shares_kv_heads: teams.members > self.config.kv_heads,
            regroups,
            gaps: if regroups { 0 } else { keys.end() - keys.len() },
            gathers: choice.strategy == Strategy::AllGather,
            received: team.received,
            sent: team.sent,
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
        let rings = extents.exchanges() && !extents.gathers;
        let share = Share {
            pairs: self.team().pairs,
            heads,
            other_heads: self.choice.team_heads.minus(heads),
            stages: 1 + if rings { self.teams.steps.len() } else { 0 },
        };
        RankCost::new(&extents, &share, self.config)
    }
}
