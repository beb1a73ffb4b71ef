//! The host's time to plan and to enqueue.
//!
//! An emulated GPU runs the same tile lists and launch code as a real one, without the driver.

use std::time::{Duration, Instant};

use anyhow::Result;
use criterion::{Criterion, Throughput};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use ringattn::{Attention, DType, Device, Documents, Sharding, Solo};
use ringattn_support::backend::Backend::{self, *};
use ringattn_support::lone_rank::LoneRank;
use ringattn_support::passes::Passes;
use ringattn_support::workloads::{Sparse, Workload, Workloads, named};

use crate::kernels::PASSES;
use crate::{bench, group, open, resized};

const GPUS: [Backend; 3] = [Cuda, EmulatedSm90, EmulatedSm80];

/// From lengths to a finished plan. With several ranks, that includes balanced sharding.
pub fn planning(criterion: &mut Criterion, workloads: &Workloads) -> Result<()> {
    let tenfold = resized(named(&workloads.kernel, "llama-sft")?, usize::MAX, 10);
    let tenfold = Workload { name: "llama-sft-x10".into(), ..tenfold };
    let long = named(&workloads.kernel, "llama-32k")?;
    let longer = [("llama-128k", 1 << 17), ("llama-1m", 1 << 20)].map(|(name, length)| Workload {
        name: name.into(),
        seqlens: vec![length],
        ..long.clone()
    });
    let eight_ranks = workloads.parallel.iter().filter(|workload| workload.ranks == 8);
    let large = Vec::from_iter(eight_ranks.map(on_512_ranks));

    let mut group = group(criterion, "plan");
    for name in GPUS.into_iter().chain([Cpu]) {
        let Some((device, _)) = open(name, &format!("plan/{name}")) else { continue };
        for workload in workloads.kernel.iter().chain([&tenfold]).chain(&longer) {
            let prepare = || Ok((Attention::new(device.clone(), Solo)?, workload.config()));
            bench(
                &mut group,
                &format!("{name}/{}", workload.name),
                prepare,
                |(attention, config), runs| {
                    host_time(&device, runs, || Ok(attention.plan(&workload.documents()?, config)?))
                },
            );
        }
        for workload in workloads.parallel.iter().chain(&large) {
            let (ranks, config) = (workload.ranks, workload.config());
            let prepare = || Ok(Attention::new(device.clone(), LoneRank::new(ranks / 2, ranks))?);
            bench(&mut group, &format!("{name}/{}", workload.name), prepare, |attention, runs| {
                host_time(&device, runs, || {
                    let sharding = Sharding::balanced(&workload.documents()?, &[&config], ranks)?;
                    Ok(attention.plan(&sharding, &config)?)
                })
            });
        }
    }
    Ok(())
}

/// From a list of ranges to a finished plan: blocks of 64 queries that see 16 blocks of keys each.
/// Equal throughputs mean linear growth.
pub fn planning_ranges(criterion: &mut Criterion, workloads: &Workloads) -> Result<()> {
    const BLOCK: usize = 64;
    const SEEN: usize = 16;
    let sparse = Sparse { block: BLOCK.try_into()?, seen: SEEN.try_into()? };
    let config = named(&workloads.kernel, "llama-32k")?.config();
    let mut group = group(criterion, "ranges");
    for name in GPUS.into_iter().chain([Cpu]) {
        let Some((device, _)) = open(name, &format!("ranges/{name}")) else { continue };
        for (count, ranks) in
            [10_000, 100_000, 1_000_000].into_iter().flat_map(|n| [(n, 1), (n, 8)])
        {
            let prepare = || {
                let dense = Documents::from_lengths(&[count / SEEN * BLOCK])?;
                let attention = Attention::new(device.clone(), LoneRank::new(ranks / 2, ranks))?;
                Ok((attention, sparse.ranges(&dense), dense))
            };
            group.throughput(Throughput::Elements(count as u64));
            let name = format!("{name}/{count}-on-{ranks}");
            bench(&mut group, &name, prepare, |(attention, ranges, dense), runs| {
                host_time(&device, runs, || {
                    let documents = dense.clone().with_ranges(ranges.iter().cloned())?;
                    Ok(attention
                        .plan(&Sharding::balanced(&documents, &[&config], ranks)?, &config)?)
                })
            });
        }
    }
    Ok(())
}

/// The same tokens for each rank: one document 64 times as long, or 64 times as many, shuffled.
fn on_512_ranks(workload: &Workload) -> Workload {
    let mut seqlens = match workload.seqlens[..] {
        [length] => vec![64 * length],
        _ => workload.seqlens.repeat(64),
    };
    seqlens.shuffle(&mut rand_chacha::ChaCha8Rng::seed_from_u64(0));
    Workload {
        name: workload.name.replace("cp8", "cp512"),
        ranks: 512,
        seqlens,
        ..workload.clone()
    }
}

/// The batch is tiny, so that an emulated GPU finishes it quickly.
pub fn enqueuing(criterion: &mut Criterion, workloads: &Workloads) -> Result<()> {
    let llama = named(&workloads.kernel, "llama-micro")?;
    let tiny = Workload { heads: 4, kv_heads: 1, seqlens: vec![8], ..llama.clone() };
    let mut group = group(criterion, "enqueue");
    for name in GPUS {
        let Some((device, _)) = open(name, &format!("enqueue/{name}")) else { continue };
        for (pass_name, pass) in PASSES {
            let prepare = || Passes::alone(&device, &tiny, DType::Bf16);
            bench(&mut group, &format!("{name}/{pass_name}"), prepare, |passes, runs| {
                host_time(&device, runs, || pass(passes))
            });
        }
    }
    Ok(())
}

/// The total time of `runs` calls, without that of waiting for the device or dropping the results.
fn host_time<T>(
    device: &Device,
    runs: usize,
    mut call: impl FnMut() -> Result<T>,
) -> Result<Duration> {
    /// Few enough that the device's queue never fills.
    const RUNS_BETWEEN_WAITS: usize = 32;
    let mut total = Duration::ZERO;
    for run in 0..runs {
        if run % RUNS_BETWEEN_WAITS == 0 {
            device.synchronize()?;
        }
        let started = Instant::now();
        let _result = call()?;
        total += started.elapsed();
    }
    Ok(total)
}
