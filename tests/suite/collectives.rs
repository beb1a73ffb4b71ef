//! Sums, gathers and all-to-alls over ranks.

use anyhow::{Context, Result, ensure};
use rand::RngExt;
use ringattn::{DType, Documents, Group, Tensor, Threads};
use ringattn_support::problem::real_rows;

use crate::Suite;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    tests!(suite: sum_adds_in_f32_in_rank_order, sum_scalars, gather_and_its_adjoint, all_to_all_and_its_adjoint);
}

const DTYPES: [DType; 3] = [DType::Bf16, DType::F16, DType::F32];

fn on_groups(
    backend: Backend,
    ranks: usize,
    body: impl Fn(&Group) -> Result<()> + Sync,
) -> Result<()> {
    let outcome =
        Threads::run(ranks, |communicator| body(&Group::new(backend.open()?, communicator)?));
    outcome.map(drop).with_context(|| format!("{ranks} ranks"))
}

fn sum_adds_in_f32_in_rank_order(backend: Backend) -> Result<()> {
    for ranks in [1, 2, 3, 8] {
        on_groups(backend, ranks, |group| {
            for (dtype, length) in DTYPES
                .into_iter()
                .flat_map(|dtype| [0, 1, 13, 70_001].map(|length| (dtype, length)))
            {
                let share = |rank| Array::random([length, 1, 1], dtype, &mut seeded(rank as u64));
                let mut tensor = share(group.rank()).upload(group.device())?;
                group.sum(tensor.view_mut())?;

                let mut sums = share(0);
                for share in (1..ranks).map(share) {
                    sums.values.iter_mut().zip(share.values).for_each(|(sum, value)| *sum += value);
                }
                let rounded = sums.upload(group.device())?;
                ensure!(tensor.to_f32()? == rounded.to_f32()?, "{length} elements of {dtype}");
            }
            Ok(())
        })?;
    }
    Ok(())
}

fn sum_scalars(backend: Backend) -> Result<()> {
    on_groups(backend, 3, |group| {
        let mut values = [group.rank() as f64, 1.0 + f64::EPSILON * 4.0];
        group.sum_scalars(&mut values)?;
        close("the sums", &values, &[3.0, 3.0 + f64::EPSILON * 12.0], 0.0)
    })
}

fn gather_and_its_adjoint(backend: Backend) -> Result<()> {
    let documents =
        Documents::from_lengths(&[40, 2, 3, 58])?.with_seqused(&[37, 0, 3, 57])?.padded_to(107)?;
    let is_real = real_rows(&documents);
    let problem = Problem::random(documents, Heads::new(1, 1, 8), 1);
    let shapes = DTYPES.into_iter().zip([[3, 5], [2, 16], [1, 1]]).cycle();
    let setups = [1, 3, 4]
        .into_iter()
        .flat_map(|ranks| PLACEMENTS.map(|placement| Setup { ranks, placement, ..SOLO }));
    for (setup, (dtype, [heads, dim])) in setups.zip(shapes) {
        let sharding = setup.sharding(&problem)?;
        // Small integers, whose sums are exact in every type. NaN stands in the padding.
        let whole = |seed: usize, padding: f32| {
            let mut random = seeded(seed as u64);
            let value = |at: usize| {
                if is_real[at / (heads * dim)] {
                    random.random_range(-9..9) as f32
                } else {
                    padding
                }
            };
            Vec::from_iter((0..107 * heads * dim).map(value))
        };
        let mut sums = vec![0.0; 107 * heads * dim];
        for share in (0..setup.ranks).map(|rank| whole(rank, 0.0)) {
            sums.iter_mut().zip(share).for_each(|(sum, value)| *sum += value);
        }
        on_groups(backend, setup.ranks, |group| {
            let upload = |values: &[f32]| {
                Tensor::from_f32(
                    group.device(),
                    values,
                    dtype,
                    [values.len() / (heads * dim), heads, dim],
                )
            };
            let own = |values: &[f32], padding| sharding.shard(group.rank(), values, padding);
            let gathered = group.gather(&sharding, &upload(&own(&whole(0, 0.0), f32::NAN)?)?)?;
            ensure!(gathered.to_f32()? == whole(0, 0.0), "gather, {setup:?}");
            let adjoint =
                group.gather_adjoint(&sharding, &upload(&whole(group.rank(), f32::NAN))?)?;
            ensure!(adjoint.to_f32()? == own(&sums, 0.0)?, "gather_adjoint, {setup:?}");
            let shard = group.shard(&sharding, &upload(&whole(0, f32::NAN))?)?;
            ensure!(shard.to_f32()? == own(&whole(0, 0.0), 0.0)?, "shard, {setup:?}");
            Ok(())
        })?;
    }
    Ok(())
}

/// Both directions only move values. So if each undoes the other, each is the other's adjoint too.
fn all_to_all_and_its_adjoint(backend: Backend) -> Result<()> {
    let documents =
        Documents::from_lengths(&[20, 2, 9])?.with_seqused(&[17, 0, 9])?.padded_to(33)?;
    let shapes = DTYPES.into_iter().zip([[8, 16], [5, 3], [2, 1]]).cycle();
    let setups = [1, 3, 4]
        .into_iter()
        .flat_map(|ranks| PLACEMENTS.map(|placement| Setup { ranks, placement, ..SOLO }));
    for (setup, (dtype, [heads, dim])) in setups.zip(shapes) {
        let problem =
            Problem::random(documents.clone(), Heads { dtype, ..Heads::new(heads, 1, dim) }, 1);
        let (sharding, whole) = (setup.sharding(&problem)?, &problem.operands.q.values);
        let zero_padded = |values: &[f32]| {
            Vec::from_iter(values.iter().map(|&value| if value.is_nan() { 0.0 } else { value }))
        };
        on_groups(backend, setup.ranks, |group| {
            let (rank, share) = (group.rank(), group.head_share(heads));
            ensure!(share == (heads * rank / setup.ranks..heads * (rank + 1) / setup.ranks));
            let by_tokens = sharding.shard(rank, whole, f32::NAN)?;
            let by_heads =
                whole.chunks(heads * dim).map(|row| &row[share.start * dim..share.end * dim]);
            let by_heads = Vec::from_iter(by_heads.flatten().copied());
            let upload = |values, rows, heads| {
                Tensor::from_f32(group.device(), values, dtype, [rows, heads, dim])
            };

            let there = group.tokens_to_heads(
                &sharding,
                &upload(&by_tokens, sharding.rows_per_rank(), heads)?,
            )?;
            ensure!(there.to_f32()? == zero_padded(&by_heads), "to heads, {setup:?}");
            let back =
                group.heads_to_tokens(&sharding, &upload(&by_heads, 33, share.len())?, heads)?;
            ensure!(back.to_f32()? == zero_padded(&by_tokens), "to tokens, {setup:?}");
            Ok(())
        })?;
    }
    Ok(())
}
