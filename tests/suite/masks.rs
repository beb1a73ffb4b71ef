//! Named masks and masks from ranges, at sizes that cross tiles, on one rank and on several.

use anyhow::{Context, Result};
use rand::RngExt;
use ringattn::{Config, Documents, MaskRange, RangeKind, Sharding};
use ringattn_support::ranks::Job;

use crate::Suite;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    tests!(suite:
        images, block_causal, block_diffusion, global_tokens, symmetric_window, block_sparse,
        block_sparse_in_pieces, scattered_keys, no_ranges, layers_share_a_sharding,
    );
}

const HEADS: Heads = Heads::new(2, 1, 32);

/// Checks a mask on one rank and under each strategy, tightly enough that one wrong key shows in LSE.
fn everywhere(backend: Backend, documents: Documents, options: fn(Config) -> Config) -> Result<()> {
    let problem = Problem::random(documents, HEADS, 1).with_options(options);
    let expected = with_exact_lse(Expected::new(&problem)?);
    let several = Setup::each_strategy(4).zip(PLACEMENTS.into_iter().skip(1));
    for setup in several.map(|(setup, placement)| Setup { placement, ..setup }) {
        setup.check(backend, &problem, &expected)?;
    }
    Setup { repeats: 1, ..SOLO }.check(backend, &problem, &expected).map(drop)
}

fn images(backend: Backend) -> Result<()> {
    let documents = Documents::from_cu_seqlens(&[0, 330, 400])?.with_seqused(&[325, 70])?;
    let documents = documents.with_bidirectional([10..150, 150..170, 300..325, 330..346])?;
    everywhere(backend, documents, |config| config.causal().sliding_window(200))
}

fn block_causal(backend: Backend) -> Result<()> {
    everywhere(backend, Documents::from_lengths(&[300, 45])?, |config| config.block_causal(32))
}

/// A prompt, a clean answer and two noised copies of it.
fn block_diffusion(backend: Backend) -> Result<()> {
    let documents = Documents::from_lengths(&[21, 140, 140, 140])?.with_parents(&[-1, 0, 1, 1])?;
    everywhere(backend, documents.with_noised_copies(&[2, 3])?, |config| config.block_causal(4))
}

fn global_tokens(backend: Backend) -> Result<()> {
    let documents = Documents::from_lengths(&[400, 3])?;
    everywhere(backend, documents, |config| config.causal().sliding_window(40).global_tokens(4))
}

fn symmetric_window(backend: Backend) -> Result<()> {
    let documents = Documents::from_lengths(&[350])?;
    everywhere(backend, documents, |config| config.symmetric_window(20).global_tokens(2))
}

/// A share of the blocks of one document, at random.
fn blocks(tokens: usize, [queries, keys]: [usize; 2], share: f64) -> Result<Documents> {
    let runs = |size| (0..tokens).step_by(size).map(move |start| start..tokens.min(start + size));
    let all = runs(queries).flat_map(|queries| {
        runs(keys).map(move |keys| MaskRange::new(queries.clone(), keys, RangeKind::Full))
    });
    let mut random = seeded(5);
    Ok(Documents::from_lengths(&[tokens])?
        .with_ranges(all.filter(|_| random.random_bool(share)))?)
}

fn block_sparse(backend: Backend) -> Result<()> {
    everywhere(backend, blocks(420, [32, 32], 0.3)?, Config::causal)
}

/// With this many query heads for each KV head, a GPU cuts its items of keys into pieces.
fn block_sparse_in_pieces(backend: Backend) -> Result<()> {
    let problem = Problem::random(blocks(450, [24, 40], 0.5)?, Heads::new(8, 1, 64), 1);
    SOLO.check(backend, &problem, &with_exact_lse(Expected::new(&problem)?)).map(drop)
}

/// Each query has several intervals within one step of keys.
fn scattered_keys(backend: Backend) -> Result<()> {
    everywhere(backend, blocks(140, [1, 2], 0.05)?, |config| config)
}

fn no_ranges(backend: Backend) -> Result<()> {
    everywhere(backend, blocks(70, [8, 8], 0.0)?, |config| config)
}

fn layers_share_a_sharding(backend: Backend) -> Result<()> {
    let problem = [Problem::random(blocks(100, [16, 16], 0.5)?, HEADS, 1)];
    let dense = Sharding::balanced(&Documents::from_lengths(&[100])?, &[&HEADS.config()], 3)?;
    let job = Job::new(&problem, vec![dense.for_documents(&problem[0].documents)?])?;
    Expected::new(&problem[0])?.check(SOLO.run_job(backend, &job)?.first().context("no results")?)
}
