//! A world of ranks, divided into sequence-parallel groups.

use std::ops::Range;

use super::{check_index, check_rank_count};
use crate::Result;
use crate::config::check_divisor;

/// One rank's place among data-parallel × sequence-parallel ranks.
///
/// A *group* shares one micro-batch. Its ranks are consecutive, so that they share a node's links.
///
/// ```
/// let mesh = ringattn::train::Mesh::new(5, 8, 4)?;
/// assert_eq!((mesh.group(), mesh.rank_in_group()), (1, 1));
/// assert_eq!(mesh.sequence_ranks(), 4..8);
/// assert_eq!(mesh.data_ranks(), [1, 5]);
/// # Ok::<(), ringattn::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mesh {
    rank: usize,
    world: usize,
    degree: usize,
}

impl Mesh {
    /// The place of `rank` among `world` ranks in groups of `degree`.
    pub fn new(rank: usize, world: usize, degree: usize) -> Result<Self> {
        check_rank_count("the number of ranks", world)?;
        check_divisor("the sequence-parallel degree", degree, "the number of ranks", world)?;
        check_index("rank", rank, world)?;
        Ok(Self { rank, world, degree })
    }

    /// The number of ranks in a group.
    pub fn degree(&self) -> usize {
        self.degree
    }

    /// The number of groups: the data-parallel size.
    pub fn groups(&self) -> usize {
        self.world / self.degree
    }

    /// This rank's group. It chooses the samples.
    pub fn group(&self) -> usize {
        self.rank / self.degree
    }

    /// This rank's index in its group. It chooses the shard.
    pub fn rank_in_group(&self) -> usize {
        self.rank % self.degree
    }

    /// The world ranks of this rank's group.
    pub fn sequence_ranks(&self) -> Range<usize> {
        self.group() * self.degree..(self.group() + 1) * self.degree
    }

    /// The world ranks that have this rank's index in their groups.
    pub fn data_ranks(&self) -> Vec<usize> {
        (self.rank_in_group()..self.world).step_by(self.degree).collect()
    }
}
