//! Runs problems on ranks that are threads, and puts their results back in token order.

use anyhow::{Result, ensure};
use ringattn::reference::Results;
use ringattn::{
    Attention, Batch, Config, Gradients, Plan, Saved, Sharding, Strategy, Tensor, Threads,
};

use crate::backend::Backend;
use crate::expected::from_tensors;
use crate::problem::{Array, Operands, Problem, real_rows};

/// The sequences of a batch, which share the first one's config, sinks and seed.
pub struct Job<'a> {
    pub problems: &'a [Problem],
    pub shardings: Vec<Sharding>,
    pub batch: Batch,
    pub config: Config,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Queries,
    Keys,
}

/// Where one row of a rank's tensor comes from.
#[derive(Clone, Copy)]
pub struct Origin {
    sequence: usize,
    row: usize,
}

/// Sets the strategy and `heads_k_stride`, each only if it is given.
pub fn steer(config: &Config, strategy: Option<Strategy>, stride: Option<usize>) -> Config {
    config
        .clone()
        .strategy(strategy.or(config.strategy))
        .heads_k_stride(stride.or(config.heads_k_stride))
}

impl<'a> Job<'a> {
    /// A packed batch, with one sharding for each problem.
    pub fn new(problems: &'a [Problem], shardings: Vec<Sharding>) -> Result<Self> {
        let batch = Batch::packed(&shardings)?;
        Ok(Self { problems, shardings, batch, config: problems[0].config.clone() })
    }

    /// Plans on each rank, and runs `body` there with the rank's share of the operands.
    pub fn on_ranks<T: Send>(
        &self,
        backend: Backend,
        body: impl Fn(&Attention, &Plan, &Operands) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        Threads::run(self.shardings[0].ranks(), |communicator| {
            backend.lend(|device| {
                let attention = Attention::new(device, communicator)?;
                let plan = attention.plan(&self.batch, &self.config)?;
                body(&attention, &plan, &self.shard(attention.group().rank())?)
            })
        })
    }

    /// One entry for each row of the rank's tensors. Padding has no origin.
    pub fn origins(&self, rank: usize, side: Side) -> Result<Vec<Option<Origin>>> {
        let batch = if side == Side::Keys { self.batch.keys() } else { self.batch.clone() };
        let mut origins = Vec::new();
        for (sequence, sharding) in batch.shardings().iter().enumerate() {
            let is_real = real_rows(sharding.documents());
            let held = sharding.tokens_of(rank)?.into_iter().flatten();
            origins.extend(held.map(|row| is_real[row].then_some(Origin { sequence, row })));
            origins.resize((sequence + 1) * batch.rows_per_rank(), None);
        }
        Ok(origins)
    }

    /// The rank's operands, with NaN in the padding.
    pub fn shard(&self, rank: usize) -> Result<Operands> {
        let (queries, keys) = (self.origins(rank, Side::Queries)?, self.origins(rank, Side::Keys)?);
        let each = || self.problems.iter().map(|problem| &problem.operands);
        let d_out: Option<Vec<_>> = each().map(|operands| operands.d_out.as_ref()).collect();
        let d_lse: Option<Vec<_>> = each().map(|operands| operands.d_lse.as_ref()).collect();
        Ok(Operands {
            q: pick_rows(&Vec::from_iter(each().map(|operands| &operands.q)), &queries),
            k: pick_rows(&Vec::from_iter(each().map(|operands| &operands.k)), &keys),
            v: pick_rows(&Vec::from_iter(each().map(|operands| &operands.v)), &keys),
            d_out: d_out.map(|d_out| pick_rows(&d_out, &queries)),
            d_lse: d_lse.map(|d_lse| pick_columns(&d_lse, &queries)),
            sinks: self.problems[0].operands.sinks.clone(),
            seed: self.problems[0].operands.seed,
        })
    }

    /// One sequence's results from all ranks'. The sinks' gradient and the largest scores are the whole
    /// batch's.
    pub fn assemble(&self, shards: &[Results], sequence: usize) -> Result<Results> {
        let Operands { q, k, v, d_out, .. } = &self.problems[sequence].operands;
        let ([rows, heads, _], out_width) = (q.shape, q.shape[1] * v.shape[2]);
        let gradient = |like: &Array| vec![0.0; d_out.as_ref().map_or(0, |_| like.values.len())];
        let mut whole = from_tensors([
            vec![0.0; rows * out_width],
            vec![f64::NEG_INFINITY; heads * rows],
            gradient(q),
            gradient(k),
            gradient(v),
            vec![0.0; shards[0].d_sinks.len()],
            shards[0].max_logit.clone(),
        ]);
        for (rank, shard) in shards.iter().enumerate() {
            let (queries, keys) =
                (self.origins(rank, Side::Queries)?, self.origins(rank, Side::Keys)?);
            for (to, from, width, origins) in [
                (&mut whole.out, &shard.out, out_width, &queries),
                (&mut whole.d_q, &shard.d_q, q.width(), &queries),
                (&mut whole.d_k, &shard.d_k, k.width(), &keys),
                (&mut whole.d_v, &shard.d_v, v.width(), &keys),
            ] {
                for (row, values) in rows_of(sequence, origins, from.chunks(width)) {
                    to[row * width..][..width].copy_from_slice(values);
                }
            }
            for (head, from) in shard.lse.chunks(queries.len().max(1)).enumerate() {
                rows_of(sequence, &queries, from)
                    .for_each(|(row, &lse)| whole.lse[head * rows + row] = lse);
            }
            whole.d_sinks.iter_mut().zip(&shard.d_sinks).for_each(|(sum, share)| *sum += share);
            ensure!(shard.max_logit == whole.max_logit, "the ranks differ in their largest scores");
        }
        Ok(whole)
    }
}

/// Those of a rank's `rows` that belong to `sequence`, with their places in it.
fn rows_of<T>(
    sequence: usize,
    origins: &[Option<Origin>],
    rows: impl IntoIterator<Item = T>,
) -> impl Iterator<Item = (usize, T)> {
    origins.iter().zip(rows).filter_map(move |(origin, values)| {
        origin.filter(|origin| origin.sequence == sequence).map(|origin| (origin.row, values))
    })
}

fn pick_rows(sequences: &[&Array], origins: &[Option<Origin>]) -> Array {
    let (&Array { shape: [_, heads, dim], dtype, .. }, width) =
        (sequences[0], sequences[0].width());
    let mut values = vec![f32::NAN; origins.len() * width];
    for (to, origin) in values.chunks_mut(width).zip(origins) {
        if let Some(Origin { sequence, row }) = *origin {
            to.copy_from_slice(&sequences[sequence].values[row * width..][..width]);
        }
    }
    Array { values, shape: [origins.len(), heads, dim], dtype }
}

/// As `pick_rows`, for `[heads, rows]` statistics.
fn pick_columns(sequences: &[&Array], origins: &[Option<Origin>]) -> Array {
    let &Array { shape: [heads, ..], dtype, .. } = sequences[0];
    let value = |head: usize, Origin { sequence, row }| {
        sequences[sequence].values[head * sequences[sequence].width() + row]
    };
    let columns = |head| origins.iter().map(move |at| at.map_or(f32::NAN, |at| value(head, at)));
    Array {
        values: (0..heads).flat_map(columns).collect(),
        shape: [heads, origins.len(), 1],
        dtype,
    }
}

/// The forward pass and, if there is a `d_out`, the backward pass.
pub fn both_passes(
    attention: &Attention,
    plan: &Plan,
    operands: &Operands<Tensor>,
) -> ringattn::Result<(Saved, Option<Gradients>)> {
    let inputs = operands.inputs();
    let saved = attention.forward(plan, &inputs)?;
    let backward = |upstream| attention.backward(plan, &inputs, &saved, upstream);
    let gradients = operands.upstream().map(backward).transpose()?;
    Ok((saved, gradients))
}

/// Uploads the operands, runs [`both_passes`] and downloads the results.
pub fn compute(attention: &Attention, plan: &Plan, operands: &Operands) -> Result<Results> {
    Ok(operands.upload(attention.group().device())?.run(attention, plan)?)
}

impl Operands<Tensor> {
    /// Runs [`both_passes`] and downloads the results.
    pub fn run(&self, attention: &Attention, plan: &Plan) -> ringattn::Result<Results> {
        let (saved, gradients) = both_passes(attention, plan, self)?;
        download(&saved, gradients.as_ref(), widened)
    }
}

pub fn widened(tensor: &Tensor) -> ringattn::Result<Vec<f64>> {
    Ok(tensor.to_f32()?.into_iter().map(f64::from).collect())
}

pub fn download<T, E>(
    saved: &Saved<T>,
    gradients: Option<&Gradients<T>>,
    read: impl Fn(&T) -> Result<Vec<f64>, E>,
) -> Result<Results, E> {
    let optional = |tensor: Option<&T>| tensor.map_or(Ok(Vec::new()), &read);
    Ok(from_tensors([
        read(&saved.out)?,
        read(&saved.lse)?,
        optional(gradients.map(|gradients| &gradients.q))?,
        optional(gradients.map(|gradients| &gradients.k))?,
        optional(gradients.map(|gradients| &gradients.v))?,
        optional(gradients.and_then(|gradients| gradients.sinks.as_ref()))?,
        optional(saved.max_logit.as_ref())?,
    ]))
}
