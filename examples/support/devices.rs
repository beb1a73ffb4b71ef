//! The devices that a command line can name.

use ringattn::{Device, Family};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceName {
    Cpu,
    /// GPU 0, with its best kernels.
    Cuda,
    /// GPU 0, with the kernels for Ampere and later.
    CudaSm80,
    EmulatedSm90,
    EmulatedSm80,
}

impl DeviceName {
    /// A GPU is opened on its default stream.
    pub fn open(self) -> ringattn::Result<Device> {
        match self {
            Self::Cpu => Ok(Device::cpu()),
            Self::Cuda => Device::cuda(0),
            Self::CudaSm80 => {
                // cudarc panics without a driver, where this explains.
                Device::cuda(0)?;
                let context = ringattn::cudarc::driver::CudaContext::new(0);
                let context = context.map_err(|error| unavailable(&error))?;
                Device::cuda_with_family(context.default_stream(), Family::Sm80)
            }
            Self::EmulatedSm90 => emulated(Family::Sm90),
            Self::EmulatedSm80 => emulated(Family::Sm80),
        }
    }
}

impl std::fmt::Display for DeviceName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(clap::ValueEnum::to_possible_value(self).ok_or(std::fmt::Error)?.get_name())
    }
}

#[cfg(feature = "emulator")]
fn emulated(family: Family) -> ringattn::Result<Device> {
    Device::emulated(family)
}

#[cfg(not(feature = "emulator"))]
fn emulated(_family: Family) -> ringattn::Result<Device> {
    Err(unavailable(&"the emulator: build with `--features emulator`"))
}

fn unavailable(what: &dyn std::fmt::Display) -> ringattn::Error {
    ringattn::Error::Unavailable(what.to_string())
}
