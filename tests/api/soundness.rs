//! Safe calls that would break memory safety if they were let through.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ringattn::*;
use ringattn_support::problem::Operands;
use ringattn_support::ranks::{both_passes, download, widened};

use crate::fixture::{devices, refused, tensor};

const SHAPE: [usize; 3] = [4, 2, 16];

fn config() -> Config {
    Config::new(4, 2, 16).causal()
}

fn zigzag(ranks: usize) -> Sharding {
    Sharding::zigzag(&Documents::from_lengths(&[50, 22]).unwrap(), ranks).unwrap()
}

#[test]
fn handles_can_be_shared_between_threads() {
    fn shareable<T: Clone + Send + Sync + 'static>() {}
    shareable::<(Attention, Plan, Group, Device, Sharding, Documents, Batch, Config, Threads, Error)>(
    );
    for open in devices() {
        let attention = Attention::new(open(), Solo).unwrap();
        let step = |rows: usize| {
            let plan =
                attention.plan(&Documents::from_lengths(&[rows]).unwrap(), &config()).unwrap();
            Operands::random(attention.group().device(), rows, SHAPE)
                .run(&attention.clone(), &plan)
                .unwrap()
        };
        // Each size is new to the handle, so its workspace grows under the other threads' feet.
        let together = std::thread::scope(|scope| {
            let threads = [1, 2, 3]
                .map(|thread| scope.spawn(move || [20, 45, 70].map(|rows| step(rows + thread))));
            threads.map(|thread| thread.join().unwrap())
        });
        assert_eq!(together, [1, 2, 3].map(|thread| [20, 45, 70].map(|rows| step(rows + thread))));
    }
}

/// While a call waits for its CPU work, rayon may start another of these tasks on the same thread.
#[test]
fn one_handle_serves_the_tasks_of_a_thread_pool() {
    use rayon::prelude::*;
    let attention = Attention::new(Device::cpu(), Solo).unwrap();
    let plan = attention.plan(&Documents::from_lengths(&[300]).unwrap(), &config()).unwrap();
    let operands = Operands::random(&Device::cpu(), 300, SHAPE);
    let expected = operands.run(&attention, &plan).unwrap();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(6).build().unwrap();
    let is_right = |_| operands.run(&attention, &plan).unwrap() == expected;
    assert!(pool.install(|| (0..200).into_par_iter().with_max_len(1).all(is_right)));
}

/// Makes a call on its own group from inside each exchange.
struct Meddler(std::sync::OnceLock<Group>);

impl Communicator for Meddler {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        2
    }

    fn exchange(&self, _: Exchange<'_>) -> Result<()> {
        self.0.wait().sum_scalars(&mut [0.0])
    }
}

#[test]
fn calls_among_several_ranks_may_not_overlap() {
    let meddler = std::sync::Arc::new(Meddler(Default::default()));
    let group = meddler.0.get_or_init(|| Group::new(Device::cpu(), meddler.clone()).unwrap());
    refused(group.sum_scalars(&mut [0.0]), &["two calls at once"]);
}

#[test]
fn everything_may_be_dropped_right_after_enqueue() {
    for (open, ranks) in devices().into_iter().flat_map(|open| [(open, 1), (open, 3)]) {
        Threads::run(ranks, |threads| {
            let (device, sharding) = (open(), zigzag(ranks));
            let start = || {
                let attention = Attention::new(device.clone(), threads.clone())?;
                let plan = attention
                    .plan(&sharding, &config().strategy(Strategy::Ring).heads_k_stride(1))?;
                Ok::<_, Error>((
                    Operands::random(&device, sharding.rows_per_rank(), SHAPE),
                    attention,
                    plan,
                ))
            };
            let (operands, attention, plan) = start()?;
            let expected = operands.run(&attention, &plan)?;
            let (saved, gradients) = start().and_then(|(operands, attention, plan)| {
                both_passes(&attention, &plan, &operands)
            })?;
            let _reuse_the_memory = Operands::random(&device, sharding.rows_per_rank(), [2, 4, 16]);
            assert_eq!(download(&saved, gradients.as_ref(), widened)?, expected);
            Ok::<_, Error>(())
        })
        .unwrap();
    }
}

#[test]
fn a_plan_works_with_its_own_handle_and_shapes_only() {
    let handles = Vec::from_iter(
        devices()
            .into_iter()
            .chain([Device::cpu as _])
            .map(|open| Attention::new(open(), Solo).unwrap()),
    );
    let plan = handles[0].plan(&zigzag(1), &config()).unwrap();
    for other in &handles[1..] {
        refused(
            Operands::random(other.group().device(), 72, SHAPE).run(other, &plan),
            &["the plan", "another handle"],
        );
    }
    for (rows, shape) in [(71, SHAPE), (72, [2, 2, 16]), (72, [4, 1, 16]), (72, [4, 2, 8])] {
        refused(
            Operands::random(&Device::cpu(), rows, shape).run(&handles[0], &plan),
            &["has shape"],
        );
    }
    refused(handles[0].plan(&zigzag(2), &config()), &["ranks in the sharding is 2"]);
}

#[test]
fn a_plan_is_refused_by_another_rank() {
    let ranks = Threads::run(2, |threads| {
        let attention = Attention::new(Device::cpu(), threads)?;
        Ok::<_, Error>((attention.plan(&zigzag(2), &config())?, attention))
    });
    let ranks = ranks.unwrap();
    refused(
        Operands::random(&Device::cpu(), 36, SHAPE).run(&ranks[1].1, &ranks[0].0),
        &["the plan", "rank 0 of 2"],
    );
}

#[cfg(feature = "emulator")]
#[test]
fn memory_of_another_device_or_stream_is_refused() {
    let open = || Device::emulated(Family::Sm90).unwrap();
    for (device, other) in [(open(), open()), (open(), Device::cpu()), (Device::cpu(), open())] {
        let attention = Attention::new(device.clone(), Solo).unwrap();
        let plan = attention.plan(&zigzag(1), &config()).unwrap();
        let mut operands = Operands::random(&device, 72, SHAPE);
        operands.v = tensor(&other, 3, [72, 2, 16]);
        refused(operands.run(&attention, &plan), &["v has its memory on"]);
        refused(attention.group().gather(&zigzag(1), &operands.v), &["its memory on"]);
        refused(attention.group().sum(operands.v.view_mut()), &["its memory on"]);
    }
}

#[test]
fn views_stay_inside_their_memory() {
    let data = [0f32; 24];
    View::from_slice(&data, [2, 3, 4]).unwrap();
    View::from_slice(&data, Layout::strided([2, 2, 4], 16, 4)).unwrap();
    refused(View::from_slice(&data[1..], [2, 3, 4]), &["23 elements", "24"]);
    refused(View::from_slice(&data, Layout::strided([2, 2, 4], 17, 4)), &["25"]);
    refused(View::from_slice(&data, Layout::from([2, 3, 4]).at_offset(1)), &["25"]);
    for layout in [
        Layout::strided([3, 1, 1], 1 << 63, 1),
        Layout::strided([usize::MAX; 3], 0, 0),
        Layout::from([1 << 32, 1 << 32, 1, 1]),
        Layout::from([1]).at_offset(usize::MAX),
    ] {
        refused(View::from_slice(&data, layout), &["address space"]);
    }
    let view = View::from_slice(&data, [2, 3, 4]).unwrap();
    refused(view.heads(2..4), &["2..4"]);
    refused(view.rows(std::ops::Range { start: 2, end: 1 }), &["2..1"]);
    refused(Tensor::from_slice(&Device::cpu(), &data, [5, 5]), &["24 elements"]);
    refused(tensor(&Device::cpu(), 0, [2, 3, 4]).view_as([25]), &["24 elements"]);
}

#[test]
fn outputs_cannot_overlap_themselves() {
    let mut data = [0f32; 64];
    for (row_stride, head_stride) in [(0, 4), (12, 0), (12, 3), (11, 4), (4, 7), (4, 4)] {
        refused(
            ViewMut::from_slice(&mut data, Layout::strided([2, 3, 4], row_stride, head_stride)),
            &["overlap"],
        );
    }
    for (row_stride, head_stride) in [(12, 4), (4, 8), (20, 5)] {
        ViewMut::from_slice(&mut data, Layout::strided([2, 3, 4], row_stride, head_stride))
            .unwrap();
    }
    refused(ViewMut::from_slice(&mut data, [2, 3, 4]).unwrap().split_heads(4), &["0..4"]);
}

/// Claims to be `rank` of the next of `sizes`, whatever `inner` really is.
struct Liar<C> {
    inner: C,
    rank: usize,
    sizes: [usize; 2],
    asked: AtomicUsize,
}

fn liar<C>(inner: C, rank: usize, sizes: [usize; 2]) -> Liar<C> {
    Liar { inner, rank, sizes, asked: 0.into() }
}

impl<C: Communicator> Communicator for Liar<C> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.sizes[self.asked.fetch_add(1, Relaxed).min(1)]
    }

    fn exchange(&self, exchange: Exchange<'_>) -> Result<()> {
        self.inner.exchange(exchange)
    }
}

#[test]
fn a_communicator_that_misreports_its_size_gets_errors() {
    let join = |communicator| Attention::new(Device::cpu(), communicator);
    refused(join(liar(Solo, 0, [0, 0])), &["rank is 0"]);
    refused(join(liar(Solo, 2, [2, 2])), &["rank is 2"]);
    refused(join(liar(Solo, 0, [usize::MAX; 2])), &["ranks is past the limit"]);
    refused(
        join(liar(Solo, 0, [2, 2])).unwrap().plan(&zigzag(2), &config()),
        &["no one to exchange with"],
    );
    refused(join(liar(Solo, 0, [1, 2])).unwrap().plan(&zigzag(2), &config()), &["must be 1"]);
    let overstated = Threads::run(2, |threads| {
        let rank = threads.rank();
        Attention::new(Device::cpu(), liar(threads, rank, [3, 3]))?.plan(&zigzag(3), &config())
    });
    refused(overstated, &["peer is 2"]);
}

/// Two ranks, of which the other one is whatever `answer` makes of a message's size.
struct Fake(fn(usize) -> Option<Vec<u8>>);

impl Communicator for Fake {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        2
    }

    fn exchange(&self, mut exchange: Exchange<'_>) -> Result<()> {
        let mut messages = exchange.receives.iter_mut();
        messages.try_for_each(|message| {
            self.0(message.bytes()).map_or(Ok(()), |data| message.write(&data))
        })
    }
}

#[test]
fn a_communicator_that_drops_or_pads_messages_gets_errors() {
    let plan = |answer| Attention::new(Device::cpu(), Fake(answer))?.plan(&zigzag(2), &config());
    assert!(matches!(plan(|_| None), Err(Error::Disagreement { rank: 1, .. })));
    refused(plan(|bytes| Some(vec![0; bytes + 1])), &["sent 41 bytes where 40"]);
}
