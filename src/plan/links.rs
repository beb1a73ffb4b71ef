//! The keys that one rank takes and gives in each stage.

use super::buffers::Extents;
use super::holding::Side;
use super::teams::Teams;
use crate::rows::Rows;

/// The keys that cross between this rank and one of another team.
#[derive(Clone)]
pub(super) struct RankLink {
    /// The links of a stage with the same number travel together.
    pub hop: usize,
    pub rank: usize,
    pub tokens: Rows,
}

/// Both lists ascend by distance around the ring.
#[derive(Clone, Default)]
pub(super) struct StageLinks {
    pub arriving: Vec<RankLink>,
    pub leaving: Vec<RankLink>,
}

impl StageLinks {
    /// One for each stage, the home stage first.
    pub fn of_rank(teams: &Teams, rank: usize, extents: &Extents) -> Vec<Self> {
        let rings = extents.exchanges() && !extents.gathers;
        let mut stages = vec![Self::default(); 1 + if rings { teams.remote_stages } else { 0 }];
        let ranks = teams.teams.len() * teams.members;
        let crossing = |source: usize, target: usize| {
            teams.of_rank(target).needed.intersection(teams.of_rank(source).held(Side::Key))
        };
        let place = |distance, stage| if rings { (distance, stage) } else { (0, 0) };

        for (distance, stage) in teams.stages_into(rank) {
            let source = (rank + ranks - distance * teams.members) % ranks;
            let ((hop, stage), tokens) = (place(distance, stage), crossing(source, rank));
            stages[stage].arriving.push(RankLink { hop, rank: source, tokens });
        }
        for distance in 1..teams.teams.len() {
            let target = (rank + distance * teams.members) % ranks;
            let tokens = crossing(rank, target);
            if !tokens.is_empty()
                && let Some((_, stage)) = teams.stages_into(target).find(|&(of, _)| of == distance)
            {
                let (hop, stage) = place(distance, stage);
                stages[stage].leaving.push(RankLink { hop, rank: target, tokens });
            }
        }
        stages
    }
}
