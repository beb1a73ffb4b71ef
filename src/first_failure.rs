//! A latch for the first of many errors.

use std::sync::OnceLock;

use crate::{Error, Result};

/// Keeps the first error that it is given, since later ones are usually its consequences.
#[derive(Default)]
pub(crate) struct FirstFailure(OnceLock<Error>);

impl FirstFailure {
    /// Returns whether `cause` is the first, so that exactly one caller spreads the news.
    pub fn record(&self, cause: &Error) -> bool {
        self.0.set(cause.clone()).is_ok()
    }

    /// Returns the first error, if there has been one.
    pub fn check(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }
}
