//! Differentiable ops that move rows between ranks.

use super::framework::Fallible;
use super::memory::{Form, Operand, Output};
use super::{Backward, Framework, Op, Tape, collective};
use crate::{AsView, Error, Group, Result, Sharding, Tensor, View};

const NAME: &str = "the per-token tensor";

impl<F: Framework> Tape<'_, F> {
    /// All ranks' rows of `local` (`[rows_per_rank, ..]`) in document order, for a loss that every
    /// rank then computes **alike**. Each rank takes its own rows of the gradient, so parameter
    /// gradients are partial as usual, and not multiplied by the number of ranks.
    pub fn gather(&self, sharding: &Sharding, local: &F::Tensor) -> Result<F::Tensor, F::Error> {
        self.record_move(sharding, local, [Move::Gather, Move::Shard], Backward::Local)
    }

    /// As [`gather`](Self::gather), for when each rank computes **another term** of the loss from
    /// the result. The gradients of all ranks' terms are summed.
    pub fn gather_for_partial_losses(
        &self,
        sharding: &Sharding,
        local: &F::Tensor,
    ) -> Result<F::Tensor, F::Error> {
        let moves = [Move::Gather, Move::SumAndShard];
        self.record_move(sharding, local, moves, Backward::AlwaysCollective)
    }

    /// [`Group::tokens_to_heads`]: from `[rows_per_rank, heads, ..]` to all rows of
    /// [this rank's share](Group::head_share) of the heads, for a layer such as linear attention.
    pub fn tokens_to_heads(
        &self,
        sharding: &Sharding,
        local: &F::Tensor,
    ) -> Result<F::Tensor, F::Error> {
        collective(self.attention.group(), || {
            // If the tensor has no axis of heads, `record_move` refuses it.
            let heads = F::describe(NAME, local)?.shape.get(1).copied().unwrap_or(0);
            let moves = [Move::ToHeads, Move::ToTokens { heads }];
            self.record_move(sharding, local, moves, Backward::Collective)
        })
    }

    /// The inverse of [`tokens_to_heads`](Self::tokens_to_heads), to `heads` heads in all.
    pub fn heads_to_tokens(
        &self,
        sharding: &Sharding,
        whole: &F::Tensor,
        heads: usize,
    ) -> Result<F::Tensor, F::Error> {
        // A rank without a head may skip its layer, and pass an empty constant.
        let some_are_idle = heads < self.attention.group().size();
        let backward =
            if some_are_idle { Backward::AlwaysCollective } else { Backward::Collective };
        self.record_move(sharding, whole, [Move::ToTokens { heads }, Move::ToHeads], backward)
    }

    fn record_move(
        &self,
        sharding: &Sharding,
        input: &F::Tensor,
        [forward, adjoint]: [Move; 2],
        backward: Backward,
    ) -> Fallible<F::Tensor, F> {
        let group = self.attention.group();
        collective(group, || {
            let (form, output) = forward.apply::<F>(group, sharding, input)?;
            let (group, sharding, inputs) = (group.clone(), sharding.clone(), [input]);
            let [output] =
                self.record(Op::new(&inputs, [output], backward, move |_, upstream| {
                    let (_, gradient) = match &upstream[0] {
                        Some(upstream) => adjoint.apply::<F>(&group, &sharding, upstream)?,
                        None => {
                            adjoint.apply::<F>(&group, &sharding, &form.zeros(group.device())?)?
                        }
                    };
                    Ok(vec![Some(gradient.into_tensor())])
                }))?;
            Ok(output)
        })
    }
}

#[derive(Clone, Copy)]
enum Move {
    Gather,
    Shard,
    SumAndShard,
    ToHeads,
    ToTokens { heads: usize },
}

impl Move {
    fn run(self, group: &Group, sharding: &Sharding, tensor: &View<'_>) -> Result<Tensor> {
        match self {
            Self::Gather => group.gather(sharding, tensor),
            Self::Shard => group.shard(sharding, tensor),
            Self::SumAndShard => group.gather_adjoint(sharding, tensor),
            Self::ToHeads => group.tokens_to_heads(sharding, tensor),
            Self::ToTokens { heads } => group.heads_to_tokens(sharding, tensor, heads),
        }
    }

    /// Runs the move on a framework's tensor, and returns the result with its form. Only the number
    /// of rows, and perhaps of heads, changes.
    fn apply<F: Framework>(
        self,
        group: &Group,
        sharding: &Sharding,
        tensor: &F::Tensor,
    ) -> Fallible<(Form<F>, Output<F>), F> {
        let mut form = Form::<F>::of(NAME, tensor)?;
        let has_heads = matches!(self, Self::ToHeads | Self::ToTokens { .. });
        let (changed, shape) = match (has_heads, &*form.shape) {
            (false, [rows, rest @ ..]) => (1, [*rows, 1, rest.iter().product()]),
            (true, [rows, heads, rest @ ..]) => (2, [*rows, *heads, rest.iter().product()]),
            (_, shape) => {
                let expected = if has_heads { "[rows, heads, ..]" } else { "[rows, ..]" };
                Err(Error::tensor(NAME, format!("shape {shape:?}"), expected))?
            }
        };
        let operand = Operand::<F>::dense(NAME, tensor, shape)?;
        let result = self.run(group, sharding, &operand.read()?.view())?;
        form.shape[..changed].copy_from_slice(&result.shape()[..changed]);
        let output = form.filled(group.device(), result)?;
        Ok((form, output))
    }
}
