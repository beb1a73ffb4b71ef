//! Cuts items of keys into pieces, and puts those in the order of claims.
//!
//! A long sample's query tiles are cut into *tiers*, and an item has one piece in each. A *convoy*
//! is the pieces of one tier. All go through it downwards, one just behind the other, so that none
//! waits long for its turn and what they share stays in L2.
//!
//! Long samples go first. The list ends in a *tail* of short pieces, which evens out the load.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;

use super::segments::Item;
use super::shape::Shape;
use super::turns::Visit;
use crate::device::cuda::params::{Section, TILE_ROWS};
use crate::intervals::overlap;

/// A piece has at most these fractions of a multiprocessor's steps: before the tail, and in it.
const FRACTIONS: [u64; 2] = [3, 16];
/// Pieces are not cut shorter than half of a multiprocessor's steps, kept within these bounds.
/// Passing dK and dV from piece to piece takes about as long as three steps.
const SHORTEST_PIECE: [u64; 2] = [12, 32];
/// A bound on the average over all items, which keeps the tables linear in the keys.
const MOST_PIECES_OF_ITEM: u64 = 16;
/// Keeps the number of claims within 32 bits.
const MOST_PIECES: u64 = 1 << 19;
/// The most convoys that are claimed side by side. Only very short ones would ask for more, and
/// their pieces hardly wait for each other.
const MOST_SIDE_BY_SIDE: u64 = 64;
/// Longer convoys are claimed in parts, so that one long window has enough to interleave.
const LONGEST_CONVOY: usize = 64;

/// An item, or one of the pieces that it was cut into.
#[derive(Clone, Debug)]
pub(super) struct Piece {
    pub rows: Range<u32>,
    pub visits: Range<usize>,
    /// How many pieces the item has and, if several, where they add up.
    pub pieces: u32,
    pub sum: u32,
}

/// The steps that these visits take for one pack of heads.
pub(super) fn steps_of(visits: &[Visit]) -> u64 {
    visits.iter().map(|visit| visit.tiles.len() as u64).sum()
}

/// The items whose first visit is to one sample.
struct Sample<'a> {
    items: &'a [Item],
    tiles: Range<u32>,
    steps: u64,
    /// The steps of the longest item.
    height: u64,
}

pub(super) struct Convoys {
    /// An item's segments index these until it is cut, and its pieces' visits after that.
    pub visits: Vec<Visit>,
    pub cut_items: usize,
    pieces: Vec<Piece>,
    /// Indices of pieces: before the tail, and in it.
    sections: [Vec<Range<usize>>; 2],
}

impl Convoys {
    pub fn new(items: &[Item], visits: Vec<Visit>, shape: &Shape) -> Self {
        let sample_of = |item: &Item| visits[item.segments.start].sample;
        let samples = items.chunk_by(|left, right| sample_of(left) == sample_of(right));
        let mut samples = Vec::from_iter(samples.map(|items| Sample::new(items, &visits)));
        samples.sort_by_key(|sample| Reverse(sample.height));

        let mut steps_left = steps_of(&visits);
        let limits = piece_limits(shape, steps_left, items.len());
        let longest = samples.first().map_or(0, |sample| sample.height.min(limits[0]));
        // Enough to keep the others busy until the last long piece ends.
        let tail = longest * 3 / 4 * shape.multiprocessors / u64::from(shape.packs());
        let pieces = Vec::with_capacity(items.len());
        let mut convoys = Self { visits, cut_items: 0, pieces, sections: Default::default() };
        for sample in &samples {
            steps_left -= sample.steps;
            convoys.add(sample, limits, tail.saturating_sub(steps_left));
        }
        convoys
    }

    /// About `in_tail` of the sample's steps belong to the tail.
    fn add(&mut self, sample: &Sample, limits: [u64; 2], in_tail: u64) {
        let fits = limits.map(|limit| sample.height <= limit + limit / 4);
        let (first, length) = (self.pieces.len(), sample.tiles.len() as u64);
        if fits[1] || (fits[0] && in_tail == 0) {
            let whole = |item: &Item| Piece {
                rows: item.rows.clone(),
                visits: item.segments.clone(),
                pieces: 1,
                sum: 0,
            };
            self.pieces.extend(sample.items.iter().map(whole));
            return self.close_convoy(first, usize::from(fits[1]));
        }

        // The first tile of each tier, and then the end. The tail takes the highest.
        let tail_tiles = (length * in_tail).div_ceil(sample.steps).next_multiple_of(limits[1]);
        let body_tiles =
            Some(length.saturating_sub(tail_tiles)).filter(|&tiles| tiles > limits[1]).unwrap_or(0);
        let body_tiers = if fits[0] { body_tiles.min(1) } else { body_tiles.div_ceil(limits[0]) };
        let tail_tiers = (length - body_tiles).div_ceil(limits[1]);
        let body = (0..body_tiers).map(|tier| body_tiles * tier / body_tiers);
        let tail =
            (0..tail_tiers).map(|tier| body_tiles + (length - body_tiles) * tier / tail_tiers);
        let bounds = Vec::from_iter(
            body.chain(tail).chain([length]).map(|tile| sample.tiles.start + tile as u32),
        );

        let mut tiers = vec![Vec::new(); bounds.len() - 1];
        sample.items.iter().for_each(|item| self.cut(item, &bounds, &mut tiers));
        for (tier, pieces) in tiers.into_iter().enumerate() {
            let first = self.pieces.len();
            self.pieces.extend(pieces);
            self.close_convoy(first, usize::from(tier as u64 >= body_tiers));
        }
    }

    /// Adds a piece of `item` to each tier that it meets.
    fn cut(&mut self, item: &Item, bounds: &[u32], tiers: &mut [Vec<Piece>]) {
        let mut clipped = Vec::new();
        for visit in &self.visits[item.segments.clone()] {
            let Range { start, end } = visit.tiles;
            let first = bounds.partition_point(|&bound| bound <= start) - 1;
            let met = (first..).take_while(|&tier| bounds[tier] < end);
            clipped.extend(met.map(|tier| {
                (tier, visit.part(overlap(&visit.tiles, &(bounds[tier]..bounds[tier + 1]))))
            }));
        }
        clipped.sort_by_key(|&(tier, _)| tier);
        let by_tier = clipped.chunk_by(|left, right| left.0 == right.0);
        let (pieces, sum) = (by_tier.clone().count() as u32, self.cut_items as u32);
        self.cut_items += usize::from(pieces > 1);
        for of_tier in by_tier {
            let visits = self.visits.len()..self.visits.len() + of_tier.len();
            self.visits.extend(of_tier.iter().map(|(_, visit)| visit.clone()));
            tiers[of_tier[0].0].push(Piece { rows: item.rows.clone(), visits, pieces, sum });
        }
    }

    /// Makes a convoy of the pieces from `first` on.
    fn close_convoy(&mut self, first: usize, section: usize) {
        // One that begins lower gets to its tiles sooner, so it leads. A completion's own keys would
        // otherwise wait for the whole prompt to come down to them.
        self.pieces[first..].sort_by_key(|piece| self.visits[piece.visits.start].tiles.end);
        keep_in_step(&mut self.pieces[first..], &mut self.visits);
        let end = self.pieces.len();
        let parts = (first..end).step_by(LONGEST_CONVOY);
        self.sections[section].extend(parts.map(|start| start..end.min(start + LONGEST_CONVOY)));
    }

    /// The pieces in the order of claims.
    ///
    /// A piece that is claimed right after the one before it has to wait for its turn, and one that
    /// is claimed long after finds nothing in L2. So just enough convoys are claimed side by side:
    /// those of several heads, and if these are too few, neighbours in the list.
    pub fn order(&self, shape: &Shape) -> (Vec<Piece>, [Section; 2]) {
        // Steps of the whole GPU from one piece's claim to the next one's. Below a step and a half
        // for each multiprocessor, any delay holds up all the pieces behind.
        let spacing = steps_in_cache(shape).max(3 * shape.multiprocessors / 2);
        let side_by_side = |convoy: &Range<usize>| {
            let pieces = &self.pieces[convoy.clone()];
            let steps: u64 =
                pieces.iter().map(|piece| steps_of(&self.visits[piece.visits.clone()])).sum();
            let steps = steps * shape.packing.parts as u64;
            // A delay in a short convoy holds up few pieces, so it can keep closer, and miss less.
            let spacing = spacing * pieces.len().clamp(5, 10) as u64 / 10;
            ((spacing * pieces.len() as u64 + steps / 2) / steps).clamp(1, MOST_SIDE_BY_SIDE) as u32
        };
        let mut ordered = Vec::with_capacity(self.pieces.len());
        let sections = self.sections.each_ref().map(|convoys| {
            let (first, mut upcoming) = (
                ordered.len(),
                convoys.iter().map(|convoy| (convoy.clone(), side_by_side(convoy))).peekable(),
            );
            let fewest = upcoming.clone().map(|(_, count)| count).min().unwrap_or(1);
            let heads = shape.kv_heads.div_ceil((shape.kv_heads / fewest).max(1));
            let mut open = VecDeque::new();
            loop {
                while let Some((convoy, _)) = upcoming.next_if(|&(_, count)| {
                    open.len() as u32 * heads + heads / 2 < count || open.is_empty()
                }) {
                    open.push_back(convoy);
                }
                let Some(convoy) = open.pop_front() else { break };
                ordered.push(self.pieces[convoy.start].clone());
                open.extend((convoy.len() > 1).then_some(convoy.start + 1..convoy.end));
            }
            Section { items: (ordered.len() - first) as u32, heads }
        });
        (ordered, sections)
    }
}

impl<'a> Sample<'a> {
    fn new(items: &'a [Item], visits: &[Visit]) -> Self {
        let own = items.iter().map(|item| &visits[item.segments.clone()]);
        let hull = |[start, end]: [u32; 2], visit: &Visit| {
            [start.min(visit.tiles.start), end.max(visit.tiles.end)]
        };
        let [start, end] = own.clone().flatten().fold([u32::MAX, 0], hull);
        let steps = own.map(steps_of);
        Self {
            items,
            tiles: start..end,
            steps: steps.clone().sum(),
            height: steps.fold(0, u64::max),
        }
    }
}

/// How many steps' Q, dO and sums of dQ the cache holds.
fn steps_in_cache(shape: &Shape) -> u64 {
    let row_bytes = 2 * (shape.dims[0] + shape.dims[1]) + 4 * shape.dims[0];
    shape.cache_bytes / (u64::from(TILE_ROWS) * row_bytes as u64)
}

/// The most tiles in a piece, before the tail and in it, given the steps of all items.
fn piece_limits(shape: &Shape, steps: u64, items: usize) -> [u64; 2] {
    let share = steps * u64::from(shape.packs()) / shape.multiprocessors;
    let most_pieces = (items as u64 * MOST_PIECES_OF_ITEM).clamp(1, MOST_PIECES);
    let shortest = (share / 2).clamp(SHORTEST_PIECE[0], SHORTEST_PIECE[1]);
    FRACTIONS.map(|fraction| {
        let of_all_packs = (share / fraction).min(steps_in_cache(shape)).max(shortest);
        (of_all_packs / shape.packing.parts as u64).max(steps / most_pieces).max(1)
    })
}

/// Under a window each piece begins higher than the one before, and would reach their common tiles
/// long after it. So each begins at the tile that the others have reached by then, goes down to its
/// lowest, and does its highest tiles last.
fn keep_in_step(pieces: &mut [Piece], visits: &mut Vec<Visit>) {
    if pieces.iter().any(|piece| piece.visits.len() > 1) {
        return;
    }
    let all_tiles = pieces.iter().map(|piece| &visits[piece.visits.start].tiles);
    let (top, period) = all_tiles
        .fold((0, 0), |(top, period), tiles| (tiles.end.max(top), period.max(tiles.len() as u32)));
    for piece in pieces {
        let visit = visits[piece.visits.start].clone();
        let Range { start, end } = visit.tiles;
        let skipped = (period - (top - end) % period) % period;
        if (1..end - start).contains(&skipped) {
            piece.visits = visits.len()..visits.len() + 2;
            visits.extend([visit.part(start..end - skipped), visit.part(end - skipped..end)]);
        }
    }
}
