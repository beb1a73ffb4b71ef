//! Both passes of a workload, on random tensors.

#![allow(dead_code, reason = "each program that includes this module uses a part of it")]

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use rayon::prelude::*;
use ringattn::reference::Reference;
use ringattn::{
    Attention, Config, Documents, Element, Gradients, Inputs, Plan, Result, Saved, Sharding, Tensor,
};

use super::workloads::Workload;

/// The same N(0, 1) values for any number of threads.
pub fn normal<T: Element>(count: usize, seed: u64, round: fn(f32) -> T) -> Vec<T> {
    let mut values = vec![T::zeroed(); count];
    values.par_chunks_mut(1 << 16).enumerate().for_each(|(index, chunk)| {
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        generator.set_stream(index as u64);
        chunk.fill_with(|| round(generator.sample(StandardNormal)));
    });
    values
}

/// A workload's inputs on the host.
pub struct Operands<T> {
    /// q, k, v and the gradient of out.
    pub tensors: [Vec<T>; 4],
    pub shapes: [[usize; 3]; 4],
    pub sinks: Option<Vec<f32>>,
}

impl<T: Element> Operands<T> {
    pub fn random(workload: &Workload, rows: usize, round: fn(f32) -> T) -> Self {
        let &Workload { heads, kv_heads, head_dim, head_dim_v, .. } = workload;
        let shapes = [
            [rows, heads, head_dim],
            [rows, kv_heads, head_dim],
            [rows, kv_heads, head_dim_v],
            [rows, heads, head_dim_v],
        ];
        let draw = |index: usize| normal(shapes[index].iter().product(), index as u64, round);
        let sinks = workload.sinks.then(|| vec![1.0; heads]);
        Self { tensors: std::array::from_fn(draw), shapes, sinks }
    }

    pub fn shard(&self, sharding: &Sharding, rank: usize) -> Result<Self> {
        let [q, k, v, d_out] =
            self.tensors.each_ref().map(|t| sharding.shard(rank, t, T::zeroed()));
        let shapes = self.shapes.map(|[_, heads, dim]| [sharding.rows_per_rank(), heads, dim]);
        Ok(Self { tensors: [q?, k?, v?, d_out?], shapes, sinks: self.sinks.clone() })
    }

    pub fn reference<'a>(&'a self, documents: &'a Documents, config: &'a Config) -> Reference<'a, T>
    where
        T: Into<f64>,
    {
        let [q, k, v, d_out] = &self.tensors;
        let reference = Reference::new(documents, config, q, k, v).d_out(d_out);
        self.sinks.as_ref().map_or(reference, |sinks| reference.sinks(sinks))
    }
}

/// Tensors on a device, with the results of both passes. Running a pass again allocates nothing.
pub struct Passes {
    attention: Attention,
    pub plan: Plan,
    tensors: [Tensor; 4],
    sinks: Option<Tensor>,
    pub saved: Saved,
    pub gradients: Gradients,
}

impl Passes {
    pub fn run<T: Element>(attention: &Attention, plan: Plan, host: &Operands<T>) -> Result<Self> {
        let device = attention.group().device();
        let [q, k, v, d_out] =
            std::array::from_fn(|i| Tensor::from_slice(device, &host.tensors[i], host.shapes[i]));
        let tensors = [q?, k?, v?, d_out?];
        let sinks =
            host.sinks.as_ref().map(|sinks| Tensor::from_slice(device, sinks, [sinks.len()]));
        let sinks = sinks.transpose()?;
        let inputs = inputs(&tensors, &sinks);
        let saved = attention.forward(&plan, &inputs)?;
        let gradients = attention.backward(&plan, &inputs, &saved, &tensors[3])?;
        drop(inputs);
        Ok(Self { attention: attention.clone(), plan, tensors, sinks, saved, gradients })
    }

    pub fn forward(&mut self) -> Result<()> {
        let saved = Saved { out: self.saved.out.view_mut(), lse: self.saved.lse.view_mut() };
        self.attention.forward_into(&self.plan, &inputs(&self.tensors, &self.sinks), saved)
    }

    pub fn backward(&mut self) -> Result<()> {
        let Gradients { q, k, v, sinks } = &mut self.gradients;
        let sinks = sinks.as_mut().map(Tensor::view_mut);
        let gradients = Gradients { q: q.view_mut(), k: k.view_mut(), v: v.view_mut(), sinks };
        let inputs = inputs(&self.tensors, &self.sinks);
        self.attention.backward_into(&self.plan, &inputs, &self.saved, &self.tensors[3], gradients)
    }

    /// Out, dQ, dK and dV.
    pub fn results(&self) -> [&Tensor; 4] {
        [&self.saved.out, &self.gradients.q, &self.gradients.k, &self.gradients.v]
    }
}

fn inputs<'a>([q, k, v, _]: &'a [Tensor; 4], sinks: &'a Option<Tensor>) -> Inputs<'a> {
    match sinks {
        Some(sinks) => Inputs::new(q, k, v).sinks(sinks),
        None => Inputs::new(q, k, v),
    }
}
