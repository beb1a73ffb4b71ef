//! Reads and writes of tensors of any type, as f32.
//!
//! Each touches one head of one row. Views may interleave in a buffer, so a longer slice could
//! cover elements that another thread is writing.
//!
//! # Safety
//! The tensor is valid, the row and head are within it, and no other thread writes those elements
//! meanwhile, or reads those that are written.

use std::ptr;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::DType;
use crate::device::raw::Raw;

pub(super) fn pointer<T>(address: u64) -> *mut T {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// One f32 for each head, seen as a tensor of one row.
pub(super) fn per_head(address: u64, heads: usize) -> Raw {
    Raw::statistic(address, 1, heads)
}

/// Asks for the same head a few rows on. Rows lie too far apart for the processor to foresee them,
/// and on short documents waiting for them takes as long as the products.
#[inline]
fn prefetch(tensor: &Raw, at: u64) {
    const ROWS_AHEAD: usize = 8;
    let size = tensor.dtype.size();
    let ahead = pointer::<i8>(at).wrapping_add(tensor.row_stride.wrapping_mul(ROWS_AHEAD * size));
    for _line in
        (0..(tensor.dim * size).min(1024)).step_by(64).map(|offset| ahead.wrapping_add(offset))
    {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has the instruction, and it faults on no address.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_line);
        }
    }
}

pub(super) unsafe fn load(tensor: &Raw, row: usize, head: usize, to: &mut [f32]) {
    debug_assert!(row < tensor.rows && head < tensor.heads);
    let (at, dim) = (tensor.address_of(row, head), tensor.dim);
    prefetch(tensor, at);
    // SAFETY: these are the elements that the caller vouches for.
    unsafe {
        match tensor.dtype {
            DType::Bf16 => from_raw_parts(pointer::<bf16>(at), dim).convert_to_f32_slice(to),
            DType::F16 => from_raw_parts(pointer::<f16>(at), dim).convert_to_f32_slice(to),
            DType::F32 => to.copy_from_slice(from_raw_parts(pointer(at), dim)),
        }
    }
}

pub(super) unsafe fn store(tensor: &Raw, row: usize, head: usize, from: &[f32]) {
    debug_assert!(row < tensor.rows && head < tensor.heads);
    let (at, dim) = (tensor.address_of(row, head), tensor.dim);
    prefetch(tensor, at);
    // SAFETY: these are the elements that the caller vouches for.
    unsafe {
        match tensor.dtype {
            DType::Bf16 => {
                from_raw_parts_mut(pointer::<bf16>(at), dim).convert_from_f32_slice(from)
            }
            DType::F16 => from_raw_parts_mut(pointer::<f16>(at), dim).convert_from_f32_slice(from),
            DType::F32 => from_raw_parts_mut(pointer(at), dim).copy_from_slice(from),
        }
    }
}

/// Adds in f32, and rounds to the type of the tensor. `spare` is as long as `values`.
pub(super) unsafe fn add(tensor: &Raw, row: usize, head: usize, values: &[f32], spare: &mut [f32]) {
    // SAFETY: the caller's promise covers both accesses.
    unsafe {
        load(tensor, row, head, spare);
        spare.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        store(tensor, row, head, spare);
    }
}

/// Reads a tensor whose dim is 1.
pub(super) unsafe fn scalar(tensor: &Raw, row: usize, head: usize) -> f32 {
    let mut value = [0.0];
    // SAFETY: the caller's promise is the same.
    unsafe { load(tensor, row, head, &mut value) };
    value[0]
}
