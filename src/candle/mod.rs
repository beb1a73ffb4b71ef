//! Differentiable ops for [candle](candle_core) tensors, on the CPU and (with `candle-cuda`) on GPUs.
//!
//! A [`Tape`] has the ops, for one rank or many. [`flash`] has candle-flash-attn's functions.

mod checkpoint;
pub mod flash;
mod framework;
mod gradients;
mod merge;
mod nodes;

pub use framework::Candle;
pub use gradients::sum_gradients;

use crate::{Device, Error, adapter};

/// The ops of one forward pass. Make one for each micro-batch, and end it with
/// [`backward`](adapter::Tape::backward), which keeps ranks in step.
///
/// ```
/// use candle_core::{Device, Var};
/// use ringattn::candle::{Inputs, Tape};
/// use ringattn::{Attention, Config, Documents, Solo};
///
/// let attention = Attention::new(ringattn::candle::device(&Device::Cpu)?, Solo)?;
/// let plan = attention.plan(&Documents::from_lengths(&[5, 3])?, &Config::new(4, 4, 16).causal())?;
/// let x = Var::randn(0_f32, 1.0, (8, 4, 16), &Device::Cpu)?;
///
/// let tape = Tape::new(&attention);
/// let out = tape.attend(&plan, Inputs::new(&x, &x, &x))?.out;
/// let gradients = tape.backward(&out.sum_all()?)?;
/// assert!(gradients.get(&x).is_some());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub type Tape<'a> = adapter::Tape<'a, Candle>;

/// The tensors of one call of [`Tape::attend`].
pub type Inputs<'a> = adapter::Inputs<'a, candle_core::Tensor>;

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
