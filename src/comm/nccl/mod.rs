//! Ranks as processes, over NCCL.

#[allow(dead_code, non_camel_case_types, non_snake_case, non_upper_case_globals)]
mod bindings;
mod job;
mod launch;
mod library;
mod link;
mod rendezvous;
mod staging;
#[cfg(test)]
pub(super) mod substitute;
#[cfg(test)]
pub(super) mod tests;
mod watchdog;
mod wire;

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use bindings::ncclUniqueId;
use job::Membership;
pub use launch::Launch;
use library::Library;
use link::Link;
use parking_lot::Mutex;
use rendezvous::Wires;
use watchdog::Watchdog;

use super::{Communicator, Exchange, failure};
use crate::{Device, Error, Result};

/// One rank of a group of processes with a GPU each. Loads `libnccl.so.2`, version 2.27 or
/// later, when first used.
///
/// Every constructor is collective, and returns once all pairs of ranks are connected. Clones are
/// the same rank. Dropping the last one waits for its transfers and tells the others; a process
/// that ends without doing so counts as killed.
///
/// If a rank fails or a transfer misses the deadline, transfers are aborted and every call fails
/// from then on.
///
/// ```no_run
/// use ringattn::{Device, Launch, Nccl, NcclOptions};
///
/// let launch = Launch::from_env()?;
/// let device = Device::cuda(launch.local_rank())?;
/// let world = Nccl::from_launch(&device, &launch, NcclOptions::default())?;
///
/// let degree = 4;
/// let sequence_parallel = world.split(launch.rank() / degree)?;
/// let data_parallel = world.split(launch.rank() % degree)?;
/// # Ok::<(), ringattn::Error>(())
/// ```
#[derive(Clone)]
pub struct Nccl(Arc<Member>);

/// Fields drop in this order: the last membership waits until the job's links have closed.
struct Member {
    link: Arc<Link>,
    _watchdog: Watchdog,
    membership: Arc<Membership>,
    /// Held during a call. Messages match by their order alone, and two threads would have no
    /// order.
    in_use: Mutex<()>,
}

/// The settings of a [`Nccl`] communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NcclOptions {
    deadline: Duration,
    multiprocessors: usize,
}

/// Names one communicator. One rank makes it, and passes its bytes to the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NcclId([u8; Self::BYTES]);

impl Nccl {
    /// Meets the other processes of `launch` over TCP, at rank 0.
    ///
    /// The connections stay open, so a rank that aborts, panics or is killed is named to all the
    /// others at once. With the other constructors, they learn of it from NCCL or the deadline.
    pub fn from_launch(device: &Device, launch: &Launch, options: NcclOptions) -> Result<Self> {
        options.check(device)?;
        let (id, wires) = rendezvous::meet(launch, options.deadline)?;
        Self::world(device, id, launch.rank, launch.ranks, wires, options)
    }

    /// Joins the `ranks` processes that hold `id`. The one that made it must be among them.
    pub fn from_id(
        device: &Device,
        id: NcclId,
        rank: usize,
        ranks: usize,
        options: NcclOptions,
    ) -> Result<Self> {
        launch::check_rank("rank", rank, ranks)?;
        options.check(device)?;
        Self::world(device, id, rank, ranks, Wires::new(), options)
    }

    /// Makes a communicator with the same ranks as the `ncclComm_t` `comm`.
    ///
    /// `comm` carries one small broadcast, and is never used again or aborted. If it is blocking,
    /// the deadline does not cover enqueuing that.
    ///
    /// # Safety
    /// `comm` is live, is on `device`'s GPU, comes from the process's `libnccl.so.2`, and is used by
    /// no other thread during this call.
    pub unsafe fn from_raw(
        device: &Device,
        comm: *mut c_void,
        options: NcclOptions,
    ) -> Result<Self> {
        if comm.is_null() {
            return Err(Error::invalid("comm", "null", "a live ncclComm_t"));
        }
        options.check(device)?;
        let (library, comm) = (Library::get()?, comm.cast());
        let (mut rank, mut ranks) = (0, 0);
        // SAFETY: the caller vouches for `comm`, and the other pointers are to locals.
        unsafe {
            library.status("ncclCommCount", (library.functions.ncclCommCount)(comm, &mut ranks))?;
            library.status(
                "ncclCommUserRank",
                (library.functions.ncclCommUserRank)(comm, &mut rank),
            )?;
        }
        let mut id = if rank == 0 { NcclId::new()? } else { NcclId::BLANK };
        // SAFETY: as above.
        unsafe { staging::broadcast(device, comm, &mut id.0, options.deadline)? };
        Self::from_id(device, id, rank as usize, ranks as usize, options)
    }

    /// A communicator of the ranks that pass the same `group`, in their present order. Collective.
    ///
    /// It shares this one's fate: a failure in either fails both, and names ranks as the first,
    /// unsplit communicator does.
    pub fn split(&self, group: usize) -> Result<Self> {
        let Member { membership, link, .. } = &*self.0;
        self.alone(|| {
            let group = (group as u64).to_le_bytes();
            let groups = staging::all_gather(link, group)?;
            let ranks = Vec::from_iter((0..groups.len()).filter(|&rank| groups[rank] == group));
            let rank = ranks.partition_point(|&rank| rank < link.rank);
            // Making an id starts a listener, so only each group's first rank makes one.
            let own = if rank == 0 { NcclId::new()? } else { NcclId::BLANK };
            let id = NcclId(staging::all_gather(link, own.0)?[ranks[0]]);
            let members = ranks.iter().map(|&rank| link.members[rank]).collect();
            Self::open(&link.device, link.options, membership.clone(), members, rank, id)
        })
    }

    fn world(
        device: &Device,
        id: NcclId,
        rank: usize,
        ranks: usize,
        wires: Wires,
        options: NcclOptions,
    ) -> Result<Self> {
        let membership = Arc::new(Membership::new(rank, wires, options.deadline)?);
        Self::open(device, options, membership, (0..ranks).collect(), rank, id)
    }

    fn open(
        device: &Device,
        options: NcclOptions,
        membership: Arc<Membership>,
        members: Vec<usize>,
        rank: usize,
        id: NcclId,
    ) -> Result<Self> {
        let link = Arc::new(Link::new(device, options, membership.0.clone(), members, rank, id)?);
        let _watchdog = Watchdog::start(&link).inspect_err(|cause| link.job.abort(cause))?;
        link.connect()?;
        // NCCL connects a pair when it is first used, which would stall a step for seconds.
        staging::all_gather(&link, [0]).inspect_err(|cause| link.job.abort(cause))?;
        Ok(Self(Arc::new(Member { _watchdog, membership, link, in_use: Mutex::new(()) })))
    }

    fn alone<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let guard = self.0.in_use.try_lock().ok_or_else(|| failure::two_threads(self.rank()));
        guard.and_then(|_guard| body()).inspect_err(|cause| self.abort(cause))
    }
}

impl Communicator for Nccl {
    fn rank(&self) -> usize {
        self.0.link.rank
    }

    fn size(&self) -> usize {
        self.0.link.members.len()
    }

    fn exchange(&self, exchange: Exchange<'_>) -> Result<()> {
        self.alone(|| {
            failure::check_messages(&exchange, self)?;
            self.0.link.exchange(&exchange)
        })
    }

    fn check(&self) -> Result<()> {
        self.0.link.check()
    }

    fn abort(&self, cause: &Error) {
        self.0.link.job.abort(cause);
    }

    fn multiprocessors(&self) -> usize {
        self.0.link.options.multiprocessors
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let link = &self.0.link;
            link.job.blame(link.members[link.rank], &failure::PANICKED);
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        _ = self.link.drain();
        self.link.job.leave(self.link.id);
    }
}

impl std::fmt::Debug for Nccl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Nccl").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}

impl NcclOptions {
    /// How long the rendezvous, or any one transfer, may take. The default is ten minutes.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// How many multiprocessors transfers may use, and attention leaves to them. The default is 8.
    ///
    /// A power of two up to 32, and the same on all ranks.
    pub fn multiprocessors(self, multiprocessors: usize) -> Self {
        Self { multiprocessors, ..self }
    }

    /// Makes every check that needs no other rank, so that it fails before the rendezvous.
    fn check(&self, device: &Device) -> Result<()> {
        failure::check_deadline(self.deadline)?;
        // NCCL would round any other count up.
        let count = self.multiprocessors;
        if !count.is_power_of_two() || count > 32 {
            return Err(Error::invalid("multiprocessors", count, "a power of two up to 32"));
        }
        (Library::get()?.enter)(device)
    }
}

impl Default for NcclOptions {
    fn default() -> Self {
        Self { deadline: failure::DEFAULT_DEADLINE, multiprocessors: 8 }
    }
}

impl NcclId {
    /// The size of an id.
    pub const BYTES: usize = bindings::NCCL_UNIQUE_ID_BYTES as usize;
    const BLANK: Self = Self([0; Self::BYTES]);

    /// A fresh id, good for one communicator. This process listens for the ranks that use it.
    pub fn new() -> Result<Self> {
        let (library, mut id) = (Library::get()?, Self::BLANK.raw());
        // SAFETY: the pointer is to a local.
        let code = unsafe { (library.functions.ncclGetUniqueId)(&mut id) };
        library.status("ncclGetUniqueId", code)?;
        Ok(Self(bytemuck::cast(id.internal)))
    }

    /// The id whose bytes these are.
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        Self(bytes)
    }

    /// The bytes to pass to the other ranks.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        self.0
    }

    fn raw(self) -> ncclUniqueId {
        ncclUniqueId { internal: bytemuck::cast(self.0) }
    }
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(body);
    thread.map(drop).map_err(|error| Error::Unavailable(format!("a thread for {name}: {error}")))
}
