//! From partial gradients to true ones.

use candle_core::backprop::GradStore;
use candle_core::{D, DType, Result, Var};

use super::collective;
use super::gather::summed;
use crate::Group;

/// Sums the gradients of `parameters` over `world`, and returns the norm of the sums. Collective:
/// every rank lists the same parameters in the same order, which a `VarMap` does not.
///
/// A rank without a gradient for a parameter adds 0. If no rank has one, none gets one.
pub fn sum_gradients(world: &Group, parameters: &[Var], gradients: &mut GradStore) -> Result<f64> {
    collective(world, || {
        let is_held = |parameter: &Var| f64::from(gradients.get(parameter).is_some());
        let mut holders = Vec::from_iter(parameters.iter().map(is_held));
        world.sum_scalars(&mut holders)?;

        let mut squares = Vec::new();
        for (parameter, _) in parameters.iter().zip(holders).filter(|&(_, holders)| holders > 0.0) {
            let partial = gradients.remove(parameter).map_or_else(|| parameter.zeros_like(), Ok)?;
            let sum = summed(world, "a gradient", &partial)?.into_tensor();
            // Row by row first: one f32 sum of millions of terms would lose digits.
            let rows = sum.to_dtype(DType::F32)?.sqr()?.unsqueeze(0)?.sum(D::Minus1)?;
            squares.push(rows.to_dtype(DType::F64)?.sum_all()?);
            gradients.insert(parameter, sum);
        }
        world.synchronize()?;
        Ok(squares.iter().map(|square| square.to_scalar::<f64>()).sum::<Result<f64>>()?.sqrt())
    })
}
