//! A GPU with one family of kernels: what it accepts, and how its kernels are found and launched.

use std::mem::offset_of;
use std::sync::Arc;

use bytemuck::Pod;

use super::attention::Attention;
use super::driver::{Driver, Family, Kernel, Properties};
use super::family::{Role, Row, Variant};
use super::params::{self, TYPE_BF16, TYPE_F16, TYPE_F32, Tensor};
use super::small::{self, SmallKernel};
use crate::device::kernels::{
    self, DeltaSource, Kernels, Partial, Prepared, Problem, RowCopy, Selection,
};
use crate::device::raw::Raw;
use crate::device::runtime::Stream;
use crate::{DType, Error, Result};

/// What copies to and from shared memory need of addresses and strides, in bytes.
pub(super) const VECTOR_BYTES: usize = 16;
/// A tensor map's strides stay below this.
pub(super) const STRIDE_BYTES_LIMIT: usize = 1 << 40;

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
        // SAFETY: the caller's.
        unsafe { self.driver.launch(stream, found, blocks, threads, bytemuck::bytes_of(params)) }
    }
}

impl Tensor {
    pub(super) fn if_present(raw: Option<Raw>) -> Self {
        raw.map_or_else(Self::default, Self::from)
    }
}

/// The host fills tables of `$host`, which kernels read as `$device`.
macro_rules! assert_same_layout {
    ($host:ty, $device:ty: $($field:ident),*) => {
        const _: () = {
            assert!(size_of::<$host>() == size_of::<$device>());
            $(assert!(offset_of!($host, $field) == offset_of!($device, $field));)*
        };
    };
}
assert_same_layout!(kernels::Token, params::Token: index, position);
assert_same_layout!(kernels::Run, params::Run: first_selected, first_row);

impl From<Raw> for Tensor {
    fn from(raw: Raw) -> Self {
        // An axis of one entry may have any stride, but a tensor map checks it all the same.
        let bytes = |stride: usize, entries: usize| {
            let row = (raw.dim * raw.dtype.size()).next_multiple_of(VECTOR_BYTES);
            (if entries > 1 { stride * raw.dtype.size() } else { row }) as u64
        };
        Self {
            address: raw.address,
            row_bytes: bytes(raw.row_stride, raw.rows),
            head_bytes: bytes(raw.head_stride, raw.heads),
            dim: raw.dim as u32,
            element_type: match raw.dtype {
                DType::Bf16 => TYPE_BF16,
                DType::F16 => TYPE_F16,
                DType::F32 => TYPE_F32,
            },
        }
    }
}

fn check_alignment(name: &'static str, tensor: &Raw, alignment: usize) -> Result<()> {
    if tensor.is_empty() {
        return Ok(());
    }
    if !tensor.address.is_multiple_of(alignment as u64) {
        let found = format!("address {:#x}", tensor.address);
        return Err(Error::tensor(
            name,
            found,
            format!("a multiple of {alignment} bytes on a GPU"),
        ));
    }
    let axes =
        [("token", tensor.row_stride, tensor.rows), ("head", tensor.head_stride, tensor.heads)];
    for (axis, stride, entries) in axes {
        let bytes = stride.saturating_mul(tensor.dtype.size());
        let fits = (1..STRIDE_BYTES_LIMIT).contains(&bytes);
        if entries > 1 && !(fits && bytes.is_multiple_of(alignment)) {
            let elements = alignment / tensor.dtype.size();
            let expected =
                format!("a positive multiple of {elements} elements, below 2^39, on a GPU");
            return Err(Error::tensor(name, format!("a {axis} stride of {stride}"), expected));
        }
    }
    Ok(())
}

impl Kernels for Gpu {
    fn check_dims(&self, qk_dim: usize, v_dim: usize) -> Result<()> {
        self.family.dims_for([qk_dim, v_dim], Variant::Plain).map(drop)
    }

    fn check_operand(&self, name: &'static str, tensor: &Raw) -> Result<()> {
        if tensor.dtype == DType::F32 {
            return Err(Error::tensor(name, "type f32", "bf16 or f16 on a GPU"));
        }
        check_alignment(name, tensor, VECTOR_BYTES)
    }

    fn check_remainder(&self, tensor: &Raw) -> Result<()> {
        check_alignment("the remainder", tensor, VECTOR_BYTES / 2)
    }

    fn prepare(&self, problem: Problem) -> Result<Box<dyn Prepared>> {
        Ok(Box::new(Attention::new(self.clone(), &problem)?))
    }

    unsafe fn copy_rows(&self, stream: Stream, copy: &RowCopy) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { small::copy_rows(self, stream, copy) }
    }

    unsafe fn fill(&self, stream: Stream, to: Selection, rows: usize, value: f32) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { small::fill(self, stream, to, rows, value) }
    }

    unsafe fn deltas(
        &self,
        stream: Stream,
        from: DeltaSource,
        d_out: Raw,
        delta: Raw,
    ) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { small::deltas(self, stream, from, d_out, delta.into(), delta.rows) }
    }

    unsafe fn sink_gradient(
        &self,
        stream: Stream,
        sinks: u64,
        lse: Raw,
        delta: Raw,
        d_sinks: u64,
    ) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { small::sink_gradient(self, stream, sinks, lse, delta, d_sinks) }
    }

    unsafe fn column_maxima(&self, stream: Stream, table: Raw, maxima: u64) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { small::column_maxima(self, stream, table, maxima) }
    }

    unsafe fn merge(&self, stream: Stream, parts: [Partial; 2], merged: Partial) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { small::merge(self, stream, parts, merged) }
    }
}
