//! The forward and the backward pass: the tensors and the kernel that each gives the executor.

use super::checks::CheckedInputs;
use super::executor::{Executor, Launch, Resources, Tensors};
use super::{Gradients, Plan, Saved};
use crate::device::kernels::{Backward, DeltaSource, Forward, Operands, Pass, RowCopy};
use crate::device::raw::Raw;
use crate::group::fingerprint;
use crate::plan::holding::Side;
use crate::{DType, Result};

/// # Safety
/// The tensors have the plan's shapes. In the order of the caller's stream they are valid, nothing
/// else writes the inputs, and nothing else uses `saved`.
pub(super) unsafe fn forward(plan: &Plan, inputs: &CheckedInputs, saved: Saved<Raw>) -> Result<()> {
    let (group, dtype, pass) = (&plan.0.group, inputs.q.dtype, Pass::Forward);
    let stream = group.device().runtime.stream();
    let workspace = group.workspace(plan.workspace_bytes(dtype, pass))?;
    let tag = fingerprint((tag(plan, inputs, pass), saved.remainder.is_some()));
    // An absent remainder becomes an empty tensor, which takes no buffer and never travels.
    let remainder = saved.remainder.unwrap_or(Raw { dim: 0, ..saved.out });
    if let Some(logits) = saved.max_logit {
        // SAFETY: the caller vouches for the tensor.
        unsafe {
            group.device().kernels.fill(stream, logits.into(), logits.rows, f32::NEG_INFINITY)?
        };
    }
    for sub_plan in &plan.0.sub_plans {
        let resources = Resources::new(plan, sub_plan, &workspace, dtype, pass);
        let covered = |side, tensor| resources.covered(side, tensor);
        let results =
            Tensors { by_query: [saved.out, saved.lse, remainder], by_key: [] }.map(covered);
        // SAFETY: the caller vouches for the tensors. The remainder's padding is never used.
        unsafe { fill_padding(&resources, results.iter().zip([0.0, f32::NEG_INFINITY]))? };
        let executor = Executor {
            resources,
            streams: resources.open_streams(&workspace, tag)?,
            inputs: Tensors { by_query: [inputs.q], by_key: [inputs.k, inputs.v] }.map(covered),
            results,
        };
        let launch = |launch: Launch<1, 3, 0>| {
            let Some(kernels) = &sub_plan.kernels else { return Ok(()) };
            let [out, lse, remainder] = launch.results.by_query;
            let remainder = saved.remainder.and(Some(remainder));
            let [sinks, max_logits] = [inputs.sinks, saved.max_logit]
                .map(|per_head| per_head.map(|all| all.address_of(launch.heads.query.start, 0)));
            let operands = operands(plan, &resources, inputs, &launch);
            // SAFETY: the executor hands out tensors that are this round's to read and write.
            unsafe {
                kernels
                    .forward(stream, &Forward { operands, sinks, out, remainder, lse, max_logits })
            }
        };
        // SAFETY: the caller vouches for the tensors, and the workspace is this call's.
        unsafe { executor.run(launch)? };
    }
    drop(workspace);
    // SAFETY: the caller vouches for the tensor, which the kernels have written in stream order.
    saved.max_logit.map_or(Ok(()), |logits| unsafe { group.max(logits) })
}

/// # Safety
/// As for [`forward`], with `gradients` in the place of `saved`, which is an input here.
pub(super) unsafe fn backward(
    plan: &Plan,
    inputs: &CheckedInputs,
    saved: Saved<Raw>,
    (d_out, d_lse): (Raw, Option<Raw>),
    gradients: Gradients<Raw>,
) -> Result<()> {
    let (group, dtype, pass) = (&plan.0.group, inputs.q.dtype, Pass::Backward);
    let (device_kernels, stream) = (&group.device().kernels, group.device().runtime.stream());
    let workspace = group.workspace(plan.workspace_bytes(dtype, pass))?;
    let (tag, mut wrote_d_sinks) = (tag(plan, inputs, pass), false);
    for sub_plan in &plan.0.sub_plans {
        let resources = Resources::new(plan, sub_plan, &workspace, dtype, pass);
        let covered = |side, tensor| resources.covered(side, tensor);
        let results =
            Tensors { by_query: [gradients.q], by_key: [gradients.k, gradients.v] }.map(covered);
        // SAFETY: the caller vouches for the tensors.
        unsafe { fill_padding(&resources, results.iter().map(|result| (result, 0.0)))? };

        let rows = sub_plan.schedule.real_end;
        let real = |tensor| covered(Side::Query, tensor).slice_rows(0..rows);
        let mut statistics = resources.arena(resources.buffers.statistics, 0);
        let delta = statistics.tensor(DType::F32, [inputs.q.heads, rows, 1]).transposed();
        let (lse, d_out) = (real(saved.lse), real(d_out));
        let source = DeltaSource {
            out: real(saved.out),
            remainder: saved.remainder.map(real),
            gain: inputs.dropout.map_or(1.0, |dropout| dropout.gain),
            d_lse: d_lse.map(real),
        };
        // A team that regroups sends each row's delta and not the much larger out, so the owner
        // computes delta first.
        let regroups = sub_plan.schedule.extents.regroups;
        if regroups && rows > 0 {
            // SAFETY: the caller vouches for the tensors, and the workspace is this call's.
            unsafe { device_kernels.deltas(stream, source, d_out, delta)? };
        }

        let by_key = [inputs.k, inputs.v].map(|tensor| covered(Side::Key, tensor));
        let executor = Executor {
            resources,
            streams: resources.open_streams(&workspace, tag)?,
            inputs: Tensors { by_query: [real(inputs.q), d_out, lse, delta], by_key },
            results,
        };
        let launch = |launch: Launch<4, 1, 2>| {
            let ([_, d_out, lse, delta], [d_k, d_v]) =
                (launch.inputs.by_query, launch.results.by_key);
            let Some(kernels) = &sub_plan.kernels else {
                // A team without queries may still hold keys, and others add to their gradients.
                let mut gradients = [d_k, d_v].into_iter().filter(|tensor| !tensor.is_empty());
                return gradients.try_for_each(|tensor| {
                    // SAFETY: the executor hands out tensors that are this round's to write.
                    unsafe { device_kernels.fill(stream, tensor.into(), tensor.rows, 0.0) }
                });
            };
            let chunk = |tensor: Raw| tensor.slice_heads(launch.heads.query.clone());
            let delta_from = (launch.block == 0 && !regroups).then(|| DeltaSource {
                out: chunk(source.out),
                remainder: source.remainder.map(chunk),
                d_lse: source.d_lse.map(chunk),
                ..source
            });
            let sinks = inputs.sinks.map(|sinks| sinks.address_of(launch.heads.query.start, 0));
            let (operands, [d_q]) =
                (operands(plan, &resources, inputs, &launch), launch.results.by_query);
            // SAFETY: the executor hands out tensors that are this round's to read and write.
            unsafe {
                kernels.backward(
                    stream,
                    &Backward { operands, sinks, d_out, lse, delta, delta_from, d_q, d_k, d_v },
                )
            }
        };
        // SAFETY: the caller vouches for the tensors, and the workspace is this call's.
        unsafe { executor.run(launch)? };

        if let Some((sinks, d_sinks)) = inputs.sinks.zip(gradients.sinks).filter(|_| rows > 0) {
            let share = if wrote_d_sinks {
                statistics.tensor(DType::F32, d_sinks.shape())
            } else {
                d_sinks
            };
            let add = RowCopy::adding(share.into(), d_sinks.into(), share.rows);
            // SAFETY: as above; the executor has written delta, and has ended in this stream's
            // order.
            unsafe {
                device_kernels.sink_gradient(stream, sinks.address, lse, delta, share.address)?;
                if wrote_d_sinks {
                    device_kernels.copy_rows(stream, &[add])?;
                }
            }
            wrote_d_sinks = true;
        }
    }
    if let Some(d_sinks) = gradients.sinks.filter(|_| !wrote_d_sinks) {
        // SAFETY: the caller vouches for the tensor.
        unsafe { device_kernels.fill(stream, d_sinks.into(), d_sinks.rows, 0.0)? };
    }
    Ok(())
}

/// Fills the padding of each result with its value.
///
/// # Safety
/// The results cover the sub-batch's rows, and are the caller's to write on its stream.
unsafe fn fill_padding(
    resources: &Resources<'_>,
    results: impl Iterator<Item = ((Side, Raw), f32)>,
) -> Result<()> {
    let device = resources.group.device();
    for ((side, result), value) in results {
        let padding = resources.schedule.padding[side as usize];
        if padding.rows > 0 {
            let to = padding.of(result, resources.run_table);
            // SAFETY: these rows are part of the result.
            unsafe { device.kernels.fill(device.runtime.stream(), to, padding.rows, value)? };
        }
    }
    Ok(())
}

fn operands<const I: usize, const Q: usize, const K: usize>(
    plan: &Plan,
    resources: &Resources<'_>,
    inputs: &CheckedInputs,
    launch: &Launch<I, Q, K>,
) -> Operands {
    let (first_head, [k, v]) = (launch.heads.query.start, launch.inputs.by_key);
    let slopes = plan.0.alibi_slopes.as_ref();
    Operands {
        block: launch.block,
        q: launch.inputs.by_query[0],
        k,
        v,
        alibi_slopes: slopes
            .map(|slopes| slopes.address() + (first_head * size_of::<f32>()) as u64),
        dropout: inputs.dropout,
        first_head,
        scratch: resources.scratch(),
        spare_multiprocessors: launch.spare_multiprocessors,
    }
}

fn tag(plan: &Plan, inputs: &CheckedInputs, pass: Pass) -> u64 {
    fingerprint((plan.0.fingerprint, pass, inputs.q.dtype, inputs.sinks.is_some()))
}
