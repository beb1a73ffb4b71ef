//! The dropout mask: a pure function of the seed, the head and two token indices.
//!
//! The query's and the key's codes are hashed apart and meet in one last round, so a kernel pays
//! one round per score whichever side it keeps in registers. `cuda/common/` mirrors this file.

const GOLDEN_RATIO: u32 = 0x9E37_79B9;

/// A bijective 32-bit hash, with the multipliers of Chris Wellons's `lowbias32`.
#[inline]
fn mix(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x7FEB_352D);
    x = (x ^ (x >> 15)).wrapping_mul(0x846C_A68B);
    x ^ (x >> 16)
}

/// One call's mask. Token indices count the real tokens of the whole batch, row after row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dropout {
    pub salt: u32,
    /// A score is kept if its hash is at least this.
    pub threshold: u32,
    /// What kept probabilities are multiplied by.
    pub gain: f32,
}

impl Dropout {
    pub fn new(probability: f32, seed: u64) -> Self {
        Self {
            salt: mix(seed as u32 ^ mix(((seed >> 32) as u32).wrapping_add(GOLDEN_RATIO))),
            threshold: (f64::from(probability) * 2f64.powi(32)) as u32,
            gain: 1.0 / (1.0 - probability),
        }
    }

    #[inline]
    pub fn query_code(&self, head: u32, query: u32) -> u32 {
        mix(mix(mix(query) ^ self.salt).wrapping_add(head))
    }

    #[inline]
    pub fn key_code(&self, key: u32) -> u32 {
        mix(mix(key.wrapping_add(GOLDEN_RATIO)) ^ self.salt)
    }

    #[inline]
    pub fn keeps(&self, query_code: u32, key_code: u32) -> bool {
        mix(query_code ^ key_code) >= self.threshold
    }
}
