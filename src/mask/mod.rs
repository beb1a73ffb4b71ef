//! The only place that knows what masks mean.
//!
//! Each document meets itself and each of its ancestors in one [region], or in those that
//! its [ranges] give it. The [rules] then cut each region down to [bands](band).
#![forbid(unsafe_code)]

mod band;
mod index;
mod ranges;
mod region;
mod rules;
mod union;

use std::ops::Range;

pub(crate) use band::Band;
pub(crate) use index::Bands;
pub(crate) use ranges::Ranges;
pub use ranges::{MaskRange, RangeKind};
use region::{FAR, Region};
use rules::Rules;

use crate::Documents;

/// Which keys of its document a query sees, as the methods of [`Config`](crate::Config) set it.
/// All the rules that are set must hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Mask {
    /// Whether later keys are hidden.
    pub causal: bool,
    /// The size of the blocks inside which `causal` hides nothing.
    pub block: Option<usize>,
    /// The most earlier keys that a query sees.
    pub window_left: Option<usize>,
    /// The most later keys that a query sees.
    pub window_right: Option<usize>,
    /// How many leading positions the windows do not bind.
    pub global_tokens: usize,
    /// The size of the chunks that a query cannot see out of.
    pub chunk: Option<usize>,
}

/// How one document's queries or keys are numbered: as tokens of the batch, and as positions.
#[derive(Clone, Debug)]
pub(crate) struct Numbering {
    pub first_token: i64,
    pub positions: Range<i64>,
}

impl Numbering {
    /// The last query has the last key's position, so positions may be negative.
    #[inline]
    pub fn queries(documents: &Documents, document: usize, offset: usize) -> Self {
        let (tokens, end) =
            (documents.queries(document), Self::keys(documents, document, 0).positions.end);
        Self {
            first_token: i64::from(tokens.start) + offset as i64,
            positions: end - tokens.len() as i64..end,
        }
    }

    pub fn keys(documents: &Documents, document: usize, offset: usize) -> Self {
        let (tokens, start) =
            (documents.keys(document), i64::from(documents.first_position(document)));
        Self {
            first_token: i64::from(tokens.start) + offset as i64,
            positions: start..start + tokens.len() as i64,
        }
    }

    /// What to add to a position to get its token.
    fn shift(&self) -> i64 {
        self.first_token - self.positions.start
    }
}

fn distance(limit: Option<usize>) -> i64 {
    limit.map_or(FAR, |limit| limit.min(FAR as usize) as i64)
}

impl Mask {
    /// About the most keys that a query sees in any document.
    pub(crate) fn window(&self) -> usize {
        let right = distance(self.window_right);
        let right = if self.causal { right.min(self.block_size() - 1) } else { right };
        let global = distance(Some(self.global_tokens));
        (global + distance(self.window_left) + 1 + right).min(distance(self.chunk)) as usize
    }

    /// Plain causal attention has blocks of one, and full attention is all one block.
    fn block_size(&self) -> i64 {
        if self.causal { distance(self.block.or(Some(1))) } else { FAR }
    }

    /// Appends the visible pairs, with queries as rows. `offsets` move the queries and the keys.
    pub(crate) fn bands(&self, documents: &Documents, offsets: [usize; 2], bands: &mut Vec<Band>) {
        for document in 0..documents.count() {
            let queries = Numbering::queries(documents, document, offsets[0]);
            if queries.positions.is_empty() {
                continue;
            }
            let rules = Rules::new(self, documents, document, queries.positions.start);
            for source in documents.lineage(document) {
                let keys = Numbering::keys(documents, source, offsets[1]);
                let shifts = [queries.shift(), keys.shift()];
                let mut push = |region: Region, count| {
                    bands.push(Band::new(&region.moved(shifts)).repeated(count));
                };
                let mut apply = |region| rules.apply(source, region, &mut push);
                match documents.ranges() {
                    Some(ranges) => {
                        let corner = [queries.positions.start, keys.positions.start];
                        let own = ranges.between(document, source).iter();
                        own.for_each(|band| apply(band.region().moved(corner)));
                    }
                    None => Region::rectangle(queries.positions.clone(), keys.positions)
                        .into_iter()
                        .for_each(apply),
                }
            }
        }
    }
}
