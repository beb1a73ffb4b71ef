//! Checks and times both passes of each "kernel" workload, and writes the times as JSON.
//!
//! ```sh
//! cargo run --release --example scoreboard -- benches/workloads.json ours.json
//! ```

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rand::{RngExt, SeedableRng};
use ringattn::reference::{Reference, largest_error, tolerance};
use ringattn::{DType, Device, Inputs, Tensor};
use ringattn_support::backend::{Backend, is_simulated};
use ringattn_support::errors::exit_code;
use ringattn_support::expected::NAMES;
use ringattn_support::lone_rank::{LoneRank, Replies};
use ringattn_support::passes::Passes;
use ringattn_support::problem::Problem;
use ringattn_support::stopwatch::Stopwatch;
use ringattn_support::workloads::{Workload, Workloads, named};
use serde_json::json;

const WARM_UP_RUNS: usize = 3;
const TIMED_RUNS: usize = 15;
const SAMPLES: usize = 8;
const ROWS_IN_SAMPLE: usize = 8;

/// Checks sampled rows of each result against the reference, then reports the median of 15 runs.
#[derive(Parser)]
struct Options {
    workloads: PathBuf,
    out: PathBuf,
    #[arg(long, default_value_t = Backend::Cuda)]
    device: Backend,
    /// Runs only the workloads with these names.
    #[arg(long, value_name = "NAME", num_args = 1..)]
    only: Vec<String>,
    /// After each check, prints "checked" and waits for a line of input. Several processes can then
    /// prepare side by side, and time one after another.
    #[arg(long)]
    wait: bool,
    /// Times one call of each pass on zeros, with no check. scripts/estimate runs this on the
    /// simulator, and corrects the times.
    #[arg(long, conflicts_with = "wait")]
    estimate: bool,
    /// The rank whose share to estimate, where a workload has several: in a ring, with transfers free.
    #[arg(long, default_value_t = 0, requires = "estimate")]
    rank: usize,
}

fn main() -> ExitCode {
    exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let mut workloads = Workloads::read(&options.workloads)?.kernel;
    for name in &options.only {
        named(&workloads, name)?;
    }
    workloads.retain(|workload| options.only.is_empty() || options.only.contains(&workload.name));

    let (device, mut stopwatch) = Stopwatch::open(options.device)?;
    ensure!(is_simulated(&device) || !options.estimate, "--estimate needs scripts/simulate");
    let note = if is_simulated(&device) { "   (estimated)" } else { "" };
    let mut scores = json!({ "device": device.name(), "workloads": {} });
    // Writing as it goes finds a bad path early, and keeps what was measured before a failure.
    let write = |scores: &serde_json::Value| {
        let written = std::fs::write(&options.out, format!("{scores:#}\n"));
        written.with_context(|| format!("cannot write {}", options.out.display()))
    };
    write(&scores)?;
    let mut failures = Vec::new();
    for workload in &workloads {
        let name = &workload.name;
        let times = if options.estimate {
            estimate(workload, options.rank, &device, &mut stopwatch)
        } else {
            score(workload, &device, &mut stopwatch, options.wait)
        };
        match times.map(|times| times.map(|time| time.as_nanos() as f64 / 1e6)) {
            Ok([forward, backward]) => {
                println!("{name:<16} forward {forward:9.4} ms   backward {backward:9.4} ms{note}");
                scores["workloads"][name] = json!({ "fwd_ms": forward, "bwd_ms": backward });
                write(&scores)?;
            }
            Err(error) => failures.push(format!("{name}: {error:#}")),
        }
    }
    ensure!(failures.is_empty(), failures.join("; "));
    Ok(())
}

/// The median time of each pass.
fn score(
    workload: &Workload,
    device: &Device,
    stopwatch: &mut Stopwatch,
    wait: bool,
) -> Result<[Duration; 2]> {
    let mut passes = Passes::alone(device, workload, workload.dtype())?;
    check_samples(&passes.problem, &download(&passes)?)?;
    if wait {
        println!("checked");
        std::io::stdin().lines().next().context("the input ended before the signal to time")??;
    }

    let runs = WARM_UP_RUNS + TIMED_RUNS;
    let forward = stopwatch.time(runs, || passes.forward())?;
    let backward = stopwatch.time(runs, || passes.backward())?;
    Ok([forward, backward]
        .map(|mut times| *times[WARM_UP_RUNS..].select_nth_unstable(TIMED_RUNS / 2).1))
}

/// Times each pass once: the simulator gives the same time on every call, and takes seconds for one.
fn estimate(
    workload: &Workload,
    rank: usize,
    device: &Device,
    stopwatch: &mut Stopwatch,
) -> Result<[Duration; 2]> {
    let communicator = LoneRank::new(rank, workload.ranks);
    let (attention, plan) = communicator.plan_ring(device, workload)?;
    communicator.reply_with(Replies::Nothing);
    let &Workload { heads, kv_heads, head_dim, head_dim_v, .. } = workload;
    let zeros = |heads, dim| Tensor::zeros(device, workload.dtype(), [plan.rows(), heads, dim]);
    let (q, k) = (zeros(heads, head_dim)?, zeros(kv_heads, head_dim)?);
    let (v, d_out) = (zeros(kv_heads, head_dim_v)?, zeros(heads, head_dim_v)?);
    let sinks = workload.sinks.then(|| Tensor::zeros(device, DType::F32, [heads])).transpose()?;
    let inputs = sinks.iter().fold(Inputs::new(&q, &k, &v).seed(0), Inputs::sinks);

    let mut saved = None;
    let forward = stopwatch.time(1, || {
        saved = Some(attention.forward(&plan, &inputs)?);
        Ok(())
    })?;
    let saved = saved.context("the forward pass did not run")?;
    let backward = stopwatch
        .time(1, || Ok(attention.backward(&plan, &inputs, &saved, &d_out).map(drop)?))?;
    Ok([forward[0], backward[0]])
}

/// In the order of [`NAMES`].
fn download(Passes { saved, gradients, .. }: &Passes) -> ringattn::Result<Vec<Vec<f32>>> {
    let tensors = [&saved.out, &saved.lse, &gradients.q, &gradients.k, &gradients.v];
    tensors.into_iter().map(Tensor::to_f32).collect()
}

/// Each sample has its own tolerance, because values shrink along a long document.
fn check_samples(problem: &Problem, results: &[Vec<f32>]) -> Result<()> {
    let (rows, dtype) = (problem.documents.rows(), problem.heads().dtype);
    ensure!(rows > 0, "there are no tokens");
    let last = rows.saturating_sub(ROWS_IN_SAMPLE);
    let mut generator = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    let inner = (2..SAMPLES).map(|_| generator.random_range(0..=last));
    for first in [0, last].into_iter().chain(inner) {
        let sample = first..rows.min(first + ROWS_IN_SAMPLE);
        let indices = Vec::from_iter(sample.clone());
        let expected = |reference: Reference<'_, f32>| -> Result<_> {
            let queries = reference.queries(&indices)?;
            let keys = reference.keys(&indices, &results[0], &results[1])?;
            Ok([queries.out, queries.lse, queries.d_q, keys.d_k, keys.d_v])
        };
        let exact = expected(problem.reference())?;
        let plain = expected(problem.reference().rounded_to(dtype))?;
        for (index, (name, tensor)) in NAMES.into_iter().zip(results).enumerate() {
            let width = tensor.len() / rows;
            let actual = match name {
                "lse" => {
                    tensor.chunks(rows).flat_map(|head| head[sample.clone()].to_vec()).collect()
                }
                _ => tensor[sample.start * width..sample.end * width].to_vec(),
            };
            let error = largest_error(&actual, &exact[index]);
            let bound = tolerance(&exact[index], &plain[index], dtype);
            ensure!(
                error <= bound,
                "{name} is off by {error:.3e}, past {bound:.3e}, in rows {sample:?}"
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORKLOADS: &str = r#"{"kernel": [
        {"name": "packed", "heads": 4, "kv_heads": 2, "head_dim": 64, "head_dim_v": 64,
         "causal": true, "window_left": 40, "sinks": true, "seqlens": [70, 1, 30]},
        {"name": "prefix", "heads": 2, "kv_heads": 1, "head_dim": 64, "head_dim_v": 32,
         "causal": true, "softcap": 30.0, "prefix": 20, "seqlens": [5, 9]}
    ]}"#;

    fn scores(arguments: &[&str]) -> Result<serde_json::Value> {
        let (outcome, scores) = attempt(WORKLOADS, arguments)?;
        outcome.map(|()| scores)
    }

    /// How the run ended, and what it wrote.
    fn attempt(text: &str, arguments: &[&str]) -> Result<(Result<()>, serde_json::Value)> {
        let folder = tempfile::tempdir()?;
        let [workloads, out] =
            ["in", "out"].map(|name| folder.path().join(name).display().to_string());
        std::fs::write(&workloads, text)?;
        std::fs::write(&out, "null")?;
        let outcome =
            run(&Options::parse_from([&["scoreboard", &workloads, &out], arguments].concat()));
        Ok((outcome, serde_json::from_slice(&std::fs::read(out)?)?))
    }

    #[test]
    fn a_bad_workload_is_named_and_the_rest_are_timed() -> Result<()> {
        let text = WORKLOADS.replace(r#""heads": 4"#, r#""heads": 3"#);
        let (outcome, scores) = attempt(&text, &["--device", "cpu"])?;
        assert!(outcome.unwrap_err().to_string().starts_with("packed: "));
        assert_eq!(Vec::from_iter(scores["workloads"].as_object().unwrap().keys()), ["prefix"]);
        Ok(())
    }

    #[test]
    fn every_workload_gets_two_times() {
        let backend = if cfg!(feature = "emulator") { Backend::EmulatedSm90 } else { Backend::Cpu };
        let scores = scores(&["--device", &backend.to_string()]).unwrap();
        assert_eq!(scores["device"], backend.open().unwrap().name());
        for name in ["packed", "prefix"] {
            for pass in ["fwd_ms", "bwd_ms"] {
                assert!(scores["workloads"][name][pass].as_f64().unwrap() > 0.0);
            }
        }
    }

    #[test]
    fn only_the_simulator_gives_unchecked_times() {
        let error = scores(&["--device", "cpu", "--estimate"]).unwrap_err();
        assert_eq!(error.to_string(), "--estimate needs scripts/simulate");
    }

    #[test]
    fn workloads_are_chosen_by_name() {
        let chosen = scores(&["--device", "cpu", "--only", "prefix"]).unwrap();
        assert_eq!(Vec::from_iter(chosen["workloads"].as_object().unwrap().keys()), ["prefix"]);
        let error = scores(&["--device", "cpu", "--only", "typo"]).unwrap_err();
        assert_eq!(error.to_string(), "no workload is named typo");
    }

    #[test]
    fn one_wrong_value_in_any_result_fails_the_check() -> Result<()> {
        let workload = &Workloads::parse(WORKLOADS)?.kernel[0];
        let passes = Passes::alone(&Device::cpu(), workload, workload.dtype())?;
        for index in 0..5 {
            let mut results = download(&passes)?;
            *results[index].last_mut().unwrap() += 0.25;
            assert!(check_samples(&passes.problem, &results).is_err(), "{}", NAMES[index]);
        }
        Ok(())
    }
}
