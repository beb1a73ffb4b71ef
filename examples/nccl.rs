//! Runs both passes with one process for each rank, and checks them against a single rank's.
//!
//! ```sh
//! cargo build --release --example nccl
//! torchrun --nproc-per-node 8 --no-python target/release/examples/nccl
//! target/release/examples/nccl --share-gpu 4            # starts four ranks on GPU 0
//! target/release/examples/nccl --share-gpu 4 --kill 2   # the others must name rank 2
//! target/release/examples/nccl --share-gpu 2 --stall 1 --deadline 10
//! ```

use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use ringattn::reference::largest_error;
use ringattn::{
    Attention, Communicator, Config, Device, Documents, Error, Gradients, Group, Launch, Nccl,
    NcclOptions, Sharding, Solo, Strategy,
};
use ringattn_support::errors::exit_code;
use ringattn_support::expected::{Expected, NAMES, tensors};
use ringattn_support::problem::{Heads, Problem};
use ringattn_support::ranks::{Job, both_passes, compute};

/// Checks attention over NCCL. Start it with torchrun, srun or mpirun, or with --share-gpu.
#[derive(Parser)]
struct Options {
    /// Starts this many ranks itself, all on GPU 0 and talking over loopback.
    #[arg(long, value_name = "RANKS", value_parser = clap::value_parser!(u8).range(2..))]
    share_gpu: Option<u8>,
    /// Kills this rank between two steps. The others succeed if they get an error that names it.
    #[arg(long, value_name = "RANK")]
    kill: Option<usize>,
    /// Holds this rank back between two steps. The others succeed if they give up at the deadline.
    #[arg(long, value_name = "RANK", conflicts_with = "kill")]
    stall: Option<usize>,
    /// How long a rank waits for the others.
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    deadline: u64,
}

impl Options {
    fn check(&self, ranks: usize) -> Result<()> {
        let victim = self.kill.or(self.stall);
        ensure!(victim.is_none_or(|rank| rank < ranks), "--kill or --stall names no rank");
        Ok(())
    }
}

fn main() -> ExitCode {
    exit_code(run(Options::parse()))
}

fn run(options: Options) -> Result<()> {
    if let Some(ranks) = options.share_gpu {
        return start_ranks(ranks.into(), &options);
    }
    let launch = Launch::from_env()?;
    options.check(launch.size())?;
    let device = Device::cuda(launch.local_rank())?;
    let deadline = Duration::from_secs(options.deadline);
    let world = Nccl::from_launch(&device, &launch, NcclOptions::default().deadline(deadline))?;

    let attention = Attention::new(device.clone(), world.clone())?;
    compare_with_one_rank(&attention)?;
    if let Some(victim) = options.stall {
        return stall(attention.group(), &world, victim);
    }
    match options.kill {
        // Two sequence-parallel groups, side by side.
        None if launch.size() >= 4 => {
            compare_with_one_rank(&Attention::new(device, world.split(launch.rank() % 2)?)?)
        }
        None => Ok(()),
        Some(victim) => survive(&attention, victim),
    }
}

fn compare_with_one_rank(attention: &Attention) -> Result<()> {
    let (group, documents) = (attention.group(), Documents::from_lengths(&[300, 1, 700, 47, 133])?);
    let problems =
        [Problem::random(documents, Heads::new(8, 2, 128), 0).with_options(Config::causal)];
    let [problem @ Problem { documents, config, operands }] = &problems;
    let alone = Attention::new(group.device().clone(), Solo)?;
    let single = compute(&alone, &alone.plan(documents, config)?, operands)?;
    // Sums run in another order, so the results may differ as much as either may from the truth.
    let bounds = Expected::new(problem)?.tolerances;

    let sharding = Sharding::balanced(documents, &[config], group.size())?;
    let own = Job::new(&problems, vec![sharding.clone()])?.shard(group.rank())?;
    let own = own.upload(group.device())?;
    for strategy in [Strategy::Ring, Strategy::AllGather, Strategy::Ulysses] {
        let plan = attention.plan(&sharding, &config.clone().strategy(strategy))?;
        let (saved, gradients) = both_passes(attention, &plan, &own)?;
        let Gradients { q, k, v, .. } = gradients.context("no d_out")?;
        let mut report = format!("{strategy} on {} ranks differs from one rank by", group.size());
        for (index, tensor) in [(0, saved.out), (2, q), (3, k), (4, v)] {
            let whole = group.gather(&sharding, &tensor)?.to_f32()?;
            let error = largest_error(&whole, tensors(&single)[index]);
            let (name, bound) = (NAMES[index], bounds[index]);
            ensure!(error <= bound, "{strategy}: {name} is off by {error:.2e}, past {bound:.2e}");
            report += &format!("  {name} {error:.1e}");
        }
        if group.rank() == 0 {
            println!("{report}");
        }
    }
    Ok(())
}

fn survive(attention: &Attention, victim: usize) -> Result<()> {
    let group = attention.group();
    // The first sum lets all ranks finish their checks. They wait in the second when the victim dies.
    let outcome = group.sum_scalars(&mut [0.0]).and_then(|()| {
        if group.rank() == victim {
            std::thread::sleep(Duration::from_secs(1));
            std::process::abort();
        }
        group.sum_scalars(&mut [0.0])
    });
    match outcome {
        Err(error @ Error::RankFailed { rank, .. }) if rank == victim => {
            ensure!(group.synchronize().is_err(), "a later call succeeded");
            println!("rank {} was told: {error}", group.rank());
            Ok(())
        }
        outcome => bail!("rank {victim} was killed, but rank {} got {outcome:?}", group.rank()),
    }
}

fn stall(group: &Group, world: &Nccl, victim: usize) -> Result<()> {
    while group.rank() == victim && world.check().is_ok() {
        std::thread::sleep(Duration::from_millis(100));
    }
    match group.sum_scalars(&mut [0.0]) {
        // The first rank to give up tells the others.
        Err(error) if error.to_string().contains("gave up after") => {
            println!("rank {} was told: {error}", group.rank());
            Ok(())
        }
        outcome => bail!("rank {victim} stalled, but rank {} got {outcome:?}", group.rank()),
    }
}

fn start_ranks(ranks: usize, options: &Options) -> Result<()> {
    options.check(ranks)?;
    // Without a GPU this gives one error, and not one from each rank.
    Device::cuda(0)?;
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let start = |rank: usize| {
        Command::new(std::env::current_exe()?)
            .arg(format!("--deadline={}", options.deadline))
            .args(options.kill.map(|victim| format!("--kill={victim}")))
            .args(options.stall.map(|victim| format!("--stall={victim}")))
            .envs(
                [
                    ("RANK", rank),
                    ("WORLD_SIZE", ranks),
                    ("LOCAL_RANK", 0),
                    ("RINGATTN_PORT", port.into()),
                ]
                .map(|(name, number)| (name, number.to_string())),
            )
            .envs([
                ("MASTER_ADDR", "127.0.0.1"),
                ("NCCL_SOCKET_IFNAME", "lo"),
                ("NCCL_IB_DISABLE", "1"),
            ])
            // NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
            .env("NCCL_HOSTID", format!("rank-{rank}"))
            .spawn()
    };
    let children = (0..ranks).map(start).collect::<Result<Vec<_>, _>>()?;
    let mut failed = Vec::new();
    for (rank, mut child) in children.into_iter().enumerate() {
        if child.wait()?.success() == (options.kill == Some(rank)) {
            failed.push(rank);
        }
    }
    ensure!(failed.is_empty(), "ranks {failed:?} failed");
    Ok(())
}

/// NCCL needs a GPU. The comparison does not.
#[test]
fn the_comparison_passes_on_threads() {
    let compare =
        |communicator| compare_with_one_rank(&Attention::new(Device::cpu(), communicator)?);
    ringattn::Threads::run(2, compare).unwrap();
}
