//! Tests of the emulator itself. Their kernels are in `cuda/emulator/tests/`.

mod faults;
mod recorded;
mod streams;

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::Emulated;
use crate::Result;
use crate::device::cuda::driver::{Driver, Family, Launch, TensorMapBytes};
use crate::device::runtime::{Buffer, Runtime};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TestParams {
    map: TensorMapBytes,
    data: u64,
    arguments: [u32; 14],
}

impl TestParams {
    fn new(data: &Buffer, arguments: &[u32]) -> Self {
        let mut params = Self { data: data.address(), ..Self::zeroed() };
        params.arguments[..arguments.len()].copy_from_slice(arguments);
        params
    }
}

/// Blocks, threads and bytes of shared memory.
type LaunchShape = [usize; 3];

struct Bench {
    driver: Arc<Emulated>,
    runtime: Arc<dyn Runtime>,
}

impl Bench {
    fn new(seed: u64) -> Self {
        let driver = Arc::new(Emulated::new(Family::Sm90, seed));
        Self { runtime: driver.clone(), driver }
    }

    fn upload<T: Pod>(&self, values: &[T]) -> Buffer {
        Buffer::upload(&self.runtime, bytemuck::cast_slice(values)).unwrap()
    }

    fn download<T: Pod>(&self, buffer: &Buffer) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); buffer.bytes() / size_of::<T>()];
        let bytes = bytemuck::cast_slice_mut(&mut values);
        // SAFETY: the emulator checks the range.
        unsafe { self.runtime.read(self.runtime.stream(), bytes, buffer.address())? };
        Ok(values)
    }

    fn launch(
        &self,
        name: &str,
        [blocks, threads, shared]: LaunchShape,
        params: TestParams,
    ) -> Result<()> {
        let kernel = self.driver.kernel(Family::Sm90, name, shared)?;
        let parameter = bytemuck::bytes_of(&params);
        // SAFETY: the emulator checks every access.
        unsafe {
            self.driver.launch(self.runtime.stream(), Launch { kernel, blocks, threads, parameter })
        }
    }

    /// Returns `data` as the kernel leaves it.
    fn run(
        &self,
        name: &str,
        shape: LaunchShape,
        data: &[u32],
        arguments: &[u32],
    ) -> Result<Vec<u32>> {
        let data = self.upload(data);
        self.launch(name, shape, TestParams::new(&data, arguments))?;
        self.download(&data)
    }
}
