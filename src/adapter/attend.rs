//! Attention as a differentiable op.

use super::framework::Fallible;
use super::memory::{Form, Operand, Output, heads_rows, rows_heads_dim};
use super::tape::Recompute;
use super::{Backward, Framework, Op, Tape, collective};
use crate::plan::buffers::remainder_dim;
use crate::{Attention, DType, Error, Gradients, Plan, Result, Saved, Upstream};

/// The tensors of one call: `[rows, heads, dim]`, or `[batch, rows, heads, dim]` for a plan of a
/// [`Batch`](crate::Batch).
///
/// They are read in place if their last axis is contiguous and one stride leads through all rows of
/// the batch, as in slices of a fused QKV projection. Others are copied.
#[derive(Debug)]
#[must_use]
pub struct Inputs<'a, T> {
    qkv: [&'a T; 3],
    sinks: Option<&'a T>,
    seed: Option<u64>,
}

impl<'a, T> Inputs<'a, T> {
    /// This rank's queries, keys and values.
    pub fn new(q: &'a T, k: &'a T, v: &'a T) -> Self {
        Self { qkv: [q, k, v], sinks: None, seed: None }
    }

    /// One learnable logit for each head, of any float type. Its gradient covers this rank's rows
    /// alone, as any parameter's does.
    pub fn sinks(self, sinks: &'a T) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// Keys the dropout mask. It must be the same on all ranks, and again when recomputing.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }
}

impl<T> Clone for Inputs<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Inputs<'_, T> {}

impl<F: Framework> Tape<'_, F> {
    /// Attention. Out has q's shape with v's head dim, and the f32 LSE is `[heads, rows]` or
    /// `[heads, batch, rows]`. Both are differentiable, unlike the remainder and any largest logits.
    pub fn attend(
        &self,
        plan: &Plan,
        inputs: Inputs<'_, F::Tensor>,
    ) -> Result<Saved<F::Tensor>, F::Error> {
        let attend = || self.record_call(plan, inputs, |call| call.forward());
        collective(self.attention.group(), || {
            let mut recompute = self.recompute.lock();
            match &mut *recompute {
                Recompute::Off => {
                    drop(recompute);
                    attend()
                }
                Recompute::Keep(kept) => {
                    let saved = attend()?;
                    kept.push(saved.try_map(F::detach)?);
                    Ok(saved)
                }
                Recompute::Replay(kept) => {
                    self.replay(plan, inputs, &kept.next().ok_or_else(other_calls)?)
                }
            }
        })
    }

    /// As [`attend`](Self::attend), but takes its result from an earlier call on the same values,
    /// with no attention and no exchange. For activation recompute.
    ///
    /// A result of another plan or seed is refused, unless it was taken apart and put together.
    pub fn replay(
        &self,
        plan: &Plan,
        inputs: Inputs<'_, F::Tensor>,
        saved: &Saved<F::Tensor>,
    ) -> Result<Saved<F::Tensor>, F::Error> {
        let replay = || self.record_call(plan, inputs, |call| call.restore(saved));
        collective(self.attention.group(), replay)
    }

    fn record_call(
        &self,
        plan: &Plan,
        Inputs { qkv, sinks, seed }: Inputs<'_, F::Tensor>,
        forward: impl FnOnce(&Call<'_, F>) -> Fallible<Results<F>, F>,
    ) -> Fallible<Saved<F::Tensor>, F> {
        sinks.map(|sinks| F::describe("sinks", sinks)).transpose()?;
        let sinks = sinks.map(F::to_f32).transpose()?;
        let inputs = Vec::from_iter(qkv.into_iter().chain(&sinks));
        let context = Context { attention: self.attention.clone(), plan: plan.clone(), seed };
        let call = Call::<F>::new(&context, &inputs)?;
        let origin = call.with_inputs(|inputs| Ok(inputs.origin(plan)))?;
        let Results { outputs, remainder, max_logit } = forward(&call)?;

        let operands = call.qkv.into_iter().chain(call.sinks).map(|operand| operand.tensor);
        let kept = operands.chain(remainder.as_ref().map(F::detach).transpose()?).collect();
        let input_count = inputs.len();
        let op = Op::new(&inputs, outputs, Backward::Collective, move |kept, upstream| {
            let (inputs, results) = kept.split_at(input_count);
            let saved = match results {
                [remainder, out, lse] => Saved::new(out, lse, remainder),
                _ => Saved::without_remainder(&results[0], &results[1]),
            };
            Call::<F>::new(&context, &Vec::from_iter(inputs))?.backward(saved, upstream)
        });
        let [out, lse] = self.record(Op { kept, keeps_outputs: true, ..op })?;
        Ok(Saved { out, lse, remainder, max_logit, origin: Some(origin) })
    }
}

/// The error of a checkpoint whose layer makes another number of calls when it is recomputed.
pub(crate) fn other_calls() -> Error {
    let expected = "the same when it is recomputed";
    Error::invalid("the number of attention calls in a checkpoint", "changing", expected)
}

struct Results<F: Framework> {
    /// Out and LSE, which become nodes of the graph. The other results stay outside it.
    outputs: [Output<F>; 2],
    remainder: Option<F::Tensor>,
    max_logit: Option<F::Tensor>,
}

/// What both passes of one call need besides tensors.
struct Context {
    attention: Attention,
    plan: Plan,
    seed: Option<u64>,
}

/// One pass of a call: its context, and its inputs in a form that attention can read.
struct Call<'a, F: Framework> {
    context: &'a Context,
    qkv: [Operand<F>; 3],
    sinks: Option<Operand<F>>,
    /// The forms of q, k, v and any sinks.
    forms: Vec<Form<F>>,
}

impl<'a, F: Framework> Call<'a, F> {
    /// `inputs` are q, k, v and any sinks.
    fn new(context: &'a Context, inputs: &[&F::Tensor]) -> Fallible<Self, F> {
        let names = ["q", "k", "v", "sinks"];
        let forms = names.iter().zip(inputs).map(|(name, input)| Form::<F>::of(name, input));
        let forms = forms.collect::<Result<Vec<_>>>()?;
        let operand = |index: usize| {
            let (name, shape, of_q) = (names[index], &forms[index].shape, &forms[0].shape);
            let operand =
                Operand::<F>::strided(name, inputs[index], context.attention.group().device())?;
            if shape[..shape.len() - 3] != of_q[..of_q.len() - 3] {
                let expected = format!("the batch axis of q's {of_q:?}");
                Err(Error::tensor(name, format!("shape {shape:?}"), expected))?;
            }
            Fallible::<_, F>::Ok(operand)
        };
        let qkv = [operand(0)?, operand(1)?, operand(2)?];
        let sinks =
            inputs.get(3).map(|sinks| Operand::<F>::dense("sinks", sinks, [forms[3].len()]));
        Ok(Self { context, qkv, sinks: sinks.transpose()?, forms })
    }

    fn with_inputs<T>(&self, pass: impl FnOnce(&crate::Inputs<'_>) -> Result<T>) -> Result<T> {
        let [q, k, v] = &self.qkv;
        let (q, k, v) = (q.read()?, k.read()?, v.read()?);
        let sinks = self.sinks.as_ref().map(Operand::read).transpose()?;
        let mut inputs = crate::Inputs::new(&q, &k, &v);
        if let Some(sinks) = &sinks {
            inputs = inputs.sinks(sinks);
        }
        if let Some(seed) = self.context.seed {
            inputs = inputs.seed(seed);
        }
        pass(&inputs)
    }

    /// The forms of out, LSE and the remainder.
    fn result_forms(&self) -> [Form<F>; 3] {
        let (q, v) = (&self.forms[0], &self.forms[2]);
        let (rows, heads) = (&q.shape[..q.shape.len() - 2], q.shape[q.shape.len() - 2]);
        let like_out = |dim| q.with(q.dtype, [rows, &[heads, dim]].concat());
        let lse = q.with(DType::F32, [&[heads], rows].concat());
        let v_dim = v.shape[v.shape.len() - 1];
        [like_out(v_dim), lse, like_out(remainder_dim(q.dtype, v_dim))]
    }

    fn forward(&self) -> Fallible<Results<F>, F> {
        let forms = self.result_forms();
        let [out, lse, remainder] = forms.each_ref().map(Form::allocate);
        let (mut out, mut lse, mut remainder) = (out?, lse?, remainder?);
        let config = self.context.plan.config();
        let per_head = || forms[1].with(DType::F32, vec![config.heads]).allocate();
        let mut max_logit = config.max_logit.then(per_head).transpose()?;
        self.with_inputs(|inputs| {
            let mut saved = Saved::new(
                out.view_mut(rows_heads_dim("out", &forms[0].shape)?)?,
                lse.view_mut(heads_rows(&forms[1].shape))?,
                remainder.view_mut(rows_heads_dim("the remainder", &forms[2].shape)?)?,
            );
            saved.max_logit =
                max_logit.as_mut().map(|logits| logits.view_mut([config.heads])).transpose()?;
            self.context.attention.forward_into(&self.context.plan, inputs, saved)
        })?;
        let (remainder, max_logit) =
            (Some(remainder.into_tensor()), max_logit.map(Output::into_tensor));
        Ok(Results { outputs: [out, lse], remainder, max_logit })
    }

    fn restore(&self, saved: &Saved<F::Tensor>) -> Fallible<Results<F>, F> {
        let names = ["the saved out", "the saved LSE", "the saved remainder"];
        let tensors = [&saved.out, &saved.lse].into_iter().chain(&saved.remainder);
        for ((name, tensor), expected) in names.into_iter().zip(tensors).zip(self.result_forms()) {
            let found = Form::<F>::of(name, tensor)?;
            if (found.dtype, &found.shape) != (expected.dtype, &expected.shape) {
                Err(Error::tensor(name, found, expected))?;
            }
        }
        let operands = saved.try_map(|tensor| Operand::<F>::statistic("a saved tensor", tensor))?;
        let views = operands.try_map(Operand::read)?;
        self.with_inputs(|inputs| views.check_origin(inputs.origin(&self.context.plan)))?;

        // The results are copied, because each node of a graph needs memory of its own.
        let (device, [out, lse, _]) =
            (self.context.attention.group().device(), self.result_forms());
        let outputs = [out.filled(device, &views.out)?, lse.filled(device, &views.lse)?];
        let Saved { remainder, max_logit, .. } = saved.try_map(F::detach)?;
        Ok(Results { outputs, remainder, max_logit })
    }

    fn backward(
        &self,
        saved: Saved<&F::Tensor>,
        upstream: &[Option<F::Tensor>],
    ) -> Fallible<Vec<Option<F::Tensor>>, F> {
        let (Context { attention, plan, .. }, [out, _, remainder]) =
            (self.context, self.result_forms());
        let device = attention.group().device();
        let d_out = match &upstream[0] {
            Some(d_out) => Operand::<F>::strided("d_out", d_out, device)?,
            // Other ranks' gradients reach this rank's keys even if its own loss ignores out.
            None => Operand::<F>::strided("d_out", &out.zeros(device)?, device)?,
        };
        let d_lse = upstream[1].as_ref().map(|d_lse| Operand::<F>::statistic("d_lse", d_lse));
        let d_lse = d_lse.transpose()?;
        let (name, shape) = ("the remainder", rows_heads_dim("out", &remainder.shape)?);
        let saved = Saved {
            out: Operand::<F>::strided("out", saved.out, device)?,
            lse: Operand::<F>::statistic("lse", saved.lse)?,
            remainder: saved
                .remainder
                .map(|kept| Operand::<F>::dense(name, kept, shape))
                .transpose()?,
            max_logit: None,
            origin: None,
        };

        let (saved, d_out) = (saved.try_map(Operand::read)?, d_out.read()?);
        let d_lse = d_lse.as_ref().map(Operand::read).transpose()?;
        let upstream =
            d_lse.iter().fold(Upstream::new(&d_out), |upstream, d_lse| upstream.lse(d_lse));
        let [d_q, d_k, d_v] = [0, 1, 2].map(|input| self.forms[input].allocate());
        let (mut d_q, mut d_k, mut d_v) = (d_q?, d_k?, d_v?);
        let mut d_sinks = self.forms.get(3).map(Form::allocate).transpose()?;
        self.with_inputs(|inputs| {
            let shape = |input: usize| rows_heads_dim("a gradient", &self.forms[input].shape);
            let sinks = d_sinks.as_mut().map(|sinks| sinks.view_mut([self.forms[3].len()]));
            let gradients = Gradients {
                q: d_q.view_mut(shape(0)?)?,
                k: d_k.view_mut(shape(1)?)?,
                v: d_v.view_mut(shape(2)?)?,
                sinks: sinks.transpose()?,
            };
            attention.backward_into(plan, inputs, &saved, upstream, gradients)
        })?;
        let gradients = [d_q, d_k, d_v].into_iter().chain(d_sinks);
        Ok(gradients.map(|gradient| Some(gradient.into_tensor())).collect())
    }
}
