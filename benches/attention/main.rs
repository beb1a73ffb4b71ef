//! Benchmarks through the public API. `cargo bench -- FILTER` runs those whose names match.
//!
//! | Group | What is timed |
//! |---|---|
//! | `cuda`, `cuda-sm80` | Each pass of each kernel workload, by the GPU's events |
//! | `share` | Each rank's kernels for a parallel workload, alone on the GPU, with transfers free |
//! | `unfused` | candle's own ops on the GPU, document by document (feature `candle-cuda`) |
//! | `cpu`, `reference` | The CPU back end in f32, and the float64 reference |
//! | `plan`, `enqueue` | Host time. With the feature `emulator`, also for emulated GPUs |
//! | `ranges` | Host time to plan a block-sparse mask of up to a million ranges |
//! | `growth` | One size and ten times that. Equal throughputs mean linear growth |
//!
//! `RINGATTN_WORKLOADS` names another file than `benches/workloads.json`. With
//! `RINGATTN_REQUIRE_GPU` set, a missing GPU is an error.

mod host;
mod kernels;
#[cfg(feature = "candle")]
mod unfused;

use std::time::Duration;

use anyhow::Result;
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode};
use ringattn::Device;
use ringattn_support::backend::Backend;
use ringattn_support::stopwatch::Stopwatch;
use ringattn_support::workloads::{Workload, Workloads};

type Group<'a> = BenchmarkGroup<'a, WallTime>;

fn main() -> Result<()> {
    if std::env::var_os("RINGATTN_REQUIRE_GPU").is_some() {
        Backend::Cuda.open()?;
    }
    let workloads = match std::env::var_os("RINGATTN_WORKLOADS") {
        Some(path) => Workloads::read(path)?,
        None => Workloads::standard(),
    };
    let criterion = &mut Criterion::default()
        .sample_size(15)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();

    kernels::on_gpu(criterion, &workloads)?;
    kernels::shares(criterion, &workloads)?;
    #[cfg(feature = "candle")]
    unfused::on_gpu(criterion, &workloads)?;
    #[cfg(not(feature = "candle"))]
    not_run("unfused", &"it needs the feature `candle-cuda`");
    kernels::on_cpu(criterion, &workloads)?;
    kernels::growth(criterion, &workloads)?;
    host::planning(criterion, &workloads)?;
    host::planning_ranges(criterion, &workloads)?;
    host::enqueuing(criterion, &workloads)?;
    criterion.final_summary();
    Ok(())
}

fn group<'a>(criterion: &'a mut Criterion, name: &str) -> Group<'a> {
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat);
    group
}

fn not_run(name: &str, reason: &dyn std::fmt::Display) {
    eprintln!("{name}: NOT RUN: {reason}");
}

/// Says why, if the benchmarks called `name` have no device to run on.
fn open(backend: Backend, name: &str) -> Option<(Device, Stopwatch)> {
    Stopwatch::open(backend).inspect_err(|reason| not_run(name, reason)).ok()
}

/// `measure` returns the total time of as many runs as it is asked for. `prepare` runs once, and
/// only if the benchmark is selected.
fn bench<State>(
    group: &mut Group<'_>,
    name: &str,
    prepare: impl Fn() -> Result<State>,
    mut measure: impl FnMut(&mut State, usize) -> Result<Duration>,
) {
    let mut state = None;
    group.bench_function(name, |bencher| {
        let state = state.get_or_insert_with(|| prepare().unwrap());
        bencher.iter_custom(|runs| measure(state, runs as usize).unwrap());
    });
}

/// The first `tokens` tokens of `workload`, repeated `times` times.
fn resized(workload: &Workload, tokens: usize, times: usize) -> Workload {
    let cut = workload.seqlens.iter().scan(tokens, |left, &length| {
        let kept = length.min(*left);
        *left -= kept;
        (kept > 0).then_some(kept)
    });
    Workload { seqlens: Vec::from_iter(cut).repeat(times), ..workload.clone() }
}
