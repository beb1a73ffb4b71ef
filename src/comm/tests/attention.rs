//! Ranks that disagree or fail, as a trainer meets them.

use super::*;
use crate::{Attention, Config, Documents, Inputs, Plan, Sharding, Solo, Strategy, Tensor};

const RANKS: usize = 3;
const LENGTHS: [usize; 2] = [20, 9];

fn plan(attention: &Attention, lengths: &[usize], strategy: Strategy) -> Result<(Plan, Sharding)> {
    let sharding = Sharding::zigzag(&Documents::from_lengths(lengths)?, attention.group().size())?;
    let config = Config::new(2, 2, 8).causal().strategy(strategy);
    Ok((attention.plan(&sharding, &config)?, sharding))
}

/// Both passes. Returns all rows of out and dK.
fn step(attention: &Attention, lengths: &[usize], strategy: Strategy) -> Result<Vec<f32>> {
    let ((plan, sharding), group) = (plan(attention, lengths, strategy)?, attention.group());
    let whole = Vec::from_iter((0..sharding.documents().rows() * 16).map(|i| (i as f32).sin()));
    let own = sharding.shard(group.rank(), &whole, 0.0)?;
    let x = Tensor::from_slice(group.device(), &own, [plan.rows(), 2, 8])?;
    let inputs = Inputs::new(&x, &x, &x);
    let saved = attention.forward(&plan, &inputs)?;
    let gradients = attention.backward(&plan, &inputs, &saved, &x)?;
    let [out, d_k] = [&saved.out, &gradients.k].map(|own| group.gather(&sharding, own)?.to_f32());
    Ok([out?, d_k?].concat())
}

/// Rank 1 does `misdeed` while the others take a step. Returns their errors, checked to be sticky.
fn with_faulty_rank(
    transport: Transport,
    deadline: Duration,
    misdeed: impl Fn(&Attention) -> Result<()> + Sync,
) -> [Result<()>; 2] {
    let outcomes = transport.run(RANKS, deadline, |communicator| {
        let attention = Attention::new(Device::cpu(), communicator)?;
        if attention.group().rank() == 1 {
            return misdeed(&attention);
        }
        let outcome = step(&attention, &LENGTHS, Strategy::Ring).map(drop);
        assert_eq!(step(&attention, &LENGTHS, Strategy::Ring).map(drop), outcome);
        assert_eq!(attention.group().synchronize(), outcome);
        outcome
    });
    outcomes[1].clone().expect_err("the faulty rank must fail too");
    [outcomes[0].clone(), outcomes[2].clone()]
}

fn wrong_shape(attention: &Attention) -> Result<()> {
    let (plan, _) = plan(attention, &LENGTHS, Strategy::Ring)?;
    let x = Tensor::from_slice(&Device::cpu(), &[0.0; 16], [1, 2, 8])?;
    attention.forward(&plan, &Inputs::new(&x, &x, &x)).map(drop)
}

#[test]
fn every_transport_equals_one_rank() {
    let single = step(&Attention::new(Device::cpu(), Solo).unwrap(), &LENGTHS, Strategy::Ring);
    let single = Vec::from_iter(single.unwrap().into_iter().map(f64::from));
    for strategy in [Strategy::Ring, Strategy::AllGather, Strategy::Ulysses] {
        for transport in Transport::ALL {
            let run = |rank| step(&Attention::new(Device::cpu(), rank)?, &LENGTHS, strategy);
            for outcome in transport.run(RANKS, LONG, run) {
                assert!(crate::reference::largest_error(&outcome.unwrap(), &single) < 1e-5);
            }
        }
    }
}

#[test]
fn different_documents_are_an_error_everywhere() {
    for transport in Transport::ALL {
        let misdeed = |attention: &Attention| step(attention, &[21, 8], Strategy::Ring).map(drop);
        for outcome in with_faulty_rank(transport, LONG, misdeed) {
            assert_says(&outcome, &["rank 1", "disagrees", "the documents"]);
        }
    }
}

#[test]
fn failed_validation_is_an_error_everywhere() {
    for transport in Transport::TALKING {
        for outcome in with_faulty_rank(transport, LONG, wrong_shape) {
            assert_says(&outcome, &["rank 1 failed: q has"]);
        }
    }
}

#[test]
fn a_panic_is_an_error_everywhere() {
    for transport in Transport::TALKING {
        let misdeed = |attention: &Attention| {
            let _plan = plan(attention, &LENGTHS, Strategy::Ring)?;
            panic!("on purpose")
        };
        for outcome in with_faulty_rank(transport, LONG, misdeed) {
            assert_says(&outcome, &["rank 1 failed: it panicked"]);
        }
    }
}

#[test]
fn without_a_control_connection_the_deadline_ends_the_wait() {
    for outcome in with_faulty_rank(Transport::NcclFromId, SHORT, wrong_shape) {
        assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}");
    }
}

/// Both plans move equally many bytes, so NCCL itself notices nothing.
#[test]
fn calls_with_different_plans_are_an_error_by_the_next_plan() {
    for transport in Transport::ALL {
        let outcomes = transport.run(RANKS, LONG, |communicator| {
            let attention = Attention::new(Device::cpu(), communicator)?;
            let (first, sharding) = plan(&attention, &LENGTHS, Strategy::Ring)?;
            let second = attention.plan(&sharding, &first.config().clone().scale(2.0))?;
            let x = Tensor::zeros(&Device::cpu(), crate::DType::F32, [first.rows(), 2, 8])?;
            let chosen = if attention.group().rank() == 1 { second } else { first };
            attention.forward(&chosen, &Inputs::new(&x, &x, &x))?;
            plan(&attention, &LENGTHS, Strategy::Ring).map(drop)
        });
        outcomes.iter().for_each(|outcome| assert_says(outcome, &["disagrees", "call"]));
    }
}
