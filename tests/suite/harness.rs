//! Runs problems so that a missing write shows: outputs start as NaN, and padding is checked.

use anyhow::{Context, Result, ensure};
use rand::RngExt;
use ringattn::reference::{Results, largest_error, tolerance};
use ringattn::{Attention, DType, Gradients, Plan, Saved, Sharding, Solo, Strategy};
pub use ringattn_support::backend::Backend;
pub use ringattn_support::expected::Expected;
use ringattn_support::expected::{NAMES, tensors};
pub use ringattn_support::problem::{Array, Heads, Operands, Problem, seeded};
use ringattn_support::ranks::{Job, Side, download, steer};

use crate::strides::{Spaced, Spacing};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Contiguous,
    Zigzag,
    Balanced,
    /// Short runs of tokens with random owners, as no sensible collator would make.
    Scattered,
    /// Row `i` on rank `i` modulo the ranks.
    Striped,
}

pub const PLACEMENTS: [Placement; 5] = [
    Placement::Contiguous,
    Placement::Zigzag,
    Placement::Balanced,
    Placement::Scattered,
    Placement::Striped,
];

/// How a problem is run. None of it may change the result, beyond rounding.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub ranks: usize,
    pub placement: Placement,
    pub strategy: Option<Strategy>,
    pub heads_k_stride: Option<usize>,
    pub spacing: Spacing,
    /// How many more runs follow the first. Each must give the same bits.
    pub repeats: usize,
}

pub const SOLO: Setup = Setup {
    ranks: 1,
    placement: Placement::Contiguous,
    strategy: None,
    heads_k_stride: None,
    spacing: Spacing::DENSE,
    repeats: 0,
};

/// Each strategy, with every hybrid that is neither a plain ring nor plain Ulysses.
pub fn strategies(ranks: usize) -> Vec<Strategy> {
    let nodes = divisors(ranks).filter(|&size| size > 1 && size < ranks);
    let hybrids = nodes.map(|ranks_per_node| Strategy::Hybrid { ranks_per_node });
    [Strategy::Ring, Strategy::AllGather, Strategy::Ulysses].into_iter().chain(hybrids).collect()
}

pub fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |&divisor| number.is_multiple_of(divisor))
}

impl Setup {
    /// One for each strategy, with contiguous shards.
    pub fn each_strategy(ranks: usize) -> impl Iterator<Item = Self> {
        strategies(ranks).into_iter().map(move |strategy| Self {
            ranks,
            strategy: Some(strategy),
            ..SOLO
        })
    }

    pub fn sharding(&self, problem: &Problem) -> Result<Sharding> {
        let (documents, ranks) = (&problem.documents, self.ranks);
        let rows = documents.cu_seqlens()[documents.count()] as usize;
        Ok(match self.placement {
            Placement::Contiguous => Sharding::contiguous(documents, ranks),
            Placement::Zigzag => Sharding::zigzag(documents, ranks),
            Placement::Balanced => Sharding::balanced(documents, &[&problem.config], ranks),
            Placement::Striped => Sharding::from_owners(
                documents,
                &Vec::from_iter((0..rows).map(|row| row % ranks)),
                ranks,
            ),
            Placement::Scattered => {
                let mut random = seeded(problem.operands.seed);
                let run = || vec![random.random_range(0..ranks); random.random_range(1..24)];
                let owners = std::iter::repeat_with(run).flatten().take(rows);
                Sharding::from_owners(documents, &Vec::from_iter(owners), ranks)
            }
        }?)
    }

    pub fn job<'a>(&self, problems: &'a [Problem]) -> Result<Job<'a>> {
        let shardings = problems.iter().map(|problem| self.sharding(problem));
        let job = Job::new(problems, shardings.collect::<Result<_>>()?)?;
        Ok(Job { config: steer(&job.config, self.strategy, self.heads_k_stride), ..job })
    }

    /// The results of each sequence of `job`.
    pub fn run_job(&self, backend: Backend, job: &Job<'_>) -> Result<Vec<Results>> {
        let shards = job.on_ranks(backend, |attention, plan, operands| {
            let first = compute_spaced(attention, plan, operands, self.spacing)?;
            check_padding(job, attention.group().rank(), &first)?;
            for repeat in 1..=self.repeats {
                let again = compute_spaced(attention, plan, operands, self.spacing)?;
                same_bits(&first, &again).with_context(|| format!("repeat {repeat}"))?;
            }
            Ok(first)
        })?;
        (0..job.problems.len()).map(|sequence| job.assemble(&shards, sequence)).collect()
    }

    pub fn run(&self, backend: Backend, problem: &Problem) -> Result<Results> {
        let run = || self.run_job(backend, &self.job(std::slice::from_ref(problem))?);
        Ok(run().with_context(|| format!("{self:?}"))?.remove(0))
    }

    /// Runs `problem`, and compares every result.
    pub fn check(
        &self,
        backend: Backend,
        problem: &Problem,
        expected: &Expected,
    ) -> Result<Results> {
        let results = self.run(backend, problem)?;
        expected.check(&results).with_context(|| format!("{self:?}"))?;
        Ok(results)
    }
}

/// Runs `problem` on one rank, and compares it with the reference.
pub fn check(backend: Backend, problem: &Problem) -> Result<Results> {
    SOLO.check(backend, problem, &Expected::new(problem)?)
}

pub fn solo(backend: Backend) -> Result<Attention> {
    Ok(Attention::new(backend.open()?, Solo)?)
}

/// Tightens LSE's tolerance to that of f32, so that one missing key among thousands shows. It does
/// not suit a softcap, which a GPU computes with an approximate tanh.
pub fn with_exact_lse(mut expected: Expected) -> Expected {
    expected.tolerances[1] = tolerance(&expected.exact.lse, &expected.exact.lse, DType::F32);
    expected
}

/// Both passes, with the tensors laid out by `spacing` and all outputs starting as NaN.
pub fn compute_spaced(
    attention: &Attention,
    plan: &Plan,
    operands: &Operands,
    spacing: Spacing,
) -> Result<Results> {
    let device = attention.group().device();
    let Operands { q, k, v, sinks, .. } = operands;
    let [rows, heads, _] = q.shape;
    let is_statistic = |array: &Array| array.shape[2] == 1 && array.dtype == DType::F32;
    let store = |array: &Array| {
        Spaced::new(device, array, if is_statistic(array) { Spacing::DENSE } else { spacing })
    };
    let poison = |shape, dtype| store(&Array::filled(shape, dtype, f32::NAN));
    let poison_like = |array: &Array| poison(array.shape, array.dtype);

    let stored = operands.try_map(store)?;
    let out = poison([rows, heads, v.shape[2]], q.dtype)?;
    let remainder = poison(plan.remainder_shape(q.dtype), q.dtype)?;
    let mut saved = Saved::new(out, poison([heads, rows, 1], DType::F32)?, remainder);
    let mut views = Saved::without_remainder(saved.out.view_mut()?, saved.lse.view_mut()?);
    views.remainder = saved.remainder.as_mut().map(Spaced::view_mut).transpose()?;
    let per_head = || poison([heads, 1, 1], DType::F32);
    saved.max_logit = plan.config().max_logit.then(per_head).transpose()?;
    views.max_logit = saved.max_logit.as_mut().map(Spaced::view_mut).transpose()?;
    attention.forward_into(plan, &stored.inputs(), views)?;
    saved.remainder.iter().try_for_each(|remainder| remainder.read().map(drop))?;

    let Some(upstream) = stored.upstream() else {
        return download(&saved, None, Spaced::read);
    };
    let mut gradients = Gradients {
        q: poison_like(q)?,
        k: poison_like(k)?,
        v: poison_like(v)?,
        sinks: sinks.as_ref().map(poison_like).transpose()?,
    };
    let views = Gradients {
        q: gradients.q.view_mut()?,
        k: gradients.k.view_mut()?,
        v: gradients.v.view_mut()?,
        sinks: gradients.sinks.as_mut().map(Spaced::view_mut).transpose()?,
    };
    attention.backward_into(plan, &stored.inputs(), &saved, upstream, views)?;
    download(&saved, Some(&gradients), Spaced::read)
}

/// Rows that hold no token are exactly 0, and their LSE -inf.
pub fn check_padding(job: &Job<'_>, rank: usize, results: &Results) -> Result<()> {
    let (queries, keys) = (job.origins(rank, Side::Queries)?, job.origins(rank, Side::Keys)?);
    for (name, values, origins) in [
        ("out", &results.out, &queries),
        ("d_q", &results.d_q, &queries),
        ("d_k", &results.d_k, &keys),
        ("d_v", &results.d_v, &keys),
    ] {
        let rows = values.chunks(values.len().checked_div(origins.len()).unwrap_or(0).max(1));
        for (row, (values, origin)) in rows.zip(origins).enumerate() {
            let is_right = origin.is_some() || values.iter().all(|&value| value == 0.0);
            ensure!(is_right, "padding row {row} of rank {rank}'s {name} is not 0");
        }
    }
    for (&lse, origin) in results.lse.iter().zip(queries.iter().cycle()) {
        ensure!(origin.is_some() || lse == f64::NEG_INFINITY, "padding has an LSE of {lse}");
    }
    Ok(())
}

pub fn same_bits(first: &Results, second: &Results) -> Result<()> {
    for ((name, first), second) in NAMES.into_iter().zip(tensors(first)).zip(tensors(second)) {
        let bits = |value: &f64| value.to_bits();
        ensure!(first.iter().map(bits).eq(second.iter().map(bits)), "the bits of {name} differ");
    }
    Ok(())
}

pub fn close(name: &str, actual: &[f64], expected: &[f64], tolerance: f64) -> Result<()> {
    let error = largest_error(actual, expected);
    let start = |values: &[f64]| values[..values.len().min(24)].to_vec();
    ensure!(
        error <= tolerance,
        "{name} is off by {error}: {:?}, not {:?}",
        start(actual),
        start(expected)
    );
    Ok(())
}

/// Every `width`th value: the first of each row.
pub fn firsts(values: &[f64], width: usize) -> Vec<f64> {
    values.iter().copied().step_by(width).collect()
}
