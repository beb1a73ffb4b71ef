//! One rank's part of a training step.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, Var};
use candle_nn::{AdamW, Optimizer};
use ringattn::candle::{Inputs, Tape, sum_gradients};
use ringattn::train::{LossScale, Mesh, Partition, Reduction, Targets};
use ringattn::{Attention, Batch, Group, Plan, Sharding};
use ringattn_support::unfused;

use crate::checkpoint::Checkpoint;
use crate::data::{Passage, Row};
use crate::model::Llama;
use crate::{Options, Task, losses};

const MAX_GRADIENT_NORM: f64 = 1.0;

pub struct Rank {
    pub mesh: Mesh,
    pub device: Device,
    /// Over the ranks that share this rank's sequences.
    pub attention: Attention,
    pub world: Group,
}

/// What a step found, which is the same on every rank.
pub struct Step {
    pub number: usize,
    pub loss: f64,
    pub gradient_norm: f64,
    /// By parameter, before clipping.
    #[cfg_attr(not(test), expect(dead_code, reason = "tests compare them"))]
    pub gradients: BTreeMap<String, Tensor>,
}

/// This rank's share of a micro-batch.
struct Shard {
    rows: Vec<Row>,
    plan: Plan,
    tokens: Vec<u32>,
    positions: Vec<u32>,
    /// For each row of the batch.
    targets: Vec<Targets>,
}

pub struct Trainer<'a> {
    options: &'a Options,
    rank: Rank,
    pub policy: Arc<Llama>,
    /// The model before training, which DPO and GRPO compare with.
    reference: Arc<Llama>,
    parameters: Vec<Var>,
    optimizer: AdamW,
}

impl<'a> Trainer<'a> {
    pub fn new(options: &'a Options, checkpoint: &Checkpoint, rank: Rank) -> Result<Self> {
        let frozen = checkpoint.weights.values().map(|weight| weight.to_device(&rank.device));
        let frozen = frozen.collect::<Result<Vec<_>, _>>()?;
        let parameters = frozen.iter().map(Var::from_tensor).collect::<Result<Vec<_>, _>>()?;
        let dtype = options.dtype()?;
        let model = |weights: Vec<Tensor>| {
            Arc::new(Llama {
                architecture: checkpoint.architecture.clone(),
                weights: checkpoint.weights.keys().cloned().zip(weights).collect(),
                dtype,
                device: rank.device.clone(),
                recompute: options.recompute,
            })
        };
        let policy = model(parameters.iter().map(|var| var.as_tensor().clone()).collect());
        let optimizer = AdamW::new_lr(parameters.clone(), options.learning_rate())?;
        Ok(Self { options, policy, reference: model(frozen), parameters, optimizer, rank })
    }

    /// Every rank passes the same paragraphs, and its group takes a share of them.
    pub fn step(&mut self, number: usize, paragraphs: &[&[u32]]) -> Result<Step> {
        let (task, Rank { mesh, attention, world, .. }) = (self.options.task, &self.rank);
        let shards = self.micro_batches(paragraphs)?;
        let documents =
            shards.iter().flat_map(|shard| &shard.rows).map(|row| row.documents.count());
        let labels = shards.iter().flat_map(|shard| &shard.targets).map(Targets::len);
        let scale = match task.answers(documents.sum()) {
            Some(answers) => LossScale::per_sample(world, mesh, answers, Reduction::Sum)?,
            None => LossScale::per_token(world, labels.sum(), Reduction::Sum)?,
        };

        let (mut loss_sum, mut summed) = (0.0, GradStore::default());
        for shard in &shards {
            let tape = Tape::new(attention);
            let loss = self.loss_sum(&tape, shard)?;
            self.accumulate(&mut summed, tape.backward(&(&loss * scale.weight())?)?)?;
            loss_sum += f64::from(loss.to_scalar::<f32>()?);
        }
        let loss = scale.mean(loss_sum)?;
        let gradient_norm = sum_gradients(world, &self.parameters, &mut summed)?;
        ensure!(gradient_norm.is_finite(), "step {number} diverged: its loss is {loss}");

        let (mut gradients, clip) = (BTreeMap::new(), (MAX_GRADIENT_NORM / gradient_norm).min(1.0));
        for (name, weight) in &self.policy.weights {
            let gradient =
                summed.remove(weight).with_context(|| format!("{name} has no gradient"))?;
            summed.insert(weight, (&gradient * clip)?);
            gradients.insert(name.clone(), gradient);
        }
        self.optimizer.step(&summed)?;
        Ok(Step { number, loss, gradient_norm, gradients })
    }

    fn micro_batches(&self, paragraphs: &[&[u32]]) -> Result<Vec<Shard>> {
        let (task, mesh) = (self.options.task, self.rank.mesh);
        let (samples, passages): (Vec<usize>, Vec<Passage>) = (0..paragraphs.len())
            .flat_map(|sample| std::iter::repeat(sample).zip(task.passages(paragraphs[sample])))
            .unzip();
        let partition = Partition::keeping_together(
            &Row::pack(&passages)?.documents,
            &samples,
            &[&self.policy.architecture.attention()],
            self.options.token_budget,
            mesh.groups(),
        )?;
        let ours = partition.micro_batches(mesh.group())?.iter().map(|batch| batch.indices());
        ours.filter(|indices| !indices.is_empty())
            .map(|indices| Vec::from_iter(indices.iter().map(|&index| &passages[index])))
            .map(|passages| self.shard(task.rows(&passages)?))
            .collect()
    }

    fn shard(&self, rows: Vec<Row>) -> Result<Shard> {
        let (config, mesh) = (self.policy.architecture.attention(), self.rank.mesh);
        let shardings =
            rows.iter().map(|row| Sharding::balanced(&row.documents, &[&config], mesh.degree()));
        let shardings = shardings.collect::<Result<Vec<_>, _>>()?;
        let batch = Batch::packed(&shardings)?;

        let (mut tokens, mut positions, mut targets) = (Vec::new(), Vec::new(), Vec::new());
        for (row, sharding) in rows.iter().zip(&shardings) {
            let (rank, end) = (mesh.rank_in_group(), tokens.len() + batch.rows_per_rank());
            tokens.extend(sharding.shard(rank, &row.tokens, 0)?);
            tokens.resize(end, 0);
            positions.extend(sharding.position_ids(rank)?);
            positions.resize(end, 0);
            targets.push(Targets::next_token(&row.documents, &row.labels)?.shard(sharding, rank)?);
        }
        let plan = self.rank.attention.plan(&batch, &config)?;
        Ok(Shard { rows, plan, tokens, positions, targets })
    }

    /// The log-probabilities of this rank's targets, for each row of the batch.
    fn log_probabilities(
        &self,
        model: &Arc<Llama>,
        tape: &Tape,
        shard: &Shard,
    ) -> Result<Vec<Tensor>> {
        let batch = shard.rows.len();
        let rows = shard.tokens.len() / batch;
        let mask = self.options.unfused.then(|| {
            let mask = |row: &Row| unfused::causal_mask(&row.documents, rows, &model.device);
            Tensor::stack(&shard.rows.iter().map(mask).collect::<Result<Vec<_>, _>>()?, 0)
        });
        let (mask, plan) = (mask.transpose()?, shard.plan.clone());
        let attend = Arc::new(move |tape: &Tape, [q, k, v]: [&Tensor; 3]| {
            let batched = |x: &Tensor| x.reshape((batch, rows, x.dim(1)?, x.dim(2)?));
            let (q, k, v) = (batched(q)?, batched(k)?, batched(v)?);
            let out = match &mask {
                Some(mask) => unfused::attend(&q, &k, &v, mask)?,
                None => tape.attend(&plan, Inputs::new(&q, &k, &v))?.out,
            };
            out.flatten_to(1)
        });
        let hidden = model.forward(tape, &shard.tokens, &shard.positions, attend)?;
        let by_row = hidden.chunk(batch, 0)?.into_iter().zip(&shard.targets);
        by_row.map(|(hidden, targets)| Ok(model.log_probabilities(&hidden, targets)?)).collect()
    }

    /// The sum of the loss's terms: of this rank's tokens for SFT, else of its group's answers.
    fn loss_sum(&self, tape: &Tape, shard: &Shard) -> Result<Tensor> {
        let policy = self.log_probabilities(&self.policy, tape, shard)?;
        let log_ratios = || -> Result<Vec<Tensor>> {
            let reference = self.log_probabilities(&self.reference, tape, shard)?;
            policy.iter().zip(reference).map(|(ours, theirs)| Ok((ours - theirs)?)).collect()
        };
        Ok(match self.options.task {
            Task::Sft => losses::sft(&policy[0])?,
            Task::Dpo => losses::dpo(tape, &shard.targets, &log_ratios()?)?,
            Task::Grpo => losses::grpo(tape, &shard.rows[0], &shard.targets[0], &log_ratios()?[0])?,
        })
    }

    /// Adds the parameters' gradients to `total`. candle returns those of constants too.
    fn accumulate(&self, total: &mut GradStore, gradients: GradStore) -> Result<()> {
        let mut kept = GradStore::default();
        for parameter in &self.parameters {
            if let Some(gradient) = gradients.get(parameter) {
                kept.insert(parameter, gradient.clone());
            }
        }
        Ok(total.extend(kept)?)
    }
}
