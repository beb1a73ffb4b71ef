//! The emulator, as a driver.

use std::sync::Arc;

use super::driver::{Driver, Family};
use crate::{Error, Result};

pub(crate) fn open(_family: Family) -> Result<Arc<dyn Driver>> {
    Err(Error::Unavailable("emulator".into()))
}
