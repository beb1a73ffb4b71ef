//! dQ and dK do not inherit the rounding of out.

use anyhow::{Context, Result, ensure};
use ringattn::reference::Results;
use ringattn::{DType, Strategy};
use ringattn_support::expected::relative_error;
use ringattn_support::file::read_problem;
use ringattn_support::parity::read_results;

use crate::Suite;
use crate::harness::*;

const CASES: [(&str, &[u8]); 2] = [
    ("offset", include_bytes!("../data/accuracy/offset.safetensors")),
    ("smollm2-layer-1", include_bytes!("../data/accuracy/smollm2-layer-1.safetensors")),
];

pub fn register(suite: &mut Suite) {
    for (name, bytes) in CASES {
        suite.add(name, move |backend| accuracy(backend, bytes));
    }
    tests!(suite: two_values_one_step_apart, one_key_under_dropout);
    suite.add_for(|backend| backend == Backend::Cpu, "odd_dims", odd_dims);
}

fn accuracy(backend: Backend, bytes: &[u8]) -> Result<()> {
    let (problem, exact) = (read_problem(bytes)?, read_results(bytes, "expected.")?);
    let ring =
        Setup { ranks: 8, placement: Placement::Zigzag, strategy: Some(Strategy::Ring), ..SOLO };
    for setup in [SOLO, ring].into_iter().chain(Setup::each_strategy(4)) {
        let Results { d_q, d_k, .. } = setup.run(backend, &problem)?;
        let errors = [relative_error(&d_q, &exact.d_q), relative_error(&d_k, &exact.d_k)];
        ensure!(
            errors.iter().all(|&error| error <= 0.008),
            "dQ and dK are off by {errors:?}, {setup:?}"
        );
    }
    Ok(())
}

/// Equal keys whose values alternate between 1 and the next number, so that out lies halfway. The
/// first query's dS is then ∓step / 2 / keys, its dQ is 0, and dK shows dS.
fn check_halfway(backend: Backend, heads: Heads, keys: usize) -> Result<()> {
    let (dim, bits) = (heads.qk_dim, if heads.dtype == DType::Bf16 { 7 } else { 10 });
    let step = 0.5_f32.powi(bits);
    let mut problem = Problem::full(&[keys], heads)?.with_options(|config| config.scale(1.0));
    let Operands { q, k, v, d_out, .. } = &mut problem.operands;
    let d_out = d_out.as_mut().context("no d_out")?;
    q.set_rows(|row| f32::from(row == 0));
    k.values.fill(1.0 / 64.0);
    v.set_rows(|row| 1.0 + step * (row % 2) as f32);
    d_out.values.fill(0.0);
    d_out.values[dim - 1] = keys as f32 / 2.0;

    let size = f64::from(step) / 4.0;
    let d_k = Vec::from_iter((0..keys * dim).map(|at| [-size, size][at / dim % 2]));
    for setup in [SOLO].into_iter().chain(Setup::each_strategy(2)) {
        let results = setup.run(backend, &problem)?;
        // From the rounded out, dS is off by all of its size, and dQ by `keys × size / 64`.
        close("d_k", &results.d_k, &d_k, size / 64.0)
            .and(close(
                "d_q",
                &results.d_q,
                &vec![0.0; keys * dim],
                keys as f64 * size / 64.0 / 64.0,
            ))
            .with_context(|| format!("{keys} keys, {heads:?}, {setup:?}"))?;
    }
    Ok(())
}

fn two_values_one_step_apart(backend: Backend) -> Result<()> {
    for (dtype, dim) in [(DType::Bf16, 8), (DType::F16, 128), (DType::Bf16, 256)] {
        let heads = Heads { dtype, ..Heads::new(1, 1, dim) };
        // 512 keys do not fit one tile, so delta comes from out and its remainder.
        [2, 512].into_iter().try_for_each(|keys| check_halfway(backend, heads, keys))?;
    }
    Ok(())
}

/// With one key dS is 0, although dropout scales out to a value that its type must round.
fn one_key_under_dropout(backend: Backend) -> Result<()> {
    for dim in [24, 256] {
        let problem = Problem::full(&[1; 12], Heads::new(2, 1, dim))?
            .with_options(|config| config.dropout(0.3));
        let expected = Expected::new(&problem)?;
        for setup in [SOLO].into_iter().chain(Setup::each_strategy(2)) {
            setup.check(backend, &problem, &expected)?;
        }
    }
    Ok(())
}

fn odd_dims(backend: Backend) -> Result<()> {
    [1, 2, 3, 17].into_iter().try_for_each(|dim| check_halfway(backend, Heads::new(1, 1, dim), 512))
}
