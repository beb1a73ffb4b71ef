//! A crude GPU, to count with: every step takes one tick, and L2 drops what was used least recently.

use std::collections::VecDeque;

/// An access to part `index` of array `array`.
#[derive(Clone, Copy)]
pub(super) struct Access {
    pub array: usize,
    pub index: usize,
    pub bytes: u64,
    pub reads: bool,
    pub writes: bool,
}

#[derive(Default)]
pub(super) struct Tick {
    pub accesses: Vec<Access>,
    /// A query tile, the ticket to wait for there or 0, and the ticket to leave.
    pub turn: Option<(usize, i32, i32)>,
}

#[derive(Clone, Copy, Default)]
struct Line {
    /// 0 if it is not in the cache.
    last_use: u64,
    is_dirty: bool,
}

#[derive(Default)]
struct Cache {
    lines: Vec<Vec<Line>>,
    uses: VecDeque<(u64, Access)>,
    clock: u64,
    held: u64,
    dram_bytes: u64,
}

fn entry<T: Clone + Default>(list: &mut Vec<T>, index: usize) -> &mut T {
    list.resize(list.len().max(index + 1), T::default());
    &mut list[index]
}

impl Cache {
    fn access(&mut self, access: Access, capacity: u64) {
        self.clock += 1;
        let line = entry(entry(&mut self.lines, access.array), access.index);
        if line.last_use == 0 {
            self.held += access.bytes;
            self.dram_bytes += if access.reads { access.bytes } else { 0 };
        }
        // Whatever is written reaches DRAM in the end.
        self.dram_bytes += if access.writes && !line.is_dirty { access.bytes } else { 0 };
        *line = Line { last_use: self.clock, is_dirty: line.is_dirty || access.writes };
        self.uses.push_back((self.clock, access));
        while self.held > capacity
            && let Some((time, oldest)) = self.uses.pop_front()
        {
            let line = &mut self.lines[oldest.array][oldest.index];
            if line.last_use == time {
                *line = Line::default();
                self.held -= oldest.bytes;
            }
        }
    }
}

pub(super) struct Outcome {
    pub ticks: u64,
    /// The sum over multiprocessors of the ticks in which they neither waited nor idled.
    pub busy_ticks: u64,
    pub dram_bytes: u64,
}

/// Each multiprocessor claims the next of `claims` when it is free.
pub(super) fn run(
    mut claims: impl Iterator<Item = VecDeque<Tick>>,
    multiprocessors: u64,
    cache_bytes: u64,
) -> Outcome {
    let mut running: Vec<_> = (0..multiprocessors).map(|_| VecDeque::new()).collect();
    let mut tickets: Vec<(i32, u64)> = Vec::new();
    let (mut cache, mut ticks, mut busy_ticks) = (Cache::default(), 0, 0);
    loop {
        for remaining in running.iter_mut().filter(|remaining| remaining.is_empty()) {
            *remaining = claims.next().unwrap_or_default();
        }
        running.retain(|remaining| !remaining.is_empty());
        if running.is_empty() {
            return Outcome { ticks, busy_ticks, dram_bytes: cache.dram_bytes };
        }
        for remaining in &mut running {
            if let Some((tile, after, ticket)) = remaining[0].turn {
                // Sums take a tick to arrive, and another if the last contributor has to fetch them.
                let (left, when) = *entry(&mut tickets, tile);
                if after != 0 && (after != left || ticks <= when + u64::from(ticket == 0)) {
                    continue;
                }
                tickets[tile] = (ticket, ticks);
            }
            let accesses = remaining.pop_front().into_iter().flat_map(|tick| tick.accesses);
            accesses.for_each(|access| cache.access(access, cache_bytes));
            busy_ticks += 1;
        }
        ticks += 1;
    }
}
