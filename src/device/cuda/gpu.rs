//! A GPU with one family of kernels: how those are found, loaded and launched.

use std::sync::Arc;

use bytemuck::{Pod, bytes_of};

use super::driver::{Driver, Family, Kernel, Launch, Properties};
use super::family::{Call, Role, Row};
use super::params::{SINK_GRADIENT_THREADS, SMALL_KERNEL_THREADS};
use super::sm90;
use crate::device::kernels::Problem;
use crate::device::runtime::Stream;
use crate::{DType, Error, Result};

/// The kernels of `cuda/common`, which both families share.
#[derive(Clone, Copy)]
pub(super) enum SmallKernel {
    Copy,
    Fill,
    Merge,
    Deltas,
    SinkGradient,
    ColumnMaxima,
}

impl SmallKernel {
    pub const ALL: [Self; 6] =
        [Self::Copy, Self::Fill, Self::Merge, Self::Deltas, Self::SinkGradient, Self::ColumnMaxima];

    /// The name, and a block's threads and shared memory.
    pub fn description(self) -> (&'static str, usize, usize) {
        let usual = |name| (name, SMALL_KERNEL_THREADS as usize, 0);
        match self {
            Self::Copy => usual("copy_rows"),
            Self::Fill => usual("fill_rows"),
            Self::Merge => usual("merge_rows"),
            Self::Deltas => usual("deltas"),
            Self::ColumnMaxima => usual("column_maxima"),
            Self::SinkGradient => {
                let threads = SINK_GRADIENT_THREADS as usize;
                ("sink_gradient", threads, threads / 32 * size_of::<f32>())
            }
        }
    }
}

#[derive(Clone)]
pub(super) struct Gpu {
    pub driver: Arc<dyn Driver>,
    pub properties: Properties,
    pub family: Family,
    small: [Kernel; SmallKernel::ALL.len()],
}

/// A row's kernels, ready to launch.
pub(super) struct Loaded {
    pub row: &'static Row,
    bf16: Kernel,
    f16: Kernel,
}

impl Loaded {
    pub fn kernel(&self, dtype: DType) -> Kernel {
        if dtype == DType::F16 { self.f16 } else { self.bf16 }
    }
}

// A pass loads no kernel. Loading takes the context's lock and may wait for the GPU, where a
// transfer may be spinning for a rank that has died.
impl Gpu {
    pub fn new(driver: Arc<dyn Driver>, family: Family) -> Result<Self> {
        let mut small = [Kernel::default(); SmallKernel::ALL.len()];
        for kernel in SmallKernel::ALL {
            let (name, _, shared_memory) = kernel.description();
            small[kernel as usize] = driver.kernel(family, name, shared_memory)?;
        }
        Ok(Self { properties: driver.properties(), driver, family, small })
    }

    /// For each role, the fastest row that can run `problem` in this GPU's shared memory.
    pub fn rows_for(&self, problem: &Problem) -> Result<Vec<&'static Row>> {
        let (rows, room) = (self.family.rows_for(problem)?, self.properties.shared_memory);
        let first_for =
            |role| rows.iter().copied().find(|row| row.role == role && row.shared_memory() <= room);
        match [Role::Forward, Role::BackwardQueries, Role::BackwardFused].map(first_for) {
            found @ [Some(_), _, Some(_)] => Ok(found.into_iter().flatten().collect()),
            _ => Err(Error::Unsupported(format!(
                "head dim {} with {room} bytes of shared memory for a block",
                problem.qk_dim.max(problem.v_dim)
            ))),
        }
    }

    /// A plan serves both types, so both are loaded.
    pub fn load(&self, row: &'static Row) -> Result<Loaded> {
        let load = |dtype| {
            self.driver.kernel(
                self.family,
                &self.family.kernel_name(row, dtype),
                row.shared_memory(),
            )
        };
        Ok(Loaded { row, bf16: load(DType::Bf16)?, f16: load(DType::F16)? })
    }

    /// # Safety
    /// `call.params` describes valid tensors, scratch and a work list made for `call.row`.
    pub unsafe fn launch(&self, call: &Call) -> Result<()> {
        let (kernel, blocks, threads) = (call.kernel, call.blocks, call.row.threads());
        // SAFETY: this is the struct that the row's kernels take, and the caller vouches for it.
        let launch = |parameter| unsafe {
            self.driver.launch(call.stream, Launch { kernel, blocks, threads, parameter })
        };
        match self.family.source_of(call.row) {
            Family::Sm80 => launch(bytes_of(call.params)),
            Family::Sm90 => launch(bytes_of(&sm90::with_maps(&*self.driver, call)?)),
        }
    }

    /// # Safety
    /// `params` is the struct that `kernel` takes, and describes valid memory.
    pub unsafe fn launch_small(
        &self,
        stream: Stream,
        kernel: SmallKernel,
        blocks: usize,
        params: &impl Pod,
    ) -> Result<()> {
        if blocks == 0 {
            return Ok(());
        }
        let (found, (_, threads, _)) = (self.small[kernel as usize], kernel.description());
        let launch = Launch { kernel: found, blocks, threads, parameter: bytes_of(params) };
        // SAFETY: the caller keeps the same contract.
        unsafe { self.driver.launch(stream, launch) }
    }
}
