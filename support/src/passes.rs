//! Both passes of a workload, ready to be run again and again.

use anyhow::{Context, Result};
use ringattn::{Attention, DType, Device, Documents, Gradients, Plan, Saved, Solo, Tensor};

use crate::problem::{Array, Heads, Operands, Problem};
use crate::ranks::both_passes;
use crate::workloads::Workload;

/// N(0, 1) tensors with `workload`'s heads and options.
pub fn random_problem(workload: &Workload, documents: Documents, dtype: DType) -> Problem {
    let &Workload { heads: query, kv_heads: kv, head_dim: qk_dim, head_dim_v: v_dim, .. } =
        workload;
    let mut problem = Problem::random(documents, Heads { query, kv, qk_dim, v_dim, dtype }, 0);
    let ones = || Array { values: vec![1.0; query], shape: [query, 1, 1], dtype: DType::F32 };
    problem.operands.sinks = workload.sinks.then(ones);
    problem.with_options(|_| workload.config())
}

/// Running a pass again overwrites its results, and allocates nothing.
pub struct Passes {
    attention: Attention,
    pub plan: Plan,
    pub problem: Problem,
    operands: Operands<Tensor>,
    pub saved: Saved,
    pub gradients: Gradients,
}

impl Passes {
    /// Plans `workload` on a single rank, and runs both passes once.
    pub fn alone(device: &Device, workload: &Workload, dtype: DType) -> Result<Self> {
        let (documents, attention) = (workload.documents()?, Attention::new(device.clone(), Solo)?);
        let plan = attention.plan(&documents, &workload.config())?;
        Self::run(attention, plan, random_problem(workload, documents, dtype))
    }

    pub fn run(attention: Attention, plan: Plan, problem: Problem) -> Result<Self> {
        let operands = problem.operands.upload(attention.group().device())?;
        let (saved, gradients) = both_passes(&attention, &plan, &operands)?;
        Ok(Self {
            attention,
            plan,
            problem,
            operands,
            saved,
            gradients: gradients.context("no d_out")?,
        })
    }

    pub fn forward(&mut self) -> Result<()> {
        let saved = self.saved.view_mut();
        Ok(self.attention.forward_into(&self.plan, &self.operands.inputs(), saved)?)
    }

    pub fn backward(&mut self) -> Result<()> {
        let Self { attention, plan, operands, saved, gradients, .. } = self;
        let Gradients { q, k, v, sinks } = gradients;
        let sinks = sinks.as_mut().map(Tensor::view_mut);
        let gradients = Gradients { q: q.view_mut(), k: k.view_mut(), v: v.view_mut(), sinks };
        let upstream = operands.upstream().context("no d_out")?;
        Ok(attention.backward_into(plan, &operands.inputs(), saved, upstream, gradients)?)
    }
}
