//! From libtorch's devices and streams to ringattn's.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use ringattn::cudarc::driver::CudaContext;
use ringattn::{Device, Error, Result};

use crate::shim;

/// The device that works on the tensors of tch's `device`.
///
/// On a GPU it is bound to the stream that is libtorch's current one now. The ops refuse a call
/// under any other, and so never race with it.
pub fn device(device: tch::Device) -> Result<Device> {
    match device {
        tch::Device::Cpu => Ok(Device::cpu()),
        tch::Device::Cuda(ordinal) => on_current_stream(ordinal),
        _ => Err(Error::Unsupported(format!("the tch device {device:?}"))),
    }
}

fn on_current_stream(ordinal: usize) -> Result<Device> {
    /// The devices opened so far, by ordinal and stream. Every op asks for its device, and libtorch
    /// reuses a few streams, so this stays small.
    static OPENED: Mutex<BTreeMap<(usize, usize), Device>> = Mutex::new(BTreeMap::new());

    let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
    if !opened.keys().any(|&(known, _)| known == ordinal) {
        // `Device::cuda` returns an error if there is no such GPU, where cudarc would panic. It
        // opens the default stream, whose handle is null.
        opened.insert((ordinal, 0), Device::cuda(ordinal)?);
    }
    let stream = shim::current_stream(ordinal)?;
    if let Some(device) = opened.get(&(ordinal, stream.addr())) {
        return Ok(device.clone());
    }
    let context = CudaContext::new(ordinal)
        .map_err(|error| Error::Driver { call: "opening the GPU", message: error.to_string() })?;
    // SAFETY: libtorch's streams are in this, the GPU's primary context, and it never destroys them.
    let device = Device::cuda_on(unsafe { context.wrap_borrowed_stream(stream) })?;
    opened.insert((ordinal, stream.addr()), device.clone());
    Ok(device)
}
