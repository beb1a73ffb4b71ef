//! Runs both passes on a packed batch around a ring of four ranks, and checks the result.
//!
//! ```text
//! cargo run --release --example ring
//! ```

#[path = "support/exit.rs"]
mod exit;
mod support;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use ringattn::{Documents, Sharding, Strategy};
use support::backend::Backend;
use support::expected::Expected;
use support::problem::{Heads, Problem};
use support::ranks::{Job, both_passes, download, widened};

const RANKS: usize = 4;
const LENGTHS: [usize; 5] = [700, 2048, 37, 1000, 311];
const HEADS: Heads = Heads::new(8, 2, 128);

fn main() -> ExitCode {
    exit::report(run())
}

fn run() -> Result<()> {
    let (backend, device) = match Backend::Cuda.open() {
        Ok(gpu) => (Backend::Cuda, gpu.name()),
        Err(reason) => (Backend::Cpu, format!("CPU (GPU {reason:#})")),
    };
    println!("device: {device}");
    println!("causal documents of {LENGTHS:?} tokens on {RANKS} ranks");
    println!("{} heads over {} of dim {}, {}", HEADS.query, HEADS.kv, HEADS.qk_dim, HEADS.dtype);

    let problem = Problem::random(Documents::from_lengths(&LENGTHS)?, HEADS, 0)
        .with_options(|config| config.causal().strategy(Strategy::Ring));
    let sharding = Sharding::balanced(&problem.documents, &[&problem.config], RANKS)?;
    let job = Job::new(std::slice::from_ref(&problem), vec![sharding])?;

    let outcomes = job.on_ranks(backend, |attention, plan, operands| {
        let group = attention.group();
        let operands = operands.upload(group.device())?;
        // The first call allocates and loads kernels. The sum then lines the ranks up.
        both_passes(attention, plan, &operands)?;
        group.sum_scalars(&mut [0.0])?;

        let started = Instant::now();
        let (saved, gradients) = both_passes(attention, plan, &operands)?;
        group.synchronize()?;
        let time = started.elapsed();
        Ok((time, download(&saved, gradients.as_ref(), widened)?))
    })?;
    let (times, shards): (Vec<_>, Vec<_>) = outcomes.into_iter().unzip();
    println!("forward and backward: {:.2?}", times.into_iter().max().unwrap_or_default());

    let (results, expected) = (job.assemble(&shards, 0)?, Expected::new(&problem)?);
    println!("largest error against the float64 reference:");
    let [errors @ .., _sinks] = expected.errors(&results);
    for (name, error, tolerance) in errors {
        println!("  {name}  {error:.1e}  (allowed {tolerance:.1e})");
    }
    expected.check(&results)
}
