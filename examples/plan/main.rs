//! Shows what each sharding and strategy would cost, with no GPU.
//!
//! ```text
//! cargo run --release --example plan -- --lengths 47000,22000,9000,53072 --ranks 8 --svg plan.svg
//! cargo run --release --example plan -- benches/workloads.json --json
//! cargo run --release --example plan -- --lengths 12 --ranges 0..12:0..12:causal,3..8:3..8:full --draw-mask
//! ```

mod mask;
mod picture;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use mask::MaskOptions;
use ringattn::{Cluster, Config, Documents, RankCost, Schedule, Sharding, Strategy};
use ringattn_support::errors::exit_code;
use ringattn_support::workloads::Workloads;

/// Prints the work, traffic and memory of context-parallel attention.
#[derive(Parser)]
struct Arguments {
    /// A workloads file. Its "parallel" workloads are planned.
    #[arg(required_unless_present = "lengths", conflicts_with = "lengths")]
    workloads: Option<PathBuf>,
    /// The lengths of documents, separated by commas. They are causal, unless the mask says otherwise.
    #[arg(long, value_delimiter = ',')]
    lengths: Vec<usize>,
    /// The number of ranks [default: the workload's own, or 8].
    #[arg(long)]
    ranks: Option<usize>,
    /// Query heads, with --lengths.
    #[arg(long, default_value_t = 32, conflicts_with = "workloads")]
    heads: usize,
    /// KV heads, with --lengths.
    #[arg(long, default_value_t = 8, conflicts_with = "workloads")]
    kv_heads: usize,
    /// The head dim, with --lengths.
    #[arg(long, default_value_t = 128, conflicts_with = "workloads")]
    head_dim: usize,
    /// KV heads that travel at once [default: automatic].
    #[arg(long)]
    heads_k_stride: Option<usize>,
    /// Ranks in one node.
    #[arg(long, default_value_t = Cluster::default().ranks_per_node)]
    ranks_per_node: usize,
    /// GB/s of one rank inside its node.
    #[arg(long, default_value_t = Cluster::default().node_gb_per_s)]
    node_gb_per_s: u32,
    /// GB/s of one rank between nodes.
    #[arg(long, default_value_t = Cluster::default().network_gb_per_s)]
    network_gb_per_s: u32,
    /// TFLOP/s of attention on one rank.
    #[arg(long, default_value_t = Cluster::default().tflops)]
    tflops: u32,
    /// Leaves out the line for each rank.
    #[arg(long)]
    summary: bool,
    /// Prints one JSON line for each workload, under balanced sharding and ring.
    #[arg(long)]
    json: bool,
    /// Draws who owns and who needs which tokens.
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Draws the mask as text, and prints nothing else.
    #[arg(long, conflicts_with_all = ["json", "summary"])]
    draw_mask: bool,
    #[command(flatten)]
    mask: MaskOptions,
}

struct Job {
    name: String,
    documents: Documents,
    config: Config,
    ranks: usize,
}

impl Arguments {
    fn cluster(&self) -> Cluster {
        let Self { ranks_per_node, node_gb_per_s, network_gb_per_s, tflops, .. } = *self;
        Cluster { ranks_per_node, node_gb_per_s, network_gb_per_s, tflops }
    }

    fn jobs(&self) -> Result<Vec<Job>> {
        let job = |name: &str, documents, config: Config, ranks| {
            let config = self.mask.with_window(config).heads_k_stride(self.heads_k_stride);
            Job {
                name: name.into(),
                documents,
                config: config.cluster(self.cluster()),
                ranks: self.ranks.unwrap_or(ranks),
            }
        };
        let Some(path) = &self.workloads else {
            let config = self.mask.config(Config::new(self.heads, self.kv_heads, self.head_dim));
            return Ok(vec![job("documents", self.mask.documents(&self.lengths)?, config, 8)]);
        };
        let workloads = Workloads::read(path)?.parallel;
        ensure!(!workloads.is_empty(), "{} has no \"parallel\" workloads", path.display());
        workloads
            .iter()
            .map(|each| Ok(job(&each.name, each.documents()?, each.config(), each.ranks)))
            .collect()
    }
}

impl Job {
    fn shardings(&self) -> Result<[(&'static str, Sharding); 3]> {
        Ok([
            ("contiguous", Sharding::contiguous(&self.documents, self.ranks)?),
            ("zigzag", Sharding::zigzag(&self.documents, self.ranks)?),
            ("balanced", Sharding::balanced(&self.documents, &[&self.config], self.ranks)?),
        ])
    }

    fn schedule(&self, sharding: &Sharding, strategy: Strategy) -> Result<Schedule> {
        Ok(Schedule::new(sharding, &self.config.clone().strategy(strategy))?)
    }

    fn costs(&self, schedule: &Schedule) -> Result<Costs> {
        Ok(Costs((0..self.ranks).map(|rank| schedule.cost(rank)).collect::<Result<_, _>>()?))
    }
}

/// One for each rank.
struct Costs(Vec<RankCost>);

fn received_mb(cost: &RankCost) -> f64 {
    (cost.forward_received_bytes + cost.backward_received_bytes) as f64 / 1e6
}

fn buffer_mb(cost: &RankCost) -> f64 {
    cost.buffer_bytes as f64 / 1e6
}

fn modelled_ms(cost: &RankCost) -> f64 {
    cost.modelled_time.as_secs_f64() * 1e3
}

impl Costs {
    fn mean(&self, of: fn(&RankCost) -> f64) -> f64 {
        self.0.iter().map(of).sum::<f64>() / self.0.len() as f64
    }

    fn most(&self, of: fn(&RankCost) -> f64) -> f64 {
        self.0.iter().map(of).fold(0.0, f64::max)
    }

    /// A rank's pairs over the mean. With no pairs at all, the ranks are even.
    fn relative_work(&self, cost: &RankCost) -> f64 {
        let mean = self.mean(|cost| cost.pairs as f64);
        if mean > 0.0 { cost.pairs as f64 / mean } else { 1.0 }
    }

    fn imbalance(&self) -> f64 {
        self.0.iter().max_by_key(|cost| cost.pairs).map_or(1.0, |cost| self.relative_work(cost))
    }
}

fn print_json(out: &mut impl Write, job: &Job) -> Result<()> {
    let sharding = Sharding::balanced(&job.documents, &[&job.config], job.ranks)?;
    let costs = job.costs(&job.schedule(&sharding, Strategy::Ring)?)?;
    let line = serde_json::json!({
        "name": job.name,
        "imbalance": costs.imbalance(),
        "received_mb_per_rank": costs.mean(received_mb),
    });
    Ok(writeln!(out, "{line}")?)
}

fn print_table(out: &mut impl Write, job: &Job, arguments: &Arguments) -> Result<()> {
    let Job { name, documents, ranks, .. } = job;
    let (shardings, ranks_per_node) = (job.shardings()?, arguments.ranks_per_node);
    let mut strategies = vec![Strategy::Ring, Strategy::AllGather, Strategy::Ulysses];
    if *ranks > ranks_per_node && ranks % ranks_per_node == 0 {
        strategies.push(Strategy::Hybrid { ranks_per_node });
    }
    writeln!(
        out,
        "{name}: {} tokens in {} documents on {ranks} ranks",
        documents.tokens(),
        documents.count()
    )?;
    writeln!(
        out,
        "{:32}  work/mean  received MB  buffers MB  modelled ms",
        "sharding   strategy   stride"
    )?;
    for (sharding_name, sharding) in &shardings {
        let automatic = Schedule::new(sharding, &job.config)?.strategy();
        for &strategy in &strategies {
            let schedule = job.schedule(sharding, strategy)?;
            let costs = job.costs(&schedule)?;
            let mut line = |label: String, [work, received, buffers, time]: [f64; 4]| {
                writeln!(out, "{label:32} {work:10.3} {received:12.1} {buffers:11.1} {time:12.2}")
            };
            let mark = if strategy == automatic { "*" } else { "" };
            line(
                format!("{sharding_name:10} {strategy:10} {:6} {mark}", schedule.heads_k_stride()),
                [
                    costs.imbalance(),
                    costs.mean(received_mb),
                    costs.most(buffer_mb),
                    costs.most(modelled_ms),
                ],
            )?;
            for (rank, cost) in costs.0.iter().enumerate().filter(|_| !arguments.summary) {
                let figures = [
                    costs.relative_work(cost),
                    received_mb(cost),
                    buffer_mb(cost),
                    modelled_ms(cost),
                ];
                line(format!("    rank {rank}"), figures)?;
            }
        }
    }
    Ok(writeln!(out)?)
}

fn run(arguments: &Arguments) -> Result<()> {
    let (jobs, mut out) = (arguments.jobs()?, std::io::stdout().lock());
    if let Some(path) = &arguments.svg {
        picture::draw(path, &jobs)?;
    }
    if arguments.draw_mask {
        let draw = |job: &Job| Ok(write!(out, "{}", mask::picture(&job.documents, &job.config)?)?);
        return jobs.iter().try_for_each(draw);
    }
    if arguments.json {
        return jobs.iter().try_for_each(|job| print_json(&mut out, job));
    }
    jobs.iter().try_for_each(|job| print_table(&mut out, job, arguments))?;
    let Cluster { ranks_per_node, node_gb_per_s, network_gb_per_s, tflops } = arguments.cluster();
    Ok(writeln!(
        out,
        "* is the automatic choice. A strategy's line has the mean bytes, and the most of the rest.\n\
         Figures are for one layer, both passes and 16-bit tensors.\n\
         Times are a model, not a measurement: {tflops} TFLOP/s, {node_gb_per_s} GB/s inside nodes \
         of {ranks_per_node}, {network_gb_per_s} GB/s between them."
    )?)
}

fn main() -> ExitCode {
    exit_code(run(&Arguments::parse()))
}
