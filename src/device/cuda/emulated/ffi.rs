//! The boundary with the C++ in `cuda/emulator/`.

use std::ffi::{CStr, c_int, c_void};

use crate::device::cuda::driver::{Family, Kernel, Launch, TensorMapBytes, TensorMapSpec};

/// The emulated GPU runs this many blocks at a time.
pub(super) const MULTIPROCESSORS: usize = 4;

const MAX_PARAMETER_BYTES: usize = 4096;

/// Mirrors `Request` in `machine.h`.
#[repr(C)]
struct Request {
    kernel: usize,
    parameter: *const c_void,
    parameter_bytes: usize,
    allocations: *const [u64; 2],
    allocation_count: usize,
    seed: u64,
    blocks: u32,
    threads: u32,
    resident_blocks: u32,
    shared_bytes: u32,
}

unsafe extern "C" {
    fn ringattn_emulator_find(family: c_int, name: *const u8, length: usize) -> usize;
    fn ringattn_emulator_run(request: &Request, message: *mut u8, capacity: usize) -> bool;
}

pub(super) fn find_kernel(family: Family, name: &str) -> Option<usize> {
    let family = match family {
        Family::Sm80 => 80,
        Family::Sm90 => 90,
    };
    // SAFETY: it reads the name's bytes and a list that is fixed before `main`.
    let handle = unsafe { ringattn_emulator_find(family, name.as_ptr(), name.len()) };
    (handle != 0).then_some(handle)
}

/// A kernel's parameter, at the largest size and alignment that CUDA allows.
#[repr(C, align(128))]
struct Parameter([u8; MAX_PARAMETER_BYTES]);

/// A checked launch with a copy of its parameter, which can wait in a queue.
pub(super) struct OwnedLaunch {
    kernel: Kernel,
    blocks: u32,
    threads: u32,
    parameter: Box<Parameter>,
    parameter_bytes: usize,
}

impl OwnedLaunch {
    pub fn new(launch: Launch<'_>) -> Result<Self, String> {
        let Launch { kernel, blocks, threads, parameter: bytes } = launch;
        if !(1..1 << 31).contains(&blocks)
            || !(1..=1024).contains(&threads)
            || !threads.is_multiple_of(32)
        {
            return Err(format!("a grid of {blocks} blocks of {threads} threads"));
        }
        let mut parameter = Box::new(Parameter([0; MAX_PARAMETER_BYTES]));
        let room = parameter.0.get_mut(..bytes.len());
        room.ok_or_else(|| format!("a parameter of {} bytes", bytes.len()))?.copy_from_slice(bytes);
        let (blocks, threads) = (blocks as u32, threads as u32);
        Ok(Self { kernel, blocks, threads, parameter, parameter_bytes: bytes.len() })
    }

    /// Returns the description of a fault as the error.
    ///
    /// # Safety
    /// `allocations` are the sorted starts and ends of memory that stays valid during the call.
    pub unsafe fn run(&self, allocations: &[[u64; 2]], seed: u64) -> Result<(), String> {
        let request = Request {
            kernel: self.kernel.handle,
            parameter: self.parameter.0.as_ptr().cast(),
            parameter_bytes: self.parameter_bytes,
            allocations: allocations.as_ptr(),
            allocation_count: allocations.len(),
            seed,
            blocks: self.blocks,
            threads: self.threads,
            resident_blocks: MULTIPROCESSORS as u32,
            shared_bytes: self.kernel.shared_memory as u32,
        };
        let mut message = [0; 8192];
        // SAFETY: the handle came from `find_kernel`, and the emulator checks each of the kernel's
        // accesses against `allocations`.
        if unsafe { ringattn_emulator_run(&request, message.as_mut_ptr(), message.len()) } {
            return Ok(());
        }
        Err(CStr::from_bytes_until_nul(&message).unwrap_or_default().to_string_lossy().into())
    }
}

/// Refuses what `cuTensorMapEncodeTiled` does, and lays out the rest as `TensorMap` in `tma.cpp`.
pub(super) fn encode_tensor_map(spec: &TensorMapSpec) -> Result<TensorMapBytes, String> {
    const TAG: u64 = u64::from_be_bytes(*b"TENSORMP");
    let TensorMapSpec { address, dtype, extents, strides, box_extents, swizzle_bytes } = *spec;
    let rules = [
        (dtype.size() == 2, "16-bit elements"),
        (address % 16 == 0, "an address that is a multiple of 16"),
        (extents.iter().all(|extent| (1..=1 << 32).contains(extent)), "extents from 1 to 2^32"),
        (strides.iter().all(|stride| stride % 16 == 0), "strides that are multiples of 16"),
        (strides.iter().all(|&stride| stride < 1 << 40), "strides below 2^40"),
        (box_extents.iter().all(|extent| (1..=256).contains(extent)), "box extents from 1 to 256"),
        ([32, 64, 128].contains(&swizzle_bytes), "a swizzle of 32, 64 or 128 bytes"),
        // The driver takes narrower boxes too, but their layout has not been recorded.
        (box_extents[0] == swizzle_bytes / 2, "a box as wide as its swizzle"),
    ];
    if let Some((_, needed)) = rules.iter().find(|(holds, _)| !holds) {
        return Err(format!("invalid tensor map: it needs {needed}: {spec:?}"));
    }
    let small = [&box_extents[..], &[swizzle_bytes]].concat();
    let small: [u64; 3] = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&small));
    let fields = [&[TAG, address][..], &extents, &strides, &small].concat();
    Ok(std::array::from_fn(|word| fields.get(word).copied().unwrap_or(0)))
}
