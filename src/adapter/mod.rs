//! What the ops of all autograd frameworks share. You need it only to adapt another framework.

use std::fmt::Display;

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
