//! Variable-length flash attention for training, on one GPU or many.

mod device;
mod dropout;
mod dtype;
mod error;
pub mod limits;
mod plan;

pub use device::{Device, Family};
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use {cudarc, half};
