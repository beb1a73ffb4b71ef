//! The CUDA driver, through cudarc.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::driver::Driver;
use crate::device::runtime::Place;
use crate::{Error, Result};

pub(crate) fn default_stream(_ordinal: usize) -> Result<Arc<CudaStream>> {
    Err(Error::Unavailable("driver".into()))
}

pub(crate) fn open(_stream: Arc<CudaStream>) -> Result<Arc<dyn Driver>> {
    Err(Error::Unavailable("driver".into()))
}

/// The place of a device opened on `stream`.
pub(crate) fn place_of(_stream: &CudaStream) -> Place {
    todo!()
}
