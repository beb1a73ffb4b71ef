//! The checks that stand between a call's arguments and the kernels.

use super::{Gradients, Inputs, Plan, Saved, Upstream};
use crate::device::raw::Raw;
use crate::dropout::Dropout;
use crate::plan::buffers::remainder_dim;
use crate::tensor::Origin;
use crate::{AsView, DType, Device, Error, Result};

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
