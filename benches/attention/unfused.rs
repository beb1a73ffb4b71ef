//! Attention from candle's own ops on the GPU, which keeps every score for the backward pass.

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use criterion::Criterion;
use ringattn::Documents;
use ringattn::cudarc::driver::CudaContext;
use ringattn_support::backend::Backend;
use ringattn_support::stopwatch::Stopwatch;
use ringattn_support::unfused;
use ringattn_support::workloads::{Workload, Workloads};

use crate::{bench, group, not_run, open};

/// Each score of a document is held about ten times in f32.
const MOST_SCORES: usize = 1 << 30;

/// One document's q, k, v and mask.
type Document = ([Var; 3], Tensor);

pub fn on_gpu(criterion: &mut Criterion, workloads: &Workloads) -> Result<()> {
    // candle panics without a driver, so this crate looks first.
    let device = open(Backend::Cuda, "unfused")
        .and_then(|_| Device::new_cuda(0).inspect_err(|reason| not_run("unfused", reason)).ok());
    let Some(device) = device else { return Ok(()) };
    let mut stopwatch = Stopwatch::on(CudaContext::new(0)?.per_thread_stream())?;
    let mut group = group(criterion, "unfused");
    for workload in &workloads.kernel {
        let Workload { name, heads, causal, window_left, softcap, sinks, prefix, seqlens, .. } =
            workload;
        let has_options = window_left.is_some() || softcap.is_some() || *sinks || prefix.is_some();
        let scores = heads * seqlens.iter().map(|length| length * length).sum::<usize>();
        if has_options
            || !causal
            || workload.head_dim != workload.head_dim_v
            || scores > MOST_SCORES
        {
            not_run(&format!("unfused/{name}"), &"it is too large, or not plain causal attention");
            continue;
        }
        let prepare =
            || seqlens.iter().map(|&length| document(&device, workload, length)).collect();
        for (pass, backward) in [("forward", false), ("both", true)] {
            bench(
                &mut group,
                &format!("{name}/{pass}"),
                prepare,
                |documents: &mut Vec<_>, runs| {
                    let all =
                        || documents.iter().try_for_each(|document| attend(document, backward));
                    Ok(stopwatch.time(runs, all)?.into_iter().sum())
                },
            );
        }
    }
    Ok(())
}

fn document(device: &Device, workload: &Workload, length: usize) -> Result<Document> {
    let [q, k, v] = [workload.heads, workload.kv_heads, workload.kv_heads].map(|heads| {
        let values = Tensor::randn(0f32, 1.0, (1, length, heads, workload.head_dim), device)?;
        Var::from_tensor(&values.to_dtype(DType::BF16)?)
    });
    let mask = unfused::causal_mask(&Documents::from_lengths(&[length])?, length, device)?;
    Ok(([q?, k?, v?], mask.unsqueeze(0)?))
}

fn attend(([q, k, v], mask): &Document, backward: bool) -> Result<()> {
    let out = unfused::attend(q, k, v, mask)?;
    if backward {
        out.backward()?;
    }
    Ok(())
}
