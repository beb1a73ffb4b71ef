//! The kernels that `build.rs` embedded: which GPUs run them, and loading them on first use.

use std::collections::HashMap;
use std::ffi::CString;

use cudarc::driver::result;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use parking_lot::Mutex;

use super::{Version, failed};
use crate::device::cuda::driver::{Family, Kernel};
use crate::{Error, Result};

/// The error says why this build has no kernels.
static BUILD: Result<Build, &str> = include!(concat!(env!("OUT_DIR"), "/modules.rs"));

pub(super) struct Build {
    toolkit: Version,
    /// Compute capabilities times ten.
    architectures: &'static [u32],
    modules: &'static [Module],
}

struct Module {
    /// `None` if both families use the module.
    family: Option<Family>,
    kernels: &'static [&'static str],
    fatbin: &'static Aligned<[u8]>,
}

/// The driver reads a fatbin's headers in place.
#[repr(C, align(16))]
struct Aligned<Bytes: ?Sized>(Bytes);

pub(super) fn build() -> Result<&'static Build> {
    BUILD.as_ref().map_err(|cause| {
        Error::Unavailable(format!("ringattn was built without CUDA kernels, because {cause}"))
    })
}

impl Build {
    /// Machine code runs on any driver of its toolkit's major version or later.
    pub fn check_driver(&self, driver: Version) -> Result<()> {
        require_driver(driver, (self.toolkit.0, 0))
    }

    pub fn check_family(&self, family: Family, gpu: Version, driver: Version) -> Result<()> {
        const HOPPER: u32 = 90;
        let (major, minor) = gpu;
        let own = major * 10 + minor;
        let (runs, needed, entry) = match family {
            Family::Sm80 => (own >= 80, "8.0 or later", 80),
            Family::Sm90 => (own == HOPPER, "9.0", HOPPER),
        };
        if !runs {
            return Err(Error::Unsupported(format!(
                "{family:?} kernels need compute capability {needed}, not {major}.{minor}"
            )));
        }
        let mut usable = self.architectures.iter().copied();
        let suits = |&built: &u32| built <= own && (built == HOPPER) == (family == Family::Sm90);
        match usable.rfind(suits) {
            Some(built) if built / 10 == major => Ok(()),
            // The driver must compile PTX, which it knows only up to its own version.
            Some(_) => require_driver(driver, self.toolkit),
            None => Err(Error::Unavailable(format!(
                "this build has no {family:?} kernels for compute capability {major}.{minor}: \
                 add {entry} to RINGATTN_ARCHS"
            ))),
        }
    }
}

fn require_driver(driver: Version, needed: Version) -> Result<()> {
    if driver >= needed {
        return Ok(());
    }
    Err(Error::Unavailable(format!(
        "the NVIDIA driver supports CUDA {}.{}, but the kernels need {}.{}: update the driver, or \
         build with an older nvcc",
        driver.0, driver.1, needed.0, needed.1
    )))
}

/// What has been loaded into one context.
#[derive(Default)]
pub(super) struct KernelCache(Mutex<Loaded>);

#[derive(Default)]
struct Loaded {
    /// The loaded modules, by index into [`Build::modules`].
    modules: HashMap<usize, usize>,
    /// The loaded kernels, each with the most shared memory that it has been allowed.
    kernels: HashMap<(usize, &'static str), Kernel>,
}

impl KernelCache {
    /// The context must be current.
    pub fn kernel(&self, family: Family, name: &str, shared_memory: usize) -> Result<Kernel> {
        let modules = build()?.modules;
        let found = modules.iter().enumerate().find_map(|(index, module)| {
            let known = module.kernels.iter().find(|known| **known == name)?;
            module.family.is_none_or(|own| own == family).then_some((index, *known))
        });
        let key = found.ok_or_else(|| {
            Error::Unavailable(format!("this build has no {family:?} kernel `{name}`"))
        })?;

        let mut loaded = self.0.lock();
        let handle = match loaded.kernels.get(&key) {
            Some(kernel) if kernel.shared_memory >= shared_memory => kernel.handle,
            _ => {
                let handle = loaded.function(modules, key)?;
                let (attribute, bytes) =
                    (CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_memory as i32);
                // SAFETY: the function's module is never unloaded.
                unsafe { result::function::set_function_attribute(handle as _, attribute, bytes) }
                    .map_err(failed("cuFuncSetAttribute"))?;
                loaded.kernels.insert(key, Kernel { handle, shared_memory });
                handle
            }
        };
        Ok(Kernel { handle, shared_memory })
    }
}

impl Loaded {
    fn function(&mut self, modules: &[Module], (index, name): (usize, &str)) -> Result<usize> {
        let module = match self.modules.get(&index) {
            Some(&module) => module,
            // SAFETY: nvcc made this image.
            None => unsafe { result::module::load_data(modules[index].fatbin.0.as_ptr().cast()) }
                .map_err(failed("cuModuleLoadData"))? as usize,
        };
        self.modules.insert(index, module);
        // SAFETY: the module is never unloaded.
        unsafe { result::module::get_function(module as _, CString::new(name).unwrap_or_default()) }
            .map(|function| function as usize)
            .map_err(failed("cuModuleGetFunction"))
    }
}

#[cfg(test)]
mod tests {
    use super::Family::{Sm80, Sm90};
    use super::*;

    #[test]
    fn a_family_needs_its_gpu_its_architecture_and_a_driver_for_its_ptx() {
        let cases: [(&[u32], _, _, _, _); 11] = [
            (&[80, 90], Sm90, (9, 0), (12, 0), None),
            (&[80, 90], Sm80, (8, 9), (12, 0), None),
            (&[80, 90], Sm80, (9, 0), (12, 8), None),
            (&[80, 90], Sm80, (12, 0), (13, 0), None),
            (&[80, 120], Sm80, (12, 1), (12, 0), None),
            (
                &[80, 90],
                Sm80,
                (9, 0),
                (12, 4),
                Some("supports CUDA 12.4, but the kernels need 12.8"),
            ),
            (&[80, 90], Sm80, (7, 5), (13, 0), Some("8.0 or later, not 7.5")),
            (&[80, 90], Sm90, (10, 0), (13, 0), Some("9.0, not 10.0")),
            (&[80], Sm90, (9, 0), (13, 0), Some("add 90 to RINGATTN_ARCHS")),
            (&[90], Sm80, (9, 0), (13, 0), Some("add 80 to RINGATTN_ARCHS")),
            (&[89], Sm80, (8, 6), (13, 0), Some("add 80 to RINGATTN_ARCHS")),
        ];
        for (architectures, family, gpu, driver, complaint) in cases {
            let build = Build { toolkit: (12, 8), architectures, modules: &[] };
            match (build.check_family(family, gpu, driver), complaint) {
                (Ok(()), None) => {}
                (Err(error), Some(words)) if error.to_string().contains(words) => {}
                other => panic!("{family:?} on {gpu:?} from {architectures:?}: {other:?}"),
            }
        }
    }

    #[test]
    fn the_driver_must_be_of_the_toolkits_major_version() {
        let build = Build { toolkit: (13, 1), architectures: &[], modules: &[] };
        assert_eq!(build.check_driver((13, 0)), Ok(()));
        assert!(matches!(build.check_driver((12, 9)), Err(Error::Unavailable(_))));
    }
}
