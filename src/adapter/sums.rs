//! Sums over ranks, for losses and for gradients.

use super::framework::Fallible;
use super::memory::{Form, Output};
use super::{Backward, Framework, Op, Tape, collective};
use crate::train::Targets;
use crate::{Error, Group};

impl<F: Framework> Tape<'_, F> {
    /// Sums `values`, one for each of this rank's `targets`, by document and over the ranks, in f32.
    /// As with [`gather`](Self::gather), every rank must compute the same loss from the sums.
    pub fn document_sums(
        &self,
        targets: &Targets,
        values: &F::Tensor,
    ) -> Result<F::Tensor, F::Error> {
        let (group, name) = (self.attention.group(), "the list of values");
        collective(group, || {
            let count = match *F::describe(name, values)?.shape {
                [length] => targets.check_summands(group, length)?,
                ref shape => Err(Error::tensor(name, format!("shape {shape:?}"), "one axis"))?,
            };
            let partial = F::sum_by_index(values, targets.documents(), count)?;
            let (inputs, sums) = ([&partial], summed(group, "the sums", &partial)?);
            let [sums] = self.record(Op::new(&inputs, [sums], Backward::Local, |_, d_sums| {
                Ok(vec![d_sums[0].as_ref().map(F::detach).transpose()?])
            }))?;
            Ok(sums)
        })
    }
}

/// Sums the partial gradient of each parameter over `world`, hands it to `store`, and waits for the
/// device. Collective: every rank lists the same parameters in the same order.
///
/// A rank without a gradient for a parameter adds 0. If no rank has one, none is stored.
pub fn sum_gradients<F: Framework>(
    world: &Group,
    partials: Vec<(&F::Tensor, Option<F::Tensor>)>,
    mut store: impl FnMut(&F::Tensor, F::Tensor) -> Result<(), F::Error>,
) -> Result<(), F::Error> {
    collective(world, || {
        let is_held = |(_, partial): &(_, Option<_>)| f64::from(partial.is_some());
        let mut holders = Vec::from_iter(partials.iter().map(is_held));
        world.sum_scalars(&mut holders)?;
        for ((parameter, partial), holders) in partials.into_iter().zip(holders) {
            let partial = match partial {
                Some(partial) => partial,
                None if holders == 0.0 => continue,
                None => Form::<F>::of("a parameter", parameter)?.zeros(world.device())?,
            };
            store(parameter, summed::<F>(world, "a gradient", &partial)?.into_tensor())?;
        }
        Ok(world.synchronize()?)
    })
}

/// The sum of `partial` over the ranks.
fn summed<F: Framework>(
    group: &Group,
    name: &'static str,
    partial: &F::Tensor,
) -> Fallible<Output<F>, F> {
    let mut sum = Output::<F>::copy_of(group.device(), name, partial)?;
    group.sum(sum.view_mut([Form::<F>::of(name, partial)?.len()])?)?;
    Ok(sum)
}
