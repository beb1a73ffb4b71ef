//! Activation recompute.

use std::collections::HashSet;

use candle_core::{DType, Result, Tensor, Var};

use super::Tape;
use crate::adapter::attend::other_calls;
use crate::adapter::memory::Output;
use crate::adapter::tape::Recompute;
use crate::adapter::{Backward, Op, collective};
use crate::{Attention, Error, Saved};

impl Tape<'_> {
    /// Runs `layer`, and keeps only its inputs, its outputs and what its attention saved. The
    /// backward pass runs it again, with each [`attend`](Self::attend) replayed, so neither
    /// attention nor its exchange is repeated.
    ///
    /// `layer` must make its calls on the tape that it is given, and compute the same both times.
    /// It owns what it uses, as clones of tensors and plans are cheap. The variables among those
    /// get their gradients as usual; pass activations as inputs. Its outputs are bf16, f16 or f32.
    pub fn checkpoint<const I: usize, const O: usize>(
        &self,
        inputs: [&Tensor; I],
        layer: impl Fn(&Tape<'_>, [&Tensor; I]) -> Result<[Tensor; O]> + Send + Sync + 'static,
    ) -> Result<[Tensor; O]> {
        const { assert!(O > 0, "a layer needs an output") };
        let group = self.attention.group();
        collective(group, || {
            let (tape, constants) = (Tape::new(self.attention), inputs.map(Tensor::detach));
            *tape.recompute.lock() = Recompute::Keep(Vec::new());
            let results = layer(&tape, constants.each_ref())?;
            let copy = |result| Output::copy_of(group.device(), "a checkpoint's output", result);
            let outputs = results.iter().map(copy).collect::<Result<Vec<_>>>()?;

            let last_link = tape.graph.chain.last_link();
            let variables = self.variables_behind(results.iter().chain(&last_link))?;
            let checkpoint = Checkpoint {
                attention: self.attention.clone(),
                layer,
                inputs: inputs.map(|input| (input.detach(), input.track_op())),
                variables: variables.clone(),
                saved: match tape.recompute.into_inner() {
                    Recompute::Keep(saved) => saved,
                    _ => Vec::new(),
                },
            };
            let inputs = Vec::from_iter(inputs.into_iter().chain(&variables));
            self.record(Op::new(&inputs, outputs, Backward::Collective, move |_, upstream| {
                checkpoint.differentiate(upstream)
            }))
        })
    }

    /// Each variable that any of a layer's `results` depends on, once.
    fn variables_behind<'a>(
        &self,
        results: impl Iterator<Item = &'a Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (nodes, mut seen) = (results.flat_map(Tensor::sorted_nodes), HashSet::new());
        let variables = nodes.filter(|node| seen.insert(node.id()) && node.is_variable());
        let variables = variables.cloned().collect();
        // If the layer owned the result of an earlier collective op, its backward pass would run on
        // into that op, perhaps on some ranks only.
        if self.graph.chain.first_link().is_some_and(|link| seen.contains(&link.id())) {
            let found = "computed from an earlier op among the ranks";
            Err(Error::invalid("a tensor that the layer owns", found, "one of its inputs"))?;
        }
        Ok(variables)
    }
}

/// All that stays of a layer between the passes.
struct Checkpoint<L, const I: usize> {
    attention: Attention,
    layer: L,
    /// Each input, and whether it needs a gradient.
    inputs: [(Tensor, bool); I],
    /// The variables that the layer owns, such as its weights.
    variables: Vec<Tensor>,
    saved: Vec<Saved<Tensor>>,
}

impl<L, const I: usize> Checkpoint<L, I> {
    /// The gradients of the inputs, and then of the variables.
    fn differentiate<const O: usize>(
        &self,
        upstream: &[Option<Tensor>],
    ) -> Result<Vec<Option<Tensor>>>
    where
        L: Fn(&Tape<'_>, [&Tensor; I]) -> Result<[Tensor; O]>,
    {
        let leaves = self.inputs.iter().map(|(input, needs_gradient)| match needs_gradient {
            true => Var::from_tensor(input).map(Var::into_inner),
            false => Ok(input.clone()),
        });
        let leaves = leaves.collect::<Result<Vec<_>>>()?;
        let tape = Tape::new(&self.attention);
        *tape.recompute.lock() = Recompute::Replay(self.saved.clone().into_iter());
        let results = (self.layer)(&tape, std::array::from_fn(|index| &leaves[index]))?;
        if matches!(&*tape.recompute.lock(), Recompute::Replay(left) if left.len() > 0) {
            Err(other_calls())?;
        }

        // Differentiating this sum gives each result its upstream gradient.
        let mut sum = Tensor::zeros((), DType::F32, results[0].device())?;
        for (result, gradient) in results.iter().zip(upstream) {
            if let Some(gradient) = gradient {
                sum = (sum + (result * gradient.detach())?.sum_all()?.to_dtype(DType::F32)?)?;
            }
        }
        let gradients = tape.backward(&sum)?;
        Ok(leaves.iter().chain(&self.variables).map(|leaf| gradients.get(leaf).cloned()).collect())
    }
}
