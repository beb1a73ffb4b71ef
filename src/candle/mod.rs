//! Differentiable ops for [candle](candle_core) tensors, on the CPU and (with `candle-cuda`) on GPUs.
//!
//! A [`Tape`] has the ops, for one rank or many. [`flash`] has candle-flash-attn's functions.

mod attend;
pub mod flash;
mod gather;
mod gradients;
mod memory;
mod tape;

pub use attend::Inputs;
use candle_core::Result;
pub use gradients::sum_gradients;
pub use tape::Tape;

use crate::{Device, Error, Group};

/// The device that works on the tensors of candle's `device`, in the order of its stream.
pub fn device(device: &candle_core::Device) -> crate::Result<Device> {
    match device {
        candle_core::Device::Cpu => Ok(Device::cpu()),
        #[cfg(feature = "candle-cuda")]
        candle_core::Device::Cuda(gpu) => Device::cuda_on(gpu.cuda_stream()),
        _ => Err(Error::Unsupported(format!(
            "the candle device {:?}; CUDA needs the feature `candle-cuda`",
            device.location()
        ))),
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::Wrapped(Box::new(error))
    }
}

/// Runs one rank's part of a collective op. If that fails, the other ranks stop waiting for it.
fn collective<T>(group: &Group, op: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut own_error = None;
    let result = group.guard(|| {
        op().map_err(|error| {
            let message = own_error.insert(error).to_string();
            Error::Driver { call: "a candle op", message }
        })
    });
    result.map_err(|failure| own_error.unwrap_or_else(|| failure.into()))
}
