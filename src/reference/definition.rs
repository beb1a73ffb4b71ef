//! What attention is: the scores of the keys that a query sees, their softmax, and the gradients.

use half::{bf16, f16};

use super::matrix::Matrix;
use super::text::{Text, Token};
use super::{PANEL_ROWS, Reference};
use crate::dropout::Dropout;
use crate::{Config, DType};

/// Some queries of one document, with the heads of one KV head, and the keys that any of them sees.
pub(super) struct Panel<'a> {
    pub kv_head: usize,
    /// The query and the head of each row.
    pub rows: Vec<(Token, usize)>,
    pub keys: Vec<Token>,
    text: Text<'a>,
}

/// A finished forward pass over all rows.
#[derive(Clone, Copy)]
pub(super) struct Saved<'a, T> {
    pub out: &'a [T],
    pub lse: &'a [f32],
}

pub(super) struct PanelResults {
    pub out: Matrix,
    pub lse: Vec<f64>,
    /// Each row's largest score.
    pub largest: Vec<f64>,
    pub gradients: Option<PanelGradients>,
}

pub(super) struct PanelGradients {
    pub q: Matrix,
    pub k: Matrix,
    pub v: Matrix,
    /// Each row's share of its sink's gradient.
    pub sinks: Vec<f64>,
}

/// One query's attention to one key.
#[derive(Clone, Copy)]
struct Weight {
    /// The key's place in the panel.
    column: usize,
    score: f64,
    /// The derivative of the score with respect to `q·k`.
    derivative: f64,
    probability: f64,
    /// The gain of dropout, or 0.
    keep: f64,
}

impl<T: Copy + Into<f64> + Sync> Reference<'_, T> {
    /// Covers those of `queries` that are in `document`, against all its keys or `only_keys`.
    pub(super) fn panels(
        &self,
        document: usize,
        queries: &[usize],
        only_keys: Option<&[usize]>,
    ) -> impl Iterator<Item = Panel<'_>> {
        let text = Text::new(self.documents, &self.config.mask, document);
        let mut keys = text.keys();
        keys.retain(|key| only_keys.is_none_or(|rows| rows.binary_search(&key.row).is_ok()));

        let rows = self.documents.query_rows_of(document);
        let place = |row: u32| queries.partition_point(|&query| query < row as usize);
        let group = self.config.group();
        let queries =
            queries[place(rows.start)..place(rows.end)].chunks(PANEL_ROWS.div_ceil(group));
        queries.flat_map(move |queries| {
            let text = text.for_queries(queries);
            let queries = Vec::from_iter(queries.iter().map(|&row| text.query(row)));
            let seen = |key: &Token| queries.iter().any(|&query| text.sees(query, *key));
            let keys = Vec::from_iter(keys.iter().copied().filter(seen));
            (0..self.config.kv_heads).map(move |kv_head| {
                let heads = |&query| (0..group).map(move |head| (query, kv_head * group + head));
                let rows = queries.iter().flat_map(heads).collect();
                Panel { kv_head, rows, keys: keys.clone(), text: text.clone() }
            })
        })
    }

    /// Both passes over one panel. `saved` stands in for the keys that the panel leaves out.
    pub(super) fn attend(&self, panel: &Panel, saved: Option<Saved<'_, T>>) -> PanelResults {
        let &Config { heads, kv_heads, qk_dim, v_dim, .. } = self.config;
        let rows = || panel.rows.iter().map(|(query, head)| query.row * heads + head);
        let keys = || panel.keys.iter().map(|key| key.row * kv_heads + panel.kv_head);
        let statistic = |values: &[f32], (query, head): (Token, usize)| {
            f64::from(values[head * self.documents.rows() + query.row])
        };
        let sink = |head: usize| self.sinks.map_or(f64::NEG_INFINITY, |sinks| sinks[head].into());
        let q = Matrix::gather(self.q, qk_dim, rows());
        let k = Matrix::gather(self.k, qk_dim, keys());
        let v = Matrix::gather(self.v, v_dim, keys());

        let products = q.plain() * k.transposed();
        let mut kept = Matrix::zeros(panel.rows.len(), panel.keys.len());
        let (mut lse, mut weights) = (Vec::new(), Vec::new());
        for (row, &(query, head)) in panel.rows.iter().enumerate() {
            let mut seen = self.scores(panel, query, head, products.row(row));
            lse.push(match saved {
                Some(saved) => statistic(saved.lse, (query, head)),
                None => log_sum_exp(seen.iter().map(|weight| weight.score).chain([sink(head)])),
            });
            for weight in &mut seen {
                weight.probability = self.round((weight.score - lse[row]).exp());
                kept.row_mut(row)[weight.column] = self.round(weight.probability * weight.keep);
            }
            weights.push(seen);
        }
        let largest_of = |seen: &Vec<Weight>| {
            seen.iter().map(|weight| weight.score).fold(f64::NEG_INFINITY, f64::max)
        };
        let largest = weights.iter().map(largest_of).collect();
        let out = match saved {
            Some(saved) => Matrix::gather(saved.out, v_dim, rows()),
            None => kept.plain() * v.plain(),
        };
        let Some(d_out) = self.d_out else {
            return PanelResults { out, lse, largest, gradients: None };
        };

        let d_out = Matrix::gather(d_out, v_dim, rows());
        let d_kept = d_out.plain() * v.transposed();
        let mut d_products = Matrix::zeros(panel.rows.len(), panel.keys.len());
        let mut d_sinks = Vec::new();
        for (row, (&(query, head), seen)) in panel.rows.iter().zip(&weights).enumerate() {
            let d_probability =
                |weight: &Weight| self.round(d_kept.row(row)[weight.column]) * weight.keep;
            let mean: f64 = match saved {
                Some(_) => out.row(row).iter().zip(d_out.row(row)).map(|(a, b)| a * b).sum(),
                None => seen.iter().map(|weight| weight.probability * d_probability(weight)).sum(),
            };
            let shift = self.d_lse.map_or(0.0, |d_lse| statistic(d_lse, (query, head))) - mean;
            for weight in seen {
                let d_score = self.round(weight.probability * (d_probability(weight) + shift));
                d_products.row_mut(row)[weight.column] = self.round(d_score * weight.derivative);
            }
            let has_terms = lse[row] != f64::NEG_INFINITY;
            d_sinks.push(if has_terms { (sink(head) - lse[row]).exp() * shift } else { 0.0 });
        }
        let gradients = PanelGradients {
            q: d_products.plain() * k.plain(),
            k: d_products.transposed() * q.plain(),
            v: kept.transposed() * d_out.plain(),
            sinks: d_sinks,
        };
        PanelResults { out, lse, largest, gradients: Some(gradients) }
    }

    /// The weights of the keys that `query` sees, still without their probabilities.
    fn scores(&self, panel: &Panel, query: Token, head: usize, products: &[f64]) -> Vec<Weight> {
        let config = self.config;
        let dropout = self.seed.filter(|_| config.dropout > 0.0);
        let dropout = dropout.map(|seed| Dropout::new(config.dropout, seed));
        let weigh = |(column, key): (usize, &Token)| {
            let mut derivative = f64::from(config.scale);
            let mut score = self.round(derivative * products[column]);
            if let Some(cap) = config.softcap.map(f64::from) {
                let tanh = self.round((score / cap).tanh());
                (score, derivative) = (self.round(cap * tanh), derivative * (1.0 - tanh * tanh));
            }
            if let Some(slopes) = &config.alibi_slopes {
                let distance = query.position.abs_diff(key.position) as f64;
                score -= f64::from(slopes[head]) * distance;
            }
            let keep = dropout.map_or(1.0, |dropout| {
                let [queries, keys] = self.earlier_tokens;
                let query = dropout.query_code(head as u32, queries as u32 + query.index);
                let kept = dropout.keeps(query, dropout.key_code(keys as u32 + key.index));
                f64::from(kept) / (1.0 - f64::from(config.dropout))
            });
            Weight { column, score, derivative, probability: 0.0, keep }
        };
        let seen = |(_, key): &(usize, &Token)| panel.text.sees(query, **key);
        panel.keys.iter().enumerate().filter(seen).map(weigh).collect()
    }

    pub(super) fn round(&self, value: f64) -> f64 {
        match self.precision {
            None => value,
            Some(DType::Bf16) => bf16::from_f32(value as f32).to_f32().into(),
            Some(DType::F16) => f16::from_f32(value as f32).to_f32().into(),
            Some(DType::F32) => (value as f32).into(),
        }
    }
}

fn log_sum_exp(terms: impl Iterator<Item = f64> + Clone) -> f64 {
    // Above -inf, so that it can be subtracted from -inf.
    let largest = terms.clone().fold(f64::MIN, f64::max);
    largest + terms.map(|term| (term - largest).exp()).sum::<f64>().ln()
}
