//! From partial gradients to true ones.

use ringattn::{Group, Result, adapter};
use tch::{Kind, Tensor};

use crate::{Libtorch, attempt, shim};

/// Sums the `grad()` of `parameters` over `world` in place, and returns the norm of the sums.
/// Collective: every rank lists the same parameters in the same order, as
/// `VarStore::trainable_variables` does and `VarStore::variables` does not.
///
/// A rank without a gradient for a parameter adds 0. If no rank has one, none gets one.
pub fn sum_gradients(world: &Group, parameters: &[Tensor]) -> Result<f64> {
    adapter::collective(world, || {
        let partials = parameters.iter().map(|parameter| Ok((parameter, gradient(parameter)?)));
        let mut norms = Vec::new();
        let store = |parameter: &Tensor, sum: Tensor| {
            norms.push(attempt(|| sum.f_norm_scalaropt_dtype(2, Kind::Double))?);
            match gradient(parameter)? {
                Some(partial) => attempt(|| partial.f_detach()?.f_copy_(&sum)),
                None => shim::set_gradient(parameter, &sum),
            }
        };
        adapter::sum_gradients::<Libtorch>(world, partials.collect::<Result<_>>()?, store)?;
        let square = |norm: &Tensor| attempt(|| Ok(norm.f_double_value(&[])?.powi(2)));
        Ok(norms.iter().map(square).sum::<Result<f64>>()?.sqrt())
    })
}

fn gradient(parameter: &Tensor) -> Result<Option<Tensor>> {
    shim::memory("a parameter", parameter)?;
    Ok(Some(attempt(|| parameter.f_grad())?).filter(Tensor::defined))
}
