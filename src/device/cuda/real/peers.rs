//! Copies between two GPUs, which the driver takes through the host unless they have peer access.

use std::collections::BTreeMap;

use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::sys::{self, CUmemoryPool, CUresult, CUstream};
use cudarc::driver::{DriverError, result};
use parking_lot::Mutex;

use super::context::Context;
use super::failed;
use super::pool::{Pool, location_of};
use crate::{Error, Result};

const TRIAL_BYTES: usize = 1 << 20;
const PATTERN: u8 = 0xA5;

/// How connecting each pair of GPUs went, by their ordinals in order.
static PAIRS: Mutex<BTreeMap<[usize; 2], Result<()>>> = Mutex::new(BTreeMap::new());

type Pair = [&'static Context; 2];

/// Gives two GPUs access to each other, the first time. May leave either context current.
pub(super) fn connect(mut pair: Pair) -> Result<()> {
    pair.sort_by_key(|context| context.cuda.ordinal());
    let ordinals = pair.map(|context| context.cuda.ordinal());
    let mut pairs = PAIRS.lock();
    let outcome = pairs.entry(ordinals).or_insert_with(|| match obstacle(pair)? {
        None => enable(pair),
        Some(cause) => {
            tracing::warn!("copies between GPUs {ordinals:?} go through the host: {cause}");
            Ok(())
        }
    });
    outcome.clone()
}

/// Why the GPUs should do without peer access, if they should.
fn obstacle(pair @ [first, second]: Pair) -> Result<Option<&'static str>> {
    if !(can_access(first, second)? && can_access(second, first)?) {
        return Ok(Some("they cannot access each other"));
    }
    // Driver 590 is reported to copy nothing into a pool once a peer may access it. A trial with
    // two new pools detects that, before any pool in use is spoilt.
    first.bind()?;
    let pools = [Pool::new(&first.cuda)?, Pool::new(&second.cuda)?];
    let works = share(pair, pools.each_ref().map(Pool::handle))?;
    Ok((!works).then_some("with peer access, the driver loses them"))
}

/// Enables peer access to this crate's tensors, cudarc's slices, and memory that is from no pool.
fn enable(pair @ [first, second]: Pair) -> Result<()> {
    for [own, peer] in [pair, [second, first]] {
        own.bind()?;
        // SAFETY: both contexts are live.
        match unsafe { sys::cuCtxEnablePeerAccess(peer.cuda.cu_ctx(), 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => {}
            code => code.result().map_err(failed("cuCtxEnablePeerAccess"))?,
        }
    }
    let current_pool = |context: &Context| {
        // SAFETY: the device is the driver's own handle.
        unsafe { result::device::get_mem_pool(context.cuda.cu_device()) }
            .map_err(failed("cuDeviceGetMemPool"))
    };
    let own_pools = pair.map(|context| context.pool.handle());
    for pools in [own_pools, [current_pool(first)?, current_pool(second)?]] {
        if !share(pair, pools)? {
            let message = "the data did not arrive: update the driver, or use NCCL".into();
            return Err(Error::Driver { call: "a first copy between two GPUs", message });
        }
    }
    Ok(())
}

fn can_access(own: &Context, peer: &Context) -> Result<bool> {
    let mut answer = 0;
    // SAFETY: the pointer is to a local.
    unsafe { sys::cuDeviceCanAccessPeer(&mut answer, own.cuda.cu_device(), peer.cuda.cu_device()) }
        .result()
        .map_err(failed("cuDeviceCanAccessPeer"))?;
    Ok(answer != 0)
}

/// Opens each GPU's pool to the other, and says whether a copy then arrives in each direction.
fn share(pair: Pair, pools: [CUmemoryPool; 2]) -> Result<bool> {
    for (pool, peer) in pools.into_iter().zip(pair.into_iter().rev()) {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: location_of(&peer.cuda), flags };
        // SAFETY: the pool is live, and there is one description.
        unsafe { sys::cuMemPoolSetAccess(pool, &access, 1) }
            .result()
            .map_err(failed("cuMemPoolSetAccess"))?;
    }
    let arrives = |from: usize, to: usize| {
        let source = TrialBuffer::new(pair[from], pools[from], PATTERN)?;
        let copied = TrialBuffer::new(pair[to], pools[to], !PATTERN)?.copy_of(&source)?;
        Ok(copied.iter().all(|&byte| byte == PATTERN))
    };
    Ok(arrives(0, 1)? && arrives(1, 0)?)
}

/// Memory for a trial copy, with a stream of its own, so that it waits for no other work.
struct TrialBuffer {
    context: &'static Context,
    stream: CUstream,
    address: u64,
}

impl TrialBuffer {
    fn new(context: &'static Context, pool: CUmemoryPool, byte: u8) -> Result<Self> {
        context.bind()?;
        let fill = || -> Result<Self, DriverError> {
            let stream = result::stream::create(StreamKind::NonBlocking)?;
            let mut buffer = Self { context, stream, address: 0 };
            // SAFETY: the pool is live, and the memory is fresh.
            unsafe {
                buffer.address = result::mem_pool::alloc_async(pool, TRIAL_BYTES, stream)?;
                result::memset_d8_async(buffer.address, byte, TRIAL_BYTES, stream)?;
                result::stream::synchronize(stream)?;
            }
            Ok(buffer)
        };
        fill().map_err(failed("preparing a first copy between two GPUs"))
    }

    /// What this holds after a copy from `source`.
    fn copy_of(&self, source: &Self) -> Result<Vec<u8>> {
        self.context.bind()?;
        let [own, peer] = [self, source].map(|buffer| buffer.context.cuda.cu_ctx());
        let (stream, address, mut bytes) = (self.stream, self.address, vec![0; TRIAL_BYTES]);
        // SAFETY: all three ranges are `TRIAL_BYTES` long, and outlive the wait.
        unsafe {
            result::memcpy_peer_async(own, address, peer, source.address, TRIAL_BYTES, stream)
                .and_then(|()| result::memcpy_dtoh_async(&mut bytes, address, stream))
                .and(result::stream::synchronize(stream))
        }
        .map_err(failed("a first copy between two GPUs"))?;
        Ok(bytes)
    }
}

impl Drop for TrialBuffer {
    fn drop(&mut self) {
        _ = self.context.bind();
        // SAFETY: this owns the stream, and the memory if it has any.
        unsafe {
            if self.address != 0 {
                _ = result::free_async(self.address, self.stream);
            }
            _ = result::stream::destroy(self.stream);
        }
    }
}
