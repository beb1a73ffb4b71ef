//! Fixes the order in which the fused backward pass adds to each query tile: that of the claims.

use std::ops::Range;

use super::segments::Draft;
use super::shape::Step;
use crate::device::cuda::params::Turn;

/// Consecutive steps whose latest contributor is one turn.
#[derive(Clone, Copy)]
struct Stretch {
    start: u32,
    end: u32,
    ticket: i32,
}

/// Fills in the turns of `draft`, and returns how many steps of queries have a contributor.
pub(super) fn assign(draft: &mut Draft, step: Step) -> u32 {
    // Each segment's ticket is its place in the order of claims, from 1.
    let mut latest = Vec::new();
    let mut open_turns = Vec::with_capacity(2 * draft.segments.len());
    let in_order = draft.items.iter().flat_map(|item| &draft.segments[item.segments()]);
    for (ticket, segment) in (1..).zip(in_order) {
        take_over(&mut latest, segment.steps(step), ticket, &mut open_turns);
    }
    let steps_met = latest.iter().map(|stretch| stretch.end - stretch.start).sum();

    // Whoever is the latest now closes those steps. Both lists go by ticket, then downwards.
    latest.sort_by_key(|stretch| (stretch.ticket, std::cmp::Reverse(stretch.end)));
    let (mut closed, mut open_turns) = (&latest[..], &open_turns[..]);
    let mut last_ticket = 0;
    for item in &mut draft.items {
        last_ticket += item.segments().len() as i32;
        item.first_turn = draft.turns.len() as i32;
        while let Some((&turn, later)) = open_turns.split_first()
            && turn.ticket <= last_ticket
        {
            close(turn, &mut closed, &mut draft.turns);
            open_turns = later;
        }
        item.end_turn = draft.turns.len() as i32;
    }
    steps_met
}

fn push(turns: &mut Vec<Turn>, steps: Range<u32>, after: i32, ticket: i32) {
    if !steps.is_empty() {
        turns.push(Turn { top: steps.end as i32 - 1, steps: steps.len() as i32, after, ticket });
    }
}

/// Makes `ticket` the latest contributor to `steps`, and lists whom it follows, from the top down.
/// `latest` ascends.
fn take_over(latest: &mut Vec<Stretch>, steps: Range<u32>, ticket: i32, turns: &mut Vec<Turn>) {
    let first = latest.partition_point(|stretch| stretch.end <= steps.start);
    let count = latest[first..].iter().take_while(|stretch| stretch.start < steps.end).count();
    let overlapped = &latest[first..first + count];

    let mut end = steps.end;
    for stretch in overlapped.iter().rev() {
        let shared = stretch.start.max(steps.start)..stretch.end.min(end);
        push(turns, shared.end..end, 0, ticket);
        end = shared.start;
        push(turns, shared, stretch.ticket, ticket);
    }
    push(turns, steps.start..end, 0, ticket);

    let below = overlapped.first().map(|&stretch| Stretch { end: steps.start, ..stretch });
    let above = overlapped.last().map(|&stretch| Stretch { start: steps.end, ..stretch });
    let own = Some(Stretch { start: steps.start, end: steps.end, ticket });
    latest.drain(first..first + count);
    for stretch in [above, own, below].into_iter().flatten() {
        if stretch.start < stretch.end {
            latest.insert(first, stretch);
        }
    }
}

/// Lists `turn`, cut where it begins and ceases to be the last. Drops what it passes from `closed`.
fn close(turn: Turn, closed: &mut &[Stretch], turns: &mut Vec<Turn>) {
    let mut end = turn.top as u32 + 1;
    let start = end - turn.steps as u32;
    while let Some(stretch) = closed.first()
        && stretch.ticket == turn.ticket
        && stretch.end > start
    {
        let shared = stretch.start.max(start)..stretch.end.min(end);
        push(turns, shared.end..end, turn.after, turn.ticket);
        end = shared.start;
        push(turns, shared, turn.after, 0);
        if stretch.start < start {
            break;
        }
        *closed = &closed[1..];
    }
    push(turns, start..end, turn.after, turn.ticket);
}
