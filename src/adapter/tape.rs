//! The ops of one forward pass, and the backward pass that keeps ranks in step.

use parking_lot::Mutex;

use super::{Backward, Framework, Op, collective};
use crate::{Attention, Saved};

/// The ops of one forward pass. Make one for each micro-batch, and end it with
/// [`backward`](Self::backward).
///
/// A framework differentiates only what the loss depends on, and that may differ between ranks. A
/// tape remembers its collective ops, so that every rank runs all their backward passes, last
/// first. Ranks must agree on which calls depend on a variable.
pub struct Tape<'a, F: Framework> {
    pub(crate) attention: &'a Attention,
    pub(crate) graph: F,
    pub(crate) recompute: Mutex<Recompute<F::Tensor>>,
}

/// How [`Tape::attend`] takes part in a checkpoint, if it is in one.
#[cfg_attr(not(feature = "candle"), expect(dead_code, reason = "only candle has checkpoints"))]
pub(crate) enum Recompute<T> {
    Off,
    /// The layer's first run: each result is appended here.
    Keep(Vec<Saved<T>>),
    /// The layer's second run: each call takes the next of these results, and computes nothing.
    Replay(std::vec::IntoIter<Saved<T>>),
}

impl<'a, F: Framework> Tape<'a, F> {
    /// A tape for tensors on the framework's device that `attention`'s was made from.
    pub fn new(attention: &'a Attention) -> Self {
        Self { attention, graph: F::default(), recompute: Mutex::new(Recompute::Off) }
    }

    /// As `loss.backward()`, but joins the other ranks in the backward pass of every op, even
    /// where this rank's loss is a constant because its rows have no labels.
    pub fn backward(self, loss: &F::Tensor) -> Result<F::Gradients, F::Error> {
        collective(self.attention.group(), || self.graph.backward(loss))
    }

    /// Turns the op's `N` outputs into tensors that depend on its inputs.
    pub(crate) fn record<const N: usize>(
        &self,
        mut op: Op<'_, F>,
    ) -> Result<[F::Tensor; N], F::Error> {
        let group = self.attention.group();
        if group.size() == 1 {
            op.backward = Backward::Local;
        }
        let outputs = self.graph.record(group, op)?.try_into().ok();
        Ok(outputs.expect("a framework returns one tensor for each output"))
    }
}

impl<F: Framework> std::fmt::Debug for Tape<'_, F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tape").field("attention", self.attention).finish_non_exhaustive()
    }
}
