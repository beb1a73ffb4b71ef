//! What the contract of [`Prepared`](crate::device::kernels::Prepared) allows and plans rarely ask.

use super::Family;
use crate::device::kernels::{Backward, DeltaSource, Forward, KeyBlock, Operands, Pass, Problem};
use crate::device::raw::Raw;
use crate::device::runtime::Buffer;
use crate::plan::span::{Edge, Span, Visibility};
use crate::{DType, Device, Tensor};

const ROWS: usize = 300;

/// Queries `first..` see all keys.
fn seen_from(first: u32) -> KeyBlock {
    let fixed = |column| Edge { column, moves: false };
    let end = fixed(ROWS as u32);
    let by_query = vec![Span { rows: first..ROWS as u32, start: fixed(0), end }];
    let by_key = vec![Span { rows: 0..ROWS as u32, start: fixed(first), end }];
    KeyBlock {
        keys: ROWS,
        documents: std::iter::once(0..ROWS as u32).collect(),
        visibility: Visibility { by_query, by_key },
        tokens: Vec::new(),
    }
}

/// Out, dQ, and the last block's dK and dV. Scratch and outputs start as NaN.
fn run(device: &Device, dim: usize, softcap: Option<f32>, blocks: &[KeyBlock]) -> [Vec<f32>; 4] {
    let tensor = |value: &dyn Fn(f32) -> f32| {
        let values: Vec<_> = (0..ROWS * dim).map(|index| value(index as f32)).collect();
        Tensor::from_f32(device, &values, DType::Bf16, [ROWS, 1, dim]).unwrap()
    };
    let [q, k, v, d_out] = [0.7, 1.3, 2.9, 4.1].map(|rate: f32| tensor(&|at| (at * rate).sin()));
    let outputs = [(); 4].map(|()| tensor(&|_| f32::NAN));
    let [out, d_q, d_k, d_v] = outputs.each_ref().map(Tensor::raw);
    let poison = |bytes| Buffer::upload(&device.runtime, &vec![0xFF; bytes]).unwrap();
    let statistics = [poison(4 * ROWS), poison(4 * ROWS)];
    let [lse, delta] =
        statistics.each_ref().map(|buffer| Raw::statistic(buffer.address(), ROWS, 1));

    let problem = Problem {
        queries: ROWS,
        samples: std::iter::once(0..ROWS as u32).collect(),
        tokens: Vec::new(),
        blocks: blocks.to_vec(),
        kv_heads: 1,
        group: 1,
        qk_dim: dim,
        v_dim: dim,
        scale: 0.1,
        softcap,
        window: usize::MAX,
        model_group: 1,
        computes_delta: true,
    };
    let prepared = device.kernels.prepare(problem).unwrap();
    let stream = device.runtime.stream();
    for pass in [Pass::Forward, Pass::Backward] {
        let scratch = poison(prepared.scratch_bytes(pass));
        for (block, &KeyBlock { keys, .. }) in blocks.iter().enumerate() {
            let [k, v, d_k, d_v] = [k.raw(), v.raw(), d_k, d_v].map(|raw| raw.slice_rows(0..keys));
            let operands = Operands {
                block,
                q: q.raw(),
                k,
                v,
                alibi_slopes: None,
                dropout: None,
                first_head: 0,
                scratch: scratch.address(),
                // More than there are.
                spare_multiprocessors: 1000,
            };
            let (d_out, delta_from) = (
                d_out.raw(),
                (block == 0).then_some(DeltaSource {
                    out,
                    remainder: None,
                    d_lse: None,
                    gain: 1.0,
                }),
            );
            let backward =
                Backward { operands, sinks: None, d_out, lse, delta, delta_from, d_q, d_k, d_v };
            // SAFETY: all tensors are distinct, have the problem's shapes, and are freed in order.
            let launched = unsafe {
                match pass {
                    Pass::Forward => prepared.forward(
                        stream,
                        &Forward {
                            operands,
                            sinks: None,
                            out,
                            remainder: None,
                            lse,
                            max_logits: None,
                        },
                    ),
                    Pass::Backward => prepared.backward(stream, &backward),
                }
            };
            launched.unwrap();
        }
    }
    outputs.map(|tensor| tensor.to_f32().unwrap())
}

#[test]
fn a_first_block_without_pairs_changes_nothing() {
    for family in [Family::Sm90, Family::Sm80] {
        let device = Device::emulated(family).unwrap();
        for (dim, softcap) in [(64, None), (128, None), (64, Some(9.0))] {
            let alone = run(&device, dim, softcap, &[seen_from(200)]);
            assert!(alone.iter().all(|values| values.iter().any(|&value| value != 0.0)));
            for keys in [0, ROWS] {
                let blocks = [KeyBlock { keys, ..KeyBlock::default() }, seen_from(200)];
                assert!(run(&device, dim, softcap, &blocks) == alone, "{family:?} {dim} {keys}");
            }
        }
    }
}
