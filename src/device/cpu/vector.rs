//! Arithmetic on one row, compiled for each instruction set and chosen at run time.

use std::f32::consts::LOG2_E;

use pulp::{Arch, Simd, WithSimd};

use crate::device::kernels::Token;
use crate::dropout::Dropout;

/// Slices that are passed together have one length. For the methods of the softmax it is a multiple
/// of [`LINE`](super::matrix::LINE).
pub(super) trait RowMath: Send + Sync {
    fn dot(&self, left: &[f32], right: &[f32]) -> f32;

    fn scale(&self, values: &mut [f32], factor: f32);

    fn multiply(&self, values: &mut [f32], factors: &[f32]);

    fn max(&self, scores: &[f32]) -> f32;

    /// Replaces each score `s` with `exp(s - max)`, and returns their sum.
    fn exponentiate(&self, scores: &mut [f32], max: f32) -> f32;

    /// Turns the gradients of the probabilities into those of the scores.
    fn differentiate(&self, probabilities: &[f32], gradients: &mut [f32], delta: f32);

    /// Replaces each score `s` with `cap × tanh(s / cap)`, and notes the derivative of that.
    fn softcap(&self, scores: &mut [f32], derivatives: &mut [f32], cap: f32);

    fn alibi(&self, scores: &mut [f32], slope: f32, query: Token, keys: &[Token]);

    /// Sets each factor to the gain, or to 0 where the score is dropped.
    fn dropout(&self, factors: &mut [f32], dropout: Dropout, query_code: u32, key_codes: &[u32]);
}

/// The widest instruction set of this processor.
pub(super) fn detect() -> Box<dyn RowMath> {
    struct Boxed;
    impl WithSimd for Boxed {
        type Output = Box<dyn RowMath>;

        fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
            Box::new(simd)
        }
    }
    Arch::new().dispatch(Boxed)
}

/// Compiles `$body` with the instructions of `$simd`, which only inlined code gets.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.vectorize(
            #[inline(always)]
            || $body,
        )
    };
}

impl<S: Simd> RowMath for S {
    fn dot(&self, left: &[f32], right: &[f32]) -> f32 {
        vectorized!(self, {
            let ((left, left_rest), (right, right_rest)) =
                (S::as_simd_f32s(left), S::as_simd_f32s(right));
            let mut sum = self.splat_f32s(0.0);
            for (&left, &right) in left.iter().zip(right) {
                sum = self.mul_add_e_f32s(left, right, sum);
            }
            let rest = left_rest.iter().zip(right_rest).map(|(left, right)| left * right);
            self.reduce_sum_f32s(sum) + rest.sum::<f32>()
        })
    }

    fn scale(&self, values: &mut [f32], factor: f32) {
        vectorized!(self, {
            for value in values {
                *value *= factor;
            }
        });
    }

    fn multiply(&self, values: &mut [f32], factors: &[f32]) {
        vectorized!(self, {
            for (value, factor) in values.iter_mut().zip(factors) {
                *value *= factor;
            }
        });
    }

    fn max(&self, scores: &[f32]) -> f32 {
        vectorized!(self, {
            let mut max = self.splat_f32s(f32::NEG_INFINITY);
            for &score in S::as_simd_f32s(scores).0 {
                max = self.max_f32s(max, score);
            }
            self.reduce_max_f32s(max)
        })
    }

    fn exponentiate(&self, scores: &mut [f32], max: f32) -> f32 {
        vectorized!(self, {
            let (max, mut sum) = (self.splat_f32s(max), self.splat_f32s(0.0));
            for score in vectors::<S>(scores) {
                *score = exp(*self, self.sub_f32s(*score, max));
                sum = self.add_f32s(sum, *score);
            }
            self.reduce_sum_f32s(sum)
        })
    }

    fn differentiate(&self, probabilities: &[f32], gradients: &mut [f32], delta: f32) {
        vectorized!(self, {
            let (probabilities, delta) = (S::as_simd_f32s(probabilities).0, self.splat_f32s(delta));
            for (&probability, gradient) in probabilities.iter().zip(vectors::<S>(gradients)) {
                *gradient = self.mul_f32s(probability, self.sub_f32s(*gradient, delta));
            }
        });
    }

    fn softcap(&self, scores: &mut [f32], derivatives: &mut [f32], cap: f32) {
        vectorized!(self, {
            let (one, inverse) = (self.splat_f32s(1.0), self.splat_f32s(cap.recip()));
            let derivatives = vectors::<S>(derivatives);
            for (score, derivative) in vectors::<S>(scores).iter_mut().zip(derivatives) {
                let tanh = tanh(*self, self.mul_f32s(*score, inverse));
                *score = self.mul_f32s(tanh, self.splat_f32s(cap));
                *derivative = self.mul_f32s(self.sub_f32s(one, tanh), self.add_f32s(one, tanh));
            }
        });
    }

    fn alibi(&self, scores: &mut [f32], slope: f32, query: Token, keys: &[Token]) {
        vectorized!(self, {
            for (score, key) in scores.iter_mut().zip(keys) {
                *score -= slope * ((query.position - key.position) as f32).abs();
            }
        });
    }

    fn dropout(&self, factors: &mut [f32], dropout: Dropout, query_code: u32, key_codes: &[u32]) {
        vectorized!(self, {
            for (factor, &key_code) in factors.iter_mut().zip(key_codes) {
                *factor = if dropout.keeps(query_code, key_code) { dropout.gain } else { 0.0 };
            }
        });
    }
}

#[inline(always)]
fn vectors<S: Simd>(values: &mut [f32]) -> &mut [S::f32s] {
    let (vectors, rest) = S::as_mut_simd_f32s(values);
    debug_assert!(rest.is_empty());
    vectors
}

/// Coefficients start with the highest power's.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, x: S::f32s, coefficients: [f32; N]) -> S::f32s {
    let mut value = simd.splat_f32s(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = simd.mul_add_e_f32s(value, x, simd.splat_f32s(coefficient));
    }
    value
}

/// For `x` up to 88. Keeps NaN.
#[inline(always)]
fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    /// Results below `exp` of this are 0. They weigh nothing, and their products would be
    /// subnormal, which is slow.
    const CUTOFF: f32 = -64.0;
    /// Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    /// The Taylor series of `2^x`, which is exact in f32 from -0.5 to 0.5.
    const SERIES: [f32; 8] = {
        let mut series = [1.0; 8];
        let mut power = 1;
        while power < 8 {
            series[7 - power] = series[8 - power] * std::f32::consts::LN_2 / power as f32;
            power += 1;
        }
        series
    };

    let (log2_e, rounder) = (simd.splat_f32s(LOG2_E), simd.splat_f32s(ROUNDER));
    let rounded = simd.mul_add_e_f32s(x, log2_e, rounder);
    let fraction = simd.mul_add_e_f32s(x, log2_e, simd.sub_f32s(rounder, rounded));
    let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded), simd.splat_u32s(23));
    let value = simd.mul_f32s(polynomial(simd, fraction, SERIES), simd.transmute_f32s_u32s(power));
    simd.select_f32s(simd.less_than_f32s(x, simd.splat_f32s(CUTOFF)), simd.splat_f32s(0.0), value)
}

#[inline(always)]
fn tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    /// Below this the quotient cancels, and the series has converged.
    const SMALL: f32 = 0.25;
    const SERIES: [f32; 5] = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];

    let (one, size) = (simd.splat_f32s(1.0), simd.abs_f32s(x));
    let decay = exp(simd, simd.mul_f32s(size, simd.splat_f32s(-2.0)));
    let quotient = simd.div_f32s(simd.sub_f32s(one, decay), simd.add_f32s(one, decay));
    let quotient = simd.or_f32s(quotient, simd.and_f32s(x, simd.splat_f32s(-0.0)));
    let series = simd.mul_f32s(x, polynomial(simd, simd.mul_f32s(x, x), SERIES));
    simd.select_f32s(simd.less_than_f32s(size, simd.splat_f32s(SMALL)), series, quotient)
}

#[cfg(test)]
mod tests {
    use approx::assert_abs_diff_eq;

    use super::*;

    fn instruction_sets() -> [Box<dyn RowMath>; 2] {
        [detect(), Box::new(pulp::Scalar)]
    }

    #[test]
    fn exponentials_are_accurate_and_keep_special_values() {
        let inputs = Vec::from_iter((0..4096).map(|step| step as f32 / -409.7));
        for math in instruction_sets() {
            let mut values = inputs.clone();
            math.exponentiate(&mut values, 0.0);
            for (&x, &value) in inputs.iter().zip(&values) {
                assert_abs_diff_eq!(f64::from(value) / f64::from(x).exp(), 1.0, epsilon = 1e-6);
            }
            let mut special = [0.0; 16];
            special[..3].copy_from_slice(&[f32::NEG_INFINITY, -1e30, f32::NAN]);
            math.exponentiate(&mut special, 0.0);
            assert!(special[..2] == [0.0; 2] && special[2].is_nan() && special[3] == 1.0);
        }
    }

    #[test]
    fn softcap_is_accurate_for_any_cap() {
        let inputs = Vec::from_iter((0..4096).map(|step| (step as f32 - 2047.5) / 100.0));
        let with_each_set = |cap| instruction_sets().map(|math| (math, cap));
        for (math, cap) in [1e-3, 2.0, 50.0, 1e12].into_iter().flat_map(with_each_set) {
            let (mut values, mut derivatives) = (inputs.clone(), inputs.clone());
            math.softcap(&mut values, &mut derivatives, cap);
            for ((&x, &value), &derivative) in inputs.iter().zip(&values).zip(&derivatives) {
                let tanh = (f64::from(x) / f64::from(cap)).tanh();
                assert_abs_diff_eq!(f64::from(value / cap) / tanh, 1.0, epsilon = 1e-6);
                assert_abs_diff_eq!(f64::from(derivative), 1.0 - tanh * tanh, epsilon = 1e-6);
            }
        }
    }
}
