//! What a problem's results should be, and how close.

use anyhow::{Result, ensure};
use ringattn::reference::{Reference, Results, largest_error, tolerance};

use crate::problem::{Problem, real_rows};

/// The names of the results, in the order of [`tensors`].
pub const NAMES: [&str; 7] = ["out", "lse", "d_q", "d_k", "d_v", "d_sinks", "max_logit"];

pub fn tensors(results: &Results) -> [&[f64]; 7] {
    let Results { out, lse, d_q, d_k, d_v, d_sinks, max_logit, .. } = results;
    [out, lse, d_q, d_k, d_v, d_sinks, max_logit]
}

pub fn tensors_mut(results: &mut Results) -> [&mut Vec<f64>; 7] {
    let Results { out, lse, d_q, d_k, d_v, d_sinks, max_logit, .. } = results;
    [out, lse, d_q, d_k, d_v, d_sinks, max_logit]
}

pub fn from_tensors(tensors: [Vec<f64>; 7]) -> Results {
    let mut results = Results::default();
    tensors_mut(&mut results).into_iter().zip(tensors).for_each(|(to, from)| *to = from);
    results
}

/// The L2 norm of the error over that of `exact`.
pub fn relative_error(actual: &[f64], exact: &[f64]) -> f64 {
    assert_eq!(actual.len(), exact.len());
    let squares = actual.iter().zip(exact).map(|(actual, exact)| (actual - exact).powi(2));
    (squares.sum::<f64>() / exact.iter().map(|exact| exact.powi(2)).sum::<f64>()).sqrt()
}

pub struct Expected {
    /// The results in float64.
    pub exact: Results,
    /// The results of unfused attention in the problem's type, whose error sets the tolerances.
    pub plain: Results,
    /// In the order of [`NAMES`].
    pub tolerances: [f64; 7],
}

impl Expected {
    pub fn new(problem: &Problem) -> Result<Self> {
        Self::of(problem, problem.reference())
    }

    /// From a reference that the caller has adjusted, for instance to the problem's place in a batch.
    pub fn of(problem: &Problem, reference: Reference<'_, f32>) -> Result<Self> {
        let dtype = problem.heads().dtype;
        let (exact, plain) = (reference.all()?, reference.rounded_to(dtype).all()?);
        let mut tolerances: [f64; 7] =
            std::array::from_fn(|at| tolerance(tensors(&exact)[at], tensors(&plain)[at], dtype));
        let [.., d_sinks, _] = &mut tolerances;
        *d_sinks += 4.0 * sink_noise(problem, &exact);
        Ok(Self { exact, plain, tolerances })
    }

    pub fn check(&self, actual: &Results) -> Result<()> {
        for (at, (name, tolerance)) in NAMES.into_iter().zip(self.tolerances).enumerate() {
            let (actual, exact) = (tensors(actual)[at], tensors(&self.exact)[at]);
            ensure!(actual.len() == exact.len(), "{name} has {} elements", actual.len());
            let error = largest_error(actual, exact);
            if error > tolerance {
                let is_wrong = |&at: &usize| largest_error(&[actual[at]], &[exact[at]]) > tolerance;
                let wrong = Vec::from_iter((0..exact.len()).filter(is_wrong));
                anyhow::bail!(
                    "{name} is off by {error:.3e}, past {tolerance:.3e}, in {} of {} elements; \
                     element {} is {} and should be {}",
                    wrong.len(),
                    exact.len(),
                    wrong[0],
                    actual[wrong[0]],
                    exact[wrong[0]],
                );
            }
        }
        Ok(())
    }
}

/// A bound on the standard deviation of what rounding out adds to a sink's gradient.
///
/// That gradient is one sum for each head, whose terms mostly cancel. So its size is no guide to its
/// error, and neither is unfused attention's error, which in so few numbers may be small by luck.
fn sink_noise(problem: &Problem, exact: &Results) -> f64 {
    let (Some(sinks), Some(d_out)) = (&problem.operands.sinks, &problem.operands.d_out) else {
        return 0.0;
    };
    let [rows, heads, dim] = d_out.shape;
    let is_real = real_rows(&problem.documents);
    let variance = |head: usize| {
        let of_row = |row: usize| {
            let weight = (f64::from(sinks.values[head]) - exact.lse[head * rows + row]).exp();
            let terms = (row * heads + head) * dim..(row * heads + head + 1) * dim;
            let term = |at: usize| weight * exact.out[at] * f64::from(d_out.values[at]);
            terms.map(|at| term(at).powi(2)).sum::<f64>()
        };
        (0..rows).filter(|&row| is_real[row]).map(of_row).sum::<f64>()
    };
    let rounding = tolerance(&[1.0], &[1.0], d_out.dtype);
    rounding * (0..heads).map(variance).fold(0.0, f64::max).sqrt()
}
