//! The CUDA driver, through cudarc.
//!
//! cudarc panics when the driver or one of its functions is missing. So nothing here runs before
//! [`driver_version`] has found a driver, and every function called exists in CUDA 12.0.

mod context;
mod modules;
mod peers;
mod pool;
mod runtime;
mod slices;
mod staging;

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};
use parking_lot::Mutex;

use self::context::Context;
pub(crate) use self::slices::address_in_capture;
use self::staging::PinnedRing;
use super::driver::{Driver, Family, Kernel, Launch, Properties, TensorMapBytes, TensorMapSpec};
use crate::device::runtime::{Place, Stream};
use crate::{DType, Error, Result};

/// Major and minor.
type Version = (u32, u32);

pub(crate) fn default_stream(ordinal: usize) -> Result<Arc<CudaStream>> {
    driver_version()?;
    let count = CudaContext::device_count()
        .map_err(|error| Error::Unavailable(format!("no usable GPU: {}", describe(error))))?;
    if ordinal >= count as usize {
        return Err(Error::Unavailable(format!("GPU {ordinal}: the driver counts {count} GPUs")));
    }
    Ok(CudaContext::new(ordinal).map_err(failed("opening the GPU"))?.default_stream())
}

pub(crate) fn open(stream: Arc<CudaStream>) -> Result<Arc<dyn Driver>> {
    let version = driver_version()?;
    stream.context().bind_to_thread().map_err(failed("cuCtxSetCurrent"))?;
    let context = Context::of(stream.context())?;
    context.pool.add_device()?;
    Ok(Arc::new(Gpu { version, context, ring: Mutex::default(), stream }))
}

/// The place of a device opened on `stream`.
pub(crate) fn place_of(stream: &CudaStream) -> Place {
    Place::Cuda { context: stream.context().cu_ctx() as usize, stream: handle_of(stream) }
}

/// The per-thread default stream is another queue on each thread, so a handle that crossed threads
/// would lose its order. The legacy default stream is used instead, since it synchronises with all
/// of them.
fn handle_of(stream: &CudaStream) -> Stream {
    const LEGACY: usize = 1;
    const PER_THREAD: usize = 2;
    match stream.cu_stream() as usize {
        LEGACY | PER_THREAD => Stream(0),
        handle => Stream(handle),
    }
}

/// Fails unless this build has kernels and the machine has a driver that can load them.
fn driver_version() -> Result<Version> {
    let build = modules::build()?;
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    // SAFETY: the driver's initialisers have no preconditions.
    let _driver = unsafe { libloading::Library::new(name) }.map_err(|_| {
        Error::Unavailable(format!("no NVIDIA driver is installed: {name} could not be loaded"))
    })?;
    let mut number = 0;
    // SAFETY: every driver has this function, and it needs no initialisation.
    unsafe { sys::cuDriverGetVersion(&mut number) }
        .result()
        .map_err(failed("cuDriverGetVersion"))?;
    let version = (number as u32 / 1000, number as u32 % 1000 / 10);
    build.check_driver(version).map(|()| version)
}

fn describe(error: DriverError) -> String {
    match error.error_name().and_then(|name| Ok((name, error.error_string()?))) {
        Ok((name, text)) => format!("{} ({})", text.to_string_lossy(), name.to_string_lossy()),
        Err(_) => format!("error {}", error.0 as u32),
    }
}

fn failed(call: &'static str) -> impl Fn(DriverError) -> Error {
    move |error| match error.0 {
        // Only work on the legacy stream gets this, while a stream that it waits for is captured.
        sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Error::Unsupported(
            "graph capture with a device on a default stream: the legacy stream cannot be \
             captured, so open the device with `Device::cuda_on` on a stream of your own"
                .into(),
        ),
        _ => Error::Driver { call, message: describe(error) },
    }
}

/// Unlike `bind_to_thread`, this leaves the errors that cudarc keeps for the caller alone.
fn bind(context: &CudaContext) -> Result<()> {
    // SAFETY: the context is borrowed.
    unsafe { result::ctx::set_current(context.cu_ctx()) }.map_err(failed("cuCtxSetCurrent"))
}

/// # Safety
/// The stream is live, and its context is current.
unsafe fn is_capturing(stream: sys::CUstream) -> Result<bool> {
    // SAFETY: the caller guarantees it.
    let status = unsafe { result::stream::is_capturing(stream) };
    let status = status.map_err(failed("cuStreamIsCapturing"))?;
    Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// The stream's context must be current.
fn record_event(stream: sys::CUstream) -> Result<sys::CUevent> {
    let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
        .map_err(failed("cuEventCreate"))?;
    // SAFETY: the event is new, and the driver checks the stream.
    unsafe {
        result::event::record(event, stream).inspect_err(|_| _ = result::event::destroy(event))
    }
    .map_err(failed("cuEventRecord"))?;
    Ok(event)
}

struct Gpu {
    version: Version,
    context: &'static Context,
    /// Taken at the first upload.
    ring: Mutex<Option<PinnedRing>>,
    stream: Arc<CudaStream>,
}

impl Gpu {
    /// Makes a call of the driver, with this GPU's context current on the calling thread.
    fn call<T>(
        &self,
        name: &'static str,
        call: impl FnOnce() -> Result<T, DriverError>,
    ) -> Result<T> {
        self.context.bind()?;
        call().map_err(failed(name))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if let Some(ring) = self.ring.get_mut().take() {
            self.context.rings.give_back(ring);
        }
        // A context that cannot be bound is lost, and its memory with it.
        _ = self.context.bind().and_then(|()| self.context.pool.remove_device());
    }
}

impl Driver for Gpu {
    fn properties(&self) -> Properties {
        self.context.properties
    }

    fn check_family(&self, family: Family) -> Result<()> {
        modules::build()?.check_family(
            family,
            self.context.properties.compute_capability,
            self.version,
        )
    }

    fn kernel(&self, family: Family, name: &str, shared_memory: usize) -> Result<Kernel> {
        let limit = self.context.properties.shared_memory;
        if shared_memory > limit {
            return Err(Error::Unsupported(format!(
                "{name} needs {shared_memory} bytes of shared memory, and this GPU has {limit}"
            )));
        }
        self.context.bind()?;
        self.context.kernels.kernel(family, name, shared_memory)
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMapBytes> {
        use sys::{CUtensorMapDataType as Type, CUtensorMapSwizzle as Swizzle};
        let element = match spec.dtype {
            DType::Bf16 => Type::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            DType::F16 => Type::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            DType::F32 => Type::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        };
        let swizzle = match spec.swizzle_bytes {
            32 => Swizzle::CU_TENSOR_MAP_SWIZZLE_32B,
            64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            _ => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: the arrays have the lengths that a rank of 5 asks for.
        self.call("cuTensorMapEncodeTiled", || unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                element,
                5,
                spec.address as _,
                spec.extents.as_ptr(),
                spec.strides.as_ptr(),
                spec.box_extents.as_ptr(),
                [1; 5].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
            .result()
        })?;
        Ok(map.opaque)
    }

    unsafe fn launch(&self, stream: Stream, launch: Launch<'_>) -> Result<()> {
        let Launch { kernel, blocks, threads, parameter } = launch;
        // The driver refuses a size that has saturated, but would run one that had wrapped.
        let [blocks, threads, shared_memory] =
            [blocks, threads, kernel.shared_memory].map(|size| size.try_into().unwrap_or(u32::MAX));
        let (grid, block) = ((blocks, 1, 1), (threads, 1, 1));
        let arguments = &mut [parameter.as_ptr().cast_mut().cast()];
        // SAFETY: the caller vouches for the parameter, which the driver only reads.
        self.call("cuLaunchKernel", || unsafe {
            result::launch_kernel(
                kernel.handle as _,
                grid,
                block,
                shared_memory,
                stream.0 as _,
                arguments,
            )
        })
    }

    unsafe fn zero(&self, stream: Stream, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.call("cuMemsetD8Async", || unsafe {
            result::memset_d8_async(address, 0, bytes, stream.0 as _)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capture_that_meets_the_legacy_stream_is_explained() {
        let error = DriverError(sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        let Error::Unsupported(text) = failed("cuLaunchKernel")(error) else {
            panic!("another kind")
        };
        assert!(text.contains("the legacy stream cannot be captured"), "{text}");
    }
}
