//! Teams, and the keys that they need of each other.
//!
//! The ranks of a team pool their tokens and share out the heads (Ulysses). Between teams, keys
//! travel to the queries that see them. Ring and all-gather have teams of one, Ulysses one team.

use std::ops::Range;

use super::holding::Side;
use super::sub_batch::SubBatch;
use crate::intervals::overlap;
use crate::rows::Rows;

/// A count of key rows that cross to or from other teams.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Flow {
    pub rows: usize,
    /// How many of those rows cross between nodes.
    pub far_rows: usize,
    /// The most rows that cross to or from any one team.
    pub largest: usize,
    pub peers: usize,
}

impl Flow {
    fn add(&mut self, rows: usize, far: bool) {
        self.rows += rows;
        self.far_rows += if far { rows } else { 0 };
        self.largest = self.largest.max(rows);
        self.peers += 1;
    }
}

#[derive(Debug)]
pub(crate) struct Team {
    /// The queries of all members. The keys are left out where they are the same as the queries.
    queries: Rows,
    keys: Option<Rows>,
    /// The keys that its queries see, the team's own included.
    pub needed: Rows,
    pub pairs: u64,
    pub received: Flow,
    pub sent: Flow,
}

impl Team {
    /// The tokens of all members.
    pub fn held(&self, side: Side) -> &Rows {
        self.keys.as_ref().filter(|_| side == Side::Key).unwrap_or(&self.queries)
    }
}

#[derive(Debug)]
pub(crate) struct Teams {
    /// The number of ranks in a team. They are consecutive.
    pub members: usize,
    pub teams: Vec<Team>,
    /// Each distance around the ring at which some team needs keys, ascending.
    pub distances: Vec<usize>,
}

impl Teams {
    pub fn new(sub_batch: &SubBatch, members: usize, ranks_per_node: usize) -> Self {
        let ranks = sub_batch.holdings(Side::Query).len();
        let mut teams = Vec::from_iter((0..ranks).step_by(members).map(|first| {
            let pooled = |side| {
                let holdings = sub_batch.holdings(side)[first..first + members].iter();
                Rows::union(holdings.flat_map(|held| held.tokens.runs().iter().cloned()).collect())
            };
            let (queries, keys) =
                (pooled(Side::Query), sub_batch.has_separate_keys().then(|| pooled(Side::Key)));
            let (needed, pairs) = (sub_batch.needed_by(&queries), sub_batch.pairs(&queries));
            Team { queries, keys, needed, pairs, received: Flow::default(), sent: Flow::default() }
        }));
        let (count, holders) = (teams.len(), holders(&teams));
        let node = |team: usize| team * members / ranks_per_node;
        let (mut rows_from, mut distance_is_used) = (vec![0; count], vec![false; count]);
        for target in (0..count).filter(|_| count > 1) {
            for run in teams[target].needed.runs() {
                let first = holders.partition_point(|(held, _)| held.end <= run.start);
                for (held, holder) in
                    holders[first..].iter().take_while(|(held, _)| held.start < run.end)
                {
                    rows_from[*holder] += overlap(held, run).len();
                }
            }
            for (source, rows) in rows_from.iter_mut().map(std::mem::take).enumerate() {
                if rows > 0 && source != target {
                    let far = node(source) != node(target);
                    teams[target].received.add(rows, far);
                    teams[source].sent.add(rows, far);
                    distance_is_used[(target + count - source) % count] = true;
                }
            }
        }
        Self {
            members,
            teams,
            distances: (1..count).filter(|&distance| distance_is_used[distance]).collect(),
        }
    }

    pub fn of_rank(&self, rank: usize) -> &Team {
        &self.teams[rank / self.members]
    }
}

/// All runs of keys in ascending order, each with the team that holds it.
fn holders(teams: &[Team]) -> Vec<(Range<u32>, usize)> {
    let runs = teams.iter().enumerate().flat_map(|(index, team)| {
        team.held(Side::Key).runs().iter().map(move |run| (run.clone(), index))
    });
    let mut runs = Vec::from_iter(runs);
    runs.sort_by_key(|(run, _)| run.start);
    runs
}
