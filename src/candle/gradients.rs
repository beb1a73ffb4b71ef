//! From partial gradients to true ones.

use candle_core::backprop::GradStore;
use candle_core::{D, DType, Result, Var};

use super::Candle;
use crate::{Group, adapter};

/// Sums the gradients of `parameters` over `world`, and returns the norm of the sums. Collective:
/// every rank lists the same parameters in the same order, which a `VarMap` does not.
///
/// A rank without a gradient for a parameter adds 0. If no rank has one, none gets one.
pub fn sum_gradients(world: &Group, parameters: &[Var], gradients: &mut GradStore) -> Result<f64> {
    let partials = parameters.iter().map(|parameter| (&**parameter, gradients.remove(parameter)));
    let mut squares = Vec::new();
    adapter::sum_gradients::<Candle>(world, partials.collect(), |parameter, sum| {
        // Row by row first: one f32 sum of millions of terms would lose digits.
        let rows = sum.to_dtype(DType::F32)?.sqr()?.unsqueeze(0)?.sum(D::Minus1)?;
        squares.push(rows.to_dtype(DType::F64)?.sum_all()?);
        gradients.insert(parameter, sum);
        Ok(())
    })?;
    Ok(squares.iter().map(|square| square.to_scalar::<f64>()).sum::<Result<f64>>()?.sqrt())
}
