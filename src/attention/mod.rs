//! The safe calls: check everything, then run a plan.

mod arguments;
mod checks;
mod executor;
mod passes;
mod plan;
#[cfg(test)]
mod tests;

pub use arguments::{Gradients, Inputs, Saved, Upstream};
use checks::{CheckedInputs, Checker, check_presence};
pub use plan::Plan;

use crate::device::kernels::Partial;
use crate::{
    AsView, Batch, Communicator, Config, DType, Device, Error, Group, Result, Tensor, ViewMut,
};

/// One rank's attention. Clones are cheap and share it.
///
/// Calls enqueue work on the device's stream and do not wait for it. Their results repeat bit for
/// bit. With several ranks they are collective, under the rules of [`Group`].
#[derive(Clone, Debug)]
pub struct Attention {
    group: Group,
}

impl Attention {
    /// Attention on `device`, among the ranks of `communicator`: [`Solo`](crate::Solo) for one.
    pub fn new(device: Device, communicator: impl Communicator) -> Result<Self> {
        Ok(Self { group: Group::new(device, communicator)? })
    }

    /// The ranks that this attention spans, for sums and gathers over them.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// Plans a [`Batch`], a [`Sharding`](crate::Sharding), or on a single rank plain
    /// [`Documents`](crate::Documents).
    ///
    /// Several ranks compare their arguments here, which waits for the device.
    pub fn plan(&self, batch: impl Into<Batch>, config: &Config) -> Result<Plan> {
        self.group.guard(|| Plan::new(&self.group, batch.into(), config))
    }

    /// The forward pass, into new tensors.
    pub fn forward(&self, plan: &Plan, inputs: &Inputs<'_>) -> Result<Saved> {
        self.group.guard(|| {
            let (checked, _) = self.check(plan, inputs)?;
            let mut saved = self.new_saved(checked.q.dtype, checked.out_shape())?;
            let dtype = checked.q.dtype;
            saved.remainder = Some(self.group.result(dtype, plan.remainder_shape(dtype))?);
            let per_head = || self.group.result(DType::F32, [plan.config().heads]);
            saved.max_logit = plan.config().max_logit.then(per_head).transpose()?;
            self.forward_into(plan, inputs, saved.view_mut())?;
            saved.origin = Some(inputs.origin(plan));
            Ok(saved)
        })
    }

    /// The forward pass, into your buffers: see [`Saved::new`]. Every element of out and LSE is
    /// written, and nothing is read.
    pub fn forward_into(
        &self,
        plan: &Plan,
        inputs: &Inputs<'_>,
        saved: Saved<ViewMut<'_>>,
    ) -> Result<()> {
        self.group.guard(|| {
            let origin = inputs.origin(plan);
            let (inputs, check) = self.check(plan, inputs)?;
            let checked = saved.check(&check, inputs.out_shape())?;
            let rule = "present exactly if the config asks for it";
            check_presence("max_logit", saved.max_logit.is_some(), plan.config().max_logit, rule)?;
            saved.lse.set_origin(Some(origin));
            // SAFETY: the views are checked against the plan and the device, and are borrowed until
            // the work is enqueued on the stream that orders their memory.
            unsafe { passes::forward(plan, &inputs, checked) }
        })
    }

    /// The backward pass, into new tensors. `upstream` is `&d_out`, or an [`Upstream`].
    pub fn backward<'a>(
        &self,
        plan: &Plan,
        inputs: &Inputs<'_>,
        saved: &Saved<impl AsView>,
        upstream: impl Into<Upstream<'a>>,
    ) -> Result<Gradients> {
        self.group.guard(|| {
            let (checked, _) = self.check(plan, inputs)?;
            let like =
                |input: crate::device::raw::Raw| self.group.result(input.dtype, input.shape());
            let (mut q, mut k, mut v) = (like(checked.q)?, like(checked.k)?, like(checked.v)?);
            let mut sinks = checked.sinks.map(like).transpose()?;
            let views = Gradients {
                q: q.view_mut(),
                k: k.view_mut(),
                v: v.view_mut(),
                sinks: sinks.as_mut().map(Tensor::view_mut),
            };
            self.backward_into(plan, inputs, saved, upstream, views)?;
            Ok(Gradients { q, k, v, sinks })
        })
    }

    /// The backward pass, into your buffers. Every element is written, and none is read.
    pub fn backward_into<'a>(
        &self,
        plan: &Plan,
        inputs: &Inputs<'_>,
        saved: &Saved<impl AsView>,
        upstream: impl Into<Upstream<'a>>,
        gradients: Gradients<ViewMut<'_>>,
    ) -> Result<()> {
        let upstream = upstream.into();
        self.group.guard(|| {
            let origin = inputs.origin(plan);
            let (inputs, check) = self.check(plan, inputs)?;
            saved.check_origin(origin)?;
            let saved = saved.check(&check, inputs.out_shape())?;
            let upstream = upstream.check(&check, inputs.out_shape())?;
            let gradients = gradients.check(&check, &inputs)?;
            // SAFETY: as in `forward_into`.
            unsafe { passes::backward(plan, &inputs, saved, upstream, gradients) }
        })
    }

    /// Combines attention of the same queries over two disjoint sets of keys into attention over
    /// both. Give sinks to one of the two only. Involves no other rank.
    ///
    /// The result has no [remainder](Saved::remainder), and suits the backward pass of either part.
    pub fn merge(&self, first: &Saved<impl AsView>, second: &Saved<impl AsView>) -> Result<Saved> {
        let (device, outs) = (self.group.device(), [first.out.view(), second.out.view()]);
        let (dtype, shape) = (outs[0].dtype(), outs[0].shape());
        let check = Checker { device, dtype };
        let part = |out, lse| -> Result<Partial> {
            Ok(Partial {
                out: check.tensor("out", out, dtype, shape)?,
                lse: check.statistic("lse", lse, shape)?,
            })
        };
        let lses = [first.lse.view(), second.lse.view()];
        let parts = [part(&outs[0], &lses[0])?, part(&outs[1], &lses[1])?];
        if shape[2] == 0 {
            return Err(Error::tensor(
                "out",
                format!("shape {shape:?}"),
                "a head dim of at least 1",
            ));
        }
        let saved = self.new_saved(dtype, shape)?;
        let merged = Partial { out: saved.out.raw(), lse: saved.lse.raw().transposed() };
        if !merged.out.is_empty() {
            // SAFETY: the parts are checked and borrowed, and the result is fresh.
            unsafe { device.kernels.merge(device.runtime.stream(), parts, merged)? };
        }
        Ok(saved)
    }

    fn check(&self, plan: &Plan, inputs: &Inputs<'_>) -> Result<(CheckedInputs, Checker<'_>)> {
        if !plan.0.group.is(&self.group) {
            let found = format!("another handle's ({:?})", plan.0.group);
            return Err(Error::invalid("the plan", found, "made by this handle or a clone of it"));
        }
        inputs.check(plan, self.group.device())
    }

    fn new_saved(&self, dtype: DType, [rows, heads, dim]: [usize; 3]) -> Result<Saved> {
        Ok(Saved::without_remainder(
            self.group.result(dtype, [rows, heads, dim])?,
            self.group.result(DType::F32, [heads, rows])?,
        ))
    }
}
