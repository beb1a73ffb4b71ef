//! Attention in float64, written from its definition, to check the fast paths against.
//!
//! It shares nothing with the planner or the devices but the dropout hash.
//!
//! ```
//! use ringattn::{Config, Documents, reference::Reference};
//!
//! let (documents, config) = (Documents::from_lengths(&[2, 1])?, Config::new(1, 1, 1).causal());
//! let (zeros, v) = ([0.0; 3], [1.0, 3.0, 7.0]);
//! let results = Reference::new(&documents, &config, &zeros, &zeros, &v).all()?;
//! assert_eq!(results.out, [1.0, 2.0, 7.0]);
//! # Ok::<(), ringattn::Error>(())
//! ```

mod compare;
mod definition;
mod matrix;
#[cfg(test)]
mod tests;
mod text;

pub use compare::{largest_error, tolerance};
use definition::{Panel, PanelResults, Saved};
use rayon::prelude::*;

use crate::{Config, DType, Documents, Error, Result};

/// Rows, of queries times heads, whose scores exist at once on one thread.
const PANEL_ROWS: usize = 128;
/// Panels whose results wait to be summed.
const PANELS_AT_ONCE: usize = 32;

/// One attention call on the host. Tensors are dense `[rows, heads, dim]` slices of any float type.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Reference<'a, T> {
    documents: &'a Documents,
    config: &'a Config,
    q: &'a [T],
    k: &'a [T],
    v: &'a [T],
    sinks: Option<&'a [f32]>,
    seed: Option<u64>,
    d_out: Option<&'a [T]>,
    d_lse: Option<&'a [f32]>,
    /// The number of real queries and keys in the batch's earlier sequences.
    earlier_tokens: [usize; 2],
    precision: Option<DType>,
}

/// Dense results, shaped as the crate's own. What was not asked for is empty.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Results {
    /// `[queries, heads, v_dim]`.
    pub out: Vec<f64>,
    /// `[heads, queries]`.
    pub lse: Vec<f64>,
    /// `[queries, heads, head_dim]`.
    pub d_q: Vec<f64>,
    /// `[keys, kv_heads, head_dim]`.
    pub d_k: Vec<f64>,
    /// `[keys, kv_heads, v_dim]`.
    pub d_v: Vec<f64>,
    /// `[heads]`.
    pub d_sinks: Vec<f64>,
    /// `[heads]`, over the rows that were computed.
    pub max_logit: Vec<f64>,
}

impl<'a, T: Copy + Into<f64> + Sync> Reference<'a, T> {
    /// The forward pass alone, until [`d_out`](Self::d_out) is given.
    pub fn new(
        documents: &'a Documents,
        config: &'a Config,
        q: &'a [T],
        k: &'a [T],
        v: &'a [T],
    ) -> Self {
        Self {
            documents,
            config,
            q,
            k,
            v,
            sinks: None,
            seed: None,
            d_out: None,
            d_lse: None,
            earlier_tokens: [0; 2],
            precision: None,
        }
    }

    /// One more logit for each head.
    pub fn sinks(self, sinks: &'a [f32]) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// Chooses the dropout mask.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The gradient of out. Adds the backward pass.
    pub fn d_out(self, d_out: &'a [T]) -> Self {
        Self { d_out: Some(d_out), ..self }
    }

    /// The gradient of LSE, `[heads, rows]`.
    pub fn d_lse(self, d_lse: &'a [f32]) -> Self {
        Self { d_lse: Some(d_lse), ..self }
    }

    /// Places this sequence of a batch after one more sequence, `row`. That changes only the
    /// dropout mask.
    pub fn after(self, row: &Documents) -> Self {
        let [queries, keys] = self.earlier_tokens;
        Self { earlier_tokens: [queries + row.tokens(), keys + row.key_tokens()], ..self }
    }

    /// Rounds each intermediate matrix to `dtype`, as unfused attention in that type does. The error
    /// of that is the yardstick of [`tolerance`].
    pub fn rounded_to(self, dtype: DType) -> Self {
        Self { precision: Some(dtype), ..self }
    }

    /// All results for all rows. On padding, LSE is -inf and the rest 0.
    pub fn all(&self) -> Result<Results> {
        let queries = Vec::from_iter(0..self.documents.rows());
        let keys = Vec::from_iter(0..self.documents.key_rows());
        self.evaluate(&queries, &keys, None)
    }

    /// Out, LSE and dQ of a few ascending rows, at the cost of those rows alone.
    pub fn queries(&self, rows: &[usize]) -> Result<Results> {
        let results = self.evaluate(rows, &[], None)?;
        Ok(Results { d_sinks: Vec::new(), ..results })
    }

    /// dK and dV of a few ascending rows, at the cost of those rows alone.
    ///
    /// They depend on the whole forward pass, so this takes its `out` and `lse` on trust. Check
    /// those with [`queries`](Self::queries).
    pub fn keys(&self, rows: &[usize], out: &[T], lse: &[f32]) -> Result<Results> {
        let queries = Vec::from_iter(0..self.documents.rows());
        self.evaluate(&queries, rows, Some(Saved { out, lse }))
    }

    /// Results for `keys` are the sums over `queries`. With `saved`, other keys are left out.
    fn evaluate(
        &self,
        queries: &[usize],
        keys: &[usize],
        saved: Option<Saved<'_, T>>,
    ) -> Result<Results> {
        self.check(saved)?;
        check_rows(queries, self.documents.rows())?;
        check_rows(keys, self.documents.key_rows())?;
        let &Config { heads, kv_heads, qk_dim, v_dim, .. } = self.config;
        let query_heads = if saved.is_some() { 0 } else { queries.len() * heads };
        let gradient = |length| vec![0.0; if self.d_out.is_some() { length } else { 0 }];
        let mut results = Results {
            out: vec![0.0; query_heads * v_dim],
            lse: vec![f64::NEG_INFINITY; query_heads],
            d_q: gradient(query_heads * qk_dim),
            d_k: gradient(keys.len() * kv_heads * qk_dim),
            d_v: gradient(keys.len() * kv_heads * v_dim),
            d_sinks: gradient(if self.sinks.is_some() && saved.is_none() { heads } else { 0 }),
            max_logit: vec![
                f64::NEG_INFINITY;
                if self.config.max_logit && saved.is_none() { heads } else { 0 }
            ],
        };

        let mut panels = (0..self.documents.count())
            .flat_map(|document| self.panels(document, queries, saved.map(|_| keys)))
            .peekable();
        while panels.peek().is_some() {
            let panels = Vec::from_iter(panels.by_ref().take(PANELS_AT_ONCE));
            let shares: Vec<_> = panels.par_iter().map(|panel| self.attend(panel, saved)).collect();
            for (panel, share) in panels.iter().zip(&shares) {
                self.add_to_keys(&mut results, keys, panel, share);
                if saved.is_none() {
                    self.write_queries(&mut results, queries, panel, share);
                }
            }
        }
        for tensor in [&mut results.out, &mut results.d_q, &mut results.d_k, &mut results.d_v] {
            tensor.iter_mut().for_each(|value| *value = self.round(*value));
        }
        Ok(results)
    }

    fn write_queries(
        &self,
        to: &mut Results,
        queries: &[usize],
        panel: &Panel,
        from: &PanelResults,
    ) {
        let &Config { heads, qk_dim, v_dim, .. } = self.config;
        for (row, &(query, head)) in panel.rows.iter().enumerate() {
            let place = queries.partition_point(|&row| row < query.row);
            to.lse[head * queries.len() + place] = from.lse[row];
            to.out[(place * heads + head) * v_dim..][..v_dim].copy_from_slice(from.out.row(row));
            if let Some(largest) = to.max_logit.get_mut(head) {
                *largest = largest.max(from.largest[row]);
            }
            let Some(gradients) = &from.gradients else { continue };
            let d_q = &mut to.d_q[(place * heads + head) * qk_dim..][..qk_dim];
            d_q.copy_from_slice(gradients.q.row(row));
            if let Some(d_sink) = to.d_sinks.get_mut(head) {
                *d_sink += gradients.sinks[row];
            }
        }
    }

    fn add_to_keys(&self, to: &mut Results, keys: &[usize], panel: &Panel, from: &PanelResults) {
        let Some(gradients) = &from.gradients else { return };
        for (column, key) in panel.keys.iter().enumerate() {
            let Ok(place) = keys.binary_search(&key.row) else { continue };
            for (sums, shares) in [(&mut to.d_k, &gradients.k), (&mut to.d_v, &gradients.v)] {
                let share = shares.row(column);
                let first = (place * self.config.kv_heads + panel.kv_head) * share.len();
                sums[first..].iter_mut().zip(share).for_each(|(sum, share)| *sum += share);
            }
        }
    }

    fn check(&self, saved: Option<Saved<'_, T>>) -> Result<()> {
        self.config.check()?;
        if self.config.dropout > 0.0 && self.seed.is_none() {
            return Err(Error::invalid("the seed", "missing", "given with dropout"));
        }
        if self.d_out.is_none() && (self.d_lse.is_some() || saved.is_some()) {
            return Err(Error::invalid("d_out", "missing", "given for a backward pass"));
        }
        let &Config { heads, kv_heads, qk_dim, v_dim, .. } = self.config;
        let query_heads = self.documents.rows() * heads;
        let key_heads = self.documents.key_rows() * kv_heads;
        let lengths = [
            ("q", Some(self.q.len()), query_heads * qk_dim),
            ("k", Some(self.k.len()), key_heads * qk_dim),
            ("v", Some(self.v.len()), key_heads * v_dim),
            ("sinks", self.sinks.map(<[_]>::len), heads),
            ("d_out", self.d_out.map(<[_]>::len), query_heads * v_dim),
            ("d_lse", self.d_lse.map(<[_]>::len), query_heads),
            ("out", saved.map(|saved| saved.out.len()), query_heads * v_dim),
            ("lse", saved.map(|saved| saved.lse.len()), query_heads),
        ];
        for (name, length, expected) in lengths {
            if let Some(length) = length.filter(|&length| length != expected) {
                return Err(Error::tensor(name, format!("{length} elements"), expected));
            }
        }
        Ok(())
    }
}

fn check_rows(rows: &[usize], count: usize) -> Result<()> {
    let mut least = 0;
    for (index, &row) in rows.iter().enumerate() {
        if !(least..count).contains(&row) {
            let expected = format!("at least {least} and below {count}");
            return Err(Error::entry("rows", index, row as i128, expected));
        }
        least = row + 1;
    }
    Ok(())
}
