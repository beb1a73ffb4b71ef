//! Random packs on one rank, over the shapes that select different kernels.

use anyhow::{Context, Result};
use rand::seq::SliceRandom;
use ringattn::reference::tolerance;
use ringattn::{Config, DType, Strategy};
use ringattn_support::expected::{NAMES, tensors};

use crate::Suite;
use crate::edges::LONG;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    for (group, dim, dtype) in [
        (1, 64, DType::Bf16),
        (1, 128, DType::F16),
        (4, 64, DType::F16),
        (4, 128, DType::Bf16),
        (7, 64, DType::Bf16),
        (7, 128, DType::F16),
        (1, 192, DType::Bf16),
        (4, 256, DType::Bf16),
    ] {
        let heads = Heads { dtype, ..Heads::new(group, 1, dim) };
        let name = format!("tile_edges::group_{group}_dim_{dim}_{dtype}");
        suite.add(&name, move |backend| tile_edges(backend, heads));
    }
    for (group, qk_dim, v_dim) in
        [(1, 64, 64), (4, 128, 128), (7, 64, 64), (1, 192, 128), (2, 256, 256)]
    {
        let heads = Heads { v_dim, ..Heads::new(group, 1, qk_dim) };
        let name = format!("long::group_{group}_dims_{qk_dim}_{v_dim}");
        suite.add(&name, move |backend| long(backend, heads));
    }
    tests!(suite: long_with_every_option, long_on_two_ranks, large_groups, every_head_dim);
    suite.add_for(|backend| backend == Backend::Cpu, "f32_and_odd_dims", f32_and_odd_dims);
}

fn check_exactly(backend: Backend, problem: &Problem) -> Result<()> {
    let expected = with_exact_lse(Expected::new(problem)?);
    let setup = Setup { repeats: usize::from(!backend.is_emulated()), ..SOLO };
    let checked = check_each_run_of_rows(setup, backend, problem, &expected);
    checked.with_context(|| format!("{:?} on {:?}", problem.config, problem.documents))
}

/// Also gives each run of 128 rows a tolerance of its own. Deep in a long document values are small,
/// and the tolerance that its first rows set would let a whole missing tile pass.
fn check_each_run_of_rows(
    setup: Setup,
    backend: Backend,
    problem: &Problem,
    expected: &Expected,
) -> Result<()> {
    const RUN: usize = 128;
    let (results, rows) = (setup.check(backend, problem, expected)?, problem.documents.rows());
    for tensor in [0, 2, 3, 4] {
        for first in (0..rows).step_by(RUN).filter(|_| rows > RUN) {
            let first = first.min(rows - RUN);
            let [actual, exact, plain] =
                [&results, &expected.exact, &expected.plain].map(|results| {
                    let values = tensors(results)[tensor];
                    &values[values.len() / rows * first..][..values.len() / rows * RUN]
                });
            let name = format!("{} from row {first}", NAMES[tensor]);
            close(&name, actual, exact, tolerance(exact, plain, problem.heads().dtype))?;
        }
    }
    Ok(())
}

/// Lengths on both sides of each tile size, in an order that starts them anywhere in a tile.
fn tile_edges(backend: Backend, heads: Heads) -> Result<()> {
    let around = |size: usize| size - 1..=size + 1;
    let mut lengths =
        Vec::from_iter([1, 16, 32, 64, 80, 96, 128, 192, 256].map(around).into_iter().flatten());
    let mut random = seeded((heads.query * heads.qk_dim) as u64);
    lengths.shuffle(&mut random);
    check_exactly(backend, &Problem::causal(&lengths, heads)?)?;
    lengths.shuffle(&mut random);
    check_exactly(backend, &Problem::full(&lengths, heads)?)
}

fn long(backend: Backend, heads: Heads) -> Result<()> {
    check_exactly(backend, &Problem::causal(&[5, LONG, 70], heads)?)
}

fn long_with_every_option(backend: Backend) -> Result<()> {
    let options =
        |config: Config| config.softcap(5.0).alibi([0.002]).dropout(0.1).window_left(LONG);
    let mut problem =
        Problem::causal(&[LONG, 140, 30], Heads::new(1, 1, 128))?.with_options(options);
    problem.documents = problem.documents.with_parents(&[-1, 0, 0])?;
    let problem = problem.with_sinks().with_d_lse();
    check_each_run_of_rows(SOLO, backend, &problem, &Expected::new(&problem)?)
}

fn long_on_two_ranks(backend: Backend) -> Result<()> {
    let problem = Problem::full(&[2 * LONG], Heads::new(1, 1, 64))?;
    let ring = Setup { ranks: 2, strategy: Some(Strategy::Ring), ..SOLO };
    check_each_run_of_rows(ring, backend, &problem, &with_exact_lse(Expected::new(&problem)?))
}

fn large_groups(backend: Backend) -> Result<()> {
    for (group, kv_heads) in [(16, 2), (33, 1), (64, 1), (65, 2), (71, 1), (130, 1)] {
        let heads = Heads::new(group * kv_heads, kv_heads, 32);
        check_exactly(backend, &Problem::causal(&[11, 3], heads)?.with_sinks())?;
    }
    Ok(())
}

fn every_head_dim(backend: Backend) -> Result<()> {
    for dim in (8..=256).step_by(8).chain([264, 328, 384, 504, 512]) {
        for v_dim in [dim, if dim <= 256 { 264 } else { 520 } - dim] {
            check_exactly(
                backend,
                &Problem::causal(&[37], Heads { v_dim, ..Heads::new(2, 1, dim) })?,
            )?;
        }
    }
    Ok(())
}

fn f32_and_odd_dims(backend: Backend) -> Result<()> {
    for (qk_dim, v_dim) in [(1, 1), (3, 17), (100, 7), (128, 128), (1024, 300)] {
        let heads = Heads { v_dim, dtype: DType::F32, ..Heads::new(6, 2, qk_dim) };
        check_exactly(backend, &Problem::causal(&[300, 1, 77], heads)?)?;
    }
    Ok(())
}
