//! The devices, by name.

use std::sync::{Arc, OnceLock};

use clap::ValueEnum;
use parking_lot::Mutex;
use ringattn::cudarc::driver::{CudaContext, CudaStream};
use ringattn::{Device, Family};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Backend {
    Cpu,
    /// The first GPU, with its best kernels.
    Cuda,
    /// The first GPU, with the kernels for Ampere.
    CudaSm80,
    EmulatedSm90,
    EmulatedSm80,
}

impl Backend {
    /// A device for one rank. On a GPU that is a stream of its own.
    pub fn open(self) -> anyhow::Result<Device> {
        match self {
            Self::Cpu => Ok(Device::cpu()),
            Self::Cuda | Self::CudaSm80 => self.open_on(new_stream()?),
            Self::EmulatedSm90 => emulated(Family::Sm90),
            Self::EmulatedSm80 => emulated(Family::Sm80),
        }
    }

    /// Lends `body` a device that nobody else is using.
    ///
    /// A GPU device is kept for the next caller, unless `body` fails: opening one makes a memory pool,
    /// which costs more than most tests do.
    pub fn lend<T>(self, body: impl FnOnce(Device) -> anyhow::Result<T>) -> anyhow::Result<T> {
        static IDLE: Mutex<Vec<(Backend, Device)>> = Mutex::new(Vec::new());
        let idle = IDLE.lock().extract_if(.., |(backend, _)| *backend == self).next();
        let device = idle.map_or_else(|| self.open(), |(_, device)| Ok(device))?;
        let result = body(device.clone())?;
        if self.is_gpu() {
            IDLE.lock().push((self, device));
        }
        Ok(result)
    }

    /// A device on `stream`, for `Cuda` and `CudaSm80`.
    pub fn open_on(self, stream: Arc<CudaStream>) -> anyhow::Result<Device> {
        Ok(match self {
            Self::CudaSm80 => Device::cuda_with_family(stream, Family::Sm80)?,
            _ => Device::cuda_on(stream)?,
        })
    }

    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Cuda | Self::CudaSm80)
    }

    pub fn is_emulated(self) -> bool {
        matches!(self, Self::EmulatedSm90 | Self::EmulatedSm80)
    }
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.to_possible_value().ok_or(std::fmt::Error)?.get_name())
    }
}

/// Whether it is the stand-in of `scripts/simulate`, whose times are estimates.
pub fn is_simulated(device: &Device) -> bool {
    device.name().starts_with("Simulated")
}

/// A new stream on the first GPU. All share one `CudaContext`, because cudarc waits for the whole GPU
/// when it makes a context's first stream. That would break a graph capture on another thread.
pub fn new_stream() -> anyhow::Result<Arc<CudaStream>> {
    static CONTEXT: OnceLock<Result<Arc<CudaContext>, String>> = OnceLock::new();
    let open = || {
        // This says what is missing, where cudarc would panic.
        let _probe = Device::cuda(0)?;
        let context = CudaContext::new(0)?;
        // Keeps cudarc's count of streams above 0, so that no later stream is a first one.
        std::mem::forget(context.new_stream()?);
        anyhow::Ok(context)
    };
    let context = CONTEXT.get_or_init(|| open().map_err(|error| format!("{error:#}")));
    Ok(context.clone().map_err(anyhow::Error::msg)?.new_stream()?)
}

#[cfg(feature = "emulator")]
fn emulated(family: Family) -> anyhow::Result<Device> {
    Ok(Device::emulated(family)?)
}

#[cfg(not(feature = "emulator"))]
fn emulated(_: Family) -> anyhow::Result<Device> {
    anyhow::bail!("emulated devices need a build with `--features emulator`")
}
