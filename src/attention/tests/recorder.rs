//! A device and communicator that compute nothing, and log each operation with a vector clock.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::device::kernels::*;
use crate::device::raw::Raw;
use crate::device::runtime::{Event, Place, Runtime, Stream};
use crate::*;

pub const SPARE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Launch { spare: usize },
    Exchange,
    Small,
    Allocate,
    HostWait,
}

/// For each of the two streams, how many of its operations are known to come before.
type Clock = [usize; 2];

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub kind: Kind,
    stream: usize,
    clock: Clock,
}

impl Operation {
    pub fn is_beside(&self, other: &Self) -> bool {
        let precedes = |a: &Self, b: &Self| b.clock[a.stream] >= a.clock[a.stream];
        !precedes(self, other) && !precedes(other, self)
    }
}

#[derive(Default)]
pub struct Log {
    clocks: [Clock; 2],
    events: Vec<Clock>,
    operations: Vec<Operation>,
    /// Allocations larger than this fail.
    pub memory: Option<usize>,
    /// How many more exchanges succeed.
    pub exchanges: Option<usize>,
}

#[derive(Clone)]
pub struct Recorder {
    host: Arc<dyn Runtime>,
    pub log: Arc<Mutex<Log>>,
    ranks: usize,
}

impl Recorder {
    pub fn new(ranks: usize) -> Self {
        Self { host: Device::cpu().runtime, log: Arc::default(), ranks }
    }

    fn note(&self, kind: Kind, Stream(stream): Stream) -> Result<()> {
        let mut log = self.log.lock();
        log.clocks[stream][stream] += 1;
        let clock = log.clocks[stream];
        log.operations.push(Operation { kind, stream, clock });
        Ok(())
    }

    pub fn take(&self) -> Vec<Operation> {
        std::mem::take(&mut self.log.lock().operations)
    }

    pub fn streams_are_joined(&self) -> bool {
        let [compute, transfer] = self.log.lock().clocks;
        compute[1] == transfer[1]
    }
}

impl Runtime for Recorder {
    fn name(&self) -> String {
        "recorder".into()
    }
    fn place(&self) -> Place {
        self.host.place()
    }
    fn stream(&self) -> Stream {
        self.host.stream()
    }
    fn allocate(&self, bytes: usize) -> Result<u64> {
        if self.log.lock().memory.is_some_and(|memory| bytes > memory) {
            return Err(Error::OutOfMemory { bytes });
        }
        self.note(Kind::Allocate, Stream(0))?;
        self.host.allocate(bytes)
    }
    unsafe fn free(&self, address: u64, bytes: usize) {
        // SAFETY: passed on unchanged.
        unsafe { self.host.free(address, bytes) }
    }
    unsafe fn write(&self, stream: Stream, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: passed on unchanged.
        unsafe { self.host.write(stream, to, from) }
    }
    unsafe fn read(&self, stream: Stream, to: &mut [u8], from: u64) -> Result<()> {
        self.note(Kind::HostWait, stream)?;
        // SAFETY: passed on unchanged.
        unsafe { self.host.read(stream, to, from) }
    }
    unsafe fn copy(&self, stream: Stream, _: u64, _: u64, _: usize) -> Result<()> {
        self.note(Kind::Small, stream)
    }
    fn create_stream(&self) -> Result<Stream> {
        Ok(Stream(1))
    }
    unsafe fn destroy_stream(&self, _: Stream) {}
    fn record(&self, Stream(stream): Stream) -> Result<Event> {
        let log = &mut *self.log.lock();
        log.events.push(log.clocks[stream]);
        Ok(Event(log.events.len() - 1))
    }
    fn wait(&self, Stream(stream): Stream, Event(event): Event) -> Result<()> {
        let log = &mut *self.log.lock();
        log.clocks[stream] = [0, 1].map(|of| log.clocks[stream][of].max(log.events[event][of]));
        Ok(())
    }
    fn is_passed(&self, _: Event) -> Result<bool> {
        Ok(true)
    }

    unsafe fn destroy_event(&self, _: Event) {}
    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.note(Kind::HostWait, stream)
    }
}

impl Kernels for Recorder {
    fn prepare(&self, _: Problem) -> Result<Box<dyn Prepared>> {
        Ok(Box::new(self.clone()))
    }
    unsafe fn copy_rows(&self, stream: Stream, copies: &[RowCopy]) -> Result<()> {
        copies.iter().try_for_each(|_| self.note(Kind::Small, stream))
    }
    unsafe fn fill(&self, stream: Stream, _: Selection, _: usize, _: f32) -> Result<()> {
        self.note(Kind::Small, stream)
    }
    unsafe fn deltas(&self, stream: Stream, _: DeltaSource, _: Raw, _: Raw) -> Result<()> {
        self.note(Kind::Small, stream)
    }
    unsafe fn sink_gradient(&self, stream: Stream, _: u64, _: Raw, _: Raw, _: u64) -> Result<()> {
        self.note(Kind::Small, stream)
    }
    unsafe fn column_maxima(&self, stream: Stream, _: Raw, _: u64) -> Result<()> {
        self.note(Kind::Small, stream)
    }
    unsafe fn merge(&self, stream: Stream, _: [Partial; 2], _: Partial) -> Result<()> {
        self.note(Kind::Small, stream)
    }
}

impl Prepared for Recorder {
    fn scratch_bytes(&self, _: Pass) -> usize {
        1024
    }
    unsafe fn forward(&self, stream: Stream, launch: &Forward) -> Result<()> {
        self.note(Kind::Launch { spare: launch.operands.spare_multiprocessors }, stream)
    }
    unsafe fn backward(&self, stream: Stream, launch: &Backward) -> Result<()> {
        self.note(Kind::Launch { spare: launch.operands.spare_multiprocessors }, stream)
    }
}

impl Communicator for Recorder {
    fn rank(&self) -> usize {
        self.ranks / 2
    }
    fn size(&self) -> usize {
        self.ranks
    }
    fn multiprocessors(&self) -> usize {
        SPARE
    }
    fn exchange(&self, mut exchange: Exchange<'_>) -> Result<()> {
        if exchange.tag == 0 {
            let hashes = exchange.sends[0].read()?;
            return exchange.receives.iter_mut().try_for_each(|message| message.write(&hashes));
        }
        self.note(Kind::Exchange, Stream(1))?;
        if let Some(left) = &mut self.log.lock().exchanges {
            *left = left.checked_sub(1).ok_or(Error::Communication("the link broke".into()))?;
        }
        Ok(())
    }
}
