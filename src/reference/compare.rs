//! How far a result is from the reference, and how far it may be.

use crate::DType;

/// The largest absolute difference, so that one wrong element counts in full.
///
/// Equal infinities agree. A NaN on either side, or unequal lengths, give infinity.
pub fn largest_error<T: Copy + Into<f64>>(actual: &[T], expected: &[f64]) -> f64 {
    if actual.len() != expected.len() {
        return f64::INFINITY;
    }
    let error = |(&actual, &expected): (&T, &f64)| match (actual.into() - expected).abs() {
        _ if actual.into() == expected => 0.0,
        error if error.is_nan() => f64::INFINITY,
        error => error,
    };
    actual.iter().zip(expected).map(error).fold(0.0, f64::max)
}

/// The [largest error](largest_error) that a result of type `dtype` may have: twice that of
/// `plain`, the same tensor from a [rounded](super::Reference::rounded_to) reference, plus a floor.
///
/// The floor is one rounding of the largest value, plus 1e-5 of that value (or of 1, if that is
/// more) for the sums in f32. Where `plain` itself is not finite, the floor is all.
pub fn tolerance(exact: &[f64], plain: &[f64], dtype: DType) -> f64 {
    let significant_bits = match dtype {
        DType::Bf16 => half::bf16::MANTISSA_DIGITS,
        DType::F16 => half::f16::MANTISSA_DIGITS,
        DType::F32 => f32::MANTISSA_DIGITS,
    };
    let sizes = exact.iter().map(|value| value.abs());
    let largest = sizes.filter(|size| size.is_finite()).fold(0.0, f64::max);
    let floor = largest / f64::from(1 << significant_bits) + 1e-5 * largest.max(1.0);
    let plain_error = largest_error(plain, exact);
    if plain_error.is_finite() { 2.0 * plain_error + floor } else { floor }
}
