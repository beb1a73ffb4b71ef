//! The CUDA back end: launch code over a driver that is either real or emulated.

pub(crate) mod driver;
#[cfg(feature = "emulator")]
pub(crate) mod emulated;
pub(crate) mod real;

use std::sync::Arc;

pub use driver::Family;

use super::Device;
use crate::Result;

pub(super) fn open(_driver: Arc<dyn driver::Driver>, _family: Option<Family>) -> Result<Device> {
    Err(crate::Error::Unavailable("kernels".into()))
}
