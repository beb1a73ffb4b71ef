//! One rank's way through one part: what it trades with its team, then its stages.

use std::ops::Range;

use super::Schedule;
use super::buffers::Extents;
use super::heads::Heads;
use super::part::{SIDES, Side};
use super::schedule::Seat;
use super::span::{KeyBlock, Token};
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
    /// Among the team's keys.
    pub rows: R,
    /// In the first stage's block, where the gradients that come back are added.
    pub home_rows: R,
}

/// One launch for each chunk of heads, and the transfers that feed it.
#[derive(Debug)]
pub(crate) struct Stage<R> {
    pub keys: usize,
    /// An index into the part's blocks. A stage in which this rank only sends has none.
    pub block: Option<usize>,
    pub sources: Vec<Source<R>>,
    pub targets: Vec<Target<R>>,
}

/// `R` stands for a set of rows, in the form that the executor keeps them.
#[derive(Debug)]
pub(crate) struct Itinerary<R> {
    pub extents: Extents,
    /// By side, the rows of the caller's tensors that the part covers.
    pub covered: [Range<usize>; 2],
    /// By side, those that are not padding, counted from the first covered.
    pub real: [R; 2],
    /// By side, the first covered row that is padding, and the end of the last that is not.
    pub first_padding: [usize; 2],
    pub real_end: [usize; 2],
    /// By side, the team's tokens.
    pub held: [usize; 2],
    pub heads: Heads,
    pub team: Vec<Member<R>>,
    /// Where the team's keys lie in the first stage's block.
    pub home_rows: R,
    pub stages: Vec<Stage<R>>,
}

/// What the device must know of a part.
pub(crate) struct Work {
    pub tokens: Vec<Token>,
    pub blocks: Vec<KeyBlock>,
}

impl Schedule {
    /// `rank`'s way through each part. `keep` converts each set of rows.
    pub(crate) fn itineraries<R>(
        &self,
        rank: usize,
        mut keep: impl FnMut(&Rows) -> R,
    ) -> Vec<(Itinerary<R>, Work)> {
        self.seats(rank).map(|seat| self.itinerary(&seat, &mut keep)).collect()
    }

    fn itinerary<R>(
        &self,
        seat: &Seat<'_>,
        keep: &mut impl FnMut(&Rows) -> R,
    ) -> (Itinerary<R>, Work) {
        let Seat { part, teams, rank, .. } = *seat;
        let (members, count) = (teams.members, teams.teams.len());
        let (index, member) = (rank / members, rank % members);
        let (mine, extents) = (&teams.teams[index], self.extents(seat));
        let (queries, keys) = (&mine.held, part.keys_beside(&mine.held));

        let gathered =
            extents.gathers.then(|| Rows::union([keys.runs(), mine.needed.runs()].concat()));
        let home = gathered.as_ref().unwrap_or(keys);
        let mut work = Work { tokens: part.tokens(Side::Query, queries), blocks: Vec::new() };
        // The first stage holds the team's own keys, and under all-gather every step's as well.
        let mut stage = |steps: &[usize], is_first: bool| {
            let arriving = Vec::from_iter(steps.iter().map(|step| {
                let source = (index + count - step) % count;
                (source, mine.needed.intersection(&teams.teams[source].held))
            }));
            let block = if is_first { home } else { &arriving[0].1 };
            let sources =
                arriving.iter().filter(|(_, rows)| !rows.is_empty()).map(|(source, rows)| Source {
                    rank: source * members + member,
                    block_rows: keep(&block.locate(rows)),
                });
            let sources = Vec::from_iter(sources);
            let targets = steps.iter().filter_map(|step| {
                let target = (index + step) % count;
                let rows = keys.intersection(&teams.teams[target].needed);
                (!rows.is_empty()).then(|| Target {
                    rank: target * members + member,
                    rows: keep(&keys.locate(&rows)),
                    home_rows: keep(&home.locate(&rows)),
                })
            });
            let launches = is_first || !block.is_empty();
            if launches {
                let (visibility, tokens) =
                    (part.visibility(queries, block), part.tokens(Side::Key, block));
                work.blocks.push(KeyBlock { keys: block.len(), visibility, tokens });
            }
            let block_index = launches.then(|| work.blocks.len() - 1);
            Stage { keys: block.len(), block: block_index, sources, targets: targets.collect() }
        };
        let steps = if extents.exchanges() { &teams.steps[..] } else { &[] };
        let (together, in_turn) = steps.split_at(if extents.gathers { steps.len() } else { 0 });
        let mut stages = vec![stage(together, true)];
        stages.extend(in_turn.chunks(1).map(|step| stage(step, false)));

        let team = Vec::from_iter(self.choice.heads.iter().enumerate().map(|(member, heads)| {
            let rank = index * members + member;
            let owned = &part.owned[rank];
            let rows = [keep(&queries.locate(owned)), keep(&keys.locate(part.keys_beside(owned)))];
            Member { rank, heads: heads.clone(), rows }
        }));
        let local = SIDES.map(|side| part.local_rows(&self.batch, rank, side));
        let real = local.each_ref().map(|(_, real)| real);
        let leading = |real: &Rows| {
            real.runs().first().filter(|run| run.start == 0).map_or(0, |run| run.len())
        };
        let itinerary = Itinerary {
            extents,
            covered: local.each_ref().map(|(covered, _)| covered.clone()),
            first_padding: real.map(leading),
            real_end: real.map(|real| real.runs().last().map_or(0, |run| run.end as usize)),
            real: real.map(&mut *keep),
            held: [queries.len(), keys.len()],
            heads: self.choice.heads[member].clone(),
            team,
            home_rows: keep(&home.locate(keys)),
            stages,
        };
        (itinerary, work)
    }
}
