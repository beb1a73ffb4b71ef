//! Differentiable ops that bring the ranks' rows together.

use candle_core::{DType, Result, Tensor};

use super::memory::{Locked, Operand, Output};
use super::tape::Backward;
use super::{Tape, collective};
use crate::train::Targets;
use crate::{Error, Group, Sharding};

impl Tape<'_> {
    /// All ranks' rows of `local` (`[rows_per_rank, ..]`) in document order, for a loss that every
    /// rank then computes **alike**. Each rank takes its own rows of the gradient, so parameter
    /// gradients are partial as usual, and not multiplied by the number of ranks.
    pub fn gather(&self, sharding: &Sharding, local: &Tensor) -> Result<Tensor> {
        self.gather_with(sharding, local, Backward::Local)
    }

    /// As [`gather`](Self::gather), for when each rank computes **another term** of the loss from
    /// the result. The gradients of all ranks' terms are summed.
    pub fn gather_for_partial_losses(&self, sharding: &Sharding, local: &Tensor) -> Result<Tensor> {
        self.gather_with(sharding, local, Backward::AlwaysCollective)
    }

    fn gather_with(
        &self,
        sharding: &Sharding,
        local: &Tensor,
        backward: Backward,
    ) -> Result<Tensor> {
        let group = self.attention.group();
        collective(group, || {
            let whole = map_rows(group, local, |local| group.gather(sharding, local))?;
            let (group, sharding) = (group.clone(), sharding.clone());
            let [whole] = self.record(&[local], [whole], backward, move |whole, d_whole| {
                let d_whole = d_whole[0].clone().map_or_else(|| whole[0].zeros_like(), Ok)?;
                let d_local = map_rows(&group, &d_whole, |d_whole| match backward {
                    Backward::Local => group.shard(&sharding, d_whole),
                    _ => group.gather_adjoint(&sharding, d_whole),
                })?;
                Ok(vec![d_local.into_tensor()])
            })?;
            Ok(whole)
        })
    }

    /// Sums `values`, one for each of this rank's `targets`, by document and over the ranks, in f32.
    /// As with [`gather`](Self::gather), every rank must compute the same loss from the sums.
    pub fn document_sums(&self, targets: &Targets, values: &Tensor) -> Result<Tensor> {
        let group = self.attention.group();
        collective(group, || {
            let count = targets.check_summands(group, values.dims1()?)?;
            let mut partial = Tensor::zeros(count, DType::F32, values.device())?;
            if !targets.is_empty() {
                let documents = Tensor::new(targets.documents(), values.device())?;
                partial = partial.index_add(
                    &documents,
                    &values.to_dtype(DType::F32)?.contiguous()?,
                    0,
                )?;
            }
            let sums = summed(group, "the sums", &partial)?;
            let [sums] = self.record(&[&partial], [sums], Backward::Local, |_, d_sums| {
                Ok(d_sums.iter().flatten().cloned().collect())
            })?;
            Ok(sums)
        })
    }
}

/// The sum of `partial` over the ranks.
pub(super) fn summed(group: &Group, name: &'static str, partial: &Tensor) -> Result<Output> {
    let mut sum = Output::copy_of(group.device(), name, partial)?;
    group.sum(sum.view_mut([partial.elem_count()])?)?;
    Ok(sum)
}

/// Applies an op that changes the first axis alone.
fn map_rows(
    group: &Group,
    tensor: &Tensor,
    op: impl FnOnce(&Locked<'_>) -> crate::Result<crate::Tensor>,
) -> Result<Output> {
    let name = "the tensor to gather";
    let Some((&rows, row_shape)) = tensor.dims().split_first() else {
        return Err(Error::tensor(name, "no axis", "one of rows").into());
    };
    let result = op(&Operand::dense(name, tensor, [rows, 1, row_shape.iter().product()])?.lock()?)?;
    let shape = [&result.shape()[..1], row_shape].concat();
    Output::new(tensor.device(), tensor.dtype(), shape)?.filled(group.device(), result)
}
