//! What the candle ops hold on the heap. The count is of the whole process, so this is one test.
#![cfg(feature = "candle")]

use candle_core::{DType, Device, Result, Tensor, Var};
use ringattn::candle::{Inputs, Tape};
use ringattn::{Attention, Config, Documents, Plan, Sharding, Solo, Threads};
use ringattn_support::heap;

#[global_allocator]
static ALLOCATOR: heap::Metered = heap::Metered;

const TOKENS: usize = 1024;
const HEADS: usize = 4;
const DIM: usize = 16;
/// The bytes of one activation of all tokens.
const ACTIVATION: usize = TOKENS * HEADS * DIM * size_of::<f32>();

fn documents() -> ringattn::Result<Documents> {
    Documents::from_lengths(&[32; TOKENS / 32])
}

fn layer(tape: &Tape, plan: &Plan, weight: &Tensor, x: &Tensor) -> Result<Tensor> {
    let y = x.broadcast_mul(weight)?.tanh()?;
    let x = (x + tape.attend(plan, Inputs::new(&y, &y, &y))?.out)?;
    let wide = Tensor::cat(&[&x; 4], 2)?.silu()?.sqr()?;
    x + wide.narrow(2, 0, DIM)?.tanh()?
}

/// The peak of a step, in activations.
fn step(ranks: usize, layers: usize, checkpoints: bool) -> Result<f64> {
    let sharding = Sharding::contiguous(&documents()?, ranks)?;
    let run_rank = |communicator| {
        let attention = Attention::new(ringattn::Device::cpu(), communicator)?;
        let plan = attention.plan(&sharding, &Config::new(HEADS, HEADS, DIM).causal())?;
        let (tape, weight) = (Tape::new(&attention), Var::ones(DIM, DType::F32, &Device::Cpu)?);
        let mut x = Tensor::randn(0_f32, 1.0, (plan.rows(), HEADS, DIM), &Device::Cpu)?;
        for _ in 0..layers {
            let (plan, weight) = (plan.clone(), weight.clone());
            let layer = move |tape: &Tape, [x]: [&Tensor; 1]| Ok([layer(tape, &plan, &weight, x)?]);
            [x] = if checkpoints { tape.checkpoint([&x], layer)? } else { layer(&tape, [&x])? };
        }
        // Every rank is at its fullest here, so the peak does not depend on the threads' timing.
        attention.group().sum_scalars(&mut [0.0])?;
        tape.backward(&x.sum_all()?).map(drop)
    };
    let (outcome, bytes) = heap::peak_of(|| Threads::run(ranks, run_rank));
    outcome.map(|_| bytes as f64 / ACTIVATION as f64)
}

fn a_checkpoint_keeps_its_output_and_what_attention_saved() -> Result<()> {
    for ranks in [1, 2] {
        let per_layer = |checkpoints| {
            Result::Ok((step(ranks, 34, checkpoints)? - step(ranks, 2, checkpoints)?) / 32.0)
        };
        let (with, without) = (per_layer(true)?, per_layer(false)?);
        println!(
            "{ranks} ranks: {with:.1} activations a layer with checkpoints, {without:.1} without"
        );
        // The output, out and LSE make 2 + 1/16. Two ranks' recomputes may or may not overlap.
        assert!(with < 4.0 && without > 15.0);
    }
    Ok(())
}

fn attention_copies_no_input() -> Result<()> {
    let attention = Attention::new(ringattn::Device::cpu(), Solo)?;
    let plan = attention.plan(&documents()?, &Config::new(HEADS, HEADS, DIM).causal())?;
    let fused = Var::zeros((TOKENS, 3 * HEADS, DIM), DType::F32, &Device::Cpu)?;
    let part = |index| fused.narrow(1, index * HEADS, HEADS);
    let (q, k, v) = (part(0)?, part(1)?, part(2)?);
    let x = ringattn::Tensor::zeros(
        attention.group().device(),
        ringattn::DType::F32,
        [TOKENS, HEADS, DIM],
    )?;
    let call = || attention.forward(&plan, &ringattn::Inputs::new(&x, &x, &x));
    // The workspace stays, and would count against the first call alone.
    call()?;
    let (_, direct) = heap::peak_of(call);
    let (saved, op) =
        heap::peak_of(|| Tape::new(&attention).attend(&plan, Inputs::new(&q, &k, &v)));
    assert!(op < direct + ACTIVATION / 2, "{op} bytes, and {direct} for a direct call");
    saved.map(drop)
}

#[test]
fn ops_hold_no_more_than_they_need() -> Result<()> {
    // Each thread that happens to take part in a call has buffers of its own.
    rayon::ThreadPoolBuilder::new().num_threads(1).build_global().unwrap();
    attention_copies_no_input()?;
    a_checkpoint_keeps_its_output_and_what_attention_saved()
}
