//! The time of each pass on a device.

use std::time::Duration;

use anyhow::Result;
use criterion::{Criterion, Throughput};
use ringattn::half::bf16;
use ringattn::{Attention, DType, Device, Element, Schedule, Sharding, Solo, Strategy};

use crate::devices::DeviceName;
use crate::lone_rank::{LoneRank, Replies};
use crate::passes::{Operands, Passes};
use crate::stopwatch::Stopwatch;
use crate::workloads::{Workload, Workloads};
use crate::{Group, bench, group, named, open, resized};

pub type Pass = fn(&mut Passes) -> ringattn::Result<()>;
pub const PASSES: [(&str, Pass); 2] =
    [("forward", Passes::forward), ("backward", Passes::backward)];

const CPU_TOKENS: usize = 8192;

pub fn on_gpu(criterion: &mut Criterion, workloads: &Workloads) -> Result<()> {
    for name in [DeviceName::Cuda, DeviceName::CudaSm80] {
        let Some(device) = open(name, &name.to_string()) else { continue };
        let (mut group, mut stopwatch) =
            (group(criterion, &name.to_string()), Stopwatch::new(name, &device)?);
        for workload in &workloads.kernel {
            both_passes(&mut group, &workload.name, &mut stopwatch, |_| {
                single_rank(&device, workload, bf16::from_f32)
            });
        }
    }
    Ok(())
}

/// Under balanced sharding and the ring. Packing, unpacking and summing rows are timed too.
pub fn shares(criterion: &mut Criterion, workloads: &Workloads) -> Result<()> {
    let Some(device) = open(DeviceName::Cuda, "share") else { return Ok(()) };
    let mut stopwatch = Stopwatch::new(DeviceName::Cuda, &device)?;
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
    let (config, communicator) = (workload.config(), LoneRank::new(rank, workload.ranks));
    let sharding = Sharding::balanced(&workload.documents()?, &[&config], workload.ranks)?;
    let attention = Attention::new(device.clone(), communicator.clone())?;
    let plan = attention.plan(&sharding, &config.strategy(Strategy::Ring))?;
    let operands = Operands::random(workload, plan.rows(), bf16::from_f32);
    communicator.reply_with(Replies::Noise);
    let mut passes = Passes::run(&attention, plan, &operands)?;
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
        both_passes(&mut cpu, name, &mut stopwatch, |_| single_rank(&device, &workload, |x| x));
    }
    cpu.finish();

    let (documents, config) = (micro.documents()?, micro.config());
    let prepare = || Ok(Operands::random(micro, documents.rows(), |x| x));
    bench(
        group(criterion, "reference").sample_size(10),
        "llama-micro/both",
        prepare,
        |operands, runs| {
            let both = || Ok(operands.reference(&documents, &config).all().map(drop)?);
            Ok(stopwatch.time(runs, both)?.into_iter().sum())
        },
    );
    Ok(())
}

/// Throughput counts visible pairs of a query and a key.
pub fn growth(criterion: &mut Criterion, workloads: &Workloads) -> Result<()> {
    let mut group = group(criterion, "growth");
    for (name, tokens) in [(DeviceName::Cuda, 32_768), (DeviceName::Cpu, 2048)] {
        let Some(device) = open(name, &format!("growth/{name}")) else { continue };
        let mut stopwatch = Stopwatch::new(name, &device)?;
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
                let passes = single_rank(&device, &workload, bf16::from_f32)?;
                eprintln!("{id}: {} bytes of scratch", passes.plan.scratch_bytes(DType::Bf16));
                Ok(passes)
            });
        }
    }
    Ok(())
}

pub fn single_rank<T: Element>(
    device: &Device,
    workload: &Workload,
    round: fn(f32) -> T,
) -> Result<Passes> {
    let attention = Attention::new(device.clone(), Solo)?;
    let plan = attention.plan(&workload.documents()?, &workload.config())?;
    let operands = Operands::random(workload, plan.rows(), round);
    Ok(Passes::run(&attention, plan, &operands)?)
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
            |passes, runs| {
                Ok(stopwatch.time(runs, || Ok(pass(passes)?))?.into_iter().sum::<Duration>())
            },
        );
    }
}
