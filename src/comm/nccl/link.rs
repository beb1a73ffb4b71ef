//! One `ncclComm_t`, used by NCCL's rules for non-blocking mode.
//!
//! NCCL has no deadline, and a transfer with a dead rank spins on the GPU for ever. Only an abort
//! ends it, and leaves garbage behind. So the job is always failed first, and the abort comes second.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::bindings::{cudaStream_t, ncclComm_t, ncclUint8};
use super::job::Job;
use super::library::{self, Library, Probe};
use super::{NcclId, NcclOptions};
use crate::comm::{Exchange, Message, failure};
use crate::device::runtime::Place;
use crate::{Device, Error, Result};

pub(super) struct Link {
    pub library: &'static Library,
    pub device: Device,
    pub options: NcclOptions,
    pub job: Arc<Job>,
    /// The job's rank of each rank here.
    pub members: Vec<usize>,
    pub rank: usize,
    /// An abort may overlap no other call.
    handle: Mutex<Handle>,
    /// Exchanges that the GPU has not finished, oldest first.
    pending: Mutex<VecDeque<Pending>>,
}

/// Null unless the communicator is live.
struct Handle(ncclComm_t);

// SAFETY: NCCL lets any one thread at a time use a communicator.
unsafe impl Send for Handle {}

struct Pending {
    is_done: Probe,
    /// The job's ranks.
    peers: Vec<usize>,
    /// When it was enqueued, or the one before it ended.
    since: Instant,
}

impl Link {
    /// Returns once all `members` have called it with the same id.
    pub fn open(
        device: &Device,
        options: NcclOptions,
        job: Arc<Job>,
        members: Vec<usize>,
        rank: usize,
        id: NcclId,
    ) -> Result<Self> {
        const CALL: &str = "ncclCommInitRankConfig";
        let library = Library::get()?;
        let (handle, pending) = (Mutex::new(Handle(std::ptr::null_mut())), Mutex::default());
        let link =
            Self { library, device: device.clone(), options, job, members, rank, handle, pending };

        let mut others = link.members.clone();
        others.remove(rank);
        link.call(|handle| {
            let (size, rank) = (link.members.len() as c_int, rank as c_int);
            let mut config = library::config(options.multiprocessors);
            let init = library.functions.ncclCommInitRankConfig;
            // SAFETY: NCCL is done with both pointers when it returns.
            let code = unsafe { init(&mut handle.0, size, id.raw(), rank, &mut config) };
            library.status(CALL, code)?;
            link.settle(CALL, handle, &others)
        })?;
        Ok(link)
    }

    pub fn exchange(&self, exchange: &Exchange<'_>) -> Result<()> {
        // Both ends skip an empty message, so the rest still match.
        let has_bytes = |message: &&Message<'_>| message.bytes > 0;
        let sends = exchange.sends.iter().map(|outgoing| &outgoing.0).filter(has_bytes);
        let receives = exchange.receives.iter().map(|incoming| &incoming.0).filter(has_bytes);
        let messages = sends.clone().chain(receives.clone());
        let Some(first) = messages.clone().next() else { return self.check() };
        messages.clone().try_for_each(|message| self.check_device(message.device))?;
        let peers = Vec::from_iter(messages.map(|message| self.members[message.peer]));
        self.job.count(&peers)?;

        self.call(|handle| {
            let (library, functions) = (self.library, &self.library.functions);
            let arguments = |message: &Message<'_>| {
                let stream = message.stream.0 as cudaStream_t;
                (message.address as *mut c_void, message.bytes, message.peer as c_int, stream)
            };
            // SAFETY: the communicator is live and ready. Each message is memory of its GPU, valid
            // in stream order for what is enqueued before `call` returns, and nothing is after.
            unsafe {
                library.status("ncclGroupStart", (functions.ncclGroupStart)())?;
                let sent = sends.map(arguments).try_for_each(|(from, bytes, peer, stream)| {
                    let code = (functions.ncclSend)(from, bytes, ncclUint8, peer, handle.0, stream);
                    library.status("ncclSend", code)
                });
                let received = receives.map(arguments).try_for_each(|(to, bytes, peer, stream)| {
                    let code = (functions.ncclRecv)(to, bytes, ncclUint8, peer, handle.0, stream);
                    library.status("ncclRecv", code)
                });
                // Even after an error: an open group would swallow this thread's later calls.
                sent.and(received)
                    .and(library.status("ncclGroupEnd", (functions.ncclGroupEnd)()))?;
            }
            // Only then is the transfer in the stream.
            self.settle("ncclGroupEnd", handle, &peers)
        })?;
        let is_done = (self.library.probe)(first.device, first.stream)?;
        self.pending.lock().push_back(Pending { is_done, peers, since: Instant::now() });
        Ok(())
    }

    pub fn check(&self) -> Result<()> {
        self.job.check().and_then(|()| self.check_transport())
    }

    /// Whether all exchanges have finished. After an error, the communicator has been aborted.
    pub fn poll(&self) -> Result<bool> {
        let progress = self.job.check().and_then(|()| self.retire_finished());
        // The failure comes before the lock: it is what makes a call in progress let go.
        let progress = progress.inspect_err(|cause| self.job.abort(cause));
        self.check_transport().and(progress)
    }

    /// Waits for all exchanges to finish.
    pub fn drain(&self) -> Result<()> {
        let started = Instant::now();
        while !self.poll()? {
            pause(started);
        }
        Ok(())
    }

    fn check_transport(&self) -> Result<()> {
        // SAFETY: the communicator is locked, and live since the job has not failed.
        self.call(|handle| unsafe { self.library.is_ready("a transfer", handle.0) }.map(drop))
    }

    fn retire_finished(&self) -> Result<bool> {
        (self.library.enter)(&self.device)?;
        let mut pending = self.pending.lock();
        while let Some(oldest) = pending.front() {
            if !(oldest.is_done)()? {
                return self.check_deadline(oldest.since, &oldest.peers).map(|()| false);
            }
            pending.pop_front();
            if let Some(next) = pending.front_mut() {
                next.since = Instant::now();
            }
        }
        Ok(true)
    }

    /// Runs `body` with the communicator to itself. Any error fails the job and aborts.
    fn call(&self, body: impl FnOnce(&mut Handle) -> Result<()>) -> Result<()> {
        let mut handle = self.handle.lock();
        let outcome = (self.job.check())
            .and_then(|()| (self.library.enter)(&self.device))
            .and_then(|()| body(&mut handle))
            .map_err(|cause| self.job.report(cause));
        outcome.inspect_err(|_| self.abort(&mut handle))
    }

    /// Waits for the call that NCCL's own thread is making.
    fn settle(&self, call: &str, handle: &Handle, peers: &[usize]) -> Result<()> {
        let started = Instant::now();
        // SAFETY: callers hold the live communicator's lock.
        while !unsafe { self.library.is_ready(call, handle.0) }? {
            self.job.check()?;
            self.check_deadline(started, peers)?;
            pause(started);
        }
        Ok(())
    }

    fn abort(&self, handle: &mut Handle) {
        let comm = std::mem::replace(&mut handle.0, std::ptr::null_mut());
        if !comm.is_null() {
            _ = (self.library.enter)(&self.device);
            // SAFETY: the communicator is live and locked, and now forgotten.
            unsafe { (self.library.functions.ncclCommAbort)(comm) };
        }
    }

    fn check_deadline(&self, since: Instant, peers: &[usize]) -> Result<()> {
        if since.elapsed() > self.options.deadline {
            return Err(failure::timeout(peers.iter().copied(), self.options.deadline));
        }
        Ok(())
    }

    fn check_device(&self, device: &Device) -> Result<()> {
        let memory = |device: &Device| match device.runtime.place() {
            Place::Cuda { context, .. } => Ok(context),
            elsewhere => Err(elsewhere),
        };
        if memory(device) != memory(&self.device) {
            let expected = "the GPU that the communicator was made with";
            return Err(Error::invalid("the group's device", device.name(), expected));
        }
        Ok(())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let (library, mut handle) = (self.library, self.handle.lock());
        if handle.0.is_null() {
            return;
        }
        // An abort would drop what the network has yet to send, so a sound job flushes instead.
        let flushed = self.job.check().and_then(|()| {
            (library.enter)(&self.device)?;
            // SAFETY: the communicator is live, ready and locked.
            library.status("closing", unsafe { (library.functions.ncclCommFinalize)(handle.0) })?;
            self.settle("closing", &handle, &self.members)
        });
        if flushed.is_err() {
            return self.abort(&mut handle);
        }
        // SAFETY: the communicator is finalised, and not used again.
        unsafe { (library.functions.ncclCommDestroy)(handle.0) };
    }
}

/// An enqueue takes microseconds, and is worth a spin. A connection takes seconds.
pub(super) fn pause(waiting_since: Instant) {
    const SPIN: Duration = Duration::from_millis(1);
    if waiting_since.elapsed() < SPIN {
        std::thread::yield_now();
    } else {
        std::thread::sleep(SPIN / 4);
    }
}
