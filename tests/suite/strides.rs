//! Tensors with gaps between their rows and heads.

use anyhow::{Result, ensure};
use ringattn::half::bf16;
use ringattn::{AsView, Device, Gradients, Inputs, Layout, Tensor, View, ViewMut};
use ringattn_support::expected::from_tensors;
use ringattn_support::ranks::{compute, widened};

use crate::Suite;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    tests!(suite: gaps_change_no_bit, fused_qkv);
    tests!(suite, only Backend::is_gpu: token_stride_past_2_31);
}

/// The gaps in a tensor's memory, in elements. GPUs need multiples of 8.
#[derive(Clone, Copy, Debug)]
pub struct Spacing {
    pub offset: usize,
    pub row_gap: usize,
    pub head_gap: usize,
    /// Stores `[heads, rows, dim]`.
    pub heads_first: bool,
}

impl Spacing {
    pub const DENSE: Self = Self { offset: 0, row_gap: 0, head_gap: 0, heads_first: false };

    /// The row stride and the head stride.
    fn strides(self, [rows, heads, dim]: [usize; 3]) -> [usize; 2] {
        if self.heads_first {
            [dim + self.row_gap, rows * (dim + self.row_gap) + self.head_gap]
        } else {
            [heads * (dim + self.head_gap) + self.row_gap, dim + self.head_gap]
        }
    }

    /// Where each head of each row starts.
    fn starts(self, shape: [usize; 3]) -> impl Iterator<Item = usize> {
        let [row_stride, head_stride] = self.strides(shape);
        let heads = move |row| (0..shape[1]).map(move |head| row * row_stride + head * head_stride);
        (0..shape[0]).flat_map(heads).map(move |start| self.offset + start)
    }
}

/// A tensor on a device, in memory that is otherwise NaN.
pub struct Spaced {
    memory: Tensor,
    shape: [usize; 3],
    spacing: Spacing,
}

impl Spaced {
    pub fn new(device: &Device, array: &Array, spacing: Spacing) -> Result<Self> {
        let (shape, dim) = (array.shape, array.shape[2]);
        let end = spacing.starts(shape).max().map_or(0, |start| start + dim + spacing.row_gap);
        let mut values = vec![f32::NAN; end];
        for (start, head) in spacing.starts(shape).zip(array.values.chunks(dim.max(1))) {
            values[start..][..dim].copy_from_slice(head);
        }
        Ok(Self { memory: Tensor::from_f32(device, &values, array.dtype, [end])?, shape, spacing })
    }

    fn layout(&self) -> Layout {
        let [row_stride, head_stride] = self.spacing.strides(self.shape);
        Layout::strided(self.shape, row_stride, head_stride).at_offset(self.spacing.offset)
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        Ok(self.memory.view_mut_as(self.layout())?)
    }

    /// Fails if a gap was written.
    pub fn read(&self) -> Result<Vec<f64>> {
        let (mut memory, mut values) = (widened(&self.memory)?, Vec::new());
        for start in self.spacing.starts(self.shape) {
            let head = &mut memory[start..][..self.shape[2]];
            values.extend_from_slice(head);
            head.fill(f64::NAN);
        }
        ensure!(
            memory.iter().all(|value| value.is_nan()),
            "a gap of {} was written",
            self.layout()
        );
        Ok(values)
    }
}

impl AsView for Spaced {
    fn view(&self) -> View<'_> {
        self.memory.view_as(self.layout()).expect("the memory was made for this layout")
    }
}

fn gaps_change_no_bit(backend: Backend) -> Result<()> {
    let problem = Problem::causal(&[140, 9], Heads::new(4, 2, 40))?;
    for setup in [SOLO].into_iter().chain(Setup::each_strategy(2)) {
        let dense = setup.run(backend, &problem)?;
        for heads_first in [false, true] {
            let spacing = Spacing { offset: 8, row_gap: 24, head_gap: 8, heads_first };
            same_bits(&dense, &Setup { spacing, ..setup }.run(backend, &problem)?)?;
        }
    }
    Ok(())
}

fn fused_qkv(backend: Backend) -> Result<()> {
    fused(backend, &[131, 40], 8 * FUSED.qk_dim)
}

fn token_stride_past_2_31(backend: Backend) -> Result<()> {
    fused(backend, &[1500, 556], 1 << 20)
}

const FUSED: Heads = Heads::new(4, 2, 64);

/// Reads q, k and v from one buffer, and writes their gradients to another. The bits must be those
/// of a run on separate tensors.
fn fused(backend: Backend, lengths: &[usize], row_stride: usize) -> Result<()> {
    let problem = Problem::causal(lengths, FUSED)?;
    let (attention, rows) = (solo(backend)?, problem.documents.rows());
    let (device, plan) =
        (attention.group().device(), attention.plan(&problem.documents, &problem.config)?);
    let Operands { q, k, v, .. } = &problem.operands;
    let starts = [0, q.width(), q.width() + k.width()];

    let mut host = vec![bf16::ZERO; rows * row_stride];
    for (array, start) in [q, k, v].into_iter().zip(starts) {
        for (to, from) in host.chunks_mut(row_stride).zip(array.values.chunks(array.width())) {
            to[start..].iter_mut().zip(from).for_each(|(to, &from)| *to = bf16::from_f32(from));
        }
    }
    let memory = Tensor::from_slice(device, &host, [host.len()])?;
    drop(host);
    let mut d_memory = Tensor::zeros(device, FUSED.dtype, memory.shape())?;

    let layout = Layout::strided([rows, 8, FUSED.qk_dim], row_stride, FUSED.qk_dim);
    let qkv = memory.view_as(layout)?;
    let views = [qkv.heads(0..4)?, qkv.heads(4..6)?, qkv.heads(6..8)?];
    let inputs = Inputs::new(&views[0], &views[1], &views[2]);
    let saved = attention.forward(&plan, &inputs)?;
    let (d_q, d_kv) = d_memory.view_mut_as(layout)?.split_heads(4)?;
    let (d_k, d_v) = d_kv.split_heads(2)?;
    let gradients = Gradients { q: d_q, k: d_k, v: d_v, sinks: None };
    let compact = problem.operands.upload(device)?;
    attention.backward_into(
        &plan,
        &inputs,
        &saved,
        compact.upstream().expect("it has a d_out"),
        gradients,
    )?;

    let host: Vec<bf16> = d_memory.to_vec()?;
    let pick = |like: &Array, start: usize| {
        let rows = host.chunks(row_stride).flat_map(|row| &row[start..][..like.width()]);
        rows.map(|value| value.to_f64()).collect()
    };
    let results = from_tensors([
        widened(&saved.out)?,
        widened(&saved.lse)?,
        pick(q, starts[0]),
        pick(k, starts[1]),
        pick(v, starts[2]),
        Vec::new(),
        Vec::new(),
    ]);
    Expected::new(&problem)?.check(&results)?;
    same_bits(&results, &compute(&attention, &plan, &problem.operands)?)
}
