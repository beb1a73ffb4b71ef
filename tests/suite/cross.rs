//! Keys with lengths of their own, on several ranks.

use anyhow::{Context, Result};
use ringattn::{Documents, Sharding};
use ringattn_support::ranks::Job;

use crate::Suite;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    tests!(suite: every_setup, ranks_without_queries_or_keys, the_sides_on_different_ranks, keys_padded_by_an_earlier_batch);
}

const HEADS: Heads = Heads::new(4, 2, 16);

fn every_setup(backend: Backend) -> Result<()> {
    let problem = Problem::full(&[70, 0, 9, 33], HEADS)?.with_keys(&[0, 21, 30, 170, 170], 3)?;
    let problem = problem.with_options(|config| config.alibi([0.0, 0.01, 0.1, 0.3]).dropout(0.1));
    let expected = with_exact_lse(Expected::new(&problem)?);
    for setup in Setup::each_strategy(4) {
        for (placement, stride) in PLACEMENTS.into_iter().zip([1, 2].into_iter().cycle()) {
            let setup = Setup { placement, heads_k_stride: Some(stride), ..setup };
            setup.check(backend, &problem, &expected)?;
        }
    }
    Ok(())
}

fn ranks_without_queries_or_keys(backend: Backend) -> Result<()> {
    for [queries, keys] in [[1, 40], [40, 1], [0, 9], [9, 0]] {
        let problem = Problem::full(&[queries], HEADS)?.with_keys(&[0, keys], 0)?.with_sinks();
        let expected = Expected::new(&problem)?;
        for (setup, placement) in Setup::each_strategy(4).zip(PLACEMENTS) {
            let checked = Setup { placement, ..setup }.check(backend, &problem, &expected);
            checked.with_context(|| format!("{queries} queries and {keys} keys"))?;
        }
    }
    Ok(())
}

/// The first two ranks hold the queries, and the last two the keys.
fn the_sides_on_different_ranks(backend: Backend) -> Result<()> {
    let problem = [Problem::causal(&[30, 20], HEADS)?.with_keys(&[0, 60, 75], 0)?];
    let owners = |rows, first: usize| Vec::from_iter((0..rows).map(|row: usize| first + row % 2));
    let keys = Sharding::from_owners(&Documents::from_lengths(&[60, 15])?, &owners(75, 2), 4)?;
    let sharding =
        Sharding::from_owners(&problem[0].documents, &owners(50, 0), 4)?.with_keys(&keys)?;
    let expected = Expected::new(&problem[0])?;
    for strategy in strategies(4) {
        let mut job = Job::new(&problem, vec![sharding.clone()])?;
        job.config.strategy = Some(strategy);
        expected.check(&SOLO.run_job(backend, &job)?[0]).context(strategy)?;
    }
    Ok(())
}

/// Sequences without keys of their own keep the rows of k and v that a batch has padded them to.
fn keys_padded_by_an_earlier_batch(backend: Backend) -> Result<()> {
    let crossed = Problem::full(&[4], HEADS)?.with_keys(&[0, 50], 0)?;
    let problems = [Problem::causal(&[9], HEADS)?, Problem::causal(&[12], HEADS)?, crossed];
    let mixed = Setup { ranks: 2, ..SOLO }.job(&problems)?;
    let job = Job::new(&problems[..2], mixed.batch.shardings()[..2].to_vec())?;
    let mut results = problems.iter().zip(SOLO.run_job(backend, &job)?);
    results.try_for_each(|(problem, results)| Expected::new(problem)?.check(&results))
}
