//! Times a call as `benches/peers/timing.py` does.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use ringattn::Device;
use ringattn::cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use ringattn::cudarc::driver::{CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg};
use ringattn::cudarc::nvrtc::Ptx;

use crate::backend::{Backend, new_stream};

/// More than any GPU's L2 cache.
const FLUSH_BYTES: usize = 128 << 20;
/// About a millisecond, which is time enough for the host to enqueue the call.
const SPIN_CYCLES: u64 = 2_000_000;

pub enum Stopwatch {
    /// Device time between two events, with a cold cache and without the host's overhead.
    Events { stream: Arc<CudaStream>, flush: CudaSlice<u8>, spin: CudaFunction },
    /// Wall time until the device is idle.
    Wall(Device),
}

impl Stopwatch {
    /// A device, and the stopwatch that suits it.
    pub fn open(backend: Backend) -> Result<(Device, Self)> {
        if !backend.is_gpu() {
            let device = backend.open()?;
            return Ok((device.clone(), Self::Wall(device)));
        }
        let stream = new_stream()?;
        Ok((backend.open_on(stream.clone())?, Self::on(stream)?))
    }

    pub fn on(stream: Arc<CudaStream>) -> Result<Self> {
        let module = stream.context().load_module(Ptx::from_src(include_str!("spin.ptx")))?;
        let (flush, spin) = (stream.alloc_zeros(FLUSH_BYTES)?, module.load_function("spin")?);
        Ok(Self::Events { stream, flush, spin })
    }

    /// The time of each of `runs` calls.
    pub fn time(
        &mut self,
        runs: usize,
        mut call: impl FnMut() -> Result<()>,
    ) -> Result<Vec<Duration>> {
        let (stream, flush, spin) = match self {
            Self::Events { stream, flush, spin } => (stream, flush, spin),
            Self::Wall(device) => {
                let run = |_| {
                    let started = Instant::now();
                    call()?;
                    device.synchronize()?;
                    Ok(started.elapsed())
                };
                return (0..runs).map(run).collect();
            }
        };
        let one_thread =
            LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        let mut spans = Vec::new();
        for _ in 0..runs {
            stream.memset_zeros(flush)?;
            // SAFETY: the kernel takes one u64, and touches no memory.
            unsafe { stream.launch_builder(spin).arg(&SPIN_CYCLES).launch(one_thread)? };
            let start = stream.record_event(Some(CU_EVENT_DEFAULT))?;
            call()?;
            spans.push((start, stream.record_event(Some(CU_EVENT_DEFAULT))?));
        }
        stream.synchronize()?;
        let milliseconds = spans.iter().map(|(start, end)| start.elapsed_ms(end));
        milliseconds.map(|span| Ok(Duration::from_secs_f64(f64::from(span?) / 1e3))).collect()
    }
}
