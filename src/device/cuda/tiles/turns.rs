//! Fixes the order in which the fused backward pass adds to each query tile: that of the claims.

use std::ops::Range;

use super::stretches::Stretches;

/// Some query tiles of a segment, which an item goes through from the last to the first.
/// `Visit` in `cuda/params.h` explains the tickets.
#[derive(Clone, Debug)]
pub(super) struct Visit {
    pub segment: usize,
    pub sample: usize,
    pub tiles: Range<u32>,
    pub after: i32,
    pub ticket: i32,
}

impl Visit {
    pub fn new(segment: usize, sample: usize, tiles: Range<u32>) -> Self {
        Self { segment, sample, tiles, after: 0, ticket: 0 }
    }

    pub fn part(&self, tiles: Range<u32>) -> Self {
        Self { tiles, ..*self }
    }

    /// Appends these of its tiles, unless they are none.
    fn push_part(&self, visits: &mut Vec<Self>, tiles: Range<u32>, after: i32, ticket: i32) {
        if !tiles.is_empty() {
            visits.push(Self { tiles, after, ticket, ..*self });
        }
    }
}

/// Consecutive tiles whose latest contributor is one visit.
#[derive(Clone, Copy)]
struct Stretch {
    start: u32,
    end: u32,
    ticket: i32,
}

/// Gives `visits`, which are in the order of claims, their tickets, and cuts them where those
/// change. `items` has the indices of each item's visits, and is kept up to date.
///
/// Returns how many of all `tiles` have a contributor.
pub(super) fn assign<'a>(
    visits: &mut Vec<Visit>,
    tiles: u32,
    items: impl Iterator<Item = &'a mut Range<usize>>,
) -> u32 {
    // Each visit's ticket is its place in the order of claims, from 1.
    let (mut stretches, mut open) = (Stretches::new(tiles), Vec::with_capacity(2 * visits.len()));
    for (ticket, visit) in (1..).zip(visits.drain(..)) {
        let follow = |shared, after| visit.push_part(&mut open, shared, after, ticket);
        stretches.replace(visit.tiles.clone(), ticket, follow);
    }
    let mut latest = Vec::new();
    stretches.replace(0..tiles, 0, |Range { start, end }, ticket| {
        latest.extend((ticket != 0).then_some(Stretch { start, end, ticket }));
    });
    let tiles_met = latest.iter().map(|stretch| stretch.end - stretch.start).sum();

    // Whoever is the latest now closes those tiles. Both lists go by ticket, then downwards.
    latest.sort_by_key(|stretch| stretch.ticket);
    let (mut closed, mut open) = (&latest[..], open.iter().peekable());
    for of_item in items {
        let first = visits.len();
        while let Some(visit) = open.next_if(|visit| visit.ticket as usize <= of_item.end) {
            close(visit, &mut closed, visits);
        }
        *of_item = first..visits.len();
    }
    tiles_met
}

/// Lists `visit`, cut where it begins and ceases to be the last. Drops what it passes from `closed`.
fn close(visit: &Visit, closed: &mut &[Stretch], parts: &mut Vec<Visit>) {
    let Range { start, mut end } = visit.tiles;
    while let Some(stretch) = closed.first()
        && stretch.ticket == visit.ticket
        && stretch.end > start
    {
        let shared = stretch.start.max(start)..stretch.end.min(end);
        visit.push_part(parts, shared.end..end, visit.after, visit.ticket);
        end = shared.start;
        visit.push_part(parts, shared, visit.after, 0);
        if stretch.start < start {
            break;
        }
        *closed = &closed[1..];
    }
    visit.push_part(parts, start..end, visit.after, visit.ticket);
}
