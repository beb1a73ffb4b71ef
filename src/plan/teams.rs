//! Teams, and the keys that they need of each other.
//!
//! The ranks of a team pool their tokens and share out the heads (Ulysses). Between teams, keys
//! travel to the queries that see them. Ring and all-gather have teams of one, Ulysses one team.

use std::ops::Range;

use super::holding::Side;
use super::stages::{BlockSizes, Blocks, Link};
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
    /// How a ring would deal the received keys into blocks.
    pub blocks: BlockSizes,
}

impl Team {
    fn new(sub_batch: &SubBatch, members: Range<usize>) -> Self {
        let pooled = |side| {
            let holdings = sub_batch.holdings(side)[members.clone()].iter();
            Rows::union(holdings.flat_map(|held| held.tokens.runs().iter().cloned()).collect())
        };
        let queries = pooled(Side::Query);
        Self {
            keys: sub_batch.has_separate_keys().then(|| pooled(Side::Key)),
            needed: sub_batch.needed_by(&queries),
            pairs: sub_batch.pairs(&queries),
            queries,
            received: Flow::default(),
            sent: Flow::default(),
            blocks: BlockSizes::default(),
        }
    }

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
    /// The stages of a ring after the home stage.
    pub remote_stages: usize,
    /// The most keys that a team holds, which is also the most in a block of a ring.
    capacity: usize,
    /// The most pairs of a team.
    busiest: u64,
    holders: Vec<(Range<u32>, usize)>,
}

impl Teams {
    pub fn new(sub_batch: &SubBatch, members: usize, ranks_per_node: usize) -> Self {
        let ranks = sub_batch.holdings(Side::Query).len();
        let teams = (0..ranks).step_by(members);
        let teams = Vec::from_iter(teams.map(|first| Team::new(sub_batch, first..first + members)));
        let mut all = Self {
            members,
            remote_stages: 0,
            capacity: teams.iter().map(|team| team.held(Side::Key).len()).fold(0, usize::max),
            busiest: teams.iter().map(|team| team.pairs).fold(0, u64::max),
            holders: if teams.len() > 1 { holders(&teams) } else { Vec::new() },
            teams,
        };
        let count = all.teams.len();
        let node = |team: usize| team * members / ranks_per_node;
        for target in 0..count {
            let links = all.links_into(target);
            for &Link { distance, rows } in &links {
                let source = (target + count - distance) % count;
                let far = node(source) != node(target);
                all.teams[target].received.add(rows, far);
                all.teams[source].sent.add(rows, far);
            }
            if links.len() > all.remote_stages {
                let fewest = Blocks::new(&links, all.capacity, 0).sizes.count;
                all.remote_stages = all.remote_stages.max(fewest);
            }
        }
        for target in 0..count {
            all.teams[target].blocks = all.blocks_of(target).sizes;
        }
        all
    }

    pub fn of_rank(&self, rank: usize) -> &Team {
        &self.teams[rank / self.members]
    }

    /// The distance of each link into the team of `rank`, ascending, with its stage in a ring.
    pub fn stages_into(&self, rank: usize) -> impl Iterator<Item = (usize, usize)> {
        let blocks = self.blocks_of(rank / self.members);
        let first = blocks.first_stage(self.remote_stages, self.of_rank(rank).pairs, self.busiest);
        blocks.links.into_iter().map(move |(link, block)| (link.distance, first + block))
    }

    fn blocks_of(&self, target: usize) -> Blocks {
        Blocks::new(&self.links_into(target), self.capacity, self.remote_stages)
    }

    /// Links are found again each time, since keeping all would take memory for each pair of teams.
    fn links_into(&self, target: usize) -> Vec<Link> {
        let count = self.teams.len();
        let mut rows_from = vec![0; count];
        for run in self.teams[target].needed.runs() {
            let first = self.holders.partition_point(|(held, _)| held.end <= run.start);
            let met = self.holders[first..].iter().take_while(|(held, _)| held.start < run.end);
            met.for_each(|(held, holder)| rows_from[*holder] += overlap(held, run).len());
        }
        let behind = rows_from[..target].iter().rev().chain(rows_from[target + 1..].iter().rev());
        let links = (1..).zip(behind).map(|(distance, &rows)| Link { distance, rows });
        links.filter(|link| link.rows > 0).collect()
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
