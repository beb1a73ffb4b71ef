//! Attention as a differentiable op.

use candle_core::{DType, Result, Shape, Tensor};

use super::memory::{Operand, Output, rows_heads_dim};
use super::tape::Backward;
use super::{Tape, collective};
use crate::plan::buffers::remainder_dim;
use crate::{AsView, Attention, Error, Gradients, Plan, Saved, Upstream};

/// The tensors of one call: `[rows, heads, dim]`, or `[batch, rows, heads, dim]` for a plan of a
/// [`Batch`](crate::Batch).
///
/// They are read in place if their last axis is contiguous and one stride leads through all rows of
/// the batch, as in slices of a fused QKV projection. Others are copied.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Inputs<'a> {
    qkv: [&'a Tensor; 3],
    sinks: Option<&'a Tensor>,
    seed: Option<u64>,
}

impl<'a> Inputs<'a> {
    /// This rank's queries, keys and values.
    pub fn new(q: &'a Tensor, k: &'a Tensor, v: &'a Tensor) -> Self {
        Self { qkv: [q, k, v], sinks: None, seed: None }
    }

    /// One learnable logit for each head, of any float type. Its gradient is partial, as any
    /// parameter's is.
    pub fn sinks(self, sinks: &'a Tensor) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// Keys the dropout mask. It must be the same on all ranks, and again when recomputing.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }
}

impl Tape<'_> {
    /// Attention. Out has q's shape with v's head dim, and the f32 LSE is `[heads, rows]` or
    /// `[heads, batch, rows]`. Both are differentiable, and the remainder is not.
    pub fn attend(&self, plan: &Plan, inputs: Inputs<'_>) -> Result<Saved<Tensor>> {
        self.record_call(plan, inputs, Call::forward)
    }

    /// As [`attend`](Self::attend), but takes its result from an earlier call on the same values,
    /// with no attention and no exchange. For activation recompute.
    pub fn replay(
        &self,
        plan: &Plan,
        inputs: Inputs<'_>,
        saved: &Saved<Tensor>,
    ) -> Result<Saved<Tensor>> {
        self.record_call(plan, inputs, |call| call.restore(saved))
    }

    fn record_call(
        &self,
        plan: &Plan,
        Inputs { qkv, sinks, seed }: Inputs<'_>,
        forward: impl FnOnce(&Call) -> Result<Results>,
    ) -> Result<Saved<Tensor>> {
        collective(self.attention.group(), || {
            let sinks = sinks.map(|sinks| sinks.to_dtype(DType::F32)).transpose()?;
            let call = Call::new(self.attention, plan, qkv, sinks.as_ref(), seed)?;
            let inputs = Vec::from_iter(qkv.into_iter().chain(&sinks));
            let (outputs, remainder) = forward(&call)?;
            let origin = call.with_inputs(|inputs| Ok(inputs.origin(plan)))?;
            let kept = remainder.clone();
            let [out, lse] =
                self.record(&inputs, outputs, Backward::Collective, move |saved, upstream| {
                    call.backward(saved, kept.as_ref(), upstream)
                })?;
            Ok(Saved { out, lse, remainder, origin: Some(origin) })
        })
    }
}

/// Out and LSE, which become nodes of the graph, and the remainder, which stays outside it.
type Results = ([Output; 2], Option<Tensor>);

/// What both passes of one call need.
struct Call {
    attention: Attention,
    plan: Plan,
    qkv: [Operand; 3],
    dtype: crate::DType,
    sinks: Option<Operand>,
    seed: Option<u64>,
}

impl Call {
    fn new(
        attention: &Attention,
        plan: &Plan,
        [q, k, v]: [&Tensor; 3],
        sinks: Option<&Tensor>,
        seed: Option<u64>,
    ) -> Result<Self> {
        let operand = |name, tensor: &Tensor| {
            let operand = Operand::strided(name, tensor, attention.group().device())?;
            let batch = |tensor: &Tensor| tensor.dims()[..tensor.rank() - 3].to_vec();
            if batch(tensor) != batch(q) {
                let expected = format!("the batch axis of q's {:?}", q.dims());
                Err(Error::tensor(name, format!("shape {:?}", tensor.dims()), expected))?;
            }
            Result::Ok(operand)
        };
        let qkv = [operand("q", q)?, operand("k", k)?, operand("v", v)?];
        let dtype = qkv[0].lock()?.view().dtype();
        let sinks = sinks.map(|sinks| Operand::dense("sinks", sinks, [sinks.elem_count()]));
        Ok(Self {
            attention: attention.clone(),
            plan: plan.clone(),
            qkv,
            dtype,
            sinks: sinks.transpose()?,
            seed,
        })
    }

    fn with_inputs<T>(
        &self,
        pass: impl FnOnce(&crate::Inputs<'_>) -> crate::Result<T>,
    ) -> Result<T> {
        let [q, k, v] = &self.qkv;
        let (q, k, v) = (q.lock()?, k.lock()?, v.lock()?);
        let sinks = self.sinks.as_ref().map(Operand::lock).transpose()?;
        let mut inputs = crate::Inputs::new(&q, &k, &v);
        if let Some(sinks) = &sinks {
            inputs = inputs.sinks(sinks);
        }
        if let Some(seed) = self.seed {
            inputs = inputs.seed(seed);
        }
        Ok(pass(&inputs)?)
    }

    /// The shapes and types of out, LSE and the remainder.
    fn results(&self) -> [(Shape, DType); 3] {
        let (q, v) = (self.qkv[0].tensor(), self.qkv[2].tensor());
        let (rows, heads) = (&q.dims()[..q.rank() - 2], q.dims()[q.rank() - 2]);
        let like_out = |dim| ([rows, &[heads, dim]].concat().into(), q.dtype());
        let lse = ([&[heads], rows].concat().into(), DType::F32);
        let v_dim = v.dims()[v.rank() - 1];
        [like_out(v_dim), lse, like_out(remainder_dim(self.dtype, v_dim))]
    }

    fn forward(&self) -> Result<Results> {
        let device = self.qkv[0].tensor().device();
        let [out, lse, remainder] =
            self.results().map(|(shape, dtype)| Output::new(device, dtype, shape));
        let (mut out, mut lse, mut remainder) = (out?, lse?, remainder?);
        self.with_inputs(|inputs| {
            let lse = lse.view_mut(statistic(&lse.shape))?;
            let saved = Saved::new(rows_mut(&mut out)?, lse, rows_mut(&mut remainder)?);
            self.attention.forward_into(&self.plan, inputs, saved)
        })?;
        Ok(([out, lse], Some(remainder.into_tensor())))
    }

    fn restore(&self, saved: &Saved<Tensor>) -> Result<Results> {
        let names = ["the saved out", "the saved LSE", "the saved remainder"];
        let tensors = [&saved.out, &saved.lse].into_iter().chain(&saved.remainder);
        for ((name, tensor), expected) in names.into_iter().zip(tensors).zip(self.results()) {
            let found = (tensor.shape().clone(), tensor.dtype());
            if found != expected {
                Err(Error::tensor(name, format!("{found:?}"), format!("{expected:?}")))?;
            }
        }
        let operands = saved.try_map(|tensor| Operand::dense(names[0], tensor, [0]))?;
        let locked = operands.try_map(Operand::lock)?;
        self.with_inputs(|inputs| locked.check_origin(inputs.origin(&self.plan)))?;
        // candle gives each node of its graph memory of its own.
        let copy = |name, tensor| Output::copy_of(self.attention.group().device(), name, tensor);
        let outputs = [copy(names[0], &saved.out)?, copy(names[1], &saved.lse)?];
        Ok((outputs, saved.remainder.as_ref().map(Tensor::detach)))
    }

    fn backward(
        &self,
        saved: &[Tensor],
        remainder: Option<&Tensor>,
        upstream: &[Option<Tensor>],
    ) -> Result<Vec<Tensor>> {
        let device = self.attention.group().device();
        // Other ranks' gradients reach this rank's keys even if its own loss ignores out.
        let d_out = upstream[0].clone().map_or_else(|| saved[0].zeros_like(), Ok)?;
        let d_out = Operand::strided("d_out", &d_out, device)?;
        let out = Operand::strided("out", &saved[0], device)?;
        let per_head = |name, lse: &Tensor| Operand::dense(name, lse, statistic(lse.shape()));
        let lse = per_head("lse", &saved[1])?;
        let d_lse = upstream[1].as_ref().map(|d_lse| per_head("d_lse", d_lse)).transpose()?;
        let dense = |name, tensor: &Tensor| {
            Operand::dense(name, tensor, rows_heads_dim(name, tensor.dims())?)
        };
        let remainder = remainder.map(|remainder| dense("the remainder", remainder)).transpose()?;

        let saved = Saved { out, lse, remainder, origin: None };
        let saved = saved.try_map(Operand::lock)?;
        let (d_out, d_lse) = (d_out.lock()?, d_lse.as_ref().map(Operand::lock).transpose()?);
        let upstream =
            d_lse.iter().fold(Upstream::new(&d_out), |upstream, d_lse| upstream.lse(d_lse));

        let [d_q, d_k, d_v] = self.qkv.each_ref().map(|input| Output::like(input.tensor()));
        let (mut d_q, mut d_k, mut d_v) = (d_q?, d_k?, d_v?);
        let mut d_sinks =
            self.sinks.as_ref().map(|sinks| Output::like(sinks.tensor())).transpose()?;
        self.with_inputs(|inputs| {
            let sinks = d_sinks.as_mut().map(|sinks| sinks.view_mut([sinks.shape.elem_count()]));
            let gradients = Gradients {
                q: rows_mut(&mut d_q)?,
                k: rows_mut(&mut d_k)?,
                v: rows_mut(&mut d_v)?,
                sinks: sinks.transpose()?,
            };
            self.attention.backward_into(&self.plan, inputs, &saved, upstream, gradients)
        })?;
        Ok([d_q, d_k, d_v].into_iter().chain(d_sinks).map(Output::into_tensor).collect())
    }
}

fn rows_mut(output: &mut Output) -> crate::Result<crate::ViewMut<'_>> {
    output.view_mut(rows_heads_dim("a result", output.shape.dims())?)
}

/// `[heads, rows]`, with the batch axis merged into the rows.
fn statistic(shape: &Shape) -> [usize; 2] {
    [shape.dims()[0], shape.dims()[1..].iter().product()]
}
