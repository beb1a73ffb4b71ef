//! The kernels besides attention. Each is specified, with its safety contract, by its namesake in
//! [`Kernels`](crate::device::kernels::Kernels).

use std::ops::Range;

use rayon::prelude::*;

use super::memory::{load, per_head, pointer, scalar, store};
use super::remainder;
use super::vector::{self, RowMath};
use crate::device::kernels::{DeltaSource, Partial, RowCopy, Run, Selection};
use crate::device::raw::Raw;

/// Less work than this is not worth waking a thread for.
const ELEMENTS_PER_TASK: usize = 1 << 16;
/// Copies and fills cut longer heads, so that a flat tensor needs no large buffer and uses all threads.
const LONGEST_SLICE: usize = 1 << 12;

/// Calls `work(row, head, columns, buffers)` once for each slice of each head, with two buffers of
/// the slice's length.
fn for_each_slice(
    [rows, heads, dim]: [usize; 3],
    longest: usize,
    work: impl Fn(usize, usize, Range<usize>, [&mut [f32]; 2]) + Sync,
) {
    let length = dim.min(longest).max(1);
    let (per_head, per_task) = (dim.div_ceil(length), ELEMENTS_PER_TASK.div_ceil(length));
    let slices = rows * heads * per_head;
    (0..slices.div_ceil(per_task)).into_par_iter().for_each(|task| {
        let mut buffers = [vec![0.0; length], vec![0.0; length]];
        for slice in task * per_task..slices.min((task + 1) * per_task) {
            let (head, start) = (slice / per_head, slice % per_head * length);
            let columns = start..dim.min(start + length);
            let buffers = buffers.each_mut().map(|buffer| &mut buffer[..columns.len()]);
            work(head / heads, head % heads, columns, buffers);
        }
    });
}

fn for_each_head(shape: [usize; 3], work: impl Fn(usize, usize, [&mut [f32]; 2]) + Sync) {
    for_each_slice(shape, shape[2], |row, head, _, buffers| work(row, head, buffers));
}

/// The tensor's row that is the `selected`th of the selection, whose table must be valid.
unsafe fn row_of(selection: &Selection, selected: usize) -> usize {
    let Some((address, count)) = selection.runs else { return selected };
    // SAFETY: the caller vouches for the table.
    let runs = unsafe { std::slice::from_raw_parts(pointer::<Run>(address), count) };
    let run = runs[runs.partition_point(|run| run.first_selected as usize <= selected) - 1];
    run.first_row as usize + selected - run.first_selected as usize
}

pub(super) unsafe fn copy(copy: &RowCopy) {
    let mut tensors = [copy.from, copy.to, copy.addend.unwrap_or(copy.to)].map(|rows| rows.tensor);
    if tensors.iter().all(|tensor| tensor.head_stride == tensor.dim) {
        tensors = tensors.map(|tensor| Raw { heads: 1, dim: tensor.heads * tensor.dim, ..tensor });
    }
    let shape = [copy.rows, tensors[0].heads, tensors[0].dim];
    // SAFETY: the selections are valid and name no row twice, so each element has one writer.
    for_each_slice(shape, LONGEST_SLICE, |selected, head, columns, [values, spare]| unsafe {
        let [from, to, addend] = &tensors.map(|tensor| tensor.slice_dim(columns.clone()));
        let (source, target) = (row_of(&copy.from, selected), row_of(&copy.to, selected));
        if from.dtype == to.dtype && copy.addend.is_none() {
            let source = pointer::<u8>(from.address_of(source, head));
            let target = pointer(to.address_of(target, head));
            return std::ptr::copy_nonoverlapping(source, target, from.dim * from.dtype.size());
        }
        load(from, source, head, values);
        if let Some(rows) = &copy.addend {
            load(addend, row_of(rows, selected), head, spare);
            values.iter_mut().zip(spare).for_each(|(value, more)| *value += *more);
        }
        store(to, target, head, values)
    });
}

pub(super) unsafe fn fill(to: Selection, mut rows: usize, value: f32) {
    let mut tensor = to.tensor;
    if to.runs.is_none() && tensor.is_dense() {
        tensor = Raw::dense(tensor.address, tensor.dtype, [1, 1, rows * tensor.heads * tensor.dim]);
        rows = 1;
    }
    let values = vec![value; tensor.dim.min(LONGEST_SLICE)];
    // SAFETY: the selection is valid and names no row twice, so each element has one writer.
    for_each_slice(
        [rows, tensor.heads, tensor.dim],
        LONGEST_SLICE,
        |selected, head, columns, _| unsafe {
            store(
                &tensor.slice_dim(columns.clone()),
                row_of(&to, selected),
                head,
                &values[..columns.len()],
            );
        },
    );
}

pub(super) unsafe fn deltas(from: DeltaSource, d_out: Raw, deltas: Raw) {
    let math = vector::detect();
    // SAFETY: the tensors are valid and agree in rows and heads, and each delta has one writer.
    for_each_head(d_out.shape(), |row, head, [gradients, spare]| unsafe {
        load(&d_out, row, head, gradients);
        store(&deltas, row, head, &[delta(&*math, &from, (row, head), gradients, spare)]);
    });
}

/// The delta of one head of one row, given its dO. `spare` is as long as that.
pub(super) unsafe fn delta(
    math: &dyn RowMath,
    from: &DeltaSource,
    (row, head): (usize, usize),
    d_out: &[f32],
    spare: &mut [f32],
) -> f32 {
    // SAFETY: the caller vouches for this row and head of the source.
    unsafe {
        load(&from.out, row, head, spare);
        if let Some(remainder) = &from.remainder {
            remainder::add_to(remainder, row, head, from.gain, spare);
        }
        math.dot(spare, d_out) - from.d_lse.map_or(0.0, |d_lse| scalar(&d_lse, row, head))
    }
}

pub(super) unsafe fn sink_gradient(sinks: u64, lse: Raw, delta: Raw, d_sinks: u64) {
    let (sinks, d_sinks) = (per_head(sinks, lse.heads), per_head(d_sinks, lse.heads));
    // SAFETY: the tensors are valid and agree in rows and heads, and each sum has one writer.
    (0..lse.heads).into_par_iter().for_each(|head| unsafe {
        let sink = scalar(&sinks, 0, head);
        let mut gradient = 0.0;
        for row in 0..lse.rows {
            let lse = scalar(&lse, row, head);
            if lse != f32::NEG_INFINITY {
                gradient -= f64::from((sink - lse).exp() * scalar(&delta, row, head));
            }
        }
        store(&d_sinks, 0, head, &[gradient as f32]);
    });
}

pub(super) unsafe fn column_maxima(table: Raw, maxima: u64) {
    let (mut row, mut largest) = (vec![0.0; table.dim], vec![f32::NEG_INFINITY; table.dim]);
    for index in 0..table.rows {
        // SAFETY: the caller vouches for the table.
        unsafe { load(&table, index, 0, &mut row) };
        largest.iter_mut().zip(&row).for_each(|(largest, value)| *largest = largest.max(*value));
    }
    // SAFETY: the caller vouches for one row of maxima.
    unsafe { store(&Raw { address: maxima, rows: 1, ..table }, 0, 0, &largest) };
}

pub(super) unsafe fn merge(parts: [Partial; 2], merged: Partial) {
    // SAFETY: the tensors are valid and of one shape, and each element has one writer.
    for_each_head(merged.out.shape(), |row, head, [values, sums]| unsafe {
        let lses = parts.map(|part| scalar(&part.lse, row, head));
        let largest = lses[0].max(lses[1]);
        let weights = lses.map(|lse| (lse != f32::NEG_INFINITY).then(|| (lse - largest).exp()));
        let total: f32 = weights.iter().flatten().sum();
        sums.fill(0.0);
        for (part, weight) in parts.iter().zip(weights) {
            let Some(weight) = weight else { continue };
            load(&part.out, row, head, values);
            sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += weight / total * value);
        }
        store(&merged.out, row, head, sums);
        store(&merged.lse, row, head, &[largest + total.ln()]);
    });
}
