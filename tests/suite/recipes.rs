//! Attention that is put together from several calls.

use anyhow::{Context, Result};
use ringattn::reference::Results;
use ringattn::{DType, Documents, Gradients, Inputs, Saved, Tensor};
use ringattn_support::ranks::{download, widened};

use crate::Suite;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    tests!(suite: merge_of_two_sets_of_keys, backward_of_a_merge, merge_does_not_overflow, shifted_sparse_attention);
}

fn merge_of_two_sets_of_keys(backend: Backend) -> Result<()> {
    let heads = Heads { v_dim: 24, ..Heads::new(4, 2, 32) };
    let mut problem = Problem::full(&[50], heads)?.with_keys(&[0, 170], 0)?.with_sinks();
    problem.operands.d_out = None;
    let attention = solo(backend)?;
    let Operands { q, k, v, sinks, .. } = &problem.operands.upload(attention.group().device())?;
    let attend = |keys: std::ops::Range<usize>, sinks: Option<&Tensor>| -> Result<Saved> {
        let documents = Documents::from_lengths(&[50])?.with_keys(&[0, keys.len()], keys.len())?;
        let (k, v) = (k.view().rows(keys.clone())?, v.view().rows(keys)?);
        let inputs = sinks.into_iter().fold(Inputs::new(q, &k, &v), Inputs::sinks);
        Ok(attention.forward(&attention.plan(&documents, &problem.config)?, &inputs)?)
    };
    let expected = with_exact_lse(Expected::new(&problem)?);
    for cut in [0, 33, 170] {
        let merged = attention.merge(&attend(0..cut, sinks.as_ref())?, &attend(cut..170, None)?)?;
        expected
            .check(&download(&merged, None, widened)?)
            .with_context(|| format!("cut at {cut}"))?;
    }
    Ok(())
}

/// Each part's keys fit one tile, but delta is that of all keys together.
fn backward_of_a_merge(backend: Backend) -> Result<()> {
    let problem = Problem::full(&[20], Heads::new(2, 1, 32))?.with_keys(&[0, 24], 0)?;
    let attention = solo(backend)?;
    let operands = problem.operands.upload(attention.group().device())?;
    let plan = attention
        .plan(&Documents::from_lengths(&[20])?.with_keys(&[0, 12], 12)?, &problem.config)?;
    let half = |rows: std::ops::Range<usize>| {
        anyhow::Ok([operands.k.view().rows(rows.clone())?, operands.v.view().rows(rows)?])
    };
    let halves = [half(0..12)?, half(12..24)?];
    let inputs = halves.each_ref().map(|[k, v]| Inputs::new(&operands.q, k, v));
    let merged = attention
        .merge(&attention.forward(&plan, &inputs[0])?, &attention.forward(&plan, &inputs[1])?)?;

    let mut whole = download(&merged, None, widened)?;
    whole.d_q = vec![0.0; 20 * 2 * 32];
    for inputs in &inputs {
        let part =
            attention.backward(&plan, inputs, &merged, operands.upstream().context("no d_out")?)?;
        whole.d_q.iter_mut().zip(widened(&part.q)?).for_each(|(sum, share)| *sum += share);
        whole.d_k.extend(widened(&part.k)?);
        whole.d_v.extend(widened(&part.v)?);
    }
    Expected::new(&problem)?.check(&whole)
}

fn merge_does_not_overflow(backend: Backend) -> Result<()> {
    const NONE: f32 = f32::NEG_INFINITY;
    let attention = solo(backend)?;
    for dtype in [DType::Bf16, DType::F16, DType::F32] {
        let device = attention.group().device();
        let part = |out: [f32; 5], lse: [f32; 5]| -> Result<Saved> {
            let out = Tensor::from_f32(
                device,
                out.map(|value| [value; 8]).as_flattened(),
                dtype,
                [5, 1, 8],
            )?;
            Ok(Saved::without_remainder(out, Tensor::from_slice(device, &lse, [1, 5])?))
        };
        let first = part([1.0, 2.0, 0.0, 0.0, 5.0], [0.0, 100.0, NONE, NONE, -3e38])?;
        let second = part([2.0, 1.0, 0.0, 3.0, 0.0], [100.0, 0.0, NONE, -200.0, NONE])?;
        let Results { out, lse, .. } = download(&attention.merge(&first, &second)?, None, widened)?;
        close("out", &out, [2.0, 2.0, 0.0, 3.0, 5.0].map(|value| [value; 8]).as_flattened(), 0.0)?;
        close("lse", &lse, &[100.0, 100.0, NONE, -200.0, -3e38].map(f64::from), 1e-4)?;
    }
    Ok(())
}

/// LongLoRA: all heads attend within groups, and half of them within groups shifted by half a group.
///
/// Each half is a plan of its own over a slice of the heads, so nothing is rolled or copied.
fn shifted_sparse_attention(backend: Backend) -> Result<()> {
    const GROUP: usize = 48;
    const LENGTHS: [usize; 2] = [150, 60];
    let (heads, half) = (Heads::new(4, 2, 32), Heads::new(2, 1, 32));
    let problem = Problem::causal(&LENGTHS, heads)?;
    let (attention, rows) = (solo(backend)?, problem.documents.rows());
    let device = attention.group().device();
    let operands = problem.operands.upload(device)?;

    // The shifted half cuts each document after half a group, and chunks the rest from there.
    let cut = LENGTHS.map(|length| [length.min(GROUP / 2), length.saturating_sub(GROUP / 2)]);
    let config = half.config().causal().chunked(GROUP);
    let plans = [
        attention.plan(&problem.documents, &config)?,
        attention.plan(&Documents::from_lengths(cut.as_flattened())?, &config)?,
    ];

    let like = |tensor: &Tensor| Tensor::zeros(device, tensor.dtype(), tensor.shape());
    let mut saved =
        Saved::without_remainder(like(&operands.q)?, Tensor::zeros(device, DType::F32, [4, rows])?);
    let mut gradients = Gradients {
        q: like(&operands.q)?,
        k: like(&operands.k)?,
        v: like(&operands.v)?,
        sinks: None,
    };
    for (index, plan) in plans.iter().enumerate() {
        let slices = operands.try_map(|tensor| {
            let count = tensor.shape()[1] / 2;
            tensor.view().heads(index * count..(index + 1) * count)
        })?;
        let mut out = pick(saved.out.view_mut().split_heads(half.query)?, index);
        let mut lse = pick(saved.lse.view_mut().split_rows(half.query)?, index);
        let mut remainder = Tensor::zeros(device, heads.dtype, plan.remainder_shape(heads.dtype))?;
        attention.forward_into(
            plan,
            &slices.inputs(),
            Saved::new(out.reborrow(), lse.reborrow(), remainder.view_mut()),
        )?;
        let targets = Gradients {
            q: pick(gradients.q.view_mut().split_heads(half.query)?, index),
            k: pick(gradients.k.view_mut().split_heads(half.kv)?, index),
            v: pick(gradients.v.view_mut().split_heads(half.kv)?, index),
            sinks: None,
        };
        let upstream = slices.upstream().context("no d_out")?;
        attention.backward_into(
            plan,
            &slices.inputs(),
            &Saved::new(out, lse, remainder.view_mut()),
            upstream,
            targets,
        )?;
    }

    // The groups, written out as documents, for all heads. Each half then takes its own.
    let expect = |groups: &[usize]| -> Result<Expected> {
        let documents = Documents::from_lengths(groups)?;
        Expected::new(&Problem { documents, ..problem.clone() })
    };
    let (mut expected, shifted) =
        (expect(&[48, 48, 48, 6, 48, 12])?, expect(&[24, 48, 48, 30, 24, 36])?);
    for (to, from, half) in [
        (&mut expected.exact.out, shifted.exact.out, 64),
        (&mut expected.exact.lse, shifted.exact.lse, 2 * rows),
        (&mut expected.exact.d_q, shifted.exact.d_q, 64),
        (&mut expected.exact.d_k, shifted.exact.d_k, 32),
        (&mut expected.exact.d_v, shifted.exact.d_v, 32),
    ] {
        let halves = to.chunks_mut(half).zip(from.chunks(half));
        halves.skip(1).step_by(2).for_each(|(to, from)| to.copy_from_slice(from));
    }
    expected.check(&download(&saved, Some(&gradients), widened)?)
}

fn pick<T>((first, second): (T, T), index: usize) -> T {
    if index == 0 { first } else { second }
}
