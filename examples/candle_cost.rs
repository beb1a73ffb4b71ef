//! Time and peak memory of both passes through the candle op and through candle's unfused
//! attention, on the CPU in f32.
//!
//! ```sh
//! cargo run --release --features candle --example candle_cost -- 256 2048
//! ```

#[path = "train/unfused.rs"]
mod unfused;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::{Device, Var};
use clap::Parser;
use ringattn::candle::{Inputs, Tape};
use ringattn::{Attention, Config, Documents, Solo};

const HEADS: usize = 8;
const KV_HEADS: usize = 2;
const DIM: usize = 64;

/// Compares the candle op with unfused attention on one causal document.
#[derive(Parser)]
struct Options {
    /// The lengths to measure.
    #[arg(default_values_t = [256, 2048])]
    tokens: Vec<usize>,
    /// The time is the least of this many runs.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;
static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

fn count(layout: Layout) {
    PEAK.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Prints the best time, and the most memory held beyond what was held before.
fn measure(name: &str, tokens: usize, runs: u32, passes: impl Fn() -> Result<()>) -> Result<()> {
    let (before, mut best) = (HELD.load(Relaxed), Duration::MAX);
    PEAK.store(before, Relaxed);
    for _ in 0..runs {
        let start = Instant::now();
        passes()?;
        best = best.min(start.elapsed());
    }
    let (ms, mb) = (best.as_secs_f64() * 1e3, (PEAK.load(Relaxed) - before) as f64 / 1e6);
    println!("{tokens:>6} tokens  {name:<8} {ms:>9.1} ms {mb:>9.1} MB");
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
        measure("ringattn", tokens, runs, || {
            let tape = Tape::new(&attention);
            let out = tape.attend(&plan, Inputs::new(&q, &k, &v))?.out;
            Ok(tape.backward(&out.sum_all()?).map(drop)?)
        })?;

        let mask = unfused::causal_mask(&documents, tokens, &Device::Cpu)?.unsqueeze(0)?;
        measure("unfused", tokens, runs, || {
            Ok(unfused::attend(&q, &k, &v, &mask)?.sum_all()?.backward().map(drop)?)
        })?;
    }
    Ok(())
}
