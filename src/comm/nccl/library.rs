//! libnccl, loaded at run time, and the calls of the device that go with it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;

use super::bindings::{self, *};
use crate::device::runtime::{Marker, Place, Stream};
use crate::{Device, Error, Result};

/// Older versions keep a non-blocking group in a thread-local, and crash on it once a thread has
/// two communicators.
const OLDEST_VERSION: c_int = 22700;
/// Each channel to each peer is a connection of its own, and all are made at the start.
const MOST_CONNECTIONS: usize = 4096;

macro_rules! function_table {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Functions {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        // Checks the signatures against nccl.h. The constant is unused, so nothing is linked.
        const _: Functions = Functions { $($name: bindings::$name,)* };

        impl Functions {
            /// # Safety
            /// `library` is NCCL, and is never unloaded.
            unsafe fn find(library: &libloading::Library) -> Result<Self, &'static str> {
                // SAFETY: each field has the type that nccl.h gives its name.
                Ok(unsafe {
                    Self { $($name: *library.get(stringify!($name)).or(Err(stringify!($name)))?,)* }
                })
            }
        }
    };
}

function_table! {
    ncclGetVersion(*mut c_int) -> ncclResult_t;
    ncclGetUniqueId(*mut ncclUniqueId) -> ncclResult_t;
    ncclGetErrorString(ncclResult_t) -> *const c_char;
    ncclGetLastError(ncclComm_t) -> *const c_char;
    ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut ncclConfig_t)
        -> ncclResult_t;
    ncclCommGetAsyncError(ncclComm_t, *mut ncclResult_t) -> ncclResult_t;
    ncclCommCount(ncclComm_t, *mut c_int) -> ncclResult_t;
    ncclCommUserRank(ncclComm_t, *mut c_int) -> ncclResult_t;
    ncclCommFinalize(ncclComm_t) -> ncclResult_t;
    ncclCommDestroy(ncclComm_t) -> ncclResult_t;
    ncclCommAbort(ncclComm_t) -> ncclResult_t;
    ncclGroupStart() -> ncclResult_t;
    ncclGroupEnd() -> ncclResult_t;
    ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> ncclResult_t;
    ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> ncclResult_t;
    ncclBroadcast(*const c_void, *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t)
        -> ncclResult_t;
}

/// Says, without waiting, whether a stream has passed a point.
pub(super) type Probe = Arc<dyn Fn() -> Result<bool> + Send + Sync>;

/// Everything outside this crate that the communicator calls. Tests substitute their own.
pub(super) struct Library {
    pub functions: Functions,
    /// Makes the device's GPU this thread's, which is how NCCL learns of it.
    pub enter: fn(&Device) -> Result<()>,
    /// Lets this thread call the driver without spoiling a graph that another thread is capturing.
    pub ignore_captures: fn(&Device) -> Result<()>,
    /// Marks the present end of a stream.
    pub probe: fn(&Device, Stream) -> Result<Probe>,
}

impl Library {
    #[cfg(not(test))]
    pub fn get() -> Result<&'static Self> {
        static LIBRARY: std::sync::LazyLock<Result<Library>> =
            std::sync::LazyLock::new(|| Library::load("libnccl.so.2"));
        LIBRARY.as_ref().map_err(Error::clone)
    }

    #[cfg(test)]
    pub fn get() -> Result<&'static Self> {
        Ok(&super::substitute::LIBRARY)
    }

    /// If the process has loaded a library of this name already, that one is used.
    pub fn load(name: &str) -> Result<Self> {
        // SAFETY: NCCL's initialisers require nothing of the caller.
        let library = unsafe { libloading::Library::new(name) }.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            Error::Unavailable(format!("NCCL ({cause}): install it, or add it to LD_LIBRARY_PATH"))
        })?;
        // SAFETY: the leak keeps it loaded, as NCCL's own threads need anyway.
        let functions = unsafe { Functions::find(Box::leak(Box::new(library))) };
        let functions = functions.map_err(|missing| too_old(format!("{name} lacks {missing}")))?;
        Self { functions, enter, ignore_captures, probe }.checked()
    }

    pub fn checked(self) -> Result<Self> {
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        self.status("ncclGetVersion", unsafe { (self.functions.ncclGetVersion)(&mut version) })?;
        if version < OLDEST_VERSION {
            return Err(too_old(format!("this is {}", version_name(version))));
        }
        Ok(self)
    }

    /// As `enter`, for a thread of this crate's own.
    pub fn enter_in_background(&self, device: &Device) -> Result<()> {
        (self.enter)(device).and_then(|()| (self.ignore_captures)(device))
    }

    /// Turns NCCL's result code into an error. Work that is still in progress counts as success.
    pub fn status(&self, call: &str, code: ncclResult_t) -> Result<()> {
        if code == ncclSuccess || code == ncclInProgress {
            return Ok(());
        }
        let Functions { ncclGetErrorString: kind, ncclGetLastError: detail, .. } = self.functions;
        // SAFETY: both return static strings, and the second ignores its argument.
        let texts =
            unsafe { [kind(code), detail(std::ptr::null_mut())].map(|t| CStr::from_ptr(t)) };
        let [kind, detail] = texts.map(CStr::to_string_lossy);
        Err(Error::Communication(format!("{call}: {kind}. {detail}").trim_end().into()))
    }

    /// Whether `comm` has finished its last call. If it is non-blocking, it takes no other till then.
    ///
    /// # Safety
    /// `comm` is live, and no other thread uses it.
    pub unsafe fn is_ready(&self, call: &str, comm: ncclComm_t) -> Result<bool> {
        let mut state = ncclSuccess;
        // SAFETY: the caller vouches for `comm`, and the other pointer is to a local.
        self.status(call, unsafe { (self.functions.ncclCommGetAsyncError)(comm, &mut state) })?;
        self.status(call, state)?;
        Ok(state == ncclSuccess)
    }
}

/// `NCCL_CONFIG_INITIALIZER`, made non-blocking and held to `blocks` multiprocessors.
pub(super) fn config(blocks: usize, ranks: usize) -> ncclConfig_t {
    const UNDEFINED: c_int = c_int::MIN;
    let channels = blocks.min(MOST_CONNECTIONS / ranks.next_power_of_two()).max(1);
    ncclConfig_t {
        size: size_of::<ncclConfig_t>(),
        magic: 0xcafe_beef,
        version: NCCL_VERSION_CODE,
        blocking: 0,
        // A cluster needs neighbouring multiprocessors, which attention does not leave free.
        cgaClusterSize: 1,
        minCTAs: UNDEFINED,
        maxCTAs: blocks as c_int,
        netName: std::ptr::null(),
        splitShare: UNDEFINED,
        trafficClass: UNDEFINED,
        commName: std::ptr::null(),
        collnetEnable: UNDEFINED,
        CTAPolicy: UNDEFINED,
        shrinkShare: UNDEFINED,
        nvlsCTAs: UNDEFINED,
        // A thread block runs one channel, and a ring sends to one peer. By default NCCL gives a
        // peer only one or two channels once the job spans machines. NCCL reads this field from
        // 2.28 on.
        nChannelsPerNetPeer: channels as c_int,
        nvlinkCentricSched: UNDEFINED,
    }
}

fn too_old(evidence: String) -> Error {
    Error::Unavailable(format!("NCCL {} or later: {evidence}", version_name(OLDEST_VERSION)))
}

fn version_name(code: c_int) -> String {
    format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)
}

fn enter(device: &Device) -> Result<()> {
    if !matches!(device.runtime.place(), Place::Cuda { .. }) {
        return Err(Error::Unsupported(format!("NCCL needs a GPU, not {}", device.name())));
    }
    device.runtime.make_current()
}

fn ignore_captures(device: &Device) -> Result<()> {
    device.runtime.ignore_captures()
}

fn probe(device: &Device, stream: Stream) -> Result<Probe> {
    let marker = Marker::record(&device.runtime, stream)?;
    Ok(Arc::new(move || marker.is_passed()))
}
