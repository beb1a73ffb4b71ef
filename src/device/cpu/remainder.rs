//! Writes and reads [out's remainder](crate::device::kernels::Forward::remainder).
//!
//! # Safety
//! That of [`memory`](super::memory). The slices are as long as a head of out.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use half::{bf16, f16};

use super::memory::pointer;
use crate::DType;
use crate::device::raw::Raw;

/// The lowest bit of an f32 that the byte keeps. The byte's highest bit is the lowest of the 16-bit
/// out, which shows whether out was rounded up or down.
fn shift(dtype: DType) -> Option<u32> {
    match dtype {
        DType::Bf16 => Some(9),
        DType::F16 => Some(6),
        DType::F32 => None,
    }
}

fn encode(exact: f32, shift: u32) -> u8 {
    (exact.to_bits().wrapping_add(1 << (shift - 1)) >> shift) as u8
}

fn decode(rounded: f32, byte: u8, shift: u32) -> f32 {
    let steps = byte.wrapping_sub((rounded.to_bits() >> shift) as u8) as i8;
    let bits = rounded.to_bits().wrapping_add_signed(i32::from(steps) << shift);
    if rounded == 0.0 { 0.0 } else { f32::from_bits(bits) }
}

/// See [`DeltaSource::gain`](crate::device::kernels::DeltaSource::gain).
fn snap(value: f32, gain: f32, dtype: DType, shift: u32) -> f32 {
    let near = gain * round(value / gain, dtype);
    if near.to_bits().abs_diff(value.to_bits()) <= 1 << shift { near } else { value }
}

fn round(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::Bf16 => bf16::from_f32(value).to_f32(),
        DType::F16 => f16::from_f32(value).to_f32(),
        DType::F32 => value,
    }
}

pub(super) unsafe fn store(remainder: &Raw, row: usize, head: usize, exact: &[f32]) {
    debug_assert!(row < remainder.rows && head < remainder.heads);
    let Some(shift) = shift(remainder.dtype) else { return };
    let at = remainder.address_of(row, head);
    // SAFETY: these are the bytes that the caller vouches for.
    let bytes = unsafe { from_raw_parts_mut(pointer::<u8>(at), exact.len()) };
    bytes.iter_mut().zip(exact).for_each(|(byte, &value)| *byte = encode(value, shift));
}

pub(super) unsafe fn add_to(
    remainder: &Raw,
    row: usize,
    head: usize,
    gain: f32,
    rounded: &mut [f32],
) {
    debug_assert!(row < remainder.rows && head < remainder.heads);
    let Some(shift) = shift(remainder.dtype) else { return };
    let at = remainder.address_of(row, head);
    // SAFETY: these are the bytes that the caller vouches for.
    let bytes = unsafe { from_raw_parts(pointer::<u8>(at), rounded.len()) };
    rounded.iter_mut().zip(bytes).for_each(|(value, &byte)| *value = decode(*value, byte, shift));
    if gain != 1.0 {
        rounded.iter_mut().for_each(|value| *value = snap(*value, gain, remainder.dtype, shift));
    }
}

#[cfg(test)]
mod tests {
    use approx::assert_abs_diff_eq;

    use super::*;

    #[test]
    fn a_byte_gives_seven_more_bits_and_keeps_nan() {
        for (dtype, bits) in [(DType::Bf16, 8), (DType::F16, 11)] {
            let shift = shift(dtype).unwrap();
            let restore = |value| decode(round(value, dtype), encode(value, shift), shift);
            // Across a power of two, with ties both ways.
            let values = (1.5_f32.to_bits()..2.5_f32.to_bits()).step_by(48).map(f32::from_bits);
            for value in values.flat_map(|value| [value, -value]) {
                assert_abs_diff_eq!(restore(value) / value, 1.0, epsilon = 0.5_f32.powi(bits + 7));
            }
            assert!(restore(f32::NAN).is_nan() && restore(f32::from_bits(u32::MAX)).is_nan());
            assert_eq!([restore(0.0), restore(-1e-44)], [0.0; 2]);
        }
    }
}
