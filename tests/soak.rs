//! Ten thousand steps of changing batches over four ranks. A program of its own, so that its
//! allocator sees no other test. On the CPU, device memory comes from that allocator too.

use std::sync::Barrier;

use approx::assert_abs_diff_eq;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use ringattn::*;
use ringattn_support::heap;

#[global_allocator]
static ALLOCATOR: heap::Metered = heap::Metered;

const RANKS: usize = 4;
const STEPS: usize = 10_000;
/// Less than a leak of two bytes for each step and rank would come to.
const SLACK_BYTES: usize = 64 << 10;

fn step(attention: &Attention, random: &mut ChaCha8Rng) -> Result<()> {
    let strategies = [
        Strategy::Ring,
        Strategy::AllGather,
        Strategy::Ulysses,
        Strategy::Hybrid { ranks_per_node: 2 },
    ];
    let config = Config::new(4, 2, 8).causal().strategy(strategies[random.random_range(0..4)]);
    let lengths =
        Vec::from_iter((0..random.random_range(1..4)).map(|_| random.random_range(0..24)));
    let sharding = Sharding::balanced(&Documents::from_lengths(&lengths)?, &[&config], RANKS)?;
    let plan = attention.plan(&sharding, &config)?;
    let ones = |heads| {
        Tensor::from_slice(
            attention.group().device(),
            &vec![1f32; plan.rows() * heads * 8],
            [plan.rows(), heads, 8],
        )
    };
    let (q, kv) = (ones(4)?, ones(2)?);
    let inputs = Inputs::new(&q, &kv, &kv);
    let gradients = attention.backward(&plan, &inputs, &attention.forward(&plan, &inputs)?, &q)?;
    // Each query's probabilities add up to 1, wherever its keys are.
    let mut total: [f64; 1] = [gradients.v.to_f32()?.into_iter().map(f64::from).sum()];
    attention.group().sum_scalars(&mut total)?;
    assert_abs_diff_eq!(total[0], (sharding.documents().tokens() * 4 * 8) as f64, epsilon = 0.01);
    Ok(())
}

#[test]
fn memory_stays_flat() {
    let barrier = Barrier::new(RANKS);
    let readings = Threads::run(RANKS, |threads| {
        let attention = Attention::new(Device::cpu(), threads)?;
        let (mut random, mut readings) = (ChaCha8Rng::seed_from_u64(0), [0; 10]);
        for reading in &mut readings {
            (0..STEPS / 10).try_for_each(|_| step(&attention, &mut random))?;
            attention.group().sum_scalars(&mut [0.0])?;
            barrier.wait();
            *reading = heap::held();
            barrier.wait();
        }
        Ok::<_, Error>(readings)
    });
    let readings = readings.unwrap()[0];
    assert!(readings.iter().all(|&bytes| bytes <= readings[0] + SLACK_BYTES), "{readings:?}");
}
