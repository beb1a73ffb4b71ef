//! The candle ops on a GPU, against the same calls on the CPU, which `tests/candle` checks.
//!
//! `scripts/test_simulated` runs them on the simulator. So they leave out matrix products and
//! random numbers on the GPU, which need cuBLAS and cuRAND.
#![cfg(feature = "candle-cuda")]

use candle_core::{DType, Device, Result, Shape, Tensor, Var};
use rand::{RngExt, SeedableRng};
use ringattn::candle::flash::flash_attn_varlen;
use ringattn::candle::{Inputs, Tape, sum_gradients};
use ringattn::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use ringattn::{Attention, Config, Documents, Plan, Sharding, Solo, Strategy, Threads};
use ringattn_support::expected::relative_error;

const OFFSETS: [u32; 3] = [0, 70, 96];
const TOKENS: usize = 96;
const HEADS: usize = 2;
const DIM: usize = 64;

/// Where a computation runs, and in which type.
#[derive(Clone, Copy)]
struct Place {
    open: fn() -> Result<Device>,
    dtype: DType,
}

/// Values that both 16-bit types hold exactly.
fn random(seed: u64, shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    let (mut random, shape) = (rand_chacha::ChaCha8Rng::seed_from_u64(seed), shape.into());
    let values = (0..shape.elem_count()).map(|_| f32::from(random.random::<i8>()) / 128.0);
    Tensor::from_vec(values.collect(), shape, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)
}

fn variable(seed: u64, shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Var> {
    Var::from_tensor(&random(seed, shape, dtype, device)?)
}

/// A loss in which each element has a weight of its own.
fn loss_of(tensor: &Tensor) -> Result<Tensor> {
    let weights = random(99, tensor.shape(), DType::F32, tensor.device())?;
    (tensor.to_dtype(DType::F32)? * weights)?.sum_all()
}

fn config() -> Config {
    Config::new(HEADS, HEADS, DIM).causal()
}

fn plan_alone(device: &Device) -> Result<(Attention, Plan)> {
    let attention = Attention::new(ringattn::candle::device(device)?, Solo)?;
    let plan = attention.plan(&Documents::from_cu_seqlens(&OFFSETS)?, &config())?;
    Ok((attention, plan))
}

fn download<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Vec<Vec<f64>>> {
    let values = |tensor: &Tensor| {
        tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()
    };
    tensors.into_iter().map(values).collect()
}

/// Compares both 16-bit types on the GPU with f32 on the CPU. The relative L2 error of each result may
/// be one unit in its type's last place.
fn compare(compute: impl Fn(Place) -> Result<Vec<Vec<f64>>>) -> Result<()> {
    let expected = compute(Place { open: || Ok(Device::Cpu), dtype: DType::F32 })?;
    // candle's default is the per-thread stream.
    let gpus = [
        (Place { open: || Device::new_cuda(0), dtype: DType::BF16 }, 2_f64.powi(-7)),
        (Place { open: || Device::new_cuda_with_stream(0), dtype: DType::F16 }, 2_f64.powi(-10)),
    ];
    for (gpu, bound) in gpus {
        let found = compute(gpu)?;
        assert_eq!(found.len(), expected.len());
        for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
            let error = relative_error(found, expected);
            assert!(error <= bound, "result {index} in {:?} is off by {error}", gpu.dtype);
        }
    }
    Ok(())
}

#[test]
fn attend_and_replay_with_sinks_lse_and_a_fused_qkv() -> Result<()> {
    compare(|Place { open, dtype }| {
        let device = open()?;
        let (attention, plan) = plan_alone(&device)?;
        let qkv = variable(1, (TOKENS, 3 * HEADS, DIM), dtype, &device)?;
        let sinks = variable(2, HEADS, DType::F32, &device)?;
        let parts = qkv.chunk(3, 1)?;
        let inputs = Inputs::new(&parts[0], &parts[1], &parts[2]).sinks(&sinks);

        let first = Tape::new(&attention).attend(&plan, inputs)?;
        let replayed = Tape::new(&attention).replay(&plan, inputs, &first)?;
        let mut results = Vec::new();
        for saved in [first, replayed] {
            let gradients = (loss_of(&saved.out)? + loss_of(&saved.lse)?)?.backward()?;
            let gradients = [&qkv, &sinks].map(|input| gradients.get(input).expect("a gradient"));
            results.extend(download([&saved.out, &saved.lse].into_iter().chain(gradients))?);
        }
        Ok(results)
    })
}

#[test]
fn flash_varlen_with_an_input_that_must_be_copied() -> Result<()> {
    compare(|Place { open, dtype }| {
        let device = open()?;
        let q = variable(1, (TOKENS, DIM, HEADS), dtype, &device)?;
        let k = variable(2, (TOKENS, HEADS, DIM), dtype, &device)?;
        let v = variable(3, (TOKENS, HEADS, DIM), dtype, &device)?;
        let (offsets, strided) = (&Tensor::new(&OFFSETS, &device)?, q.transpose(1, 2)?);
        let out = flash_attn_varlen(&strided, &k, &v, offsets, offsets, 70, 70, 0.125, true)?;
        let gradients = loss_of(&out)?.backward()?;
        let gradients = [&q, &k, &v].map(|input| gradients.get(input).expect("a gradient"));
        download([&out].into_iter().chain(gradients))
    })
}

#[test]
fn a_ring_of_two_gathers_and_sums_gradients() -> Result<()> {
    let sharding = Sharding::zigzag(&Documents::from_cu_seqlens(&OFFSETS)?, 2)?;
    let shape = (sharding.rows_per_rank(), HEADS, DIM);
    compare(|Place { open, dtype }| {
        let ranks = Threads::run(2, |communicator| {
            let device = open()?;
            let attention = Attention::new(ringattn::candle::device(&device)?, communicator)?;
            let plan = attention.plan(&sharding, &config().strategy(Strategy::Ring))?;
            let x = variable(attention.group().rank() as u64, shape, dtype, &device)?;
            let sinks = variable(2, HEADS, DType::F32, &device)?;

            let tape = Tape::new(&attention);
            let out = tape.attend(&plan, Inputs::new(&x, &x, &x).sinks(&sinks))?.out;
            let whole = tape.gather(&sharding, &out)?;
            let mut gradients = tape.backward(&loss_of(&whole)?)?;
            let parameters = std::slice::from_ref(&sinks);
            let norm = sum_gradients(attention.group(), parameters, &mut gradients)?;
            let gradients = [&x, &sinks].map(|input| gradients.get(input).expect("a gradient"));
            let mut results = download([&whole].into_iter().chain(gradients))?;
            results.push(vec![norm]);
            Result::Ok(results)
        })?;
        Ok(ranks.concat())
    })
}

#[test]
fn a_checkpoint_and_a_merge() -> Result<()> {
    compare(|Place { open, dtype }| {
        let device = open()?;
        let (attention, plan) = plan_alone(&device)?;
        let input = |seed| variable(seed, (TOKENS, HEADS, DIM), dtype, &device);
        let [q, first, second] = [input(1)?, input(2)?, input(3)?];

        let tape = Tape::new(&attention);
        let [out] = tape.checkpoint([&q, &first, &second], move |tape, [q, first, second]| {
            let part = |keys| tape.attend(&plan, Inputs::new(q, keys, keys));
            Ok([tape.merge(&part(first)?, &part(second)?)?.out])
        })?;
        let gradients = tape.backward(&loss_of(&out)?)?;
        let gradients =
            [&q, &first, &second].map(|input| gradients.get(input).expect("a gradient"));
        download([&out].into_iter().chain(gradients))
    })
}

/// The driver refuses to wait for a stream that is being captured.
#[test]
fn neither_pass_waits_for_the_gpu() -> anyhow::Result<()> {
    let device = Device::new_cuda_with_stream(0)?;
    let gpu = device.as_cuda_device()?;
    // SAFETY: all work is on one stream, which needs no events.
    unsafe { gpu.disable_event_tracking() };
    let (attention, plan) = plan_alone(&device)?;
    let x = variable(1, (TOKENS, HEADS, DIM), DType::BF16, &device)?;
    let passes = || {
        let tape = Tape::new(&attention);
        let out = tape.attend(&plan, Inputs::new(&x, &x, &x))?.out;
        Result::Ok([tape.backward(&out)?.remove(&x).expect("a gradient"), out])
    };
    // The first call loads the kernels and grows the workspace.
    let expected = download(&passes()?)?;

    let stream = gpu.cuda_stream();
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let found = passes()?;
    stream.end_capture(CUgraphInstantiate_flags(0))?.expect("a graph").launch()?;
    assert_eq!(download(&found)?, expected);
    Ok(())
}
