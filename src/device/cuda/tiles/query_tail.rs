//! Cuts the last long items of a forward launch along their keys, so that all multiprocessors end
//! together.
//!
//! Under a causal mask the items of a document have all lengths, and the short ones fill the gaps.
//! But against another rank's keys they are all alike, and a launch would end with half of the GPU
//! idle for the time of one. Such a launch merges into sums anyway, and so can its pieces.

use std::cmp::Reverse;

use super::segments::{Item, Segment};
use super::shape::Shape;

/// A piece takes about this many steps' time to start and to merge.
const STEPS_PER_MERGE: u64 = 3;
/// The pieces of an item merge one after another, so more would wait longer than they save.
const MOST_PIECES: u64 = 12;

/// An item, or one of the pieces that it was cut into.
#[derive(Clone, Debug)]
pub(super) struct QueryPiece {
    pub item: Item,
    pub piece: u16,
    pub pieces: u16,
}

impl From<Item> for QueryPiece {
    fn from(item: Item) -> Self {
        Self { item, piece: 0, pieces: 1 }
    }
}

/// Takes those of the `long` items after which too little work is left to even out the load, and
/// returns their pieces in the order of claims. `long` descends by length, and `short` follows it.
pub(super) fn cut(
    long: &mut Vec<Item>,
    short: &[Item],
    segments: &mut Vec<Segment>,
    shape: &Shape,
) -> Vec<QueryPiece> {
    let (keys, packs) = (shape.tiling.forward.keys as u32, u64::from(shape.packs()));
    let mut after = short.iter().map(|item| item.steps(segments, keys) * packs).sum::<u64>();
    let all = after + long.iter().map(|item| item.steps(segments, keys) * packs).sum::<u64>();

    let mut tail = Vec::new();
    long.reverse();
    long.retain(|item| {
        let steps = item.steps(segments, keys);
        // About two thirds of the multiprocessors idle while the last of these items run.
        let stays = 3 * after >= 2 * steps * shape.multiprocessors;
        after += steps * packs;
        if !stays {
            // Idle time at the end, half a piece, then equals the time of the merges.
            let length = (2 * STEPS_PER_MERGE * steps.min(all / shape.multiprocessors)).isqrt();
            let pieces = (steps / length.max(2 * STEPS_PER_MERGE)).clamp(1, MOST_PIECES);
            tail.extend(pieces_of(item, pieces, steps, segments, keys));
        }
        stays
    });
    long.reverse();

    // Each item's pieces lie far apart, so that one has ended by the time that the next one does.
    tail.reverse();
    tail.sort_by_key(|piece: &QueryPiece| Reverse(piece.pieces - piece.piece));
    tail
}

/// Deals the item's `steps` out evenly, in the order in which a kernel takes them.
fn pieces_of(
    item: &Item,
    pieces: u64,
    steps: u64,
    segments: &mut Vec<Segment>,
    keys: u32,
) -> Vec<QueryPiece> {
    let mut left = Vec::from_iter(segments[item.segments.clone()].iter().rev().cloned());
    let piece_of = |piece: u64| {
        let first = segments.len();
        let mut wanted = (steps * (piece + 1) / pieces - steps * piece / pieces) as u32;
        while wanted > 0
            && let Some(mut segment) = left.pop()
        {
            let taken = wanted.min(segment.steps(keys));
            let cut = segment.columns.start + (segment.steps(keys) - taken) * keys;
            if cut > segment.columns.start {
                left.push(Segment { columns: segment.columns.start..cut, ..segment.clone() });
            }
            segment.columns.start = cut;
            segments.push(segment);
            wanted -= taken;
        }
        let item = Item { segments: first..segments.len(), ..item.clone() };
        QueryPiece { item, piece: piece as u16, pieces: pieces as u16 }
    };
    (0..pieces).map(piece_of).collect()
}
