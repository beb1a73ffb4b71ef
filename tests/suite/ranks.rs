//! Several ranks give one rank's results.

use anyhow::{Context, Result, ensure};
use ringattn::{Config, DType, Documents, Strategy};
use ringattn_support::expected::{NAMES, tensors};
use ringattn_support::ranks::{download, widened};

use crate::Suite;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    for ranks in 1..=8 {
        suite.add(&format!("every_setup_on_{ranks}"), move |backend| every_setup(backend, ranks));
    }
    tests!(suite:
        document_ends, shard_end_is_no_document_end, window_wider_than_a_shard,
        padding_joins_no_document, idle_ranks, remote_gradients, error_does_not_grow_with_the_ring,
        heads_that_do_not_divide, stale_layout,
    );
}

const SMALL: Heads = Heads::new(2, 1, 8);

/// Runs every strategy with every sharding, twice, to compare the bits. Each such pair is tried with
/// every shape of heads and `heads_k_stride`, except that the slow emulator tries one for each pair.
fn every_setup(backend: Backend, ranks: usize) -> Result<()> {
    let mut problems = Vec::new();
    for heads in [Heads::new(4, 4, 16), Heads::new(8, 2, 16), Heads::new(14, 2, 16)] {
        let problem = Problem::causal(&[3, 257, 0, 64, 18], heads)?.with_sinks();
        problems.push((with_exact_lse(Expected::new(&problem)?), problem));
    }
    let mut variants = Vec::new();
    for (expected, problem) in &problems {
        variants.extend(divisors(problem.heads().kv).map(|stride| (expected, problem, stride)));
    }
    let share = if backend.is_emulated() { 1 } else { variants.len() };
    let mut variants = variants.iter().cycle().skip(ranks);
    for setup in Setup::each_strategy(ranks) {
        for placement in PLACEMENTS {
            for &(expected, problem, stride) in variants.by_ref().take(share) {
                let setup = Setup { placement, heads_k_stride: Some(stride), repeats: 1, ..setup };
                let checked = setup.check(backend, problem, expected);
                checked.with_context(|| format!("{:?}", problem.heads()))?;
            }
        }
    }
    Ok(())
}

/// Under every strategy and sharding, each query sees keys whose mean index is `means`.
fn probe(backend: Backend, problem: Problem, ranks: usize, means: &[f64]) -> Result<()> {
    let problem = problem.probe();
    for setup in Setup::each_strategy(ranks) {
        for placement in PLACEMENTS {
            let setup = Setup { placement, ..setup };
            let out = firsts(&setup.run(backend, &problem)?.out, problem.operands.q.width());
            close("out", &out, means, 0.0).with_context(|| format!("{setup:?}"))?;
        }
    }
    Ok(())
}

fn document_ends(backend: Backend) -> Result<()> {
    probe(backend, Problem::causal(&[3, 5], SMALL)?, 2, &[0.0, 0.5, 1.0, 3.0, 3.5, 4.0, 4.5, 5.0])
}

fn shard_end_is_no_document_end(backend: Backend) -> Result<()> {
    probe(backend, Problem::causal(&[8], SMALL)?, 2, &[0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5])
}

fn window_wider_than_a_shard(backend: Backend) -> Result<()> {
    let problem = Problem::causal(&[8], SMALL)?.with_options(|config| config.sliding_window(3));
    probe(backend, problem, 4, &[0.0, 0.5, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0])
}

fn padding_joins_no_document(backend: Backend) -> Result<()> {
    probe(backend, Problem::full(&[7], SMALL)?, 2, &[3.0; 7])
}

fn idle_ranks(backend: Backend) -> Result<()> {
    let mut placements = PLACEMENTS.into_iter().cycle();
    for ranks in 2..=4 {
        for length in 0..=4 * ranks + 1 {
            let problem = Problem::causal(&[length], SMALL)?.with_sinks();
            let expected = Expected::new(&problem)?;
            for setup in Setup::each_strategy(ranks) {
                for placement in placements.by_ref().take(if backend.is_emulated() { 1 } else { 4 })
                {
                    let checked = Setup { placement, ..setup }.check(backend, &problem, &expected);
                    checked.with_context(|| format!("{length} tokens"))?;
                }
            }
        }
    }
    Ok(())
}

fn remote_gradients(backend: Backend) -> Result<()> {
    let mut problem = Problem::causal(&[12], SMALL)?;
    problem.operands.d_out.iter_mut().for_each(|d_out| d_out.values[..8 * 16].fill(0.0));
    let expected = Expected::new(&problem)?;
    for setup in Setup::each_strategy(3) {
        let results = setup.check(backend, &problem, &expected)?;
        let mut first_rank = results.d_k[..4 * 8].iter().chain(&results.d_v[..4 * 8]);
        ensure!(first_rank.all(|&value| value != 0.0), "{setup:?}");
    }
    Ok(())
}

/// Compares root mean squares: a ratio of largest errors would depend on a single rounding.
fn error_does_not_grow_with_the_ring(backend: Backend) -> Result<()> {
    for dtype in [DType::Bf16, DType::F16] {
        let problem = Problem::causal(&[2048], Heads { dtype, ..Heads::new(1, 1, 32) })?;
        let expected = with_exact_lse(Expected::new(&problem)?);
        let ring = Setup {
            ranks: 8,
            placement: Placement::Zigzag,
            strategy: Some(Strategy::Ring),
            ..SOLO
        };
        let (one, eight) =
            (SOLO.check(backend, &problem, &expected)?, ring.check(backend, &problem, &expected)?);
        for tensor in [0, 2, 3, 4] {
            let [one, eight] = [&one, &eight].map(|results| {
                let pairs = tensors(results)[tensor].iter().zip(tensors(&expected.exact)[tensor]);
                pairs.map(|(actual, exact)| (actual - exact).powi(2)).sum::<f64>().sqrt()
            });
            ensure!(eight <= 1.5 * one, "{} in {dtype}: {eight} against {one}", NAMES[tensor]);
        }
    }
    Ok(())
}

fn heads_that_do_not_divide(backend: Backend) -> Result<()> {
    for (query, kv, ranks) in [(8, 2, 4), (28, 7, 2), (6, 2, 4), (2, 1, 5)] {
        let slopes = Vec::from_iter((0..query).map(|head| 0.5 / (head + 1) as f32));
        let problem = Problem::causal(&[21, 40], Heads::new(query, kv, 16))?;
        let problem = problem.with_options(|config| config.alibi(slopes).dropout(0.2)).with_sinks();
        let ulysses = Setup { ranks, strategy: Some(Strategy::Ulysses), ..SOLO };
        ulysses.check(backend, &problem, &Expected::new(&problem)?)?;
    }
    Ok(())
}

fn stale_layout(backend: Backend) -> Result<()> {
    let first = Problem::causal(&[30, 50], SMALL)?;
    let second = Problem::random(Documents::from_lengths(&[150, 7])?, SMALL, 2);
    let (expected, second) = (Expected::new(&first)?, [second.with_options(Config::causal)]);
    for setup in [SOLO].into_iter().chain(Setup::each_strategy(3)) {
        let job = setup.job(std::slice::from_ref(&first))?;
        let other = Setup { placement: Placement::Zigzag, ..setup }.job(&second)?;
        let shards = job.on_ranks(backend, |attention, plan, operands| {
            let (device, rank) = (attention.group().device(), attention.group().rank());
            let operands = operands.upload(device)?;
            let saved = attention.forward(plan, &operands.inputs())?;
            let other_plan = attention.plan(&other.batch, &other.config)?;
            attention.forward(&other_plan, &other.shard(rank)?.upload(device)?.inputs())?;
            let upstream = operands.upstream().context("no d_out")?;
            let gradients = attention.backward(plan, &operands.inputs(), &saved, upstream)?;
            Ok(download(&saved, Some(&gradients), widened)?)
        })?;
        expected.check(&job.assemble(&shards, 0)?).with_context(|| format!("{setup:?}"))?;
    }
    Ok(())
}
