//! Reads the dropout mask itself out of both passes.

use anyhow::{Result, ensure};
use approx::abs_diff_eq;

use crate::Suite;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    tests!(suite: keeps_the_stated_share, one_mask_on_any_device_and_ranks);
}

/// Also the head dim, so that a row of out can show a row of the mask.
const TOKENS: usize = 128;
const HEADS: usize = 3;

/// Whether each score is kept, by head, query and key, in the forward and in the backward pass.
///
/// With equal scores and identity matrices for v and dO, out is the mask and dV its transpose.
fn masks(backend: Backend, setup: Setup, probability: f32, seed: u64) -> Result<[Vec<bool>; 2]> {
    let problem = Problem::full(&[TOKENS], Heads::new(HEADS, HEADS, TOKENS))?;
    let mut problem = problem.with_options(|config| config.dropout(probability));
    let at = |row: usize, head: usize, column: usize| (row * HEADS + head) * TOKENS + column;
    let Operands { q, v, .. } = &mut problem.operands;
    q.values.fill(0.0);
    for (index, head) in v.values.chunks_mut(TOKENS).enumerate() {
        head.fill(0.0);
        head[index / HEADS] = 1.0;
    }
    (problem.operands.d_out, problem.operands.seed) = (Some(v.clone()), seed);

    let results = setup.check(backend, &problem, &Expected::new(&problem)?)?;
    let scores = (0..HEADS * TOKENS * TOKENS)
        .map(|at| (at / TOKENS / TOKENS, at / TOKENS % TOKENS, at % TOKENS));
    let forward = scores.clone().map(|(head, query, key)| results.out[at(query, head, key)] != 0.0);
    let backward = scores.map(|(head, query, key)| results.d_v[at(key, head, query)] != 0.0);
    Ok([forward.collect(), backward.collect()])
}

/// Fails if the share of `true` is more than five standard deviations from `share`.
fn check_share(name: &str, draws: impl ExactSizeIterator<Item = bool>, share: f64) -> Result<()> {
    let count = draws.len() as f64;
    let found = draws.filter(|&draw| draw).count() as f64 / count;
    let deviation = (share * (1.0 - share) / count).sqrt();
    ensure!(
        abs_diff_eq!(found, share, epsilon = 5.0 * deviation),
        "{name}: a share of {found}, not {share}"
    );
    Ok(())
}

fn keeps_the_stated_share(backend: Backend) -> Result<()> {
    for probability in [0.1, 0.5, 0.9] {
        let kept = 1.0 - f64::from(probability);
        let ([mask, _], [reseeded, _]) =
            (masks(backend, SOLO, probability, 1)?, masks(backend, SOLO, probability, 2)?);
        check_share("kept", mask.iter().copied(), kept)?;
        for (name, other) in [
            ("the next key", &mask[1..]),
            ("the next query", &mask[TOKENS..]),
            ("the next head", &mask[TOKENS * TOKENS..]),
            ("the next seed", &reseeded[..]),
        ] {
            let agreements = mask.iter().zip(other).map(|(kept, other)| kept == other);
            check_share(name, agreements, kept.powi(2) + (1.0 - kept).powi(2))?;
        }
    }
    Ok(())
}

fn one_mask_on_any_device_and_ranks(backend: Backend) -> Result<()> {
    const SEED: u64 = 0x1234_5678_9ABC_DEF0;
    let [on_cpu, _] = masks(Backend::Cpu, SOLO, 0.3, SEED)?;
    let setups = [SOLO].into_iter().chain([3, 4].into_iter().flat_map(Setup::each_strategy));
    for (setup, placement) in setups.zip(PLACEMENTS.into_iter().cycle()) {
        let setup = Setup { placement, heads_k_stride: Some(1), ..setup };
        let [forward, backward] = masks(backend, setup, 0.3, SEED)?;
        ensure!(forward == on_cpu && backward == on_cpu, "another mask with {setup:?}");
    }
    Ok(())
}
