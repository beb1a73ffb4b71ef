//! Variable-length flash attention for training, on one GPU or many.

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
mod group;
pub mod limits;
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
pub use plan::{RankCost, Schedule};
pub use sharding::{Batch, Sharding};
pub use tensor::{AsView, Layout, Tensor, View, ViewMut};
pub use {cudarc, half};
