//! The caller's stream for compute, and a side stream for transfers.

use std::sync::atomic::Ordering::Relaxed;

use super::{Group, Workspace, fingerprint};
use crate::Result;
use crate::device::runtime::{Marker, Stream};

/// The two streams of one call. However the call ends, the caller's stream then waits for the other,
/// so that the call's tensors and workspace may be reused or freed in its order.
pub(crate) struct Streams<'a> {
    pub(super) group: &'a Group,
    pub compute: Stream,
    pub transfer: Stream,
    pub(super) tag: u64,
}

impl<'a> Streams<'a> {
    /// Starts with the transfer stream behind all work so far. If the call `exchanges` nothing with
    /// other ranks, both streams are the caller's stream.
    pub fn open(
        group: &'a Group,
        _workspace: &'a Workspace<'_>,
        exchanges: bool,
        tag: u64,
    ) -> Result<Self> {
        let history = &group.0.history;
        history.store(fingerprint((history.load(Relaxed), tag)), Relaxed);
        let compute = group.device().runtime.stream();
        let transfer = group.0.side_stream.filter(|_| exchanges).unwrap_or(compute);
        let streams = Self { group, compute, transfer, tag };
        streams.await_launches()?;
        Ok(streams)
    }

    /// Makes the compute stream wait for the transfers so far.
    pub fn await_transfers(&self) -> Result<()> {
        self.order(self.transfer, self.compute)
    }

    /// Makes the transfer stream wait for the launches so far.
    pub fn await_launches(&self) -> Result<()> {
        self.order(self.compute, self.transfer)
    }

    pub fn close(mut self) -> Result<()> {
        self.await_transfers()?;
        self.transfer = self.compute;
        Ok(())
    }

    /// How many multiprocessors a kernel must leave free for transfers to run beside it.
    pub fn multiprocessors(&self) -> usize {
        self.group.0.communicator.multiprocessors()
    }

    fn order(&self, first: Stream, then: Stream) -> Result<()> {
        if first == then {
            return Ok(());
        }
        let runtime = &self.group.device().runtime;
        runtime.wait(then, Marker::record(runtime, first)?.event())
    }
}

impl Drop for Streams<'_> {
    fn drop(&mut self) {
        // Only a failing call skips `close`, and so has a transfer stream to wait for here. If even
        // this fails, the device is lost and runs nothing more.
        let _ = self.await_transfers();
    }
}
