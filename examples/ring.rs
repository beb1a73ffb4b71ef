//! Runs both passes on a packed batch around a ring of four ranks, and checks the result.
//!
//! ```text
//! cargo run --release --example ring
//! ```
//!
//! The ranks are threads. They share the first GPU, or run on the CPU if there is none. This file
//! needs no crate but ringattn, so it can be the `main.rs` of a project of your own.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use ringattn::cudarc::driver::CudaContext;
use ringattn::half::bf16;
use ringattn::reference::{Reference, largest_error, tolerance};
use ringattn::{
    Attention, Config, DType, Device, Documents, Inputs, Sharding, Strategy, Tensor, Threads,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const RANKS: usize = 4;
const LENGTHS: [usize; 5] = [700, 2048, 37, 1000, 311];
const HEADS: usize = 8;
const KV_HEADS: usize = 2;
const DIM: usize = 128;
const DTYPE: DType = DType::Bf16;

/// What the two passes read, for the whole sequence. Each is `[tokens, heads, dim]`.
struct Sequence {
    q: Vec<f32>,
    k: Vec<f32>,
    v: Vec<f32>,
    d_out: Vec<f32>,
}

/// What one rank computed for its own tokens, and how long that took.
struct Shard {
    /// Out, LSE, dQ, dK and dV, each with one token after another.
    results: [Vec<f32>; 5],
    time: Duration,
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let gpu = Device::cuda(0);
    match &gpu {
        Ok(gpu) => println!("device: {}", gpu.name()),
        Err(reason) => println!("device: CPU (GPU {reason})"),
    }
    println!("causal documents of {LENGTHS:?} tokens on {RANKS} ranks");
    println!("{HEADS} heads over {KV_HEADS} of dim {DIM}, {DTYPE}");

    let documents = Documents::from_lengths(&LENGTHS)?;
    let config = Config::new(HEADS, KV_HEADS, DIM).causal().strategy(Strategy::Ring);
    let sequence = Sequence {
        q: random("q", documents.rows() * HEADS * DIM),
        k: random("k", documents.rows() * KV_HEADS * DIM),
        v: random("v", documents.rows() * KV_HEADS * DIM),
        d_out: random("d_out", documents.rows() * HEADS * DIM),
    };

    // The sharding says which tokens each rank holds. This one gives all ranks equal work.
    let sharding = Sharding::balanced(&documents, &[&config], RANKS)?;

    let shards = Threads::run(RANKS, |communicator| {
        let device = match gpu {
            Ok(_) => Device::cuda_on(CudaContext::new(0)?.new_stream()?)?,
            Err(_) => Device::cpu(),
        };
        run_rank(&Attention::new(device, communicator)?, &sharding, &config, &sequence)
    })?;
    let slowest = shards.iter().map(|shard| shard.time).max().unwrap_or_default();
    println!("forward and backward: {slowest:.2?}");

    let Sequence { q, k, v, d_out } = &sequence;
    check(&shards, &sharding, Reference::new(&documents, &config, q, k, v).d_out(d_out))
}

/// Every rank makes the same calls, each on its own tokens.
fn run_rank(
    attention: &Attention,
    sharding: &Sharding,
    config: &Config,
    sequence: &Sequence,
) -> Result<Shard> {
    let (group, rows) = (attention.group(), sharding.rows_per_rank());
    let upload_own_rows = |whole: &[f32], heads| {
        let own = sharding.shard(group.rank(), whole, 0.0)?;
        Tensor::from_f32(group.device(), &own, DTYPE, [rows, heads, DIM])
    };
    let q = upload_own_rows(&sequence.q, HEADS)?;
    let k = upload_own_rows(&sequence.k, KV_HEADS)?;
    let v = upload_own_rows(&sequence.v, KV_HEADS)?;
    let d_out = upload_own_rows(&sequence.d_out, HEADS)?;
    let inputs = Inputs::new(&q, &k, &v);

    // The plan says what this rank computes, sends and receives. One serves all layers of a batch.
    let plan = attention.plan(sharding, config)?;
    let both_passes = || {
        let saved = attention.forward(&plan, &inputs)?;
        let gradients = attention.backward(&plan, &inputs, &saved, &d_out)?;
        Result::Ok((saved, gradients))
    };

    // The first call allocates and loads kernels, so it is not timed. The sum is a barrier.
    both_passes()?;
    group.sum_scalars(&mut [0.0])?;
    let started = Instant::now();
    let (saved, gradients) = both_passes()?;
    group.synchronize()?;
    let time = started.elapsed();

    let results = [
        saved.out.to_f32()?,
        by_token(&saved.lse.to_f32()?),
        gradients.q.to_f32()?,
        gradients.k.to_f32()?,
        gradients.v.to_f32()?,
    ];
    Ok(Shard { results, time })
}

/// Puts the ranks' results back in document order, and compares them with attention in float64.
fn check(shards: &[Shard], sharding: &Sharding, reference: Reference<'_, f32>) -> Result<()> {
    // Unfused attention in the same type shows how much error rounding explains.
    let [exact, unfused] = [reference.all()?, reference.rounded_to(DTYPE).all()?]
        .map(|all| [all.out, by_token(&all.lse), all.d_q, all.d_k, all.d_v]);

    println!("largest error against the float64 reference:");
    for (index, name) in ["out", "lse", "d_q", "d_k", "d_v"].into_iter().enumerate() {
        let of_each_rank = Vec::from_iter(shards.iter().map(|shard| &shard.results[index]));
        let error = largest_error(&sharding.unshard(&of_each_rank, 0.0)?, &exact[index]);
        let allowed = tolerance(&exact[index], &unfused[index], DTYPE);
        println!("  {name}  {error:.1e}  (allowed {allowed:.1e})");
        if error > allowed {
            return Err(format!("{name} is off by {error:.3e}, past {allowed:.3e}").into());
        }
    }
    Ok(())
}

/// Transposes LSE, which is `[heads, tokens]`.
fn by_token<T: Copy>(lse: &[T]) -> Vec<T> {
    let tokens = lse.len() / HEADS;
    (0..tokens).flat_map(|token| (0..HEADS).map(move |head| lse[head * tokens + token])).collect()
}

/// Values from -2 to 2 that bf16 holds exactly, the same ones for the same `name`.
fn random(name: &str, count: usize) -> Vec<f32> {
    let value = |index: usize| {
        let mut hasher = DefaultHasher::new();
        (name, index).hash(&mut hasher);
        bf16::from_f32(f32::from(hasher.finish() as i16) / 16384.0).to_f32()
    };
    (0..count).map(value).collect()
}
