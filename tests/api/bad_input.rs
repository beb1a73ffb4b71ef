//! Bad input gets a typed error that names the value, and spoils nothing.

use ringattn::half::bf16;
use ringattn::*;
use ringattn_support::problem::Operands;

use crate::fixture::{Counting, devices, refused, tensor};

fn eight_rows(cu_seqlens: &[i32]) -> Result<Documents> {
    Documents::from_cu_seqlens(cu_seqlens)?.padded_to(8)
}

#[test]
fn bad_offsets_are_named() {
    for (offsets, at) in [(&[1, 8][..], 0), (&[0, 5, 3, 8], 2), (&[0, 9], 1), (&[0, -1, 8], 1)] {
        let error =
            refused(eight_rows(offsets), &[&format!("cu_seqlens[{at}] is {}", offsets[at])]);
        assert!(matches!(error, Error::Entry { index, .. } if index == at));
    }
    refused(eight_rows(&[]), &["cu_seqlens is empty"]);
    refused(Documents::from_lengths(&[3, -2]), &["lengths[1] is -2"]);
}

#[test]
fn bad_document_options_are_named() {
    let two = || eight_rows(&[0, 3, 8]).unwrap();
    refused(two().with_keys(&[0, 4], 4), &["cu_seqlens_k is 1"]);
    refused(two().with_keys(&[0, 4, 9], 8), &["cu_seqlens_k[2] is 9"]);
    refused(two().with_parents(&[-1]), &["parents is 1"]);
    refused(two().with_parents(&[-1, 1]), &["parents[1] is 1"]);
    refused(two().with_parents(&[-2, 0]), &["parents[0] is -2"]);
    refused(two().with_prefix_lm(&[4, 0]), &["prefix lengths[0] is 4"]);
    refused(
        two().with_prefix_lm(&[3, 5]).unwrap().with_keys(&[0, 2, 9], 9),
        &["prefix lengths[0] is 3"],
    );
    let crossed = two().with_keys(&[0, 4, 9], 9).unwrap();
    refused(crossed.with_parents(&[-1, 0]), &["shared prefixes"]);
}

#[test]
fn bad_configs_are_named() {
    let (documents, good) = (eight_rows(&[0, 8]).unwrap(), || Config::new(8, 4, 16));
    let attention = Attention::new(Device::cpu(), Solo).unwrap();
    for (config, words) in [
        (Config::new(0, 1, 16), "heads is 0"),
        (Config::new(8, 0, 16), "kv_heads is 0"),
        (Config::new(8, 3, 16), "kv_heads is 3"),
        (Config::new(8, 16, 16), "kv_heads is 16"),
        (Config::new(8, 4, 0), "head_dim is 0"),
        (good().v_dim(0), "v_dim is 0"),
        (good().sliding_window(0), "sliding_window is 0"),
        (good().chunked(0), "chunk size is 0"),
        (good().scale(f32::NAN), "scale is NaN"),
        (good().scale(-1.0), "scale is -1"),
        (good().softcap(0.0), "softcap is 0"),
        (good().dropout(1.0), "dropout is 1"),
        (good().alibi([1.0; 4]), "slopes is 4"),
        (good().alibi([f32::INFINITY; 8]), "slope is inf"),
        (good().heads_k_stride(0), "heads_k_stride is 0"),
        (good().heads_k_stride(3), "heads_k_stride is 3"),
        (good().strategy(Strategy::Hybrid { ranks_per_node: 0 }), "ranks_per_node is 0"),
        (good().strategy(Strategy::Hybrid { ranks_per_node: 2 }), "ranks_per_node is 2"),
        (good().cluster(Cluster { tflops: 0, ..Cluster::default() }), "tflops is 0"),
        (good().memory_budget(1), "memory_budget is 1"),
    ] {
        assert!(matches!(
            refused(attention.plan(&documents, &config), &[words]),
            Error::Invalid { .. }
        ));
    }
    attention.plan(&documents, &good()).unwrap();
}

#[test]
fn bad_seqused_is_named() {
    let slots = || eight_rows(&[0, 3, 7]).unwrap();
    refused(slots().with_seqused(&[3]), &["seqused is 1"]);
    refused(slots().with_seqused(&[3, 5]), &["seqused[1] is 5", "0 to 4"]);
    refused(slots().with_seqused(&[-1, 4]), &["seqused[0] is -1"]);
    refused(slots().with_seqused_k(&[1, 1]), &["cu_seqlens_k is missing"]);
    refused(
        slots().with_keys(&[0, 1, 9], 9).unwrap().with_seqused_k(&[2, 8]),
        &["seqused_k[0] is 2"],
    );
    refused(
        slots().with_prefix_lm(&[3, 0]).unwrap().with_seqused(&[2, 4]),
        &["prefix lengths[0] is 3"],
    );
    let used = slots().with_seqused(&[1, 1]).unwrap();
    refused(Sharding::from_owners(&used, &[0, 1], 2), &["owners is 2", "7"]);
    refused(used.padded_to(6), &["cu_seqlens[2] is 7"]);
}

#[test]
fn bad_shardings_and_batches_are_named() {
    let documents = eight_rows(&[0, 3]).unwrap();
    let [two, three] = [2, 3].map(|ranks| Sharding::contiguous(&documents, ranks).unwrap());
    refused(Sharding::contiguous(&documents, 0), &["ranks is 0"]);
    refused(Sharding::balanced(&documents, &[], 2), &["layers is empty"]);
    refused(Sharding::from_owners(&documents, &[0, 1], 2), &["owners is 2"]);
    refused(Sharding::from_owners(&documents, &[0, 2, 1], 2), &["owners[1] is 2"]);
    refused(two.shard(2, &[0; 8], 0), &["rank is 2"]);
    refused(two.shard(0, &[0; 7], 0), &["values is 7"]);
    refused(two.unshard(&[[0; 4]], 0), &["shards is 1"]);
    refused(two.unshard(&[&[0; 4][..], &[0; 8]], 0), &["shard is 8"]);
    let batch = Batch::packed(&[two.clone(), two.clone()]).unwrap();
    refused(batch.shard(0, &[[0; 8]], 0), &["sequences is 1"]);
    refused(batch.shard(0, &[&[0; 8][..], &[0; 16]], 0), &["sequences[1] is 16"]);
    refused(batch.shard(2, &[[0; 8]; 2], 0), &["rank is 2"]);
    refused(Batch::packed(&[]), &["batch is empty"]);
    refused(Batch::sequential(&[two, three]), &["[1] is 3"]);
}

#[test]
fn bad_tensors_are_named_and_leave_the_outputs_untouched() {
    for device in devices().into_iter().map(|open| open()) {
        let attention = Attention::new(device.clone(), Solo).unwrap();
        let (documents, config) = (eight_rows(&[0, 8]).unwrap(), Config::new(4, 2, 16));
        let plan = attention.plan(&documents, &config).unwrap();
        let operands = Operands::random(&device, 8, [4, 2, 16]);
        let Operands { q, k, v, d_out: Some(d_out), .. } = &operands else { panic!("no d_out") };
        let expected = operands.run(&attention, &plan).unwrap();
        let mut out = tensor(&device, 5, [8, 4, 16]);
        let (mut lse, before) =
            (Tensor::zeros(&device, DType::F32, [4, 8]).unwrap(), out.to_f32().unwrap());
        let zeros = |dtype, shape: [usize; 3]| Tensor::zeros(&device, dtype, shape).unwrap();

        let mut forward = |plan, inputs: Inputs<'_>, words: &[&str]| {
            refused(
                attention.forward_into(
                    plan,
                    &inputs,
                    Saved::without_remainder(out.view_mut(), lse.view_mut()),
                ),
                words,
            )
        };
        forward(
            &plan,
            Inputs::new(&zeros(DType::Bf16, [9, 4, 16]), k, v),
            &["q has shape [9, 4, 16]", "[8, 4, 16]"],
        );
        forward(&plan, Inputs::new(q, q, v), &["k has shape [8, 4, 16]"]);
        forward(
            &plan,
            Inputs::new(q, k, &zeros(DType::F16, [8, 2, 16])),
            &["v has type f16", "bf16"],
        );
        forward(
            &plan,
            operands.inputs().sinks(&zeros(DType::F32, [2, 1, 1])),
            &["sinks has shape"],
        );
        forward(
            &plan,
            operands.inputs().sinks(&zeros(DType::Bf16, [4, 1, 1])),
            &["sinks has type bf16"],
        );
        let wide = zeros(DType::F32, [8, 1, 1]);
        forward(
            &plan,
            operands.inputs().sinks(&wide.view_as(Layout::strided([4, 1, 1], 2, 1)).unwrap()),
            &["sinks", "stride of 2"],
        );
        let dropping = attention.plan(&documents, &config.clone().dropout(0.1)).unwrap();
        forward(&dropping, Inputs::new(q, k, v), &["seed is missing"]);
        assert_eq!(out.to_f32().unwrap(), before);

        let saved = attention.forward(&plan, &operands.inputs()).unwrap();
        let transposed = zeros(DType::F32, [8, 4, 1]);
        refused(attention.backward(&plan, &operands.inputs(), &saved, k), &["d_out has shape"]);
        refused(
            attention.backward(
                &plan,
                &operands.inputs(),
                &saved,
                Upstream::new(d_out).lse(&transposed),
            ),
            &["d_lse has shape"],
        );
        let swapped = Saved::without_remainder(&saved.out, &transposed);
        refused(attention.backward(&plan, &operands.inputs(), &swapped, d_out), &["lse has shape"]);
        refused(attention.merge(&saved, &swapped), &["lse has shape"]);
        for (remainder, words) in [
            (&saved.out, "remainder has shape"),
            (&zeros(DType::F32, [8, 4, 8]), "remainder has type"),
        ] {
            let wrong = Saved::new(&saved.out, &saved.lse, remainder);
            refused(attention.backward(&plan, &operands.inputs(), &wrong, d_out), &[words]);
        }
        refused(saved.lse.to_vec::<bf16>(), &["type f32"]);
        assert_eq!(operands.run(&attention, &plan).unwrap(), expected);
    }
}

#[cfg(feature = "emulator")]
#[test]
fn gpus_refuse_what_their_kernels_cannot_take() {
    for device in devices().into_iter().skip(1).map(|open| open()) {
        let attention = Attention::new(device.clone(), Solo).unwrap();
        let documents = eight_rows(&[0, 8]).unwrap();
        refused(attention.plan(&documents, &Config::new(2, 2, 520)), &["520"]);
        refused(attention.plan(&documents, &Config::new(2, 2, 16).v_dim(20)), &["20"]);
        let plan = attention.plan(&documents, &Config::new(2, 2, 16)).unwrap();
        let single = Tensor::zeros(&device, DType::F32, [8, 2, 16]).unwrap();
        refused(attention.forward(&plan, &Inputs::new(&single, &single, &single)), &["f32"]);
        let (good, roomy) = (tensor(&device, 1, [8, 2, 16]), tensor(&device, 1, [8, 4, 16]));
        for (layout, words) in [
            (Layout::strided([8, 2, 16], 36, 16), ["k has", "36"]),
            (Layout::strided([8, 2, 16], 48, 20), ["k has", "20"]),
            (Layout::from([8, 2, 16]).at_offset(4), ["k has", "address"]),
        ] {
            let k = roomy.view_as(layout).unwrap();
            refused(attention.forward(&plan, &Inputs::new(&good, &k, &good)), &words);
        }
        let inputs = Inputs::new(&good, &good, &good);
        let (Saved { mut out, mut lse, .. }, mut roomy) =
            (attention.forward(&plan, &inputs).unwrap(), roomy);
        let mut with_remainder = |layout: Layout| {
            let remainder = roomy.view_mut_as(layout).unwrap();
            attention.forward_into(
                &plan,
                &inputs,
                Saved::new(out.view_mut(), lse.view_mut(), remainder),
            )
        };
        refused(
            with_remainder(Layout::from([8, 2, 8]).at_offset(2)),
            &["remainder has", "address"],
        );
        refused(with_remainder(Layout::strided([8, 2, 8], 24, 10)), &["remainder has", "10"]);
        with_remainder(Layout::strided([8, 2, 8], 28, 12).at_offset(4)).unwrap();
        out.to_f32().unwrap();
    }
}

#[test]
fn bad_input_sends_no_message() {
    let config = Config::new(4, 2, 16);
    let sharding = Sharding::contiguous(&eight_rows(&[0, 8]).unwrap(), 2).unwrap();
    Threads::run(2, |threads| {
        let counting = Counting::new(threads);
        let attention = Attention::new(Device::cpu(), counting.clone())?;
        let plan = attention.plan(&sharding, &config)?;
        counting.take();
        refused(
            attention.forward(&plan, &Operands::random(&Device::cpu(), 8, [4, 2, 16]).inputs()),
            &["q has shape"],
        );
        assert_eq!(counting.take(), [0, 0]);
        Ok::<_, Error>(())
    })
    .unwrap();
}

#[test]
fn a_gpu_that_is_not_there_is_an_error() {
    assert!(matches!(Device::cuda(1 << 20), Err(Error::Unavailable(_))));
}
