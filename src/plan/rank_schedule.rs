//! One rank's schedule for one sub-batch: what it trades with its team, and then its stages.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Schedule;
use super::assignment::Assignment;
use super::buffers::Extents;
use super::heads::Heads;
use super::holding::{Placed, SIDES, Side};
use super::links::{RankLink, StageLinks};
use super::returns::{Addition, Returns};
use super::span::{KeyBlock, Token};
use super::sub_batch::Queries;
use crate::Result;
use crate::rows::Rows;

/// A member of this rank's team, which may be the rank itself.
#[derive(Debug)]
pub(crate) struct Member<R> {
    pub rank: usize,
    pub heads: Heads,
    /// By side, where its tokens lie among the team's.
    pub rows: [R; 2],
}

/// Keys that arrive from a rank. Their gradients go back the same way.
#[derive(Debug)]
pub(crate) struct Source<R> {
    pub rank: usize,
    pub block_rows: R,
}

/// Keys that go to a rank.
#[derive(Debug)]
pub(crate) struct Target<R> {
    pub rank: usize,
    /// The keys' rows in the tensors that hold the team's keys.
    pub rows: R,
    /// What becomes of the gradients that come back.
    pub additions: Vec<Addition<R>>,
}

/// Keys that travel in one exchange: those of one distance around a ring, or all that are gathered.
#[derive(Debug)]
pub(crate) struct Hop<R> {
    pub sources: Vec<Source<R>>,
    pub targets: Vec<Target<R>>,
}

impl<R> Default for Hop<R> {
    fn default() -> Self {
        Self { sources: Vec::new(), targets: Vec::new() }
    }
}

/// One launch for each chunk of heads, and the transfers that feed it.
#[derive(Debug)]
pub(crate) struct Stage<R> {
    pub keys: usize,
    /// An index into the sub-batch's blocks. A stage in which this rank only sends has none.
    pub block: Option<usize>,
    /// By ascending distance, on all ranks alike, so that no two wait for each other.
    pub hops: Vec<Hop<R>>,
}

impl<R> Stage<R> {
    /// Whether the block has other teams' keys, and so lies in a buffer.
    pub fn receives(&self) -> bool {
        self.hops.iter().any(|hop| !hop.sources.is_empty())
    }
}

/// `R` stands for a set of rows, in the form that the executor keeps them. Arrays of two are
/// indexed by [`Side`]. The *home block* is the block of keys of the first stage.
#[derive(Debug)]
pub(crate) struct RankSchedule<R> {
    pub extents: Extents,
    /// The rows of the caller's tensors that the sub-batch covers.
    pub covered: [Range<usize>; 2],
    /// The covered rows that are not padding, counted from the first covered row.
    pub real: [R; 2],
    /// The covered rows that are padding, counted likewise.
    pub padding: [R; 2],
    /// One past the last real query.
    pub real_end: usize,
    /// The number of rows in the tensors that hold the team's tokens. In a team of one those are
    /// the caller's, up to the last real row.
    pub held: [usize; 2],
    /// Where the team's keys lie in those tensors.
    pub held_keys: R,
    pub heads: Heads,
    pub team: Vec<Member<R>>,
    /// Where the team's keys lie in the home block.
    pub home_rows: R,
    pub stages: Vec<Stage<R>>,
}

/// What the device must know of a sub-batch.
pub(crate) struct Work {
    pub samples: Vec<Range<u32>>,
    pub tokens: Vec<Token>,
    pub blocks: Vec<KeyBlock>,
}

impl Schedule {
    /// The schedule of `rank` for each sub-batch. `keep` converts each set of rows.
    pub(crate) fn of_rank<R>(
        &self,
        rank: usize,
        mut keep: impl FnMut(&Rows) -> R,
    ) -> Result<Vec<(RankSchedule<R>, Work)>> {
        let build = |assignment: Assignment<'_>| {
            let held_rows = HeldRows::new(assignment);
            Builder::new(assignment, &held_rows).build(&mut keep)
        };
        Ok(self.assignments(rank)?.map(build).collect())
    }
}

/// Where a rank keeps its team's tokens.
struct HeldRows {
    extents: Extents,
    /// The rows of the team's queries and keys, in the tensors that hold them.
    held: [Rows; 2],
    /// The keys of the home block: the team's, and under all-gather all that it needs.
    home: Rows,
    /// The rows of those keys in the home block.
    home_rows: Rows,
}

impl HeldRows {
    fn new(assignment: Assignment<'_>) -> Self {
        let (team, extents) = (assignment.team(), assignment.extents());
        let keys = team.held(Side::Key);
        let home = if extents.gathers { keys.with(&team.needed) } else { keys.clone() };
        // Rows that are copied anyway leave their padding behind.
        let held = SIDES.map(|side| match extents.regroups {
            true => tight(team.held(side)),
            false => assignment.sub_batch.holdings(side)[assignment.rank].rows.clone(),
        });
        let home_rows = if home.len() == keys.len() { held[1].clone() } else { tight(&home) };
        Self { extents, held, home, home_rows }
    }
}

fn tight(tokens: &Rows) -> Rows {
    (0..tokens.len()).into()
}

fn rows_of(placed: Placed<'_>, tokens: &Rows) -> Rows {
    let locals = placed.tokens.locate(tokens);
    let has_gaps = placed.rows.end() > placed.rows.len();
    if has_gaps { placed.rows.at(&locals) } else { locals }
}

/// Works out one schedule.
struct Builder<'a> {
    assignment: Assignment<'a>,
    extents: Extents,
    /// The queries of the whole team.
    queries: Queries<'a>,
    keys: Placed<'a>,
    home: Placed<'a>,
    blocks: Vec<KeyBlock>,
}

impl<'a> Builder<'a> {
    fn new(assignment: Assignment<'a>, held_rows: &'a HeldRows) -> Self {
        let placed = |side| Placed {
            tokens: assignment.team().held(side),
            rows: &held_rows.held[side as usize],
        };
        Self {
            assignment,
            extents: held_rows.extents,
            queries: assignment.sub_batch.queries(placed(Side::Query)),
            keys: placed(Side::Key),
            home: Placed { tokens: &held_rows.home, rows: &held_rows.home_rows },
            blocks: Vec::new(),
        }
    }

    fn build<R>(mut self, keep: &mut impl FnMut(&Rows) -> R) -> (RankSchedule<R>, Work) {
        let (Assignment { sub_batch, teams, choice, rank, .. }, extents) =
            (self.assignment, self.extents);
        let links = StageLinks::of_rank(teams, rank, &extents);
        let leaving = links.iter().flat_map(|stage| &stage.leaving);
        let mut returns = Returns::new(leaving.map(|link| rows_of(self.keys, &link.tokens)));
        let stages = links.into_iter().map(|links| self.stage(links, &mut returns, keep)).collect();

        let (queries, keys) = (self.queries.placed, self.keys);
        let members = (rank - rank % teams.members..).zip(&choice.heads).map(|(rank, heads)| {
            let rows = SIDES.map(|side| {
                self.assignment.team().held(side).locate(&sub_batch.holdings(side)[rank].tokens)
            });
            Member { rank, heads: heads.clone(), rows: rows.each_ref().map(&mut *keep) }
        });
        let real = SIDES.map(|side| &sub_batch.holdings(side)[rank].rows);
        let padding =
            |side: usize| Rows::from(0..sub_batch.covered[side].len()).difference(real[side]);
        let schedule = RankSchedule {
            extents,
            team: members.collect(),
            covered: sub_batch.covered.clone(),
            real: real.map(&mut *keep),
            padding: [0, 1].map(|side| keep(&padding(side))),
            real_end: real[0].end(),
            held: [queries.rows.end(), keys.rows.end()],
            held_keys: keep(keys.rows),
            heads: self.assignment.heads().clone(),
            home_rows: keep(&rows_of(self.home, keys.tokens)),
            stages,
        };
        let tokens = sub_batch.tokens(Side::Query, queries);
        (schedule, Work { samples: self.queries.samples, tokens, blocks: self.blocks })
    }

    /// Builds the next stage, from the rank's links in it.
    fn stage<R>(
        &mut self,
        links: StageLinks,
        returns: &mut Returns,
        keep: &mut impl FnMut(&Rows) -> R,
    ) -> Stage<R> {
        let is_first = self.blocks.is_empty();
        let arriving = links.arriving.iter().flat_map(|link| link.tokens.runs().iter().cloned());
        let arriving = Rows::union(arriving.collect());
        let keys = match is_first {
            true => self.home,
            false => Placed { tokens: &arriving, rows: &tight(&arriving) },
        };
        let block = (is_first || !arriving.is_empty()).then(|| {
            self.blocks.push(self.assignment.sub_batch.block(&self.queries, keys));
            self.blocks.len() - 1
        });

        let mut hops = BTreeMap::<usize, Hop<R>>::new();
        for RankLink { hop, rank, tokens } in links.arriving {
            let source = Source { rank, block_rows: keep(&rows_of(keys, &tokens)) };
            hops.entry(hop).or_default().sources.push(source);
        }
        for RankLink { hop, rank, tokens } in links.leaving {
            let rows = rows_of(self.keys, &tokens);
            let target = Target { rank, rows: keep(&rows), additions: returns.next(&rows, keep) };
            hops.entry(hop).or_default().targets.push(target);
        }
        Stage { keys: keys.rows.end(), block, hops: hops.into_values().collect() }
    }
}
