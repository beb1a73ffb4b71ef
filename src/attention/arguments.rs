//! What calls take and return, and the checks that stand between them and the kernels.

use std::convert::Infallible;

use super::Plan;
use crate::device::raw::Raw;
use crate::dropout::Dropout;
use crate::group::fingerprint;
use crate::plan::buffers::remainder_dim;
use crate::tensor::Origin;
use crate::{AsView, DType, Device, Error, Result, Tensor, View, ViewMut};

/// The inputs of one layer. Give the same ones to both passes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Inputs<'a> {
    q: View<'a>,
    k: View<'a>,
    v: View<'a>,
    sinks: Option<View<'a>>,
    seed: Option<u64>,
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
    /// A [`Tensor`] that holds the LSE knows better, since it may have been written again.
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
    d_out: View<'a>,
    d_lse: Option<View<'a>>,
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
    /// Of this rank's queries.
    pub q: T,
    /// Of this rank's keys, with what all ranks' queries contribute.
    pub k: T,
    /// Of this rank's values, likewise.
    pub v: T,
    /// Present if the inputs have sinks. It covers this rank's rows alone: sum it over the ranks,
    /// like the gradient of any parameter.
    pub sinks: Option<T>,
}

/// Checks tensors against the shapes and the type of one call.
pub(super) struct Checker<'a> {
    pub device: &'a Device,
    pub dtype: DType,
}

impl Checker<'_> {
    pub fn tensor(
        &self,
        name: &'static str,
        tensor: &impl AsView,
        dtype: DType,
        shape: [usize; 3],
    ) -> Result<Raw> {
        let tensor = tensor.view().on(self.device, name)?;
        if tensor.shape() != shape {
            return Err(Error::tensor(
                name,
                format!("shape {:?}", tensor.shape()),
                format!("{shape:?}"),
            ));
        }
        if tensor.dtype != dtype {
            return Err(Error::tensor(name, format!("type {}", tensor.dtype), dtype));
        }
        Ok(tensor)
    }

    /// A tensor that attention kernels read or write.
    pub fn operand(
        &self,
        name: &'static str,
        tensor: &impl AsView,
        shape: [usize; 3],
    ) -> Result<Raw> {
        let tensor = self.tensor(name, tensor, self.dtype, shape)?;
        if !tensor.is_empty() {
            self.device.kernels.check_operand(name, &tensor)?;
        }
        Ok(tensor)
    }

    /// The remainder of an out of this shape.
    fn remainder(&self, tensor: &impl AsView, [rows, heads, dim]: [usize; 3]) -> Result<Raw> {
        let shape = [rows, heads, remainder_dim(self.dtype, dim)];
        let tensor = self.tensor("the remainder", tensor, self.dtype, shape)?;
        if !tensor.is_empty() {
            self.device.kernels.check_remainder(&tensor)?;
        }
        Ok(tensor)
    }

    /// An f32 `[heads, rows]` matrix, returned as `[rows, heads, 1]`.
    pub fn statistic(
        &self,
        name: &'static str,
        tensor: &impl AsView,
        [rows, heads, _]: [usize; 3],
    ) -> Result<Raw> {
        let tensor = self.tensor(name, tensor, DType::F32, [heads, rows, 1])?.transposed();
        contiguous_rows(name, tensor)
    }

    /// An f32 `[heads]` vector.
    pub fn per_head(&self, name: &'static str, tensor: &impl AsView, heads: usize) -> Result<Raw> {
        contiguous_rows(name, self.tensor(name, tensor, DType::F32, [heads, 1, 1])?)
    }
}

pub(super) fn check_presence(
    name: &'static str,
    present: bool,
    needed: bool,
    rule: &str,
) -> Result<()> {
    if present != needed {
        return Err(Error::invalid(name, if present { "present" } else { "missing" }, rule));
    }
    Ok(())
}

fn contiguous_rows(name: &'static str, tensor: Raw) -> Result<Raw> {
    if tensor.rows > 1 && tensor.row_stride != 1 {
        return Err(Error::tensor(name, format!("a last stride of {}", tensor.row_stride), 1));
    }
    Ok(Raw { row_stride: 1, ..tensor })
}

/// [`Inputs`] that suit a plan.
pub(super) struct CheckedInputs {
    pub q: Raw,
    pub k: Raw,
    pub v: Raw,
    pub sinks: Option<Raw>,
    pub dropout: Option<Dropout>,
}

impl Inputs<'_> {
    pub(super) fn check<'a>(
        &self,
        plan: &Plan,
        device: &'a Device,
    ) -> Result<(CheckedInputs, Checker<'a>)> {
        let (config, check) = (plan.config(), Checker { device, dtype: self.q.dtype() });
        let dropout = match self.seed {
            _ if config.dropout == 0.0 => None,
            Some(seed) => Some(Dropout::new(config.dropout, seed)),
            None => return Err(Error::invalid("the seed", "missing", "set when dropout is on")),
        };
        let inputs = CheckedInputs {
            q: check.operand("q", &self.q, [plan.rows(), config.heads, config.qk_dim])?,
            k: check.operand("k", &self.k, [plan.key_rows(), config.kv_heads, config.qk_dim])?,
            v: check.operand("v", &self.v, [plan.key_rows(), config.kv_heads, config.v_dim])?,
            sinks: self
                .sinks
                .as_ref()
                .map(|sinks| check.per_head("sinks", sinks, config.heads))
                .transpose()?,
            dropout,
        };
        Ok((inputs, check))
    }
}

impl CheckedInputs {
    pub fn out_shape(&self) -> [usize; 3] {
        [self.q.rows, self.q.heads, self.v.dim]
    }
}

impl<T: AsView> Saved<T> {
    pub(super) fn check(&self, check: &Checker<'_>, shape: [usize; 3]) -> Result<Saved<Raw>> {
        let remainder = self.remainder.as_ref().map(|remainder| check.remainder(remainder, shape));
        let max_logit =
            self.max_logit.as_ref().map(|logits| check.per_head("max_logit", logits, shape[1]));
        Ok(Saved {
            out: check.operand("out", &self.out, shape)?,
            lse: check.statistic("lse", &self.lse, shape)?,
            remainder: remainder.transpose()?,
            max_logit: max_logit.transpose()?,
            origin: None,
        })
    }

    /// Refuses a result that is known to come from another call than the `expected` one.
    pub(crate) fn check_origin(&self, expected: Origin) -> Result<()> {
        if self.lse.view().origin().or(self.origin).is_some_and(|origin| origin != expected) {
            let found = "from a forward pass with another plan, rank, dropout seed or use of sinks";
            return Err(Error::invalid("the saved result", found, "from one like this call"));
        }
        Ok(())
    }
}

impl Upstream<'_> {
    /// Returns `d_out` and `d_lse`.
    pub(super) fn check(
        &self,
        check: &Checker<'_>,
        shape: [usize; 3],
    ) -> Result<(Raw, Option<Raw>)> {
        let d_lse = self.d_lse.as_ref().map(|d_lse| check.statistic("d_lse", d_lse, shape));
        Ok((check.operand("d_out", &self.d_out, shape)?, d_lse.transpose()?))
    }
}

impl<T: AsView> Gradients<T> {
    pub(super) fn check(
        &self,
        check: &Checker<'_>,
        inputs: &CheckedInputs,
    ) -> Result<Gradients<Raw>> {
        let rule = "present exactly if the inputs have sinks";
        check_presence("d_sinks", self.sinks.is_some(), inputs.sinks.is_some(), rule)?;
        let sinks =
            self.sinks.as_ref().map(|sinks| check.per_head("d_sinks", sinks, inputs.q.heads));
        Ok(Gradients {
            q: check.operand("d_q", &self.q, inputs.q.shape())?,
            k: check.operand("d_k", &self.k, inputs.k.shape())?,
            v: check.operand("d_v", &self.v, inputs.v.shape())?,
            sinks: sinks.transpose()?,
        })
    }
}
