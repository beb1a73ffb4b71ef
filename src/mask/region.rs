//! Regions: bands while they are being cut, in signed coordinates.

use std::ops::Range;

use crate::intervals::overlap;
use crate::limits::MAX_TOKENS;

/// Further than any two positions can be apart.
pub(super) const FAR: i64 = 2 * MAX_TOKENS as i64;
pub(super) const ALL: Range<i64> = -FAR..FAR;

/// The pairs of a rectangle that lie between two diagonals. Each of its bounds touches a pair.
#[derive(Clone, Debug)]
pub(super) struct Region {
    pub queries: Range<i64>,
    pub keys: Range<i64>,
    /// The least and the greatest `key - query`.
    pub diagonals: [i64; 2],
}

impl Region {
    /// The region within these bounds, if it holds any pair.
    #[inline]
    pub fn new(queries: Range<i64>, keys: Range<i64>, [low, high]: [i64; 2]) -> Option<Self> {
        if queries.is_empty() || keys.is_empty() {
            return None;
        }
        let low = low.max(keys.start - (queries.end - 1));
        let high = high.min(keys.end - 1 - queries.start);
        (low <= high).then(|| Self {
            queries: overlap(&queries, &(keys.start - high..keys.end - low)),
            keys: overlap(&keys, &(queries.start + low..queries.end + high)),
            diagonals: [low, high],
        })
    }

    #[inline]
    pub fn rectangle(queries: Range<i64>, keys: Range<i64>) -> Option<Self> {
        Self::new(queries, keys, [-FAR, FAR])
    }

    /// The part of the region inside a rectangle.
    #[inline]
    pub fn within(&self, queries: Range<i64>, keys: Range<i64>) -> Option<Self> {
        Self::new(overlap(&self.queries, &queries), overlap(&self.keys, &keys), self.diagonals)
    }

    /// The part of the region between two diagonals.
    #[inline]
    pub fn between(&self, low: i64, high: i64) -> Option<Self> {
        let diagonals = [self.diagonals[0].max(low), self.diagonals[1].min(high)];
        if diagonals == self.diagonals {
            return Some(self.clone());
        }
        Self::new(self.queries.clone(), self.keys.clone(), diagonals)
    }

    #[inline]
    pub fn moved(&self, [down, right]: [i64; 2]) -> Self {
        Self {
            queries: self.queries.start + down..self.queries.end + down,
            keys: self.keys.start + right..self.keys.end + right,
            diagonals: self.diagonals.map(|diagonal| diagonal + right - down),
        }
    }
}
