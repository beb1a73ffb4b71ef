//! What tokens cost a model.

use std::ops::Range;

use crate::mask::Bands;
use crate::{Config, Documents};

/// The attention work of each query, summed over the layers.
pub(crate) struct Costs(Vec<(Bands, u128)>);

impl Costs {
    pub fn new(documents: &Documents, layers: &[&Config]) -> Self {
        let mut weights = Vec::new();
        for layer in layers {
            let weight = (layer.heads * (layer.qk_dim + layer.v_dim)) as u128;
            match weights.iter_mut().find(|(mask, _)| *mask == layer.mask) {
                Some((_, sum)) => *sum += weight,
                None => weights.push((layer.mask, weight)),
            }
        }
        Self(Vec::from_iter(weights.into_iter().map(|(mask, weight)| {
            let mut bands = Vec::new();
            mask.bands(documents, [0, 0], &mut bands);
            (Bands::new(bands), weight)
        })))
    }

    pub fn of(&self, tokens: Range<u32>) -> u128 {
        let pairs =
            |bands: &Bands| bands.pairs_before(tokens.end) - bands.pairs_before(tokens.start);
        self.0.iter().map(|(bands, weight)| u128::from(pairs(bands)) * weight).sum()
    }
}
