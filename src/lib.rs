//! Variable-length flash attention for training, on one GPU or many.
//!
//! Describe a packed sequence with [`Documents`] and a layer with a [`Config`]. An [`Attention`],
//! which joins a [`Device`] to a [`Communicator`], makes a [`Plan`] of them and runs both passes.
//! With several ranks, a [`Sharding`] says who holds which tokens.
//!
//! ```
//! use ringattn::{Attention, Config, DType, Device, Documents, Inputs, Solo, Tensor};
//!
//! let device = Device::cpu(); // or Device::cuda(0)?
//! let attention = Attention::new(device.clone(), Solo)?;
//! let documents = Documents::from_cu_seqlens(&[0, 70, 256])?;
//! let plan = attention.plan(&documents, &Config::new(8, 8, 64).causal())?;
//!
//! let x = Tensor::zeros(&device, DType::Bf16, [256, 8, 64])?;
//! let inputs = Inputs::new(&x, &x, &x);
//! let saved = attention.forward(&plan, &inputs)?;
//! let gradients = attention.backward(&plan, &inputs, &saved, &x)?;
//! # Ok::<(), ringattn::Error>(())
//! ```
//!
//! The [`manual`] goes through the tasks one by one. For tch, see the crate `ringattn-tch`.
//!
//! | Feature | Adds |
//! |---|---|
//! | `candle`, `candle-cuda` | Differentiable ops for candle tensors |
//! | `cudarc-13` (default) | cudarc's CUDA 13.0 bindings, whichever toolkit is installed |
//! | `emulator` | `Device::emulated`, which runs the CUDA kernels on the host |
#![warn(missing_debug_implementations)]

pub mod adapter;
mod attention;
#[cfg(feature = "candle")]
pub mod candle;
mod comm;
mod config;
mod device;
mod documents;
mod dropout;
mod dtype;
mod error;
mod first_failure;
mod group;
mod intervals;
pub mod limits;
#[cfg(any(doc, doctest))]
pub mod manual;
mod mask;
mod plan;
pub mod reference;
mod rows;
mod sharding;
mod tensor;
pub mod train;

pub use attention::{Attention, Gradients, Inputs, Plan, Saved, Upstream};
pub use comm::*;
pub use config::{Cluster, Config, Strategy};
pub use device::{Device, Family};
pub use documents::Documents;
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use group::Group;
pub use mask::{Mask, MaskRange, RangeKind};
pub use plan::{RankCost, Schedule};
pub use sharding::{Batch, Sharding};
pub use tensor::{AsView, CudaMemory, Layout, Tensor, View, ViewMut};
pub use {cudarc, half};
