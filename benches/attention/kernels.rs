//! The time of each pass on a device.

use std::time::Duration;

use anyhow::Result;
use criterion::{Criterion, Throughput};
use ringattn::{DType, Device, Documents, Schedule};
use ringattn_support::backend::Backend;
use ringattn_support::lone_rank::{LoneRank, Replies};
use ringattn_support::passes::{Passes, random_problem};
use ringattn_support::stopwatch::Stopwatch;
use ringattn_support::workloads::{Workload, Workloads, named};

use crate::{Group, bench, group, open, resized};

pub type Pass = fn(&mut Passes) -> Result<()>;
pub const PASSES: [(&str, Pass); 2] =
    [("forward", Passes::forward), ("backward", Passes::backward)];

const CPU_TOKENS: usize = 8192;

pub fn on_gpu(criterion: &mut Criterion, workloads: &Workloads) -> Result<()> {
    for name in [Backend::Cuda, Backend::CudaSm80] {
        let Some((device, mut stopwatch)) = open(name, &name.to_string()) else { continue };
        let mut group = group(criterion, &name.to_string());
        for workload in &workloads.kernel {
            both_passes(&mut group, &workload.name, &mut stopwatch, |_| {
                Passes::alone(&device, workload, DType::Bf16)
            });
        }
    }
    Ok(())
}

/// Each rank's share of a ring with balanced sharding. Packing, unpacking and summing rows are timed too.
pub fn shares(criterion: &mut Criterion, workloads: &Workloads) -> Result<()> {
    let Some((device, mut stopwatch)) = open(Backend::Cuda, "share") else { return Ok(()) };
    let mut group = group(criterion, "share");
    for workload in &workloads.parallel {
        for rank in 0..workload.ranks {
            let name = format!("{}/rank{rank}", workload.name);
            both_passes(&mut group, &name, &mut stopwatch, |pass| {
                share(&device, workload, rank, pass)
            });
        }
    }
    Ok(())
}

fn share(device: &Device, workload: &Workload, rank: usize, pass: Pass) -> Result<Passes> {
    let communicator = LoneRank::new(rank, workload.ranks);
    let (attention, plan) = communicator.plan_ring(device, workload)?;
    let own = random_problem(workload, Documents::from_lengths(&[plan.rows()])?, DType::Bf16);
    communicator.reply_with(Replies::Noise);
    let mut passes = Passes::run(attention, plan, own)?;
    // The passes lay their buffers out differently, so the one to be timed fills them last.
    pass(&mut passes)?;
    communicator.reply_with(Replies::Nothing);
    Ok(passes)
}

pub fn on_cpu(criterion: &mut Criterion, workloads: &Workloads) -> Result<()> {
    let (device, micro) = (Device::cpu(), named(&workloads.kernel, "llama-micro")?);
    let (mut cpu, mut stopwatch) = (group(criterion, "cpu"), Stopwatch::Wall(device.clone()));
    cpu.sample_size(10);
    for name in ["llama-micro", "llama-sft", "llama-4k"] {
        let workload = resized(named(&workloads.kernel, name)?, CPU_TOKENS, 1);
        both_passes(&mut cpu, name, &mut stopwatch, |_| {
            Passes::alone(&device, &workload, DType::F32)
        });
    }
    cpu.finish();

    let prepare = || Ok(random_problem(micro, micro.documents()?, DType::F32));
    bench(
        group(criterion, "reference").sample_size(10),
        "llama-micro/both",
        prepare,
        |problem, runs| {
            let both = || Ok(problem.reference().all().map(drop)?);
            Ok(stopwatch.time(runs, both)?.into_iter().sum())
        },
    );
    Ok(())
}

/// Throughput counts visible pairs of a query and a key.
pub fn growth(criterion: &mut Criterion, workloads: &Workloads) -> Result<()> {
    let mut group = group(criterion, "growth");
    for (name, tokens) in [(Backend::Cuda, 32_768), (Backend::Cpu, 2048)] {
        let Some((device, mut stopwatch)) = open(name, &format!("growth/{name}")) else { continue };
        let packed = named(&workloads.kernel, "llama-sft")?;
        let one_document = |tokens| Workload { seqlens: vec![tokens], ..packed.clone() };
        for (shape, workload) in [
            ("packed", resized(packed, tokens, 1)),
            ("packed", resized(packed, tokens, 10)),
            ("one-document", one_document(tokens / 8)),
            ("one-document", one_document(tokens / 8 * 10)),
        ] {
            let (documents, config) = (workload.documents()?, workload.config());
            group.throughput(Throughput::Elements(
                Schedule::new(&documents, &config)?.cost(0)?.pairs,
            ));
            let id = format!("{name}/{shape}/{}", documents.rows());
            both_passes(&mut group, &id, &mut stopwatch, |_| {
                let passes = Passes::alone(&device, &workload, DType::Bf16)?;
                eprintln!("{id}: {} bytes of scratch", passes.plan.scratch_bytes(DType::Bf16));
                Ok(passes)
            });
        }
    }
    Ok(())
}

fn both_passes(
    group: &mut Group<'_>,
    name: &str,
    stopwatch: &mut Stopwatch,
    prepare: impl Fn(Pass) -> Result<Passes>,
) {
    for (pass_name, pass) in PASSES {
        bench(
            group,
            &format!("{name}/{pass_name}"),
            || prepare(pass),
            |passes, runs| Ok(stopwatch.time(runs, || pass(passes))?.into_iter().sum::<Duration>()),
        );
    }
}
