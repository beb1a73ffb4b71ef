//! [`ringattn`]'s attention for [`tch`], as a node in libtorch's autograd, on one rank or many.
//!
//! A [`Tape`] has the ops. [`flash_attn_varlen_func`] needs no handle and no plan. The page on tch
//! in ringattn's manual goes through a training step.
//!
//! ```
//! use ringattn::{Attention, Config, Documents, Solo};
//! use ringattn_tch::{Inputs, Tape};
//! use tch::{Device, Kind, Tensor};
//!
//! let attention = Attention::new(ringattn_tch::device(Device::Cpu)?, Solo)?;
//! let plan = attention.plan(&Documents::from_lengths(&[5, 3])?, &Config::new(4, 4, 16).causal())?;
//! let x = Tensor::randn([8, 4, 16], (Kind::Float, Device::Cpu)).set_requires_grad(true);
//!
//! Tape::new(&attention).attend(&plan, Inputs::new(&x, &x, &x))?.out.sum(None).backward();
//! assert!(x.grad().defined());
//! # Ok::<(), ringattn::Error>(())
//! ```
#![warn(missing_debug_implementations)]

mod device;
mod flash;
mod framework;
mod gradients;
mod shim;

pub use device::device;
pub use flash::{FlashOptions, flash_attn_varlen_func};
pub use framework::Libtorch;
pub use gradients::sum_gradients;
use ringattn::{Error, Result, adapter};
use tch::TchError;

/// The ops of one forward pass. Make one for each micro-batch.
///
/// A plain `loss.backward()` works if every rank's loss depends on every call. The tape's own
/// [`backward`](adapter::Tape::backward) always works, and returns an error where that one panics.
pub type Tape<'a> = adapter::Tape<'a, Libtorch>;

/// The tensors of one call of [`attend`](adapter::Tape::attend).
pub type Inputs<'a> = adapter::Inputs<'a, tch::Tensor>;

/// Makes calls of tch. An error keeps libtorch's words, without the C++ stack that follows them.
fn attempt<T>(calls: impl FnOnce() -> Result<T, TchError>) -> Result<T> {
    calls().map_err(|error| {
        let message = error.to_string();
        Error::Framework(message.split("\nException raised from").next().unwrap_or("").into())
    })
}

/// Runs the manual's snippets as tests.
#[cfg(doctest)]
#[doc = include_str!("../../docs/tch.md")]
struct Manual;
