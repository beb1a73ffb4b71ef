//! Streams must punish a missing wait, and keep unrelated devices apart.

use super::Bench;
use crate::Error;
use crate::device::runtime::{Buffer, Marker, Stream};

impl Bench {
    fn order(&self, first: Stream, then: Stream) {
        self.runtime.wait(then, Marker::record(&self.runtime, first).unwrap().event()).unwrap();
    }

    fn copy(&self, stream: Stream, to: &Buffer, from: &Buffer) {
        // SAFETY: the emulator checks the ranges, and runs one stream at a time.
        unsafe { self.runtime.copy(stream, to.address(), from.address(), to.bytes()) }.unwrap();
    }

    /// Three one-word buffers that hold 1, 2 and 3, the caller's stream, and a side stream.
    fn two_streams(&self) -> ([Buffer; 3], Stream, Stream) {
        let buffers = [1u32, 2, 3].map(|value| self.upload(&[value]));
        let (main, side) = (self.runtime.stream(), self.runtime.create_stream().unwrap());
        self.order(main, side);
        (buffers, main, side)
    }
}

#[test]
fn a_consumer_that_does_not_wait_runs_first() {
    for (waits, expected) in [(true, 1u32), (false, 2)] {
        let bench = Bench::new(0);
        let ([source, shared, result], main, side) = bench.two_streams();
        bench.copy(side, &shared, &source);
        if waits {
            bench.order(side, main);
        }
        bench.copy(main, &result, &shared);
        assert_eq!(bench.download::<u32>(&result).unwrap(), [expected]);
    }
}

#[test]
fn a_producer_that_does_not_wait_sometimes_overtakes_a_reader() {
    let read = |seed, waits| {
        let bench = Bench::new(seed);
        let ([source, shared, result], main, side) = bench.two_streams();
        bench.copy(main, &result, &shared);
        if waits {
            bench.order(main, side);
        }
        bench.copy(side, &shared, &source);
        bench.order(side, main);
        bench.download::<u32>(&result).unwrap()[0]
    };
    assert!((0..16).all(|seed| read(seed, true) == 2));
    assert!((0..16).any(|seed| read(seed, false) == 1));
}

#[test]
fn memory_is_born_as_nan_in_stream_order() {
    let bench = Bench::new(0);
    let ([source, ..], _, side) = bench.two_streams();
    let fresh = Buffer::new(&bench.runtime, 4).unwrap();
    assert!(bench.download::<f32>(&fresh).unwrap()[0].is_nan());
    let unborn = Buffer::new(&bench.runtime, 4).unwrap();
    bench.copy(side, &unborn, &source);
    let report = bench.runtime.synchronize(side).unwrap_err().to_string();
    assert!(report.contains("no live allocation"), "{report}");
}

#[test]
fn an_absurd_allocation_is_refused_and_harmless() {
    let bench = Bench::new(0);
    for bytes in [1 << 40, usize::MAX] {
        assert_eq!(bench.runtime.allocate(bytes), Err(Error::OutOfMemory { bytes }));
    }
    assert_eq!(bench.download::<u32>(&bench.upload(&[7u32])).unwrap(), [7]);
}

#[test]
fn devices_on_different_threads_pass_a_value_round() {
    let benches = [0, 1, 2].map(Bench::new);
    let buffers = [0, 1, 2].map(|rank| benches[rank].upload(&[rank as u32 + 10]));
    // Long enough to overflow the backlog.
    for step in 0..3000 {
        let (from, to) = (step % 3, (step + 1) % 3);
        let [source, sink] = [from, to].map(|rank| &benches[rank].runtime);
        sink.wait(sink.stream(), Marker::record(source, source.stream()).unwrap().event()).unwrap();
        benches[to].copy(sink.stream(), &buffers[to], &buffers[from]);
    }
    std::thread::scope(|scope| {
        for (bench, buffer) in benches.iter().zip(&buffers) {
            scope.spawn(move || assert_eq!(bench.download::<u32>(buffer).unwrap(), [10]));
        }
    });
}

#[test]
fn a_fault_sticks_and_reaches_only_those_who_wait_for_it() {
    let [faulty, waiter, bystander] = [0, 1, 2].map(Bench::new);
    let fault = faulty.run("through_addresses", [1, 128, 1024], &[0; 4], &[]).unwrap_err();
    let marker = Marker::record(&faulty.runtime, faulty.runtime.stream()).unwrap();
    waiter.runtime.wait(waiter.runtime.stream(), marker.event()).unwrap();
    let outcomes = [faulty, waiter, bystander].map(|b| b.runtime.synchronize(b.runtime.stream()));
    assert_eq!(outcomes, [Err(fault.clone()), Err(fault), Ok(())]);
}
