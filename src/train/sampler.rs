//! Which samples a group of ranks sees.

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::{check_index, check_rank_count};
use crate::limits::{self, MAX_SAMPLES};
use crate::{Error, Result};

/// Deals a data set out to groups, equally many samples to each.
///
/// It goes by group and not by rank, so all ranks of a group get the same samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sampler {
    samples: usize,
    groups: usize,
    seed: Option<u64>,
}

/// One draw of a [`Sampler`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sample {
    /// The index into the data set.
    pub index: usize,
    /// Whether this draw only evens out the groups' numbers of samples. Run it, but leave it out of
    /// any metric.
    pub repeat: bool,
}

impl Sampler {
    /// Deals `samples` samples in order, as for evaluation.
    pub fn new(samples: usize, groups: usize) -> Result<Self> {
        check_rank_count("the number of groups", groups)?;
        if limits::check("samples", samples, MAX_SAMPLES)? == 0 {
            return Err(Error::invalid("the number of samples", 0, "at least 1"));
        }
        Ok(Self { samples, groups, seed: None })
    }

    /// Shuffles each epoch anew. Every rank must pass the same seed.
    ///
    /// The order does not depend on the number of groups: its samples are dealt to them
    /// round-robin.
    #[must_use]
    pub fn shuffled(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The samples of `group` in one epoch.
    pub fn epoch(&self, epoch: u64, group: usize) -> Result<Vec<Sample>> {
        check_index("group", group, self.groups)?;
        let mut order: Vec<u32> = (0..self.samples as u32).collect();
        if let Some(seed) = self.seed {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            random.set_stream(epoch);
            order.shuffle(&mut random);
        }
        let draws = (group..self.samples.next_multiple_of(self.groups)).step_by(self.groups);
        let sample = |draw| Sample {
            index: order[draw % self.samples] as usize,
            repeat: draw >= self.samples,
        };
        Ok(draws.map(sample).collect())
    }
}
