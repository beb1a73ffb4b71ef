//! Variable-length flash attention for training, on one GPU or many.

#[cfg(feature = "candle")]
pub mod candle;
mod comm;
mod config;
mod device;
mod documents;
mod dropout;
mod dtype;
mod error;
pub mod limits;
mod plan;
pub mod reference;
mod sharding;
mod tensor;
pub mod train;

pub use comm::*;
pub use config::{Cluster, Config, Strategy};
pub use device::{Device, Family};
pub use documents::Documents;
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use sharding::Sharding;
pub use tensor::{AsView, Layout, Tensor, View, ViewMut};
pub use {cudarc, half};
