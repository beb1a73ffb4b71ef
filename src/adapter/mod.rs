//! What the ops of all autograd frameworks share.
//!
//! The ops are written once, as methods of a [`Tape`]. A [`Framework`] lends them its memory and
//! puts them into its graph. To use candle or tch, start from the module `candle` or the crate
//! `ringattn-tch`. To adapt another framework, implement that trait.

pub(crate) mod attend;
pub mod flash;
mod framework;
pub(crate) mod memory;
mod moves;
mod sums;
pub(crate) mod tape;

use std::fmt::Display;

pub use attend::Inputs;
pub use framework::{Backward, Description, Differentiate, Framework, Op};
pub use sums::sum_gradients;
pub use tape::Tape;

use crate::{Error, Group};

/// Runs one rank's part of a collective op. If that fails or panics, the other ranks stop waiting
/// for this one, and are told why.
pub fn collective<T, E: From<Error> + Display>(
    group: &Group,
    op: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let mut own_error = None;
    let result =
        group.guard(|| op().map_err(|error| Error::Framework(own_error.insert(error).to_string())));
    result.map_err(|failure| own_error.unwrap_or_else(|| failure.into()))
}
