//! The order of stream operations, recorded by a device that computes nothing.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::device::kernels::*;
use crate::device::raw::Raw;
use crate::device::runtime::{Event, Place, Runtime, Stream};
use crate::*;

const SPARE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Launch { spare: usize },
    Exchange,
    Small,
    Allocate,
    HostWait,
}

/// For each of the two streams, how many of its operations are known to come before.
type Clock = [usize; 2];

#[derive(Clone, Copy, Debug)]
struct Operation {
    kind: Kind,
    stream: usize,
    clock: Clock,
}

impl Operation {
    fn is_beside(&self, other: &Self) -> bool {
        let precedes = |a: &Self, b: &Self| b.clock[a.stream] >= a.clock[a.stream];
        !precedes(self, other) && !precedes(other, self)
    }
}

#[derive(Default)]
struct Log {
    clocks: [Clock; 2],
    events: Vec<Clock>,
    operations: Vec<Operation>,
    /// Allocations larger than this fail.
    memory: Option<usize>,
    /// How many more exchanges succeed.
    exchanges: Option<usize>,
}

#[derive(Clone)]
struct Recorder {
    host: Arc<dyn Runtime>,
    log: Arc<Mutex<Log>>,
    ranks: usize,
}

impl Recorder {
    fn note(&self, kind: Kind, Stream(stream): Stream) -> Result<()> {
        let mut log = self.log.lock();
        log.clocks[stream][stream] += 1;
        let clock = log.clocks[stream];
        log.operations.push(Operation { kind, stream, clock });
        Ok(())
    }

    fn take(&self) -> Vec<Operation> {
        std::mem::take(&mut self.log.lock().operations)
    }

    fn streams_are_joined(&self) -> bool {
        let [compute, transfer] = self.log.lock().clocks;
        compute[1] == transfer[1]
    }
}

impl Runtime for Recorder {
    fn name(&self) -> String {
        "recorder".into()
    }
    fn place(&self) -> Place {
        Place::Host
    }
    fn stream(&self) -> Stream {
        Stream(0)
    }
    fn is_capturing(&self) -> Result<bool> {
        Ok(false)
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
    unsafe fn destroy_event(&self, _: Event) {}
    fn synchronize(&self, stream: Stream) -> Result<()> {
        self.note(Kind::HostWait, stream)
    }
}

impl Kernels for Recorder {
    fn check_dims(&self, _: usize, _: usize) -> Result<()> {
        Ok(())
    }
    fn check_operand(&self, _: &'static str, _: &Raw) -> Result<()> {
        Ok(())
    }
    fn check_remainder(&self, _: &Raw) -> Result<()> {
        Ok(())
    }
    fn prepare(&self, _: Problem) -> Result<Box<dyn Prepared>> {
        Ok(Box::new(self.clone()))
    }
    unsafe fn copy_rows(&self, stream: Stream, _: &RowCopy) -> Result<()> {
        self.note(Kind::Small, stream)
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

struct Bench {
    recorder: Recorder,
    attention: Attention,
    plan: Plan,
    tensors: [Tensor; 8],
}

impl Bench {
    fn new(ranks: usize, strategy: Strategy) -> Self {
        let recorder = Recorder { host: Device::cpu().runtime, log: Arc::default(), ranks };
        let device =
            Device { runtime: Arc::new(recorder.clone()), kernels: Arc::new(recorder.clone()) };
        let attention = Attention::new(device.clone(), recorder.clone()).unwrap();
        let sharding =
            Sharding::zigzag(&Documents::from_lengths(&[64 * ranks]).unwrap(), ranks).unwrap();
        let config = Config::new(16, 16, 8).causal().strategy(strategy).heads_k_stride(1);
        let plan = attention.plan(&sharding, &config).unwrap();
        let shape = |index| if index == 0 { [16, 64, 1] } else { [64, 16, 8] };
        let tensors =
            std::array::from_fn(|index| Tensor::zeros(&device, DType::F32, shape(index)).unwrap());
        recorder.take();
        Self { recorder, attention, plan, tensors }
    }

    fn run(&mut self, pass: Pass) -> Result<Vec<Operation>> {
        let [lse, out, q, k, v, d_q, d_k, d_v] = &mut self.tensors;
        let inputs = Inputs::new(q, k, v);
        if pass == Pass::Forward {
            self.attention.forward_into(
                &self.plan,
                &inputs,
                Saved::without_remainder(out.view_mut(), lse.view_mut()),
            )?;
        } else {
            let gradients =
                Gradients { q: d_q.view_mut(), k: d_k.view_mut(), v: d_v.view_mut(), sinks: None };
            self.attention.backward_into(
                &self.plan,
                &inputs,
                &Saved::without_remainder(&*out, lse),
                &*out,
                gradients,
            )?;
        }
        Ok(self.recorder.take())
    }
}

const HYBRID: Strategy = Strategy::Hybrid { ranks_per_node: 2 };

#[test]
fn transfers_run_beside_kernels() {
    // Only the first round's fetch and the last one's return have nothing to hide behind.
    let exposed_by_pass = [
        (Strategy::Ring, [0, 1]),
        (Strategy::AllGather, [1, 2]),
        (Strategy::Ulysses, [2, 2]),
        (HYBRID, [2, 3]),
    ];
    for (strategy, exposed) in exposed_by_pass {
        let mut bench = Bench::new(4, strategy);
        for (pass, exposed) in [Pass::Forward, Pass::Backward].into_iter().zip(exposed) {
            let operations = bench.run(pass).unwrap();
            let exchanges =
                operations.iter().enumerate().filter(|(_, each)| each.kind == Kind::Exchange);
            let hidden = exchanges.clone().filter(|&(index, exchange)| {
                let mut later = operations[index..].iter();
                later.any(|each| {
                    each.kind == Kind::Launch { spare: SPARE } && each.is_beside(exchange)
                })
            });
            let (exchanges, hidden) = (exchanges.count(), hidden.count());
            assert!(hidden >= 6, "{strategy} {pass:?}");
            assert_eq!(exchanges - hidden, exposed, "{strategy} {pass:?}");
            assert!(bench.recorder.streams_are_joined());
        }
    }
}

#[test]
fn warm_calls_neither_allocate_nor_wait() {
    for (ranks, strategy) in
        [(1, Strategy::Ring), (4, Strategy::Ring), (4, Strategy::AllGather), (4, HYBRID)]
    {
        let mut bench = Bench::new(ranks, strategy);
        let mut step =
            || [Pass::Forward, Pass::Backward].map(|pass| bench.run(pass).unwrap()).concat();
        let (cold, warm) = (step(), step());
        assert!(cold.iter().any(|each| each.kind == Kind::Allocate));
        assert!(warm.iter().all(|each| !matches!(each.kind, Kind::Allocate | Kind::HostWait)));
    }
}

#[test]
fn one_rank_makes_one_launch_for_each_pass() {
    let mut bench = Bench::new(1, Strategy::Ring);
    for pass in [Pass::Forward, Pass::Backward] {
        let kinds = bench.run(pass).unwrap().into_iter().map(|each| each.kind);
        assert_eq!(
            Vec::from_iter(kinds.filter(|&kind| kind != Kind::Allocate)),
            [Kind::Launch { spare: 0 }]
        );
    }
}

#[test]
fn a_call_that_fails_midway_still_joins_its_streams() {
    let mut bench = Bench::new(4, Strategy::Ring);
    bench.recorder.log.lock().exchanges = Some(5);
    let failure = bench.run(Pass::Backward).unwrap_err();
    assert!(matches!(failure, Error::Communication(_)));
    assert!(bench.recorder.streams_are_joined());
    bench.recorder.take();
    assert_eq!(bench.run(Pass::Forward).unwrap_err(), failure);
    assert!(bench.recorder.take().is_empty());
}

#[test]
fn running_out_of_memory_launches_nothing_and_leaves_the_handle_usable() {
    let mut bench = Bench::new(1, Strategy::Ring);
    bench.run(Pass::Forward).unwrap();
    bench.recorder.log.lock().memory = Some(1024);
    assert!(matches!(bench.run(Pass::Backward), Err(Error::OutOfMemory { .. })));
    assert!(bench.recorder.take().is_empty());
    bench.run(Pass::Forward).unwrap();
    bench.recorder.log.lock().memory = None;
    bench.run(Pass::Backward).unwrap();
}
