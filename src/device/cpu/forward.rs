//! The forward pass: an online softmax over each panel's tiles.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::matrix::Matrix;
use super::memory::{load, per_head, pointer, scalar, store};
use super::remainder;
use super::scores::Scores;
use super::tiling::{Patch, Task, Tiling};
use super::vector::{self, RowMath};
use super::work::share;
use crate::device::kernels::Forward;
use crate::device::raw::Raw;

/// # Safety
/// That of [`Prepared::forward`](crate::device::kernels::Prepared::forward).
pub(super) unsafe fn run(tiling: &Tiling, launch: &Forward) {
    let math = vector::detect();
    share(
        tiling.tasks(&launch.operands),
        || Worker::new(tiling, launch, &*math),
        // SAFETY: the launch is valid, and each of its tasks runs once.
        |worker, task| unsafe { worker.attend(task) },
    );
}

/// A row's softmax so far: its terms sum to `sum × exp(max)`.
#[derive(Clone, Copy)]
struct Softmax {
    max: f32,
    sum: f32,
    /// The largest of this launch's scores. Unlike `max`, it leaves out the sink and earlier
    /// blocks.
    largest: f32,
}

struct Worker<'a> {
    tiling: &'a Tiling,
    launch: &'a Forward,
    math: &'a dyn RowMath,
    carried: Option<Raw>,
    scores: Scores<'a>,
    /// The panel's out, not yet divided by the softmax's sum.
    out: Matrix,
    softmax: Vec<Softmax>,
}

impl<'a> Worker<'a> {
    fn new(tiling: &'a Tiling, launch: &'a Forward, math: &'a dyn RowMath) -> Self {
        Self {
            tiling,
            launch,
            math,
            carried: tiling.carried(&launch.operands, &launch.out),
            scores: Scores::new(tiling, &launch.operands, math),
            out: Matrix::zeros(tiling.panel_rows(), launch.out.dim),
            softmax: Vec::new(),
        }
    }

    /// # Safety
    /// The launch is valid, `task` is one of its tasks, and no other thread runs it.
    unsafe fn attend(&mut self, task: Task<'_>) {
        let (tiling, route) = (self.tiling, self.tiling.route(task));
        // SAFETY: the caller's promise is that of each step.
        unsafe {
            self.scores.load_panel(task);
            self.resume(task);
            for (tile, patches) in tiling.steps(task, &route) {
                self.scores.load_tile(task, &tile);
                for patch in patches {
                    self.add_patch(task, &patch);
                }
            }
            self.finish(task);
        }
    }

    /// Starts from the earlier blocks' result, or from the sink. Either is one term of the softmax.
    unsafe fn resume(&mut self, task: Task<'_>) {
        let Forward { operands, sinks, lse, .. } = self.launch;
        let sinks = sinks.map(|address| per_head(address, lse.heads));
        self.softmax.clear();
        for (row, (query, head)) in task.rows() {
            let out = self.out.row_mut(row);
            // SAFETY: the row is this task's, and block 0 has written its LSE and carried sums.
            let max = unsafe {
                if let Some(carried) = self.carried.filter(|_| operands.block > 0) {
                    load(&carried, query, head, out);
                    scalar(lse, query, head)
                } else {
                    out.fill(0.0);
                    sinks.map_or(f32::NEG_INFINITY, |sinks| scalar(&sinks, 0, head))
                }
            };
            let sum = f32::from(max != f32::NEG_INFINITY);
            self.softmax.push(Softmax { max, sum, largest: f32::NEG_INFINITY });
        }
    }

    fn add_patch(&mut self, task: Task<'_>, patch: &Patch<'_>) {
        self.scores.multiply(patch);
        for index in patch.rows.clone() {
            let row = self.scores.finish_row(task, patch, index);
            let (softmax, max) = (&mut self.softmax[index], self.math.max(row.scores));
            softmax.largest = softmax.largest.max(max);
            if max > softmax.max {
                if softmax.sum != 0.0 {
                    let shrink = (softmax.max - max).exp();
                    softmax.sum *= shrink;
                    self.math.scale(self.out.row_mut(index), shrink);
                }
                softmax.max = max;
            }
            // A row that has seen nothing would subtract -inf from itself.
            softmax.sum += self.math.exponentiate(row.scores, softmax.max.max(f32::MIN));
            if let Some(factors) = row.dropout_factors {
                self.math.multiply(row.scores, factors);
            }
        }
        let (probabilities, v) = (self.scores.values(patch), self.scores.v.rows(&patch.columns));
        self.out.rows_mut(&patch.rows).add_product(1.0, probabilities, v);
    }

    unsafe fn finish(&mut self, task: Task<'_>) {
        for (row, (query, head)) in task.rows() {
            let (out, Softmax { max, sum, largest }) = (self.out.row_mut(row), self.softmax[row]);
            if sum == 0.0 {
                out.fill(0.0)
            } else {
                self.math.scale(out, sum.recip())
            }
            // SAFETY: the row is this task's.
            unsafe {
                store(&self.launch.lse, query, head, &[max + sum.ln()]);
                store(&self.launch.out, query, head, out);
                if let Some(remainder) = &self.launch.remainder {
                    remainder::store(remainder, query, head, out);
                }
                if let Some(carried) = &self.carried {
                    store(carried, query, head, out);
                }
                if let Some(max_logits) = self.launch.max_logits {
                    raise(AtomicU32::from_ptr(pointer::<u32>(max_logits).add(head)), largest);
                }
            }
        }
    }
}

/// An atomic maximum of f32 bits. Adding 0 turns -0 into +0, so that the order of threads cannot
/// decide the sign.
fn raise(bits: &AtomicU32, to: f32) {
    let raised = |bits| (to > f32::from_bits(bits)).then_some((to + 0.0).to_bits());
    // An error only means that the value was already high enough.
    let _ = bits.try_update(Relaxed, Relaxed, raised);
}
