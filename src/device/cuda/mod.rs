//! The CUDA back end: launch code over a driver that is either real or emulated.

mod attention;
pub(crate) mod driver;
#[cfg(feature = "emulator")]
pub(crate) mod emulated;
mod family;
mod gpu;
mod kernels;
#[allow(clippy::undocumented_unsafe_blocks, reason = "bindgen writes this file")]
mod params;
pub(crate) mod real;
mod scratch;
mod sm90;
mod small;
mod tensors;
#[cfg(all(test, feature = "emulator"))]
mod tests;
mod tiles;

use std::sync::Arc;

use driver::Driver;
pub use driver::Family;
use gpu::Gpu;

use super::Device;
use crate::Result;

/// Runs `family`, or else the best one that the GPU and this build have.
pub(super) fn open(driver: Arc<dyn Driver>, family: Option<Family>) -> Result<Device> {
    let is_hopper = driver.properties().compute_capability == (9, 0);
    let family = family.unwrap_or(if is_hopper { Family::Sm90 } else { Family::Sm80 });
    driver.check_family(family)?;
    Ok(Device { runtime: driver.clone(), kernels: Arc::new(Gpu::new(driver, family)?) })
}
