//! Which tokens a rank holds, and at which rows of its tensors.

use std::ops::Range;

use crate::Sharding;
use crate::rows::Rows;

/// Queries or keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Query = 0,
    Key = 1,
}

pub(crate) const SIDES: [Side; 2] = [Side::Query, Side::Key];

/// One rank's queries or keys.
#[derive(Clone, Debug, Default)]
pub(crate) struct Holding {
    pub tokens: Rows,
    /// Where they lie among the rows of its tensors that the sub-batch covers. The rest are padding.
    pub rows: Rows,
}

impl Holding {
    /// Each rank's holding when these sequences are stacked. Their tokens count from `first_token`.
    pub fn of_ranks(shardings: &[Sharding], mut first_token: usize) -> Vec<Self> {
        let mut holdings = vec![Self::default(); shardings[0].ranks()];
        for (index, sharding) in shardings.iter().enumerate() {
            for (holding, runs) in holdings.iter_mut().zip(sharding.all_real_runs()) {
                for run in runs {
                    holding.tokens.push(moved(run.tokens, first_token));
                    holding.rows.push(moved(run.local_rows, index * sharding.rows_per_rank()));
                }
            }
            first_token += sharding.documents().tokens();
        }
        holdings
    }
}

/// Some tokens, and the rows at which a tensor keeps them. Its other rows are padding.
#[derive(Clone, Copy)]
pub(crate) struct Placed<'a> {
    pub tokens: &'a Rows,
    pub rows: &'a Rows,
}

pub(super) fn moved(rows: Range<u32>, offset: usize) -> Range<u32> {
    rows.start + offset as u32..rows.end + offset as u32
}
