//! Batches, packed and row by row.

use anyhow::{Context, Result, ensure};
use ringattn::{Batch, Config, Documents, Sharding};
use ringattn_support::ranks::Job;

use crate::Suite;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    tests!(suite: packed_and_sequential_agree, rows_with_keys_of_their_own, sequential_scratch_does_not_grow, padding_takes_no_buffer);
}

const HEADS: Heads = Heads::new(4, 2, 16);

/// One row of a batch. It has dropout, so that its results depend on its place in the batch.
fn row(lengths: &[usize], padding: usize) -> Result<Problem> {
    let tokens: usize = lengths.iter().sum();
    let documents = Documents::from_lengths(lengths)?.padded_to(tokens + padding)?;
    let options = |config: Config| config.causal().dropout(0.2).alibi([0.4, 0.2, 0.1, 0.0]);
    let mut problem = Problem::random(documents, HEADS, tokens as u64).with_options(options);
    problem = problem.with_sinks().with_d_lse();
    problem.operands.seed = 9;
    Ok(problem)
}

/// Both ways to run the batch give each row the reference's results.
fn check_batch(
    backend: Backend,
    rows: &[Problem],
    setups: impl IntoIterator<Item = Setup>,
) -> Result<()> {
    let mut expected = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        let earlier = rows[..index].iter();
        let reference =
            earlier.fold(row.reference(), |reference, row| reference.after(&row.documents));
        expected.push(Expected::of(row, reference)?);
    }
    // The sinks' gradient is a sum over the rows, whose errors are independent.
    let of_head = |head| expected.iter().map(|row| row.exact.d_sinks[head]).sum();
    let d_sinks = Vec::from_iter((0..HEADS.query).map(of_head));
    let tolerance = expected.iter().map(|row| row.tolerances[5].powi(2)).sum::<f64>().sqrt();
    for row in &mut expected {
        (row.exact.d_sinks, row.tolerances[5]) = (d_sinks.clone(), tolerance);
    }

    for setup in setups {
        let packed = setup.job(rows)?;
        let sequential = Job { batch: Batch::sequential(&packed.shardings)?, ..setup.job(rows)? };
        for (way, job) in [("packed", packed), ("sequential", sequential)] {
            let check = || {
                let results = setup.run_job(backend, &job)?;
                expected.iter().zip(&results).try_for_each(|(expected, row)| expected.check(row))
            };
            check().with_context(|| format!("{way}, {setup:?}"))?;
        }
    }
    Ok(())
}

fn packed_and_sequential_agree(backend: Backend) -> Result<()> {
    let mut family = row(&[20, 9, 31], 5)?;
    family.documents = family.documents.with_parents(&[-1, 0, 0])?;
    let mut gaps = row(&[9, 4, 30], 0)?;
    gaps.documents = gaps.documents.with_seqused(&[5, 0, 28])?;
    let rows = [row(&[7, 12], 0)?, gaps, row(&[], 0)?, row(&[131, 2], 0)?, family, row(&[0], 4)?];
    let setups = Setup::each_strategy(4)
        .zip(PLACEMENTS)
        .map(|(setup, placement)| Setup { placement, ..setup });
    check_batch(backend, &rows, setups.chain([SOLO]))
}

fn rows_with_keys_of_their_own(backend: Backend) -> Result<()> {
    let rows = [
        row(&[7, 12], 1)?.with_keys(&[0, 30, 33], 2)?,
        row(&[25], 0)?,
        row(&[3], 0)?.with_keys(&[0, 9], 0)?,
    ];
    let setups = Setup::each_strategy(4).zip(PLACEMENTS);
    let setups = setups.map(|(setup, placement)| Setup { placement, ..setup });
    check_batch(backend, &rows, setups.chain([SOLO]))
}

/// Closing the gaps would take buffers for the inputs and the results.
fn padding_takes_no_buffer(backend: Backend) -> Result<()> {
    let (attention, config) = (solo(backend)?, HEADS.config().causal());
    let buffer_bytes = |lengths: [usize; 3]| -> Result<u64> {
        let shardings =
            lengths.map(|length| Sharding::contiguous(&Documents::from_lengths(&[length])?, 1));
        let batch = Batch::packed(&shardings.into_iter().collect::<Result<Vec<_>, _>>()?)?;
        Ok(attention.plan(&batch, &config)?.cost().buffer_bytes)
    };
    ensure!(buffer_bytes([10, 300, 70])? == buffer_bytes([300; 3])?);
    Ok(())
}

fn sequential_scratch_does_not_grow(backend: Backend) -> Result<()> {
    let rows = vec![row(&[300, 90], 0)?; 8];
    for setup in [SOLO].into_iter().chain(Setup::each_strategy(4)) {
        let job = Setup { heads_k_stride: Some(1), ..setup }.job(&rows)?;
        job.on_ranks(backend, |attention, packed, _| {
            let scratch = |count: usize| -> Result<usize> {
                let plan =
                    attention.plan(&Batch::sequential(&job.shardings[..count])?, &job.config)?;
                Ok(plan.scratch_bytes(HEADS.dtype))
            };
            let (one, eight, packed) =
                (scratch(1)?, scratch(8)?, packed.scratch_bytes(HEADS.dtype));
            ensure!(one == eight && eight < packed, "{one}, {eight} and {packed} bytes, {setup:?}");
            Ok(())
        })?;
    }
    Ok(())
}
