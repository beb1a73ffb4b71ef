//! Time and peak memory of both passes on the CPU in f32: by a direct call, through the candle op,
//! and through candle's unfused attention.
//!
//! ```sh
//! scripts/run candle_cost 16 256 2048
//! ```

use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::{Device, Var};
use clap::Parser;
use ringattn::candle::{Inputs, Tape};
use ringattn::{Attention, Config, Documents, Solo, View};
use ringattn_support::{heap, unfused};

#[global_allocator]
static ALLOCATOR: heap::Metered = heap::Metered;

const HEADS: usize = 8;
const KV_HEADS: usize = 2;
const DIM: usize = 64;

/// Compares the candle op with a direct call and with unfused attention, on one causal document.
#[derive(Parser)]
struct Options {
    /// The lengths to measure.
    #[arg(default_values_t = [16, 256, 2048])]
    tokens: Vec<usize>,
    /// The time is the least of this many runs.
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

/// Prints the best time, and the most memory held beyond what was held before.
fn measure(name: &str, tokens: usize, runs: u32, passes: impl Fn() -> Result<()>) -> Result<()> {
    let (best, bytes) = heap::peak_of(|| {
        (0..runs).try_fold(Duration::MAX, |best, _| {
            let start = Instant::now();
            passes().map(|()| best.min(start.elapsed()))
        })
    });
    let (ms, mb) = (best?.as_secs_f64() * 1e3, bytes as f64 / 1e6);
    println!("{tokens:>6} tokens  {name:<8} {ms:>10.3} ms {mb:>9.2} MB");
    Ok(())
}

fn main() -> Result<()> {
    let Options { tokens, runs } = Options::parse();
    for tokens in tokens {
        let documents = Documents::from_lengths(&[tokens])?;
        let random = |heads| Var::randn(0_f32, 1.0, (1, tokens, heads, DIM), &Device::Cpu);
        let (q, k, v) = (random(HEADS)?, random(KV_HEADS)?, random(KV_HEADS)?);
        let attention = Attention::new(ringattn::Device::cpu(), Solo)?;
        let plan = attention.plan(&documents, &Config::new(HEADS, KV_HEADS, DIM).causal())?;

        let values = |x: &Var| x.flatten_all()?.to_vec1::<f32>();
        let values = [values(&q)?, values(&k)?, values(&v)?];
        let view = |input: usize, heads| View::from_slice(&values[input], [tokens, heads, DIM]);
        let views = [view(0, HEADS)?, view(1, KV_HEADS)?, view(2, KV_HEADS)?];
        let direct = || {
            let inputs = ringattn::Inputs::new(&views[0], &views[1], &views[2]);
            let saved = attention.forward(&plan, &inputs)?;
            Ok(attention.backward(&plan, &inputs, &saved, &views[0]).map(drop)?)
        };
        // The workspace and the threads' buffers stay, and would count against the first alone.
        direct()?;
        measure("direct", tokens, runs, direct)?;

        measure("op", tokens, runs, || {
            let tape = Tape::new(&attention);
            let out = tape.attend(&plan, Inputs::new(&q, &k, &v))?.out;
            // candle starts from a gradient of ones, in any shape.
            Ok(tape.backward(&out).map(drop)?)
        })?;

        let mask = unfused::causal_mask(&documents, tokens, &Device::Cpu)?.unsqueeze(0)?;
        measure("unfused", tokens, runs.min(3), || {
            Ok(unfused::attend(&q, &k, &v, &mask)?.backward().map(drop)?)
        })?;
    }
    Ok(())
}
