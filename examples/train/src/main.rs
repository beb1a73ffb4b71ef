//! Fine-tunes a Llama checkpoint on packed text, across ranks.
//!
//! ```sh
//! cargo run --release --features candle --example train -- --tiny --steps 20 --ranks 4
//! ```

mod checkpoint;
mod data;
mod launch;
mod losses;
mod model;
mod plot;
#[cfg(test)]
mod tests;
mod trainer;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use candle_core::DType;
use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use indicatif::{ProgressBar, ProgressStyle};
use ringattn_support::errors::exit_code;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Task {
    /// Next-token prediction on packed paragraphs.
    Sft,
    /// Preferences: a batch with a row of chosen answers and a row of rejected ones.
    Dpo,
    /// Rewards: completions that share their prompt.
    Grpo,
}

/// Fine-tunes a Llama checkpoint on packed text, and prints `step N loss X` for each step.
#[derive(Debug, Parser)]
struct Options {
    #[arg(long, value_enum, default_value_t = Task::Sft)]
    task: Task,
    /// A folder, or the name of a model on the Hugging Face hub, which goes to the hub's cache.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Trains a small random model on bytes instead, with no download.
    #[arg(long, conflicts_with = "model")]
    tiny: bool,
    /// Paragraphs with blank lines between them [default: a bundled sample].
    #[arg(long)]
    text: Option<PathBuf>,
    #[arg(long, default_value_t = 20, value_parser = at_least(1))]
    steps: usize,
    /// The number of ranks, as threads of this process.
    #[arg(long, default_value_t = 1)]
    ranks: usize,
    /// Runs as one of the processes that torchrun, srun or mpirun started, over NCCL.
    #[arg(long, conflicts_with = "ranks")]
    nccl: bool,
    /// How many ranks share a sequence. The rest is data parallelism [default: all ranks].
    #[arg(long)]
    degree: Option<usize>,
    /// The GPUs of each machine, which are dealt out to its ranks. 0 runs on the CPU.
    #[arg(long, default_value_t = usize::from(cfg!(feature = "candle-cuda")))]
    gpus: usize,
    /// The type of matrix products and attention [default: bf16 on GPUs, f32 on the CPU].
    #[arg(long, value_parser = ["bf16", "f16", "f32"])]
    dtype: Option<String>,
    /// Paragraphs in a step, over all ranks.
    #[arg(long, default_value_t = 8, value_parser = at_least(1))]
    batch: usize,
    /// Longer paragraphs are cut into parts of this many tokens.
    #[arg(long, default_value_t = 512, value_parser = at_least(data::SHORTEST))]
    max_tokens: usize,
    /// The most tokens in a micro-batch.
    #[arg(long, default_value_t = 4096)]
    token_budget: usize,
    /// Keeps only each layer's input and what attention saved, and recomputes the rest.
    #[arg(long)]
    recompute: bool,
    /// AdamW's learning rate [default: 2e-5, or 3e-3 with --tiny; a tenth of that for DPO and GRPO].
    #[arg(long)]
    learning_rate: Option<f64>,
    /// Seeds the order of paragraphs, and the tiny model.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Uses candle's plain attention instead, on one rank, for comparison.
    #[arg(long, conflicts_with_all = ["ranks", "nccl"])]
    unfused: bool,
    /// Where the loss plot goes.
    #[arg(long, default_value = "target/loss.svg")]
    plot: PathBuf,
    /// Writes the trained weights to this safetensors file.
    #[arg(long)]
    save: Option<PathBuf>,
}

fn at_least(least: usize) -> RangedU64ValueParser<usize> {
    (least as u64..).into()
}

impl Options {
    fn dtype(&self) -> Result<DType> {
        let default = if self.gpus > 0 { "bf16" } else { "f32" };
        let dtype = self.dtype.as_deref().unwrap_or(default).parse()?;
        ensure!(dtype != DType::BF16 || self.gpus > 0, "in candle, bf16 needs a GPU");
        Ok(dtype)
    }

    fn learning_rate(&self) -> f64 {
        let for_sft = if self.tiny { 3e-3 } else { 2e-5 };
        self.learning_rate.unwrap_or(if self.task == Task::Sft { for_sft } else { for_sft / 10.0 })
    }
}

fn run(options: &Options) -> Result<()> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} steps, {eta} left{msg}")?;
    let bar = ProgressBar::new(options.steps as u64).with_style(style);
    let losses = launch::train(options, |step| {
        bar.set_message(format!(", gradient norm {:.3}", step.gradient_norm));
        bar.inc(1);
        let print = || writeln!(std::io::stdout(), "step {} loss {:.6}", step.number, step.loss);
        bar.suspend(print)?;
        Ok(step.loss)
    })?;
    bar.finish_and_clear();
    // Of several processes, only the first has losses.
    if !losses.is_empty() {
        let path = options.plot.display();
        plot::draw(&options.plot, &losses).with_context(|| format!("cannot write {path}"))?;
        eprintln!("the loss plot is in {path}");
    }
    Ok(())
}

fn main() -> ExitCode {
    exit_code(run(&Options::parse()))
}
