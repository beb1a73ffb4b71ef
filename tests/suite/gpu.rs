//! What only a real GPU can show: streams, graphs, races and very large tensors.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ringattn::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use ringattn::cudarc::driver::{
    CudaContext, CudaModule, CudaSlice, CudaStream, LaunchConfig, PushKernelArg,
};
use ringattn::half::bf16;
use ringattn::reference::Results;
use ringattn::{
    Attention, Communicator, DType, Device, Documents, Error, Gradients, Group, Inputs, Plan,
    Saved, Solo, Tensor, Threads, View, ViewMut,
};
use ringattn_support::passes::random_problem;
use ringattn_support::ranks::{both_passes, compute, download, widened};
use ringattn_support::workloads::{Workloads, named};

use crate::Suite;
use crate::edges::LONG;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    tests!(suite, only Backend::is_gpu: callers_stream, cudarc_slices, cudarc_views, graph_capture, graph_capture_of_slices, an_upload_outlives_its_device, elements_past_2_31);
    let gpu = Device::cuda(0).ok().map(|gpu| gpu.name().to_lowercase());
    let has_two = gpu.is_some() && CudaContext::device_count().is_ok_and(|count| count > 1);
    // The simulator cannot capture a thread's default stream.
    let is_card = gpu.is_some_and(|name| !name.contains("simulated"));
    ignored_unless(suite, is_card, |suite| {
        tests!(suite, only Backend::is_gpu: capture_of_a_default_stream);
    });
    ignored_unless(suite, has_two, |suite| {
        tests!(suite, only Backend::is_gpu: threads_on_two_gpus);
    });
    for name in ["llama-sft", "llama-web"] {
        let test = move |backend| thousand_repeats(backend, name);
        suite.add_for(Backend::is_gpu, &format!("thousand_repeats::{name}"), test);
    }
}

fn ignored_unless(suite: &mut Suite, can_run: bool, add: impl Fn(&mut Suite)) {
    let first = suite.trials.len();
    add(suite);
    let added = suite.trials.split_off(first);
    suite.trials.extend(added.into_iter().map(|trial| trial.with_ignored_flag(!can_run)));
}

/// Attention on a stream that the test can use too.
struct Gpu {
    attention: Attention,
    stream: Arc<CudaStream>,
    kernels: Arc<CudaModule>,
}

impl Gpu {
    fn new(backend: Backend) -> Result<Self> {
        let stream = ringattn_support::backend::new_stream()?;
        let kernels = stream.context().load_module(include_str!("gpu.ptx").into())?;
        Ok(Self {
            attention: Attention::new(backend.open_on(stream.clone())?, Solo)?,
            stream,
            kernels,
        })
    }

    fn prepare(&self, problem: &Problem) -> Result<(Plan, Operands<Tensor>)> {
        let plan = self.attention.plan(&problem.documents, &problem.config)?;
        Ok((plan, problem.operands.upload(self.attention.group().device())?))
    }

    /// Runs one of `gpu.ptx`'s kernels over two tensors of one size.
    fn launch(
        &self,
        name: &str,
        tensors: [&Tensor; 2],
        last: u64,
        shape: fn(u32) -> LaunchConfig,
    ) -> Result<()> {
        let [words, other] = tensors
            .map(|tensor| tensor.shape().iter().product::<usize>() * tensor.dtype().size() / 4);
        ensure!(words == other && words > 0);
        let (kernel, arguments) = (
            self.kernels.load_function(name)?,
            [tensors[0].address(), tensors[1].address(), words as u64, last],
        );
        let mut launch = self.stream.launch_builder(&kernel);
        arguments.iter().for_each(|argument| _ = launch.arg(argument));
        // SAFETY: both kernels take these four integers, and stay within `words` of each tensor,
        // whose memory this stream orders.
        unsafe { launch.launch(shape(words.try_into()?))? };
        Ok(())
    }

    /// Copies after about a tenth of a second.
    fn late_copy(&self, to: &mut Tensor, from: &Tensor) -> Result<()> {
        let one_thread =
            |_| LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        self.launch("late_copy", [to, from], 200_000_000, one_thread)
    }

    /// Makes `flag`, a single f32, nonzero if the tensors' bits differ.
    fn compare(&self, tensors: [&Tensor; 2], flag: &mut Tensor) -> Result<()> {
        self.launch("compare", tensors, flag.address(), LaunchConfig::for_num_elems)
    }
}

fn callers_stream(backend: Backend) -> Result<()> {
    let (gpu, problem) = (Gpu::new(backend)?, Problem::causal(&[300, 41], Heads::new(4, 2, 64))?);
    let (plan, mut operands) = gpu.prepare(&problem)?;
    let synchronous = compute(&gpu.attention, &plan, &problem.operands)?;

    let zeros = Tensor::zeros(gpu.attention.group().device(), DType::Bf16, operands.q.shape())?;
    let q = std::mem::replace(&mut operands.q, zeros);
    gpu.late_copy(&mut operands.q, &q)?;
    let (saved, gradients) = both_passes(&gpu.attention, &plan, &operands)?;
    same_bits(&synchronous, &download(&saved, gradients.as_ref(), widened)?)
}

fn upload(stream: &Arc<CudaStream>, array: &Array) -> Result<CudaSlice<bf16>> {
    Ok(stream.clone_htod(&Vec::from_iter(array.values.iter().copied().map(bf16::from_f32)))?)
}

/// The inputs are freed, and their memory cleared, while the call may still be running.
fn cudarc_slices(backend: Backend) -> Result<()> {
    let (gpu, problem) = (Gpu::new(backend)?, Problem::causal(&[300, 41], Heads::new(4, 2, 64))?);
    let (plan, Operands { q, k, v, .. }) = (gpu.prepare(&problem)?.0, &problem.operands);
    let expected = compute(&gpu.attention, &plan, &problem.operands)?;
    let mut out = gpu.stream.alloc_zeros::<bf16>(expected.out.len())?;
    let mut lse = gpu.stream.alloc_zeros::<f32>(expected.lse.len())?;

    let mut forward = |stream_of_v| -> Result<Result<(), Error>> {
        let slices = [upload(&gpu.stream, q)?, upload(&gpu.stream, k)?, upload(stream_of_v, v)?];
        let view = |index: usize, array: &Array| View::from_cuda(&slices[index], array.shape);
        let views = [view(0, q)?, view(1, k)?, view(2, v)?];
        let saved = Saved::without_remainder(
            ViewMut::from_cuda(&mut out, q.shape)?,
            ViewMut::from_cuda(&mut lse, [q.shape[1], q.shape[0]])?,
        );
        Ok(gpu.attention.forward_into(&plan, &Inputs::new(&views[0], &views[1], &views[2]), saved))
    };
    let other_stream = gpu.stream.fork()?;
    ensure!(matches!(forward(&other_stream)?, Err(Error::Tensor { name: "v", .. })));
    forward(&gpu.stream)??;
    drop(gpu.stream.alloc_zeros::<bf16>(2 * q.values.len())?);
    ensure!(gpu.stream.clone_dtoh(&out)?.iter().map(|value| value.to_f64()).eq(expected.out));
    ensure!(gpu.stream.clone_dtoh(&lse)?.into_iter().map(f64::from).eq(expected.lse));
    Ok(())
}

/// q, k and v are parts of one slice, and out lands in the second half of another.
fn cudarc_views(backend: Backend) -> Result<()> {
    let (gpu, problem) = (Gpu::new(backend)?, Problem::causal(&[90, 41], Heads::new(2, 2, 64))?);
    let (plan, Operands { q, k, v, .. }) = (gpu.prepare(&problem)?.0, &problem.operands);
    let expected = compute(&gpu.attention, &plan, &problem.operands)?;
    let (length, values) = (q.values.len(), [&*q.values, &k.values, &v.values].concat());
    let all = upload(&gpu.stream, &Array { values, ..q.clone() })?;
    let parts = [0, 1, 2].map(|part| all.slice(part * length..(part + 1) * length));
    ensure!(View::from_cuda(&parts[0], [length + 1]).is_err(), "a view left its part");

    let mut out = gpu.stream.alloc_zeros::<bf16>(2 * length)?;
    let mut lse = gpu.stream.alloc_zeros::<f32>(expected.lse.len())?;
    {
        let mut second_half = out.slice_mut(length..);
        let saved = Saved::without_remainder(
            ViewMut::from_cuda(&mut second_half, q.shape)?,
            ViewMut::from_cuda(&mut lse, [q.shape[1], q.shape[0]])?,
        );
        let [q, k, v] = parts.each_ref().map(|part| View::from_cuda(part, q.shape));
        gpu.attention.forward_into(&plan, &Inputs::new(&q?, &k?, &v?), saved)?;
    }
    let found = gpu.stream.clone_dtoh(&out)?.into_iter().map(bf16::to_f64);
    ensure!(found.eq(vec![0.0; length].into_iter().chain(expected.out)));
    Ok(())
}

/// Each replay reads a new q, so stale results and stale counters both show.
fn graph_capture(backend: Backend) -> Result<()> {
    for lengths in [[300, 41], [LONG, 41]] {
        let (gpu, mut problem) =
            (Gpu::new(backend)?, Problem::causal(&lengths, Heads::new(2, 1, 128))?.with_sinks());
        let (attention, (plan, mut operands)) = (&gpu.attention, gpu.prepare(&problem)?);
        let (mut saved, gradients) = both_passes(attention, &plan, &operands)?;
        let mut gradients = gradients.context("no d_out")?;

        gpu.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let views = saved.view_mut();
        attention.forward_into(&plan, &operands.inputs(), views)?;
        let Gradients { q, k, v, sinks } = &mut gradients;
        let sinks = sinks.as_mut().map(Tensor::view_mut);
        let views = Gradients { q: q.view_mut(), k: k.view_mut(), v: v.view_mut(), sinks };
        let upstream = operands.upstream().context("no d_out")?;
        attention.backward_into(&plan, &operands.inputs(), &saved, upstream, views)?;
        let graph = gpu.stream.end_capture(CUgraphInstantiate_flags(0))?.context("no graph")?;

        for seed in 0..3 {
            problem.operands.q =
                Array::random(problem.operands.q.shape, DType::Bf16, &mut seeded(seed));
            gpu.late_copy(
                &mut operands.q,
                &problem.operands.q.upload(attention.group().device())?,
            )?;
            graph.launch()?;
            let replayed = download(&saved, Some(&gradients), widened)?;
            same_bits(&replayed, &compute(attention, &plan, &problem.operands)?)?;
        }
    }
    Ok(())
}

/// cudarc has recorded events for q, v and out before the capture, and records one for k within it.
fn graph_capture_of_slices(backend: Backend) -> Result<()> {
    let (gpu, mut problem) =
        (Gpu::new(backend)?, Problem::causal(&[90, 41], Heads::new(2, 1, 64))?);
    problem.operands.k.values.fill(0.0);
    let (plan, Operands { q, k, v, .. }) = (gpu.prepare(&problem)?.0, &problem.operands);
    let expected = compute(&gpu.attention, &plan, &problem.operands)?;
    let (q_slice, v_slice) = (upload(&gpu.stream, q)?, upload(&gpu.stream, v)?);
    let mut out = gpu.stream.alloc_zeros::<bf16>(expected.out.len())?;
    let mut lse = gpu.stream.alloc_zeros::<f32>(expected.lse.len())?;

    gpu.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    {
        let k_slice = gpu.stream.alloc_zeros::<bf16>(k.values.len())?;
        let saved = Saved::without_remainder(
            ViewMut::from_cuda(&mut out, q.shape)?,
            ViewMut::from_cuda(&mut lse, [q.shape[1], q.shape[0]])?,
        );
        let [q, k, v] = [(&q_slice, q), (&k_slice, k), (&v_slice, v)]
            .map(|(slice, array)| View::from_cuda(slice, array.shape));
        gpu.attention.forward_into(&plan, &Inputs::new(&q?, &k?, &v?), saved)?;
    }
    let graph = gpu.stream.end_capture(CUgraphInstantiate_flags(0))?.context("no graph")?;

    ensure!(gpu.stream.clone_dtoh(&lse)?.iter().all(|&value| value == 0.0), "the capture ran");
    graph.launch()?;
    ensure!(gpu.stream.clone_dtoh(&out)?.iter().map(|value| value.to_f64()).eq(expected.out));
    Ok(gpu.stream.context().check_err()?)
}

fn capture_of_a_default_stream(backend: Backend) -> Result<()> {
    let stream = CudaContext::new(0)?.per_thread_stream();
    let device = backend.open_on(stream.clone())?;
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let outcome = Tensor::zeros(&device, DType::F32, [8]);
    // The refused call may have spoilt the capture, which must end all the same.
    _ = stream.end_capture(CUgraphInstantiate_flags(0));
    match outcome {
        Err(Error::Unsupported(text)) if text.contains("legacy stream") => Ok(()),
        other => anyhow::bail!("{other:?}"),
    }
}

/// The next device's uploads must not reuse the pinned memory that this one still has to read.
fn an_upload_outlives_its_device(backend: Backend) -> Result<()> {
    let gpu = Gpu::new(backend)?;
    let zeros = || Tensor::zeros(gpu.attention.group().device(), DType::F32, [4]);
    let (mut kept, blank) = (zeros()?, zeros()?);
    let next = backend.open()?;
    gpu.late_copy(&mut kept, &blank)?;
    let uploaded = Tensor::from_slice(&backend.open_on(gpu.stream.clone())?, &[1f32; 4], [4])?;
    gpu.late_copy(&mut kept, &uploaded)?;
    drop(uploaded);

    let many = vec![2f32; 5 << 20];
    ensure!(Tensor::from_slice(&next, &many, [many.len()])?.to_f32()? == many);
    ensure!(kept.to_f32()? == [1.0; 4]);
    Ok(())
}

/// Copies between the crate's own tensors, and between cudarc's slices.
fn threads_on_two_gpus(backend: Backend) -> Result<()> {
    const LENGTH: usize = 1 << 16;
    let ramp = |factor: usize| Vec::from_iter((0..LENGTH).map(|index| (factor * index) as f32));
    Threads::run(2, |communicator| {
        let stream = CudaContext::new(communicator.rank())?.new_stream()?;
        let group = Group::new(backend.open_on(stream.clone())?, communicator)?;
        let own = ramp(1 + group.rank());
        let mut tensor = Tensor::from_slice(group.device(), &own, [LENGTH])?;
        let mut slice = stream.clone_htod(&own)?;
        group.sum(tensor.view_mut())?;
        group.sum(ViewMut::from_cuda(&mut slice, [LENGTH])?)?;
        ensure!(tensor.to_f32()? == ramp(3) && stream.clone_dtoh(&slice)? == ramp(3));
        Ok(())
    })
    .map(drop)
}

fn thousand_repeats(backend: Backend, name: &str) -> Result<()> {
    let workloads = Workloads::standard();
    let workload = named(&workloads.kernel, name)?;
    let problem = random_problem(workload, workload.documents()?, DType::Bf16);
    let gpu = Gpu::new(backend)?;
    let (plan, operands) = gpu.prepare(&problem)?;
    let run = || -> Result<[Tensor; 5]> {
        let (Saved { out, lse, .. }, gradients) = both_passes(&gpu.attention, &plan, &operands)?;
        let Gradients { q, k, v, .. } = gradients.context("no d_out")?;
        Ok([out, lse, q, k, v])
    };

    let (first, mut flag) =
        (run()?, Tensor::zeros(gpu.attention.group().device(), DType::F32, [1])?);
    let is_raised = |flag: &Tensor| anyhow::Ok(flag.to_f32()?[0].to_bits() != 0);
    for repeat in 1..1000 {
        for (first, again) in first.iter().zip(&run()?) {
            gpu.compare([first, again], &mut flag)?;
        }
        ensure!(!is_raised(&flag)?, "repeat {repeat} differs");
    }
    gpu.compare([&first[3], &first[4]], &mut flag)?;
    ensure!(is_raised(&flag)?, "the comparison cannot tell dK from dV");
    Ok(())
}

/// 600,000 tokens of 32 heads of 128, as copies of one small pack. The first and last are checked.
fn elements_past_2_31(backend: Backend) -> Result<()> {
    const COPIES: usize = 1000;
    const LENGTHS: [usize; 2] = [450, 150];
    let pack = Problem::causal(&LENGTHS, Heads::new(32, 8, 128))?;
    let attention = solo(backend)?;
    let operands = pack.operands.try_map(|array| {
        let (values, [rows, heads, dim]) = (array.values.iter().copied(), array.shape);
        let values = Vec::from_iter(values.map(bf16::from_f32)).repeat(COPIES);
        Tensor::from_slice(attention.group().device(), &values, [COPIES * rows, heads, dim])
    })?;
    let plan = attention.plan(&Documents::from_lengths(&LENGTHS.repeat(COPIES))?, &pack.config)?;
    let (saved, gradients) = both_passes(&attention, &plan, &operands)?;

    let expected = Expected::new(&pack)?;
    for copy in [0, COPIES - 1] {
        let results: Results = download(&saved, gradients.as_ref(), |tensor| -> Result<_> {
            if tensor.dtype() == DType::F32 {
                let lse = widened(tensor)?;
                return Ok(Vec::from_iter(
                    lse.chunks(pack.documents.rows()).skip(copy).step_by(COPIES),
                )
                .concat());
            }
            let values: Vec<bf16> = tensor.to_vec()?;
            let length = values.len() / COPIES;
            Ok(values[copy * length..][..length].iter().map(|value| value.to_f64()).collect())
        })?;
        expected.check(&results).with_context(|| format!("copy {copy}"))?;
    }
    Ok(())
}
