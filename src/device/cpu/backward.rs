//! The backward pass, in five products.
//!
//! A panel's dQ is its thread's alone. Its shares of dK and dV join sums in the scratch, tile by
//! tile, in the order in which panels are taken.

use std::ops::Range;

use super::matrix::Matrix;
use super::memory::{add, load, per_head, scalar, store};
use super::rowwise;
use super::scores::Scores;
use super::tiling::{Patch, Task, Tiling};
use super::vector::{self, RowMath};
use super::work::{Sequencer, share};
use crate::DType;
use crate::device::kernels::{Backward, Problem, RowCopy};
use crate::device::raw::Raw;

/// The scratch holds the carried dQ, and then the sums of dK and of dV.
pub(super) fn scratch_bytes(tiling: &Tiling) -> usize {
    let Problem { kv_heads, qk_dim, v_dim, ref blocks, .. } = tiling.problem;
    let keys = blocks.iter().map(|block| block.keys).fold(0, usize::max);
    tiling.carried_bytes(qk_dim) + keys * kv_heads * (qk_dim + v_dim) * size_of::<f32>()
}

/// # Safety
/// That of [`Prepared::backward`](crate::device::kernels::Prepared::backward).
pub(super) unsafe fn run(tiling: &Tiling, launch: &Backward) {
    let Backward { operands, d_k, d_v, .. } = launch;
    let mut free = operands.scratch + tiling.carried_bytes(operands.q.dim) as u64;
    let sums = [*d_k, *d_v].map(|result| {
        if result.dtype == DType::F32 {
            return result;
        }
        let sums = Raw::dense(free, DType::F32, result.shape());
        free += sums.bytes() as u64;
        sums
    });
    // SAFETY: each is an output of the launch, or lies in its scratch.
    sums.iter().for_each(|&sums| unsafe { rowwise::fill(sums.into(), sums.rows, 0.0) });

    let tiles = tiling.tile_count(operands.block);
    let sequencers = Vec::from_iter((0..tiles * d_k.heads).map(|_| Sequencer::default()));
    let mut issued = vec![0; sequencers.len()];
    let tasks = tiling.tasks(operands).map(|task| {
        let numbers = task.tiles().map(|tile| {
            let index = task.kv_head * tiles + tile;
            issued[index] += 1;
            (&sequencers[index], issued[index] - 1)
        });
        (task, Vec::from_iter(numbers))
    });
    let math = vector::detect();
    share(
        tasks,
        || Worker::new(tiling, launch, &*math, sums),
        // SAFETY: the launch is valid, each task runs once, and a tile's sums have one sequencer.
        |worker, (task, numbers)| unsafe { worker.differentiate(task, &numbers) },
    );

    for (sums, result) in sums.into_iter().zip([*d_k, *d_v]).filter(|(sums, result)| sums != result)
    {
        let copy = RowCopy::new(sums.into(), result.into(), result.rows);
        // SAFETY: the tensors are valid, distinct and of one shape.
        unsafe { rowwise::copy(&copy) };
    }
}

#[derive(Clone, Copy, Default)]
struct Statistics {
    lse: f32,
    delta: f32,
    d_lse: f32,
    /// The sink's probability.
    sink: f32,
}

struct Worker<'a> {
    tiling: &'a Tiling,
    launch: &'a Backward,
    math: &'a dyn RowMath,
    carried: Option<Raw>,
    /// The sums of dK and dV, which all threads share.
    sums: [Raw; 2],
    scores: Scores<'a>,
    v_transposed: Matrix,
    d_out: Matrix,
    d_scores: Matrix,
    d_q: Matrix,
    d_k: Matrix,
    d_v: Matrix,
    /// The statistics of each of the panel's rows.
    statistics: Vec<Statistics>,
    /// Room for one head of any tensor.
    spare: Vec<f32>,
}

impl<'a> Worker<'a> {
    fn new(
        tiling: &'a Tiling,
        launch: &'a Backward,
        math: &'a dyn RowMath,
        sums: [Raw; 2],
    ) -> Self {
        let Problem { qk_dim, v_dim, .. } = tiling.problem;
        let (rows, keys) = (tiling.panel_rows(), tiling.tile_keys(launch.operands.block));
        Self {
            tiling,
            launch,
            math,
            carried: tiling.carried(&launch.operands, &launch.d_q),
            sums,
            scores: Scores::new(tiling, &launch.operands, math),
            v_transposed: Matrix::zeros(v_dim, keys),
            d_out: Matrix::zeros(rows, v_dim),
            d_scores: Matrix::zeros(tiling.patch_rows(), keys),
            d_q: Matrix::zeros(rows, qk_dim),
            d_k: Matrix::zeros(keys, qk_dim),
            d_v: Matrix::zeros(keys, v_dim),
            statistics: Vec::new(),
            spare: vec![0.0; qk_dim.max(v_dim)],
        }
    }

    /// # Safety
    /// The launch is valid, `task` is one of its tasks, and no other thread runs it. `numbers` has
    /// the task's place for each tile, in the sequencer that all who add to that tile's sums use.
    unsafe fn differentiate(&mut self, task: Task<'_>, numbers: &[(&Sequencer, usize)]) {
        let (tiling, route) = (self.tiling, self.tiling.route(task));
        // SAFETY: the caller's promise is that of each step.
        unsafe {
            self.scores.load_panel(task);
            self.resume(task);
            for ((tile, patches), &(sequencer, number)) in tiling.steps(task, &route).zip(numbers) {
                self.scores.load_tile(task, &tile);
                self.v_transposed.transpose_from(&self.scores.v, tile.len());
                self.d_k.clear(tile.len());
                self.d_v.clear(tile.len());
                for patch in patches {
                    self.add_patch(task, &patch);
                }
                sequencer.run_in_order(number, || self.add_to_sums(task, &tile));
            }
            for (row, (query, head)) in task.rows() {
                for target in [Some(&self.launch.d_q), self.carried.as_ref()].into_iter().flatten()
                {
                    store(target, query, head, self.d_q.row(row));
                }
                if self.launch.delta_from.is_some() {
                    store(&self.launch.delta, query, head, &[self.statistics[row].delta]);
                }
            }
        }
    }

    /// Loads the panel's dO and statistics, and the earlier blocks' dQ.
    unsafe fn resume(&mut self, task: Task<'_>) {
        let Backward { operands, sinks, d_out, lse, delta, delta_from, .. } = self.launch;
        self.statistics.clear();
        for (row, (query, head)) in task.rows() {
            // SAFETY: the row is this task's, and block 0 has written its carried sums.
            let statistics = unsafe {
                match self.carried.filter(|_| operands.block > 0) {
                    Some(carried) => load(&carried, query, head, self.d_q.row_mut(row)),
                    None => self.d_q.row_mut(row).fill(0.0),
                }
                load(d_out, query, head, self.d_out.row_mut(row));
                let (d_out, spare) = (self.d_out.row(row), &mut self.spare[..d_out.dim]);
                let d_lse = delta_from.and_then(|from| from.d_lse);
                let (sinks, lse) =
                    (sinks.map(|at| per_head(at, lse.heads)), scalar(lse, query, head));
                Statistics {
                    lse,
                    sink: sinks.map_or(0.0, |sinks| (scalar(&sinks, 0, head) - lse).exp()),
                    delta: match delta_from {
                        Some(from) => rowwise::delta(self.math, from, (query, head), d_out, spare),
                        None => scalar(delta, query, head),
                    },
                    d_lse: d_lse.map_or(0.0, |d_lse| scalar(&d_lse, query, head)),
                }
            };
            // A row that saw nothing would subtract -inf from itself.
            let is_empty = statistics.lse == f32::NEG_INFINITY;
            self.statistics.push(if is_empty { Statistics::default() } else { statistics });
        }
    }

    fn add_patch(&mut self, task: Task<'_>, patch: &Patch<'_>) {
        let Patch { rows, columns, lines, .. } = patch;
        let (own_rows, d_out) = (0..rows.len(), self.d_out.rows(rows));
        self.scores.multiply(patch);
        let v = self.v_transposed.columns(lines);
        self.d_scores.submatrix_mut(&own_rows, lines).set_product(1.0, d_out, v);

        let is_own_result = self.launch.delta_from.is_some_and(|from| from.remainder.is_some());
        for index in rows.clone() {
            let row = self.scores.finish_row(task, patch, index);
            let gradients = &mut self.d_scores.row_mut(index - rows.start)[lines.clone()];
            let Statistics { lse, delta, d_lse, sink } = &mut self.statistics[index];
            if let Some(factors) = row.dropout_factors {
                self.math.multiply(gradients, factors);
            }
            // The probabilities would sum to 1, but for the rounding of LSE.
            let total = self.math.exponentiate(row.scores, *lse) + *sink;
            // If this patch has all the row's keys, delta comes from these very terms. Then dS
            // cancels exactly where one key has all the weight.
            if is_own_result && self.tiling.sees_only(patch, task.locate(index).0) {
                let seen = columns.start - lines.start..columns.end - lines.start;
                *delta = self.math.dot(&row.scores[seen.clone()], &gradients[seen])
                    / total.max(f32::MIN_POSITIVE)
                    - *d_lse;
            }
            self.math.differentiate(row.scores, gradients, *delta);
            if let Some(factors) = row.dropout_factors {
                self.math.multiply(row.scores, factors);
            }
            if let Some(derivatives) = row.cap_derivatives {
                self.math.multiply(gradients, derivatives);
            }
        }

        let (Scores { q, k, .. }, scale) = (&self.scores, self.tiling.problem.scale);
        let (probabilities, d_scores) =
            (self.scores.values(patch), self.d_scores.submatrix(&own_rows, columns));
        self.d_v.rows_mut(columns).add_product(1.0, probabilities.transposed(), d_out);
        self.d_k.rows_mut(columns).add_product(scale, d_scores.transposed(), q.rows(rows));
        self.d_q.rows_mut(rows).add_product(scale, d_scores, k.rows(columns));
    }

    unsafe fn add_to_sums(&mut self, task: Task<'_>, tile: &Range<usize>) {
        for (sums, share) in self.sums.iter().zip([&self.d_k, &self.d_v]) {
            for (row, key) in tile.clone().enumerate() {
                let spare = &mut self.spare[..sums.dim];
                // SAFETY: the sequencer lets only this task at the tile's sums now.
                unsafe { add(sums, key, task.kv_head, share.row(row), spare) };
            }
        }
    }
}
