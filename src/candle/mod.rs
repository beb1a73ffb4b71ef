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
pub use gradients::sum_gradients;
pub use tape::Tape;

use crate::adapter::collective;
use crate::{Device, Error};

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
