//! A device and a communicator together: collectives, and the state that calls share.
//!
//! The collectives use plain sends and receives, so they work over every communicator.

mod all_to_all;
mod fingerprint;
mod shards;
mod small_gathers;
pub(crate) mod streams;
mod sums;
pub(crate) mod transfer;
mod workspace;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub(crate) use fingerprint::fingerprint;
use parking_lot::Mutex;
pub(crate) use workspace::Workspace;

use crate::comm::failure;
use crate::device::runtime::{Buffer, Stream};
use crate::first_failure::FirstFailure;
use crate::limits::{self, MAX_RANKS};
use crate::{Communicator, DType, Device, Error, Layout, Result, Tensor};

/// One rank's handle on a group of ranks. Clones are cheap and share it.
///
/// A single rank's calls may overlap. Several ranks must each make the same calls in the same order,
/// one at a time. Among them a call that fails for any reason tells the others, who would otherwise
/// wait for it, and all later calls fail too.
#[derive(Clone)]
pub struct Group(Arc<Shared>);

struct Shared {
    device: Device,
    communicator: Arc<dyn Communicator>,
    /// The rank and size are read once, so that a faulty communicator cannot change them later.
    rank: usize,
    size: usize,
    /// The stream that carries all transfers. A single rank has none.
    side_stream: Option<Stream>,
    /// The workspace, while no call has it.
    spare: Mutex<Option<Buffer>>,
    /// Held during a call among several ranks, so that an overlapping call is noticed.
    call_lock: Mutex<()>,
    /// A hash of the tags of all calls so far.
    history: AtomicU64,
    failure: FirstFailure,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(stream) = self.side_stream {
            // SAFETY: the group made the stream, and this is its last handle.
            unsafe { self.device.runtime.destroy_stream(stream) }
        }
    }
}

impl Group {
    /// Joins a device to a communicator.
    pub fn new(device: Device, communicator: impl Communicator) -> Result<Self> {
        let (rank, size) = (communicator.rank(), communicator.size());
        limits::check("ranks", size, MAX_RANKS)?;
        if rank >= size {
            return Err(Error::invalid(
                "the communicator's rank",
                rank,
                format!("below its size, {size}"),
            ));
        }
        let side_stream = (size > 1).then(|| device.runtime.create_stream()).transpose()?;
        Ok(Self(Arc::new(Shared {
            device,
            communicator: Arc::new(communicator),
            rank,
            size,
            side_stream,
            spare: Mutex::default(),
            call_lock: Mutex::default(),
            history: AtomicU64::new(0),
            failure: FirstFailure::default(),
        })))
    }

    /// This rank's index.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// The device that this rank runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Waits for the work enqueued so far, and fails if any rank did.
    ///
    /// On a GPU, calls return before their transfers run. Call this before you act on results that
    /// are in your own buffers, such as by saving a checkpoint.
    pub fn synchronize(&self) -> Result<()> {
        self.guard(|| self.device().synchronize())
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Runs `body` unless the group has failed, and fails the group if `body` does.
    pub(crate) fn guard<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.size() == 1 {
            return body();
        }
        self.0.failure.check()?;
        let _on_panic = FailOnPanic(self);
        let check = || self.0.communicator.check();
        let result = check().and_then(|()| body()).and_then(|value| check().map(|()| value));
        result.inspect_err(|cause| self.fail(cause))
    }

    fn fail(&self, cause: &Error) {
        if self.0.failure.record(cause) {
            self.0.communicator.abort(cause);
        }
    }

    /// A tensor for a result that may depend on other ranks.
    pub(crate) fn result(&self, dtype: DType, shape: impl Into<Layout>) -> Result<Tensor> {
        let tensor = Tensor::unwritten(self.device(), dtype, shape)?;
        Ok(if self.size() > 1 { tensor.fed_by(&self.0.communicator) } else { tensor })
    }
}

struct FailOnPanic<'a>(&'a Group);

impl Drop for FailOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.fail(&failure::of_rank(self.0.rank(), &failure::PANICKED));
        }
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {} of {} on {:?}", self.rank(), self.size(), self.device())
    }
}
