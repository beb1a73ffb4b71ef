//! The order of stream operations, as a [`Recorder`] sees it.

mod recorder;

use std::sync::Arc;

use recorder::{Kind, Operation, Recorder, SPARE};

use crate::device::kernels::Pass;
use crate::*;

struct Bench {
    recorder: Recorder,
    attention: Attention,
    plan: Plan,
    tensors: [Tensor; 8],
}

impl Bench {
    fn new(ranks: usize, strategy: Strategy) -> Self {
        let recorder = Recorder::new(ranks);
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
fn keys_leave_while_their_owner_is_still_at_its_own() {
    let mut bench = Bench::new(4, Strategy::Ring);
    for pass in [Pass::Forward, Pass::Backward] {
        let operations = bench.run(pass).unwrap();
        let home = operations.iter().find(|each| matches!(each.kind, Kind::Launch { .. })).unwrap();
        let beside = operations.iter().filter(|each| each.is_beside(home));
        // One for each slot. The third must wait until the first slot is free again.
        assert_eq!(beside.filter(|each| each.kind == Kind::Exchange).count(), 2);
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
