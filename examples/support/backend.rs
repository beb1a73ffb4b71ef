//! The devices, by name.

use clap::ValueEnum;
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

    /// For the two that are GPUs.
    pub fn open_on(self, stream: std::sync::Arc<CudaStream>) -> anyhow::Result<Device> {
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

pub fn new_stream() -> anyhow::Result<std::sync::Arc<CudaStream>> {
    // This says what is missing, where cudarc would panic.
    let _probe = Device::cuda(0)?;
    Ok(CudaContext::new(0)?.new_stream()?)
}

#[cfg(feature = "emulator")]
fn emulated(family: Family) -> anyhow::Result<Device> {
    Ok(Device::emulated(family)?)
}

#[cfg(not(feature = "emulator"))]
fn emulated(_: Family) -> anyhow::Result<Device> {
    anyhow::bail!("emulated devices need a build with `--features emulator`")
}
