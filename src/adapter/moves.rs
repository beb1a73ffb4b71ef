//! Differentiable ops that move rows between ranks.

use super::framework::Fallible;
use super::memory::{Form, Operand, Output};
use super::{Backward, Framework, Op, Tape, collective};
use crate::{AsView, Error, Group, Result, Sharding, Tensor, View};

impl<F: Framework> Tape<'_, F> {
    /// All ranks' rows of `local` (`[rows_per_rank, ..]`) in document order, for a loss that every
    /// rank then computes **alike**. Each rank takes its own rows of the gradient, so parameter
    /// gradients are partial as usual, and not multiplied by the number of ranks.
    pub fn gather(&self, sharding: &Sharding, local: &F::Tensor) -> Result<F::Tensor, F::Error> {
        self.gather_with(sharding, local, Backward::Local)
    }

    /// As [`gather`](Self::gather), for when each rank computes **another term** of the loss from
    /// the result. The gradients of all ranks' terms are summed.
    pub fn gather_for_partial_losses(
        &self,
        sharding: &Sharding,
        local: &F::Tensor,
    ) -> Result<F::Tensor, F::Error> {
        self.gather_with(sharding, local, Backward::AlwaysCollective)
    }

    fn gather_with(
        &self,
        sharding: &Sharding,
        local: &F::Tensor,
        backward: Backward,
    ) -> Fallible<F::Tensor, F> {
        let group = self.attention.group();
        collective(group, || {
            let (form, whole) = map_rows::<F>(group, local, |local| group.gather(sharding, local))?;
            let (group, sharding, inputs) = (group.clone(), sharding.clone(), [local]);
            let [whole] =
                self.record(Op::new(&inputs, [whole], backward, move |_, upstream| {
                    let adjoint = |d_whole: &View<'_>| match backward {
                        Backward::Local => group.shard(&sharding, d_whole),
                        _ => group.gather_adjoint(&sharding, d_whole),
                    };
                    let (_, d_local) = match &upstream[0] {
                        Some(d_whole) => map_rows::<F>(&group, d_whole, adjoint)?,
                        None => map_rows::<F>(&group, &form.zeros(group.device())?, adjoint)?,
                    };
                    Ok(vec![Some(d_local.into_tensor())])
                }))?;
            Ok(whole)
        })
    }
}

/// Applies an op that changes the first axis alone.
fn map_rows<F: Framework>(
    group: &Group,
    tensor: &F::Tensor,
    op: impl FnOnce(&View<'_>) -> Result<Tensor>,
) -> Fallible<(Form<F>, Output<F>), F> {
    let name = "the tensor to gather";
    let mut form = Form::<F>::of(name, tensor)?;
    let Some((rows, row_shape)) = form.shape.split_first_mut() else {
        return Err(Error::tensor(name, "no axis", "one of rows").into());
    };
    let operand = Operand::<F>::dense(name, tensor, [*rows, 1, row_shape.iter().product()])?;
    let result = op(&operand.read()?.view())?;
    *rows = result.shape()[0];
    let output = form.filled(group.device(), result)?;
    Ok((form, output))
}
