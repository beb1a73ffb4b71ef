//! A stand-in for libnccl that moves host memory between threads, and holds its caller to NCCL's
//! rules. Breaking one ends the test process, as a panic cannot cross the function table.
//!
//! Like NCCL, it matches messages by order alone, ignores wrong sizes, has no deadline, and leaves
//! garbage after an abort. Each thread stands for one stream.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use super::bindings::*;
use super::library::{Functions, Library, Probe};
use crate::device::runtime::Stream;
use crate::{Communicator, Device, Exchange, Nccl, Result};

pub(super) static LIBRARY: Library =
    Library { functions: FUNCTIONS, enter, ignore_captures, probe };

pub(super) const FUNCTIONS: Functions = Functions {
    ncclGetVersion: get_version,
    ncclGetUniqueId: get_unique_id,
    ncclGetErrorString: get_error_string,
    ncclGetLastError: get_last_error,
    ncclCommInitRankConfig: init_rank,
    ncclCommGetAsyncError: get_async_error,
    ncclCommCount: count,
    ncclCommUserRank: user_rank,
    ncclCommFinalize: finalize,
    ncclCommDestroy: destroy,
    ncclCommAbort: abort,
    ncclGroupStart: group_start,
    ncclGroupEnd: group_end,
    ncclSend: send,
    ncclRecv: receive,
    ncclBroadcast: broadcast,
};

/// The ranks of each communicator, indexed by the number in its id.
static CLIQUES: Mutex<Vec<Clique>> = Mutex::new(Vec::new());

thread_local! {
    static HAS_DEVICE: Cell<bool> = const { Cell::new(false) };
    static IGNORES_CAPTURES: Cell<bool> = const { Cell::new(false) };
    /// The faults of the rank that this thread is.
    pub(super) static FAULTS: Arc<Faults> = Arc::default();
    static OPEN_GROUP: RefCell<Option<Vec<(ncclComm_t, Transfer)>>> = const { RefCell::new(None) };
    static LAST_KERNEL: RefCell<Arc<Kernel>> = RefCell::default();
    pub(super) static NEXT_ERROR: Cell<ncclResult_t> = const { Cell::new(ncclSuccess) };
    static LAST_COMM: Cell<ncclComm_t> = const { Cell::new(std::ptr::null_mut()) };
}

/// Ways in which the driver and NCCL hold up their callers.
#[derive(Default)]
pub(super) struct Faults {
    /// As while a kernel loads behind a transfer: queries of events wait until an abort.
    pub driver_is_locked: AtomicBool,
    /// An abort stops the transfers, but does not return.
    pub abort_is_stuck: AtomicBool,
    /// As within one machine: a destroy waits until all ranks have begun to close.
    pub destroy_awaits_peers: AtomicBool,
}

#[derive(Default)]
struct Clique {
    joined: BTreeSet<usize>,
    closing: BTreeSet<usize>,
    /// Unmatched sends and receives, by sender and receiver.
    channels: BTreeMap<(usize, usize), [Queue; 2]>,
}

type Queue = VecDeque<(Transfer, Arc<Kernel>)>;

#[derive(Clone, Copy)]
struct Transfer {
    is_receive: bool,
    peer: usize,
    address: usize,
    bytes: usize,
}

#[derive(Default)]
struct Kernel {
    is_queued_on_host: AtomicBool,
    unfinished: AtomicUsize,
    was_aborted: AtomicBool,
}

pub(super) struct Comm {
    clique: usize,
    rank: usize,
    ranks: usize,
    pub blocks: c_int,
    pub channels_per_peer: c_int,
    pub phase: Phase,
    last_kernel: Arc<Kernel>,
    /// Transfers that wait for NCCL's own thread, which enqueues them after `polls_left` polls.
    to_enqueue: Vec<Transfer>,
    polls_left: usize,
    faults: Arc<Faults>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Joining,
    Ready,
    Enqueuing,
    Finalizing,
    Finalized,
    Destroyed,
    Aborted,
}

impl Comm {
    /// The communicator that this thread made last. They are leaked, to catch late uses.
    pub fn latest() -> &'static Mutex<Self> {
        // SAFETY: `init_rank` leaked it.
        unsafe { LAST_COMM.get().cast::<Mutex<Self>>().as_ref().unwrap() }
    }

    /// How many ordered pairs of ranks have been connected by use.
    pub fn connections(&self) -> usize {
        CLIQUES.lock()[self.clique].channels.len()
    }

    fn launch(&mut self) {
        let (mut cliques, kernel) = (CLIQUES.lock(), &self.last_kernel);
        for transfer in self.to_enqueue.drain(..) {
            let Transfer { is_receive, peer, .. } = transfer;
            let pair = if is_receive { (peer, self.rank) } else { (self.rank, peer) };
            let queues = cliques[self.clique].channels.entry(pair).or_default();
            queues[usize::from(is_receive)].push_back((transfer, kernel.clone()));
            if queues.iter().all(|queue| !queue.is_empty()) {
                let [(from, sender), (to, receiver)] =
                    queues.each_mut().map(|queue| queue.pop_front().unwrap());
                let bytes = from.bytes.min(to.bytes);
                // SAFETY: both streams wait for this transfer.
                unsafe { std::ptr::copy(from.address as *const u8, to.address as *mut u8, bytes) };
                sender.unfinished.fetch_sub(1, SeqCst);
                receiver.unfinished.fetch_sub(1, SeqCst);
            }
        }
        kernel.is_queued_on_host.store(false, SeqCst);
    }
}

impl Kernel {
    fn is_over(&self) -> bool {
        self.unfinished.load(SeqCst) == 0 || self.was_aborted.load(SeqCst)
    }
}

/// The CPU has no streams, so this holds the thread back as a GPU holds the stream. It then goes on
/// regardless of an abort, as a GPU does.
pub(crate) struct OnStream(pub Nccl);

impl Communicator for OnStream {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn exchange(&self, exchange: Exchange<'_>) -> Result<()> {
        let enqueued = self.0.exchange(exchange);
        let kernel = LAST_KERNEL.take();
        assert!(kernel.is_over() || !kernel.is_queued_on_host.load(SeqCst), "it may enqueue late");
        wait_until(|| kernel.is_over());
        assert!(!kernel.was_aborted.load(SeqCst) || self.0.check().is_err(), "unreported garbage");
        enqueued
    }

    fn check(&self) -> Result<()> {
        self.0.check()
    }

    fn abort(&self, cause: &crate::Error) {
        self.0.abort(cause);
    }
}

pub(super) fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn ignore_captures(_device: &Device) -> Result<()> {
    IGNORES_CAPTURES.set(true);
    Ok(())
}

fn enter(_device: &Device) -> Result<()> {
    HAS_DEVICE.set(true);
    Ok(())
}

fn probe(_device: &Device, _stream: Stream) -> Result<Probe> {
    let kernel = LAST_KERNEL.with_borrow(Arc::clone);
    assert!(!kernel.is_queued_on_host.load(SeqCst), "an event was recorded ahead of its transfer");
    let (caller, faults) = (std::thread::current().id(), FAULTS.with(Arc::clone));
    Ok(Arc::new(move || {
        let is_harmless = IGNORES_CAPTURES.get() || std::thread::current().id() == caller;
        assert!(is_harmless, "this query would spoil a graph that the caller captures");
        wait_until(|| !faults.driver_is_locked.load(SeqCst));
        assert!(HAS_DEVICE.get(), "an event was queried on a thread with no device");
        Ok(kernel.is_over())
    }))
}

/// Runs a call that is allowed in `phases`, or in all live ones if there are none.
fn with<T>(comm: ncclComm_t, phases: &[Phase], call: impl FnOnce(&mut Comm) -> T) -> T {
    // SAFETY: `init_rank` leaked it.
    let comm = unsafe { comm.cast::<Mutex<Comm>>().as_ref() }.expect("a null communicator");
    let mut comm = comm.try_lock().expect("two calls on one communicator overlap");
    std::thread::yield_now();
    let phase = comm.phase;
    assert!(!matches!(phase, Phase::Destroyed | Phase::Aborted), "a call after {phase:?}");
    assert!(phases.is_empty() || phases.contains(&phase), "a call while {phase:?}");
    call(&mut comm)
}

fn answer<T>(place: *mut T, value: T) -> ncclResult_t {
    // SAFETY: callers of NCCL pass valid places.
    unsafe { place.write(value) };
    ncclSuccess
}

extern "C" fn get_version(version: *mut c_int) -> ncclResult_t {
    answer(version, NCCL_VERSION_CODE as c_int)
}

extern "C" fn get_unique_id(id: *mut ncclUniqueId) -> ncclResult_t {
    let mut cliques = CLIQUES.lock();
    cliques.push(Clique::default());
    answer(id, ncclUniqueId { internal: bytemuck::cast([cliques.len() as u64; 16]) })
}

extern "C" fn get_error_string(_code: ncclResult_t) -> *const c_char {
    c"remote process exited or there was a network error".as_ptr()
}

extern "C" fn get_last_error(_comm: ncclComm_t) -> *const c_char {
    c"Connection closed by remote peer".as_ptr()
}

extern "C" fn init_rank(
    place: *mut ncclComm_t,
    ranks: c_int,
    id: ncclUniqueId,
    rank: c_int,
    config: *mut ncclConfig_t,
) -> ncclResult_t {
    // SAFETY: callers of NCCL pass a valid config.
    let config = unsafe { *config };
    assert!(HAS_DEVICE.get(), "no device is current");
    assert_eq!((config.size, config.magic), (size_of::<ncclConfig_t>(), 0xcafe_beef));
    assert_eq!(config.blocking, 0, "a blocking communicator cannot be aborted");
    assert_eq!(config.cgaClusterSize, 1);
    let clique = bytemuck::cast::<_, [u64; 16]>(id.internal)[15] as usize - 1;
    let (rank, ranks) = (rank as usize, ranks as usize);
    assert!(CLIQUES.lock()[clique].joined.insert(rank), "an id served two communicators");
    let comm = Comm {
        clique,
        rank,
        ranks,
        blocks: config.maxCTAs,
        channels_per_peer: config.nChannelsPerNetPeer,
        phase: Phase::Joining,
        last_kernel: Arc::default(),
        to_enqueue: Vec::new(),
        polls_left: 0,
        faults: FAULTS.with(Arc::clone),
    };
    LAST_COMM.set(Box::into_raw(Box::new(Mutex::new(comm))).cast());
    answer(place, LAST_COMM.get());
    ncclInProgress
}

extern "C" fn get_async_error(comm: ncclComm_t, state: *mut ncclResult_t) -> ncclResult_t {
    with(comm, &[], |comm| {
        comm.phase = match comm.phase {
            Phase::Joining if CLIQUES.lock()[comm.clique].joined.len() == comm.ranks => {
                Phase::Ready
            }
            Phase::Enqueuing if comm.polls_left == 0 => {
                comm.launch();
                Phase::Ready
            }
            Phase::Finalizing if comm.polls_left == 0 => Phase::Finalized,
            phase => phase,
        };
        comm.polls_left = comm.polls_left.saturating_sub(1);
        let is_busy = !matches!(comm.phase, Phase::Ready | Phase::Finalized);
        answer(state, if is_busy { ncclInProgress } else { NEXT_ERROR.replace(ncclSuccess) })
    })
}

extern "C" fn count(comm: ncclComm_t, ranks: *mut c_int) -> ncclResult_t {
    with(comm, &[Phase::Ready], |comm| answer(ranks, comm.ranks as c_int))
}

extern "C" fn user_rank(comm: ncclComm_t, rank: *mut c_int) -> ncclResult_t {
    with(comm, &[Phase::Ready], |comm| answer(rank, comm.rank as c_int))
}

extern "C" fn finalize(comm: ncclComm_t) -> ncclResult_t {
    with(comm, &[Phase::Ready], |comm| {
        assert!(comm.last_kernel.is_over(), "finalising could wait for ever, unwatched");
        CLIQUES.lock()[comm.clique].closing.insert(comm.rank);
        (comm.phase, comm.polls_left) = (Phase::Finalizing, 2);
        ncclInProgress
    })
}

extern "C" fn destroy(comm: ncclComm_t) -> ncclResult_t {
    let (clique, ranks, faults) = with(comm, &[Phase::Finalized], |comm| {
        comm.phase = Phase::Destroyed;
        (comm.clique, comm.ranks, comm.faults.clone())
    });
    let all_close = || CLIQUES.lock()[clique].closing.len() == ranks;
    wait_until(|| !faults.destroy_awaits_peers.load(SeqCst) || all_close());
    ncclSuccess
}

extern "C" fn abort(comm: ncclComm_t) -> ncclResult_t {
    assert!(
        !HAS_DEVICE.get() || with(comm, &[], |comm| comm.phase == Phase::Finalizing),
        "the thread that aborts has called the driver, which could have held it up"
    );
    let faults = with(comm, &[], |comm| {
        comm.phase = Phase::Aborted;
        let mut cliques = CLIQUES.lock();
        cliques[comm.clique].closing.insert(comm.rank);
        for queue in cliques[comm.clique].channels.values_mut().flatten() {
            queue.retain(|(transfer, kernel)| {
                let is_own = Arc::ptr_eq(kernel, &comm.last_kernel);
                if is_own && transfer.is_receive {
                    // SAFETY: the stream still waits for this transfer.
                    unsafe { (transfer.address as *mut u8).write_bytes(0x42, transfer.bytes) };
                }
                !is_own
            });
        }
        comm.last_kernel.was_aborted.store(!comm.last_kernel.is_over(), SeqCst);
        comm.faults.clone()
    });
    faults.driver_is_locked.store(false, SeqCst);
    wait_until(|| !faults.abort_is_stuck.load(SeqCst));
    ncclSuccess
}

extern "C" fn group_start() -> ncclResult_t {
    assert!(OPEN_GROUP.replace(Some(Vec::new())).is_none(), "a group was left open");
    ncclSuccess
}

extern "C" fn group_end() -> ncclResult_t {
    let group = OPEN_GROUP.take().expect("no group is open");
    enqueue(group[0].0, group.iter().map(|(_, transfer)| *transfer).collect())
}

fn enqueue(comm: ncclComm_t, transfers: Vec<Transfer>) -> ncclResult_t {
    with(comm, &[Phase::Ready], |comm| {
        let (is_queued_on_host, unfinished) = (true.into(), transfers.len().into());
        comm.last_kernel = Arc::new(Kernel { is_queued_on_host, unfinished, ..Kernel::default() });
        LAST_KERNEL.set(comm.last_kernel.clone());
        (comm.phase, comm.to_enqueue, comm.polls_left) = (Phase::Enqueuing, transfers, 2);
        ncclInProgress
    })
}

fn add_to_group(comm: ncclComm_t, datatype: ncclDataType_t, transfer: Transfer) -> ncclResult_t {
    with(comm, &[Phase::Ready], |comm| assert!(transfer.peer < comm.ranks));
    assert!(datatype == ncclUint8 && transfer.bytes > 0, "an empty or typed message");
    OPEN_GROUP.with_borrow_mut(|group| {
        group
            .as_mut()
            .expect("transfers outside a group wait for each other")
            .push((comm, transfer))
    });
    ncclInProgress
}

/// Defines `ncclSend` or `ncclRecv`, which differ only in their direction.
macro_rules! point_to_point {
    ($name:ident, $pointer:ty, is_receive: $is_receive:literal) => {
        extern "C" fn $name(
            address: $pointer,
            bytes: usize,
            datatype: ncclDataType_t,
            peer: c_int,
            comm: ncclComm_t,
            _stream: cudaStream_t,
        ) -> ncclResult_t {
            let (peer, address) = (peer as usize, address as usize);
            add_to_group(comm, datatype, Transfer { is_receive: $is_receive, peer, address, bytes })
        }
    };
}

point_to_point!(send, *const c_void, is_receive: false);
point_to_point!(receive, *mut c_void, is_receive: true);

extern "C" fn broadcast(
    from: *const c_void,
    to: *mut c_void,
    bytes: usize,
    _datatype: ncclDataType_t,
    root: c_int,
    comm: ncclComm_t,
    _stream: cudaStream_t,
) -> ncclResult_t {
    let (rank, ranks, root) = with(comm, &[], |comm| (comm.rank, comm.ranks, root as usize));
    let is_receive = rank != root;
    let peers = (0..ranks).filter(|&peer| (peer == root) == is_receive);
    let address = if is_receive { to as usize } else { from as usize };
    enqueue(comm, peers.map(|peer| Transfer { is_receive, peer, address, bytes }).collect())
}
