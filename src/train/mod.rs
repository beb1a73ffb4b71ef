//! The rest of sequence parallelism: data, losses and rank groups, for any framework.
//!
//! A step goes from a [`Sampler`] through a [`Partition`] into micro-batches. Each gets its
//! [`Targets`] before it is sharded, and its loss is weighted by a [`LossScale`]. Every parameter's
//! gradient is then *partial*, a sink's too: the true one is the sum over all ranks.
#![forbid(unsafe_code)]

mod loss;
mod mesh;
mod padding;
mod partition;
mod positions;
mod sampler;
mod targets;

pub use loss::{LossScale, Reduction, sum_gradients};
pub use mesh::Mesh;
pub use padding::PaddingMask;
pub use partition::{MicroBatch, Partition};
pub use sampler::{Sample, Sampler};
pub use targets::Targets;

use crate::limits::{check_index, check_rank_count};
use crate::rows::Rows;
use crate::sharding::row_width;
use crate::{Error, Result};

pub(crate) fn check_length(
    name: &'static str,
    length: usize,
    of: &str,
    count: usize,
) -> Result<()> {
    if length != count {
        return Err(Error::invalid(name, length, format!("{count}, the number of {of}")));
    }
    Ok(())
}

/// The `selected` rows of `values`, which holds equally many elements for each of `rows` rows.
fn select_rows<T: Clone>(values: &[T], rows: usize, selected: &Rows) -> Result<Vec<T>> {
    let width = row_width("the length of values", values.len(), rows)?;
    let runs = selected.runs().iter();
    let parts = runs.map(|run| &values[run.start as usize * width..run.end as usize * width]);
    Ok(parts.collect::<Vec<_>>().concat())
}
