//! Starts the ranks, as threads or as NCCL processes, and runs the steps on each.

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use ringattn::train::{Mesh, Sampler};
use ringattn::{Attention, Communicator, Group, Launch, Nccl, NcclOptions, Threads};

use crate::checkpoint::Checkpoint;
use crate::trainer::{Rank, Step, Trainer};
use crate::{Options, data};

/// Trains, and returns what `observe` made of each step. It is called on rank 0 alone.
pub fn train<T: Send>(
    options: &Options,
    observe: impl Fn(Step) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let launch = options.nccl.then(Launch::from_env).transpose()?;
    let (rank, ranks) = launch.as_ref().map_or((0, options.ranks), |at| (at.rank(), at.size()));
    let mesh = Mesh::new(rank, ranks, options.degree.unwrap_or(ranks))?;
    let rate = options.learning_rate();
    ensure!(rate.is_finite() && rate > 0.0, "the learning rate is {rate}, but must be positive");
    let text = data::read_text(options)?;
    let checkpoint = if options.tiny {
        Checkpoint::tiny(options.seed)?
    } else {
        let context = || format!("cannot load the checkpoint {}", options.model);
        Checkpoint::load(&options.model).with_context(context)?
    };
    let paragraphs = data::paragraphs(&text, &checkpoint, options.max_tokens)?;
    let run = |rank: Rank| run_steps(options, &checkpoint, &paragraphs, rank, &observe);

    if let Some(launch) = launch {
        let (tensors, device) = open_device(options, launch.local_rank())?;
        let world = Nccl::from_launch(&device, &launch, NcclOptions::default())?;
        let attention = Attention::new(device.clone(), world.split(mesh.group())?)?;
        return run(Rank { mesh, device: tensors, attention, world: Group::new(device, world)? });
    }

    let mut observations = Threads::run(ranks, |world| {
        let mesh = Mesh::new(world.rank(), ranks, mesh.degree())?;
        let (tensors, device) = open_device(options, world.rank())?;
        let attention = Attention::new(device.clone(), world.split(mesh.group())?)?;
        run(Rank { mesh, device: tensors, attention, world: Group::new(device, world)? })
    })?;
    Ok(observations.swap_remove(0))
}

fn open_device(options: &Options, rank: usize) -> Result<(Device, ringattn::Device)> {
    let device = match rank.checked_rem(options.gpus) {
        Some(ordinal) => {
            ensure!(cfg!(feature = "candle-cuda"), "--gpus needs the feature `candle-cuda`");
            Device::new_cuda_with_stream(ordinal)?
        }
        None => Device::Cpu,
    };
    Ok((device.clone(), ringattn::candle::device(&device)?))
}

fn run_steps<T>(
    options: &Options,
    checkpoint: &Checkpoint,
    paragraphs: &[Vec<u32>],
    rank: Rank,
    observe: impl Fn(Step) -> Result<T>,
) -> Result<Vec<T>> {
    let is_first = rank.world.rank() == 0;
    let mut trainer = Trainer::new(options, checkpoint, rank)?;
    // One order for the whole world: each step is divided among the groups by its cost.
    let sampler = Sampler::new(paragraphs.len(), 1)?.shuffled(options.seed);
    let (mut observations, mut steps) = (Vec::new(), 1..=options.steps);
    for epoch in 0.. {
        for (samples, number) in sampler.epoch(epoch, 0)?.chunks(options.batch).zip(&mut steps) {
            let batch = Vec::from_iter(samples.iter().map(|sample| &*paragraphs[sample.index]));
            let step = trainer.step(number, &batch)?;
            observations.extend(is_first.then(|| observe(step)).transpose()?);
        }
        if steps.is_empty() {
            break;
        }
    }
    if let Some(path) = options.save.as_ref().filter(|_| is_first) {
        safetensors::serialize_to_file(&trainer.policy.weights, None, path)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(observations)
}
