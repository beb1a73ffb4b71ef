//! One `ncclComm_t`, used by NCCL's rules for non-blocking mode.
//!
//! NCCL has no deadline, and a transfer with a dead rank spins on the GPU for ever. Only an abort
//! ends it, and leaves garbage behind. So the job is always failed first, and the abort comes second.
//! An abort or a destroy can itself wait for other ranks without end, so only the watchdog calls one.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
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
    pub id: NcclId,
    /// The job's rank of each rank here.
    pub members: Vec<usize>,
    pub rank: usize,
    /// The lock keeps an abort from overlapping any other call, as NCCL requires.
    handle: Mutex<Handle>,
    /// Exchanges that the GPU has not finished, oldest first.
    pending: Mutex<VecDeque<Pending>>,
    is_closed: AtomicBool,
}

/// Null unless the communicator is live.
struct Handle(ncclComm_t);

// SAFETY: NCCL lets any one thread at a time use a communicator.
unsafe impl Send for Handle {}

struct Pending {
    is_done: Probe,
    /// The other ends of its messages, by their ranks in the job.
    peers: Vec<usize>,
    /// When it was enqueued, or the one before it ended.
    since: Instant,
}

impl Link {
    pub fn new(
        device: &Device,
        options: NcclOptions,
        job: Arc<Job>,
        members: Vec<usize>,
        rank: usize,
        id: NcclId,
    ) -> Result<Self> {
        job.join(id, &members);
        Ok(Self {
            library: Library::get()?,
            device: device.clone(),
            options,
            job,
            id,
            members,
            rank,
            handle: Mutex::new(Handle(std::ptr::null_mut())),
            pending: Mutex::default(),
            is_closed: AtomicBool::new(false),
        })
    }

    /// Returns once all members have called it.
    pub fn connect(&self) -> Result<()> {
        const CALL: &str = "ncclCommInitRankConfig";
        let (library, mut others) = (self.library, self.members.clone());
        others.remove(self.rank);
        self.call(|handle| {
            let (size, rank) = (self.members.len() as c_int, self.rank as c_int);
            let mut config = library::config(self.options.multiprocessors, self.members.len());
            let init = library.functions.ncclCommInitRankConfig;
            // SAFETY: NCCL is done with both pointers when it returns.
            let code = unsafe { init(&mut handle.0, size, self.id.raw(), rank, &mut config) };
            library.status(CALL, code)?;
            self.settle(CALL, handle, &others)
        })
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
        self.job.count(self.id, &peers)?;

        let enqueued = self.call(|handle| {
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
                // The group is closed even after an error: an open one would swallow this thread's
                // later calls.
                sent.and(received)
                    .and(library.status("ncclGroupEnd", (functions.ncclGroupEnd)()))?;
            }
            // The transfer is in the stream only once NCCL's thread has finished the call.
            self.settle("ncclGroupEnd", handle, &peers)
        });
        // After a failure, wait for the abort. Until then NCCL's thread could still enqueue the
        // transfer, into memory that the caller has reused.
        enqueued.inspect_err(|_| self.job.await_closing(|| self.is_closed.load(SeqCst)))?;
        let is_done = (self.library.probe)(first.device, first.stream)?;
        self.pending.lock().push_back(Pending { is_done, peers, since: Instant::now() });
        Ok(())
    }

    pub fn check(&self) -> Result<()> {
        self.job.check()?;
        self.run(&mut self.handle.lock(), |handle| self.check_transport(handle))
    }

    /// Waits for all exchanges to finish.
    pub fn drain(&self) -> Result<()> {
        let started = Instant::now();
        while !self.pending.lock().is_empty() {
            self.job.check()?;
            pause(started);
        }
        self.check()
    }

    /// Fails the job if an exchange is late or broken. Waits for neither the driver nor a caller.
    pub fn watch(&self) -> Result<()> {
        self.job.check()?;
        let pending = self.pending.lock();
        let in_time = pending.front().map(|first| self.check_deadline(first.since, &first.peers));
        drop(pending);
        in_time.transpose().inspect_err(|cause| self.job.abort(cause))?;
        match self.handle.try_lock().filter(|handle| !handle.0.is_null()) {
            Some(mut handle) => self.run(&mut handle, |handle| self.check_transport(handle)),
            None => Ok(()),
        }
    }

    /// Forgets the exchanges that have finished. Only one thread may call this, and the device must
    /// be current on it.
    pub fn retire_finished(&self) -> Result<()> {
        // The driver is called, to query an event and to destroy it, outside the lock.
        let oldest = || self.pending.lock().front().map(|oldest| oldest.is_done.clone());
        while let Some(is_done) = oldest()
            && is_done()?
        {
            let mut pending = self.pending.lock();
            pending.pop_front();
            if let Some(next) = pending.front_mut() {
                next.since = Instant::now();
            }
        }
        Ok(())
    }

    /// Ends the communicator, once the job has failed or the link has no more users.
    pub fn close(&self) {
        // A failed job makes a call in progress let go of the lock.
        let handle = std::mem::replace(&mut *self.handle.lock(), Handle(std::ptr::null_mut()));
        if !handle.0.is_null() {
            let functions = &self.library.functions;
            // An abort would drop what the network has yet to send, so a sound job flushes instead.
            let flushed = self.job.check().and_then(|()| self.finalize(&handle));
            let end =
                if flushed.is_ok() { functions.ncclCommDestroy } else { functions.ncclCommAbort };
            // SAFETY: the communicator is live, and nobody else has it. Both calls find its GPU.
            unsafe { end(handle.0) };
        }
        self.is_closed.store(true, SeqCst);
    }

    fn finalize(&self, handle: &Handle) -> Result<()> {
        let library = self.library;
        library.enter_in_background(&self.device)?;
        // SAFETY: the communicator is live and ready, and nobody else has it.
        library.status("closing", unsafe { (library.functions.ncclCommFinalize)(handle.0) })?;
        self.settle("closing", handle, &self.members)
    }

    fn check_transport(&self, handle: &Handle) -> Result<()> {
        // SAFETY: the communicator is locked, and live since the job has not failed.
        unsafe { self.library.is_ready("a transfer", handle.0) }.map(drop)
    }

    /// Runs `body` on the GPU, with the communicator to itself. Any error fails the job.
    fn call(&self, body: impl FnOnce(&mut Handle) -> Result<()>) -> Result<()> {
        (self.library.enter)(&self.device).map_err(|cause| self.job.report(cause))?;
        self.run(&mut self.handle.lock(), body)
    }

    fn run(&self, handle: &mut Handle, body: impl FnOnce(&mut Handle) -> Result<()>) -> Result<()> {
        self.job.check().and_then(|()| body(handle)).map_err(|cause| self.job.report(cause))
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

/// Pauses between two polls. It spins at first, since an enqueue takes microseconds, and then
/// sleeps, since connecting takes seconds.
pub(super) fn pause(waiting_since: Instant) {
    const SPIN: Duration = Duration::from_millis(1);
    if waiting_since.elapsed() < SPIN {
        std::thread::yield_now();
    } else {
        std::thread::sleep(SPIN / 4);
    }
}
