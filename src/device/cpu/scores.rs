//! What both passes do alike: load q, k and v, and make masked scores with their options.

use std::ops::Range;

use super::matrix::{Matrix, Submatrix};
use super::memory::{load, per_head, scalar};
use super::tiling::{Patch, Task, Tiling, meeting};
use super::vector::RowMath;
use crate::device::kernels::{Operands, Problem};
use crate::intervals::overlap;

/// One thread's copy of a panel and a tile, and the scores of a patch.
pub(super) struct Scores<'a> {
    problem: &'a Problem,
    operands: &'a Operands,
    math: &'a dyn RowMath,
    pub q: Matrix,
    pub k: Matrix,
    pub v: Matrix,
    k_transposed: Matrix,
    /// ALiBi's slope for each head of the group. Empty without ALiBi.
    slopes: Vec<f32>,
    tile: Range<usize>,
    /// Dropout's code for each key of the tile. Empty without dropout.
    key_codes: Vec<u32>,
    values: Matrix,
    cap_derivatives: Vec<f32>,
    dropout_factors: Vec<f32>,
}

/// One row of a patch, over the patch's whole cache lines.
pub(super) struct Row<'a> {
    /// -inf for the keys that the query does not see.
    pub scores: &'a mut [f32],
    pub cap_derivatives: Option<&'a [f32]>,
    pub dropout_factors: Option<&'a [f32]>,
}

impl<'a> Scores<'a> {
    pub fn new(tiling: &'a Tiling, operands: &'a Operands, math: &'a dyn RowMath) -> Self {
        let (problem, keys) = (&tiling.problem, tiling.tile_keys(operands.block));
        Self {
            problem,
            operands,
            math,
            q: Matrix::zeros(tiling.panel_rows(), problem.qk_dim),
            k: Matrix::zeros(keys, problem.qk_dim),
            v: Matrix::zeros(keys, problem.v_dim),
            k_transposed: Matrix::zeros(problem.qk_dim, keys),
            slopes: Vec::new(),
            tile: 0..0,
            key_codes: Vec::new(),
            values: Matrix::zeros(tiling.patch_rows(), keys),
            cap_derivatives: vec![0.0; keys],
            dropout_factors: vec![0.0; keys],
        }
    }

    /// # Safety
    /// The operands are valid, and `task` is one of their launch's.
    pub unsafe fn load_panel(&mut self, task: Task<'_>) {
        let Operands { q, alibi_slopes, .. } = self.operands;
        for (row, (query, head)) in task.rows() {
            // SAFETY: a task's queries and heads are within q.
            unsafe { load(q, query, head, self.q.row_mut(row)) };
        }
        if let Some(slopes) = alibi_slopes.map(|address| per_head(address, q.heads)) {
            // SAFETY: there is a slope for each head of q.
            let slope = |row| unsafe { scalar(&slopes, 0, task.locate(row).1) };
            self.slopes = (0..task.group).map(slope).collect();
        }
    }

    /// # Safety
    /// As for [`load_panel`](Self::load_panel), and `tile` is one of the task's.
    pub unsafe fn load_tile(&mut self, task: Task<'_>, tile: &Range<usize>) {
        let Operands { k, v, block, dropout, .. } = self.operands;
        for (row, key) in tile.clone().enumerate() {
            // SAFETY: a task's keys and KV head are within k and v.
            unsafe {
                load(k, key, task.kv_head, self.k.row_mut(row));
                load(v, key, task.kv_head, self.v.row_mut(row));
            }
        }
        self.k_transposed.transpose_from(&self.k, tile.len());
        self.tile = tile.clone();
        if let Some(dropout) = dropout {
            let tokens = &self.problem.blocks[*block].tokens[tile.clone()];
            self.key_codes = tokens.iter().map(|key| dropout.key_code(key.index)).collect();
        }
    }

    /// Multiplies q and k. Each row then needs [`finish_row`](Self::finish_row).
    pub fn multiply(&mut self, patch: &Patch<'_>) {
        let (q, k) = (self.q.rows(&patch.rows), self.k_transposed.columns(&patch.lines));
        let scores = self.values.submatrix_mut(&(0..patch.rows.len()), &patch.lines);
        scores.set_product(self.problem.scale, q, k);
    }

    /// Applies the options and the mask to `row` of the panel.
    pub fn finish_row(&mut self, task: Task<'_>, patch: &Patch<'_>, row: usize) -> Row<'_> {
        let (query, head) = task.locate(row);
        let (columns, lines) = (&patch.columns, &patch.lines);
        let scores = self.values.row_mut(row - patch.rows.start);

        let cap_derivatives = self.problem.softcap.map(|cap| {
            let derivatives = &mut self.cap_derivatives[lines.clone()];
            self.math.softcap(&mut scores[lines.clone()], derivatives, cap);
            &*derivatives
        });
        if let Some(&slope) = self.slopes.get(row % task.group) {
            let keys = &self.problem.blocks[self.operands.block].tokens[self.tile.clone()];
            let (query, keys) = (self.problem.tokens[query], &keys[columns.clone()]);
            self.math.alibi(&mut scores[columns.clone()], slope, query, keys);
        }
        let dropout_factors = self.operands.dropout.map(|dropout| {
            let head = (self.operands.first_head + head) as u32;
            let code = dropout.query_code(head, self.problem.tokens[query].index);
            let factors = &mut self.dropout_factors[columns.clone()];
            self.math.dropout(factors, dropout, code, &self.key_codes[columns.clone()]);
            &self.dropout_factors[lines.clone()]
        });

        let mut hidden_from = lines.start;
        for sight in meeting(patch.sights_of(query), &self.tile) {
            let seen = overlap(&sight.keys, &self.tile);
            scores[hidden_from..seen.start - self.tile.start].fill(f32::NEG_INFINITY);
            hidden_from = seen.end - self.tile.start;
        }
        scores[hidden_from..lines.end].fill(f32::NEG_INFINITY);
        Row { scores: &mut scores[lines.clone()], cap_derivatives, dropout_factors }
    }

    /// What the patch's rows hold now.
    pub fn values(&self, patch: &Patch<'_>) -> Submatrix<'_> {
        self.values.submatrix(&(0..patch.rows.len()), &patch.columns)
    }
}
