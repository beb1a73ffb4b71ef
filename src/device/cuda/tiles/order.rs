//! Puts items in the order of claims: no long item starts late, and what is read again stays in L2.

use std::cmp::Reverse;

use super::segments::Draft;
use super::shape::{Shape, Step};
use crate::device::cuda::params::{Item, Segment, TILE_ROWS, Wave};

/// An item of queries goes to the front if it exceeds this fraction of a multiprocessor's work.
const URGENT_FRACTION: u64 = 32;
/// Pieces of keys' items are at most this fraction of a multiprocessor's work.
const PIECE_FRACTION: u64 = 8;
/// In steps. Passing sums from piece to piece costs about two.
const SHORTEST_PIECE: u64 = 16;
/// Keeps the tables small, and the number of claims within 32 bits.
const MOST_PIECES: u64 = 1 << 19;
/// Only items too short to be bound by their turns would ask for more, and lose their place in L2.
const MOST_SEQUENCES: u64 = 8;

const NO_WAVE: Wave = Wave { items: 0, band: 1 };

/// Items that could hold up the end go first, longest first. The rest go from the last row to the
/// first, so that neighbours share their keys and the heads of a token are read together.
pub(super) fn order_queries(draft: &mut Draft, shape: &Shape, keys: usize) -> [Wave; 2] {
    let Draft { items, segments, .. } = draft;
    let keys_of = |item: &Item| -> u64 {
        segments[item.segments()].iter().map(|segment| (segment.end - segment.start) as u64).sum()
    };
    let all_keys: u64 = items.iter().map(keys_of).sum();
    let threshold = all_keys * u64::from(shape.packs()) / shape.multiprocessors / URGENT_FRACTION;

    items.reverse();
    let mut urgent: Vec<_> = items.extract_if(.., |item| keys_of(item) > threshold).collect();
    urgent.sort_by_cached_key(|item| Reverse(keys_of(item)));

    // A band has as many KV heads as fit the cache with the keys that are in use at one time.
    let wave = |items: &[Item], keys_in_use: u64| {
        let bytes = keys_in_use * 2 * (shape.dims[0] + shape.dims[1]) as u64;
        let kv_heads = (shape.cache_bytes / bytes.max(1)).clamp(1, shape.kv_heads.into());
        Wave { items: items.len() as u32, band: kv_heads as u32 * shape.packing.parts as u32 }
    };
    let waves = [
        wave(&urgent, urgent.iter().map(keys_of).sum::<u64>().min(keys as u64)),
        wave(items, items.iter().map(keys_of).max().unwrap_or(0)),
    ];
    items.splice(..0, urgent);
    waves
}

/// Keys ascend while each item walks its queries downwards, so an item finds the one before it
/// just ahead. Long items are cut where their queries cross from one band of tokens to the next,
/// and the list is sorted by band. Also returns how many were cut.
pub(super) fn order_keys(draft: &mut Draft, shape: &Shape, step: Step) -> ([Wave; 2], usize) {
    let steps: u64 = draft.segments.iter().map(|segment| segment.steps(step).len() as u64).sum();
    let band_steps = piece_steps(shape, step, steps);
    let cut_items = cut(draft, step, band_steps);

    // An item follows the one before it by up to two steps, and would wait if it were claimed
    // sooner. So several sequences of items are claimed side by side: heads, or parts of the list.
    let all_steps = (steps * shape.packing.parts as u64).max(1);
    let items = draft.items.len() as u64;
    let sequences = (2 * shape.multiprocessors * items + all_steps / 2) / all_steps;
    let bands = (u64::from(shape.kv_heads) / sequences.max(1)).max(1);
    let band = shape.kv_heads.div_ceil(bands as u32);
    interleave(&mut draft.items, sequences.min(MOST_SEQUENCES).div_ceil(band.into()) as usize);
    number_pieces(&mut draft.items, cut_items);
    ([Wave { items: items as u32, band }, NO_WAVE], cut_items)
}

/// Takes an item from each of `ways` equal parts in turn.
fn interleave(items: &mut Vec<Item>, ways: usize) {
    if ways > 1 {
        let length = items.len().div_ceil(ways);
        let rounds = (0..length).flat_map(|round| items[round..].iter().step_by(length));
        *items = rounds.copied().collect();
    }
}

/// Pieces add up in the order of their claims.
fn number_pieces(items: &mut [Item], cut_items: usize) {
    let mut claimed = vec![0; cut_items];
    for item in items.iter_mut().filter(|item| item.pieces > 1) {
        item.piece = claimed[item.sum as usize];
        claimed[item.sum as usize] += 1;
    }
}

/// How many steps of one pack a piece should have, given the steps of all items.
fn piece_steps(shape: &Shape, step: Step, steps: u64) -> u32 {
    let share = steps * u64::from(shape.packs()) / shape.multiprocessors;
    let of_all_packs = if shape.group() == 1 {
        // Neighbours differ by only two steps, and so stay close enough to share queries in L2.
        share
    } else {
        // Q and dO, and the sums of dQ.
        let row_bytes = 2 * (shape.dims[0] + shape.dims[1]) + 4 * shape.dims[0];
        let step_bytes = u64::from(step.tiles * TILE_ROWS) * row_bytes as u64;
        (share / PIECE_FRACTION).min(shape.cache_bytes / step_bytes)
    };
    let of_one_pack = of_all_packs.max(SHORTEST_PIECE) / shape.packing.parts as u64;
    of_one_pack.max(steps / MOST_PIECES).clamp(1, shape.queries.div_ceil(step.tokens).into()) as u32
}

fn cut(draft: &mut Draft, step: Step, band_steps: u32) -> usize {
    let Draft { items, segments, .. } = draft;
    let band_tokens = (band_steps * step.tokens) as i32;
    let is_long = |segments: &[Segment]| {
        let steps: usize = segments.iter().map(|segment| segment.steps(step).len()).sum();
        steps > band_steps as usize * 3 / 2
    };
    let mut banded = Vec::with_capacity(items.len());
    let mut clipped = Vec::new();
    let mut cut_items = 0;
    for item in items.drain(..) {
        let own = &segments[item.segments()];
        if !is_long(own) {
            banded.push((own.first().map_or(0, |top| (top.end - 1) / band_tokens), item));
            continue;
        }
        clipped.clear();
        for segment in own {
            for band in segment.start / band_tokens..=(segment.end - 1) / band_tokens {
                let start = segment.start.max(band * band_tokens);
                let end = segment.end.min((band + 1) * band_tokens);
                clipped.push((band, Segment { start, end, ..*segment }));
            }
        }
        clipped.sort_by_key(|&(band, _)| band);
        let by_band = clipped.chunk_by(|left, right| left.0 == right.0);
        let (pieces, sum) = (by_band.clone().count() as i32, cut_items as i32);
        for of_band in by_band {
            let first_segment = segments.len() as i32;
            segments.extend(of_band.iter().map(|&(_, segment)| segment));
            let end_segment = segments.len() as i32;
            let item = Item { first_segment, end_segment, pieces, sum, ..item };
            banded.push((of_band[0].0, item));
        }
        cut_items += 1;
    }
    banded.sort_by_key(|&(band, _)| band);
    items.extend(banded.iter().map(|&(_, item)| item));
    cut_items
}

/// Every item and head, in the order of `claim_at` in `cuda/common/work.cuh`.
#[cfg(test)]
pub(super) fn claims(waves: [Wave; 2], heads: u32) -> impl Iterator<Item = (usize, u32)> {
    [(0, waves[0]), (waves[0].items, waves[1])].into_iter().flat_map(move |(first, wave)| {
        (0..heads).step_by(wave.band as usize).flat_map(move |first_head| {
            let band = first_head..heads.min(first_head + wave.band);
            let items = first as usize..(first + wave.items) as usize;
            items.flat_map(move |item| band.clone().map(move |head| (item, head)))
        })
    })
}
