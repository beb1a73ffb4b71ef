//! Which stage of a ring brings which team's keys.
//!
//! A launch has a fixed cost, so the keys of several teams share a block where they fit. The ring
//! has as many stages as the team with the most blocks needs. The others spread their blocks over
//! about as long a time, so that the ranks do not wait for each other.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Keys that fill less than one part in this many of a block are not worth a launch of their own.
const SMALL_IS_ONE_IN: usize = 4;

/// The keys that a team takes from the one `distance` behind it in the ring.
#[derive(Clone, Copy, Debug)]
pub(super) struct Link {
    pub distance: usize,
    pub rows: usize,
}

/// The sizes of a team's blocks of other teams' keys.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BlockSizes {
    pub count: usize,
    pub largest: usize,
    /// The rows of the largest link that shares a block, and so may not lie there in one run.
    pub largest_joined: usize,
}

/// One team's links, dealt into blocks. Those go in the order of their nearest links, but where
/// some were joined the smallest goes first: the third cannot arrive until the first is done.
pub(super) struct Blocks {
    /// Each link with its block.
    pub links: Vec<(Link, usize)>,
    pub sizes: BlockSizes,
}

impl Blocks {
    /// Joins the two smallest blocks, while that leaves at most `capacity` rows in each, until no
    /// more than `wanted` are left and none is small. `links` ascend by distance.
    pub fn new(links: &[Link], capacity: usize, wanted: usize) -> Self {
        let sized = links.iter().enumerate().map(|(index, link)| Reverse((link.rows, index)));
        let mut open = BinaryHeap::from_iter(sized);
        // For each link, an earlier one in its block, or else itself.
        let mut joined_to = Vec::from_iter(0..links.len());
        let (mut sizes, mut smallest) = (BlockSizes::default(), 0);
        while let Some(Reverse((rows, link))) = open.pop() {
            let should_join = open.len() >= wanted || rows * SMALL_IS_ONE_IN < capacity;
            let next = open.peek().filter(|next| should_join && rows + next.0.0 <= capacity);
            let Some(&Reverse((other_rows, other))) = next else {
                (sizes.count, smallest) = (open.len() + 1, link);
                sizes.largest = open.iter().map(|block| block.0.0).fold(rows, usize::max);
                break;
            };
            open.pop();
            open.push(Reverse((rows + other_rows, link.min(other))));
            joined_to[link.max(other)] = link.min(other);
            sizes.largest_joined =
                sizes.largest_joined.max(links[link].rows.max(links[other].rows));
        }

        let (mut dealt, mut blocks) = (Vec::<(Link, usize)>::with_capacity(links.len()), 0);
        for (&link, earlier) in links.iter().zip(joined_to) {
            let block = dealt.get(earlier).map_or(blocks, |&(_, block)| block);
            blocks = blocks.max(block + 1);
            dealt.push((link, block));
        }
        if sizes.largest_joined > 0 {
            let first = dealt[smallest].1;
            for (_, block) in dealt.iter_mut().filter(|(_, block)| *block <= first) {
                *block = (*block + 1) % (first + 1);
            }
        }
        Self { links: dealt, sizes }
    }

    /// The stage of the first block, among `stages` after the home stage. The rest follow it.
    ///
    /// A team with few blocks and as many `pairs` as the `busiest` spends long on its own keys, so
    /// it takes the last stages. One with few pairs takes the first.
    pub fn first_stage(&self, stages: usize, pairs: u64, busiest: u64) -> usize {
        let (pairs, busiest) = (u128::from(pairs), u128::from(busiest.max(1)));
        let last = ((stages as u128 * pairs + busiest / 2) / busiest) as usize;
        last.saturating_sub(self.sizes.count) + 1
    }
}
