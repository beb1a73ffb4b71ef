//! What calls take and return.

use std::convert::Infallible;

use super::Plan;
use crate::group::fingerprint;
use crate::tensor::Origin;
use crate::{AsView, Result, Tensor, View, ViewMut};

/// The inputs of one layer. Give the same ones to both passes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Inputs<'a> {
    pub(super) q: View<'a>,
    pub(super) k: View<'a>,
    pub(super) v: View<'a>,
    pub(super) sinks: Option<View<'a>>,
    pub(super) seed: Option<u64>,
}

impl<'a> Inputs<'a> {
    /// `q` is `[rows, heads, head_dim]`, `k` `[rows, kv_heads, head_dim]` and `v`
    /// `[rows, kv_heads, v_dim]`, all of one type.
    pub fn new(q: &'a impl AsView, k: &'a impl AsView, v: &'a impl AsView) -> Self {
        Self { q: q.view(), k: k.view(), v: v.view(), sinks: None, seed: None }
    }

    /// Adds one logit for each head to the softmax's denominator: f32 `[heads]`, equal on all ranks.
    pub fn sinks(self, sinks: &'a impl AsView) -> Self {
        Self { sinks: Some(sinks.view()), ..self }
    }

    /// Seeds the dropout mask. Use a new seed for each layer and step, and the same on all ranks.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The origin of what a forward pass under `plan` makes of these inputs.
    pub(crate) fn origin(&self, plan: &Plan) -> Origin {
        let seed = self.seed.filter(|_| plan.config().dropout > 0.0);
        let call = (plan.0.fingerprint, plan.0.group.rank(), seed, self.sinks.is_some());
        Origin::MIN | fingerprint(call)
    }
}

/// The result of the forward pass, and all that the backward pass needs of it.
///
/// It remembers its plan, its dropout seed and whether it had sinks, also through
/// [`map`](Self::map), and the backward pass refuses it with any others.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Saved<T = Tensor> {
    /// `[rows, heads, v_dim]`. A query that sees nothing, and padding, get 0.
    pub out: T,
    /// f32 `[heads, rows]`: the natural log of each softmax's denominator, the sink included.
    /// Padding gets -inf.
    pub lse: T,
    /// What rounding took from `out`, which the backward pass needs for accurate dQ and dK. It has
    /// out's type and [`Plan::remainder_shape`]. Its contents are opaque, and hold only for this
    /// plan, these inputs, and `out` and `lse` as they were written.
    pub remainder: Option<T>,
    /// f32 `[heads]`, present if the config [asks for it](crate::Config::max_logit): the largest
    /// score that any query sees on any rank, or -inf. It counts the scale, softcap and ALiBi, and
    /// neither sinks nor dropout. The backward pass does not need it.
    pub max_logit: Option<T>,
    /// The call that wrote this. If the LSE is a [`Tensor`] that has an origin, that one counts
    /// instead, since the tensor may have been written again.
    pub(crate) origin: Option<Origin>,
}

impl<T> Saved<T> {
    /// Your own buffers, to be written by the forward pass or read by the backward pass.
    pub fn new(out: T, lse: T, remainder: T) -> Self {
        Self { remainder: Some(remainder), ..Self::without_remainder(out, lse) }
    }

    /// For a forward pass that no backward pass follows, or for an out and LSE from elsewhere.
    ///
    /// The backward pass then has only the rounded `out`. In bf16 that can put dQ and dK off by
    /// several percent, as it does in FlashAttention.
    /// In the forward pass, all ranks must make the same choice.
    pub fn without_remainder(out: T, lse: T) -> Self {
        Self { out, lse, remainder: None, max_logit: None, origin: None }
    }

    /// Adds a buffer for [`max_logit`](Self::max_logit), which a config that asks for it needs.
    pub fn with_max_logit(self, max_logit: T) -> Self {
        Self { max_logit: Some(max_logit), ..self }
    }

    /// Converts each tensor, for example to a view of it or a copy elsewhere.
    pub fn map<'a, U>(&'a self, mut convert: impl FnMut(&'a T) -> U) -> Saved<U> {
        let Ok(converted) = self.try_map(|tensor| Ok::<_, Infallible>(convert(tensor)));
        converted
    }

    /// As [`map`](Self::map), for a conversion that may fail.
    pub fn try_map<'a, U, E>(
        &'a self,
        mut convert: impl FnMut(&'a T) -> Result<U, E>,
    ) -> Result<Saved<U>, E> {
        let (out, lse) = (convert(&self.out)?, convert(&self.lse)?);
        let remainder = self.remainder.as_ref().map(&mut convert).transpose()?;
        let max_logit = self.max_logit.as_ref().map(convert).transpose()?;
        Ok(Saved { out, lse, remainder, max_logit, origin: self.origin })
    }
}

impl Saved {
    /// Borrows the tensors, for [`forward_into`](crate::Attention::forward_into) to write again.
    pub fn view_mut(&mut self) -> Saved<ViewMut<'_>> {
        let remainder = self.remainder.as_mut().map(Tensor::view_mut);
        let max_logit = self.max_logit.as_mut().map(Tensor::view_mut);
        self.origin = None;
        Saved {
            out: self.out.view_mut(),
            lse: self.lse.view_mut(),
            remainder,
            max_logit,
            origin: None,
        }
    }
}

/// The gradients that flow into the backward pass. A reference to `d_out` alone converts to it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Upstream<'a> {
    pub(super) d_out: View<'a>,
    pub(super) d_lse: Option<View<'a>>,
}

impl<'a> Upstream<'a> {
    /// The gradient of [`Saved::out`].
    pub fn new(d_out: &'a impl AsView) -> Self {
        Self { d_out: d_out.view(), d_lse: None }
    }

    /// Adds the gradient of [`Saved::lse`].
    pub fn lse(self, d_lse: &'a impl AsView) -> Self {
        Self { d_lse: Some(d_lse.view()), ..self }
    }
}

impl<'a, T: AsView> From<&'a T> for Upstream<'a> {
    fn from(d_out: &'a T) -> Self {
        Self::new(d_out)
    }
}

/// The result of the backward pass. Each tensor has the shape and type of its input.
#[derive(Clone, Copy, Debug)]
pub struct Gradients<T = Tensor> {
    /// The gradient of this rank's queries.
    pub q: T,
    /// The gradient of this rank's keys, with what all ranks' queries contribute.
    pub k: T,
    /// The gradient of this rank's values, likewise.
    pub v: T,
    /// Present if the inputs have sinks. It covers this rank's rows alone: sum it over the ranks,
    /// like the gradient of any parameter.
    pub sinks: Option<T>,
}
