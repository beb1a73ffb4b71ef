//! A ticket for each query tile, kept as stretches of tiles that have the same one.

use std::ops::Range;

/// Any change takes a few steps for each stretch that it meets, however long they are and wherever
/// they lie.
pub(super) struct Stretches {
    /// A bit for each tile that begins a stretch, then one for each word of those that is not 0, and
    /// so on up to a single word.
    levels: Vec<Vec<u64>>,
    /// The ticket of the stretch that begins at each tile.
    tickets: Vec<i32>,
}

impl Stretches {
    /// One stretch, with ticket 0.
    pub fn new(tiles: u32) -> Self {
        let places = tiles as usize + 1;
        let above = |&words: &usize| (words > 1).then(|| words.div_ceil(64));
        let levels = std::iter::successors(Some(places.div_ceil(64)), above);
        let levels = levels.map(|words| vec![0; words]).collect();
        let mut stretches = Self { levels, tickets: vec![0; places] };
        stretches.begin(0, 0);
        stretches
    }

    /// Gives `tiles` a new ticket, and `replaced` each part of them with its old one, from the top down.
    pub fn replace(
        &mut self,
        tiles: Range<u32>,
        ticket: i32,
        mut replaced: impl FnMut(Range<u32>, i32),
    ) {
        self.begin(tiles.end, self.tickets[self.start_of(tiles.end) as usize]);
        let mut end = tiles.end;
        while end > tiles.start {
            let start = self.start_of(end - 1);
            replaced(start.max(tiles.start)..end, self.tickets[start as usize]);
            if start > tiles.start {
                self.join_to_previous(start);
            }
            end = start;
        }
        self.begin(tiles.start, ticket);
    }

    /// The first tile of the stretch that has `tile`.
    fn start_of(&self, tile: u32) -> u32 {
        let last_in = |word: usize, bits: u64| 64 * word + bits.ilog2() as usize;
        let (mut level, mut place) = (0, tile as usize);
        loop {
            let up_to_place = self.levels[level][place / 64] & u64::MAX >> (63 - place % 64);
            if up_to_place != 0 {
                let (found, below) = (last_in(place / 64, up_to_place), &self.levels[..level]);
                return below.iter().rfold(found, |word, words| last_in(word, words[word])) as u32;
            }
            // Tile 0 begins a stretch, so there is an earlier word.
            (level, place) = (level + 1, place / 64 - 1);
        }
    }

    fn begin(&mut self, tile: u32, ticket: i32) {
        let mut place = tile as usize;
        self.tickets[place] = ticket;
        for words in &mut self.levels {
            words[place / 64] |= 1 << (place % 64);
            place /= 64;
        }
    }

    fn join_to_previous(&mut self, tile: u32) {
        let mut place = tile as usize;
        for words in &mut self.levels {
            words[place / 64] &= !(1 << (place % 64));
            place /= 64;
            if words[place] != 0 {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn stretches_agree_with_a_ticket_for_each_tile() {
        const TILES: u32 = 3 * 64 * 64;
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let (mut stretches, mut plain) = (Stretches::new(TILES), vec![0; TILES as usize]);
        for ticket in 1..3000 {
            let (start, most) = (random.random_range(0..TILES), 1 << random.random_range(0..15));
            let tiles = start..TILES.min(start + random.random_range(1..=most));
            let mut found = Vec::new();
            stretches.replace(tiles.clone(), ticket, |part, old| found.push(vec![old; part.len()]));
            let own = &mut plain[tiles.start as usize..tiles.end as usize];
            assert!(own.chunk_by(|left, right| left == right).rev().eq(&found));
            own.fill(ticket);
        }
    }
}
