//! Replays attention on tensors saved from PyTorch.
//!
//! ```text
//! cargo run --release --example attend -- tests/data/parity/causal.safetensors out.safetensors
//! ```
//!
//! | Tensor | Shape and type |
//! |---|---|
//! | `q`, `k`, `v` | `[tokens, heads, dim]`; bf16, f16, or on the CPU f32 |
//! | `cu_seqlens`, optional `cu_seqlens_k` | i32 or i64; rows past the last offset are padding |
//! | optional `seqused` | `[documents]`: how many rows of each are real; the rest are padding |
//! | optional `seqused_k` | the same for keys, if they have other offsets or lengths than queries |
//! | optional `d_out` | like out; without it, only the forward pass runs |
//! | optional `d_lse` | `[heads, tokens]` |
//! | optional `sinks`, `alibi_slopes` | `[heads]` |
//! | optional `parents` | `[documents]`, -1 for none: shared prefixes |
//! | optional `q_ranges`, `k_ranges`, `range_kinds` | `[n, 2]`, `[n, 2]`, `[n]`: a mask from ranges; kinds 0 to 3 are full, causal, inverse causal and bi-causal |
//!
//! The metadata may set `causal` and `max_logit` (both by default `false`), `window_left`,
//! `window_right`, `scale` and `softcap`. Tensors named `expected.*` are ignored; any other tensor or
//! option is an error.
//!
//! The output holds `out`, `lse`, `d_q`, `d_k`, `d_v`, `d_sinks` and `max_logit` as f32, in the
//! input's order.

#[cfg(test)]
mod tests;

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use ringattn::reference::Results;
use ringattn::{Sharding, Strategy};
use ringattn_support::backend::Backend;
use ringattn_support::expected::{NAMES, tensors};
use ringattn_support::file::read_problem;
use ringattn_support::problem::Operands;
use ringattn_support::ranks::{Job, compute, steer};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

/// Runs attention on the tensors of a safetensors file, and writes the results to another.
#[derive(Parser)]
struct Arguments {
    /// Holds q, k, v and cu_seqlens, and optionally d_out, d_lse, cu_seqlens_k, seqused, seqused_k,
    /// sinks, alibi_slopes, parents, and q_ranges with k_ranges and range_kinds. Its metadata may set
    /// causal, window_left, window_right, scale, softcap and max_logit.
    input: PathBuf,
    /// Gets out, lse and any max_logit, and with d_out also d_q, d_k, d_v and d_sinks, as f32.
    output: PathBuf,
    /// Where attention runs.
    #[arg(long, default_value = "cpu")]
    device: Backend,
    /// The number of ranks, which are threads.
    #[arg(long, default_value = "1")]
    ranks: NonZero<usize>,
    /// How ranks exchange rows [default: automatic].
    #[arg(long)]
    strategy: Option<StrategyName>,
    /// Which rank holds which queries and keys.
    #[arg(long, default_value = "balanced")]
    sharding: ShardingName,
    /// KV heads that travel at once [default: automatic].
    #[arg(long)]
    heads_k_stride: Option<NonZero<usize>>,
}

#[derive(Clone, Copy, ValueEnum)]
enum StrategyName {
    Ring,
    AllGather,
    Ulysses,
}

#[derive(Clone, Copy, ValueEnum)]
enum ShardingName {
    Contiguous,
    Zigzag,
    Balanced,
}

fn main() -> ExitCode {
    let Err((status, line)) = attend(std::env::args_os()) else { return ExitCode::SUCCESS };
    eprintln!("{line}");
    status.into()
}

/// The error is an exit status and one line.
fn attend(words: impl IntoIterator<Item = std::ffi::OsString>) -> Result<(), (u8, String)> {
    let one_line = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    let arguments = Arguments::try_parse_from(words).map_err(|error| {
        if !error.use_stderr() {
            error.exit();
        }
        // The paragraphs after the first repeat the usage.
        (2, one_line(error.to_string().split("\n\n").next().unwrap_or_default()))
    })?;
    run(&arguments).map_err(|error| (1, one_line(&format!("error: {error:#}"))))
}

fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { input, output, .. } = arguments;
    let read = || read_problem(&std::fs::read(input)?);
    let mut problem = read().with_context(|| format!("cannot use {}", input.display()))?;

    let strategy = arguments.strategy.map(|name| match name {
        StrategyName::Ring => Strategy::Ring,
        StrategyName::AllGather => Strategy::AllGather,
        StrategyName::Ulysses => Strategy::Ulysses,
    });
    problem.config = steer(&problem.config, strategy, arguments.heads_k_stride.map(NonZero::get));
    let (documents, ranks) = (&problem.documents, arguments.ranks.get());
    let sharding = match arguments.sharding {
        ShardingName::Contiguous => Sharding::contiguous(documents, ranks),
        ShardingName::Zigzag => Sharding::zigzag(documents, ranks),
        ShardingName::Balanced => Sharding::balanced(documents, &[&problem.config], ranks),
    }?;

    let job = Job::new(std::slice::from_ref(&problem), vec![sharding])?;
    let results = job.assemble(&job.on_ranks(arguments.device, compute)?, 0)?;
    let bytes = serialize(&problem.operands, &results)?;
    std::fs::write(output, bytes).with_context(|| format!("cannot write {}", output.display()))
}

fn serialize(operands: &Operands, results: &Results) -> Result<Vec<u8>> {
    let Operands { q, k, v, d_out, .. } = operands;
    let [rows, heads, _] = q.shape;
    let [d_q, d_k, d_v] = [q, k, v].map(|input| d_out.as_ref().map(|_| input.shape.to_vec()));
    let per_head = |values: &[f64]| (!values.is_empty()).then(|| vec![heads]);
    let (out, lse) = (Some(vec![rows, heads, v.shape[2]]), Some(vec![heads, rows]));
    let shapes =
        [out, lse, d_q, d_k, d_v, per_head(&results.d_sinks), per_head(&results.max_logit)];
    let narrow = |&value: &f64| (value as f32).to_le_bytes();
    let bytes = tensors(results).map(|values| Vec::from_iter(values.iter().flat_map(narrow)));
    let views = NAMES.into_iter().zip(shapes).zip(&bytes).filter_map(|((name, shape), bytes)| {
        Some(TensorView::new(Dtype::F32, shape?, bytes).map(|view| (name, view)))
    });
    Ok(safetensors::serialize(views.collect::<Result<Vec<_>, _>>()?, None)?)
}
