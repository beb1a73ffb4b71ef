//! The attention op on one rank.

use std::sync::Arc;

use ringattn::Batch;

use super::*;

fn config() -> Config {
    Config::new(4, 2, 16).causal()
}

fn qkv() -> [Tensor; 3] {
    [(1, 4), (2, 2), (3, 2)].map(|(seed, heads)| variable(seed, &[TOKENS, heads, 16]))
}

fn with_sinks(qkv: [&Tensor; 3], sinks: &Tensor) -> [Tensor; 2] {
    plain_attention(qkv, |products| {
        let scores = (products / 4.0).masked_fill(&causal_mask(TOKENS).logical_not(), -1e30);
        Tensor::cat(&[scores, sinks.reshape([4, 1, 1]).expand([4, TOKENS, 1], false)], 2)
    })
}

#[test]
fn out_lse_and_sinks_are_differentiable() -> Result<()> {
    let ((attention, _, plan), [q, k, v]) = (planned(Solo, &config())?, qkv());
    let sinks = variable(4, &[4]);
    let saved = Tape::new(&attention).attend(&plan, Inputs::new(&q, &k, &v).sinks(&sinks))?;
    let [out, lse] = with_sinks([&q, &k, &v], &sinks);
    assert_close(&saved.out, &out, 1e-5);
    assert_close(&saved.lse, &lse, 1e-5);

    // One graph serves several backward passes, which use either output or both.
    for input in [&q, &k, &v, &sinks] {
        let both = |out, lse| gradients(&(loss_of(out) + loss_of(lse)), &[input]);
        assert_close(&both(&saved.out, &saved.lse), &both(&out, &lse), 1e-5);
    }
    for (found, expected) in [(&saved.out, &out), (&saved.lse, &lse)] {
        let alone = |result| gradients(&loss_of(result), &[&q, &k, &sinks]);
        assert_close(&alone(found), &alone(expected), 1e-5);
    }
    Ok(())
}

#[test]
fn half_precision() -> Result<()> {
    let (attention, _, plan) = planned(Solo, &config())?;
    // The bounds allow two roundings, to bf16's 8 bits or f16's 11.
    for (kind, bound) in [(Kind::BFloat16, 2_f64.powi(-7)), (Kind::Half, 2_f64.powi(-10))] {
        let narrow = |x: Tensor| x.detach().to_kind(kind).set_requires_grad(true);
        let ([q, k, v], sinks) = (qkv().map(narrow), narrow(random(4, &[4])));
        let out = Tape::new(&attention).attend(&plan, Inputs::new(&q, &k, &v).sinks(&sinks))?.out;
        let [plain, _] = with_sinks([&q, &k, &v], &sinks);
        assert_eq!(out.kind(), kind);
        assert_close(&out, &plain, bound);
        let all = |out| gradients(&loss_of(out), &[&q, &k, &v, &sinks]);
        assert_close(&all(&out), &all(&plain), bound);
    }
    Ok(())
}

#[test]
fn any_strides_and_a_batch_axis_give_the_same_bits() -> Result<()> {
    let (attention, sharding, _) = planned(Solo, &config())?;
    let plan = attention.plan(&Batch::packed(&[sharding.clone(), sharding])?, &config())?;
    type Arrange = fn(&Tensor) -> Tensor;
    let cases: [(&[i64], Arrange); 5] = [
        (&[2, TOKENS, 8, 16], Tensor::shallow_clone),
        (&[8, 2 * TOKENS, 16], |by_head| by_head.transpose(0, 1)),
        (&[2, 8, TOKENS, 16], |by_head| by_head.transpose(1, 2)),
        (&[2 * TOKENS, 8, 40], |larger| larger.slice(2, 3, 35, 2)),
        (&[2 * TOKENS, 1, 16], |one_head| one_head.expand([-1, 8, -1], false)),
    ];
    for (shape, arrange) in cases {
        let source = variable(1, shape);
        let run = |prepare: Arrange| {
            let parts = arrange(&source).split_with_sizes([4, 2, 2], -2);
            let [q, k, v] = [0, 1, 2].map(|part| prepare(&parts[part]));
            let out = Tape::new(&attention).attend(&plan, Inputs::new(&q, &k, &v))?.out;
            anyhow::Ok(joined([gradients(&loss_of(&out), &[&source]), out]))
        };
        assert_close(&run(Tensor::shallow_clone)?, &run(Tensor::contiguous)?, 0.0);
    }
    Ok(())
}

#[test]
fn slices_of_a_fused_projection_are_read_in_place() -> Result<()> {
    let (attention, _, plan) = planned(Solo, &config())?;
    for part in 0..3 {
        let fused = variable(1, &[TOKENS, 8, 16]);
        let qkv = fused.split_with_sizes([4, 2, 2], 1);
        let out = Tape::new(&attention).attend(&plan, Inputs::new(&qkv[0], &qkv[1], &qkv[2]))?.out;
        let before = gradients(&loss_of(&out), &[&fused]);
        // `data` hides the write from autograd. If the op had copied its input, it would miss the write.
        _ = qkv[part].data().zero_();
        assert!(!gradients(&loss_of(&out), &[&fused]).equal(&before), "input {part} was copied");
    }
    Ok(())
}

#[test]
fn a_replay_has_the_same_gradients_and_refuses_another_plan() -> Result<()> {
    let ((attention, _, plan), [q, k, v]) = (planned(Solo, &config().dropout(0.5))?, qkv());
    let (tape, inputs) = (Tape::new(&attention), Inputs::new(&q, &k, &v).seed(1));
    let kept = tch::no_grad(|| tape.attend(&plan, inputs))?;
    assert!(!kept.out.requires_grad());
    let all = |out| gradients(&loss_of(&out), &[&q, &k, &v]);
    let replayed = tape.replay(&plan, inputs, &kept)?.out;
    assert_close(&all(replayed), &all(tape.attend(&plan, inputs)?.out), 0.0);

    let local = attention.plan(&documents(), &config().dropout(0.5).sliding_window(3))?;
    assert_refused(tape.replay(&local, inputs, &kept), "another plan");
    Ok(())
}

#[test]
fn dropping_the_results_frees_the_node() -> Result<()> {
    let (communicator, [q, k, v]) = (Arc::new(Solo), qkv());
    let (attention, _, plan) = planned(communicator.clone(), &config())?;
    let out = Tape::new(&attention).attend(&plan, Inputs::new(&q, &k, &v))?.out;
    // The node holds the last handle, and so the communicator.
    drop((attention, plan));
    assert_eq!(Arc::strong_count(&communicator), 2);
    drop(out);
    assert_eq!(Arc::strong_count(&communicator), 1);
    Ok(())
}

#[test]
fn nothing_at_all() -> Result<()> {
    let ((attention, ..), x) = (planned(Solo, &config())?, variable(1, &[0, 2, 8]));
    let plan = attention.plan(&Documents::from_lengths(&[0])?, &Config::new(2, 2, 8))?;
    Tape::new(&attention).attend(&plan, Inputs::new(&x, &x, &x))?.out.sum(None).backward();
    assert_eq!(x.grad().size(), [0, 2, 8]);
    Ok(())
}

#[test]
fn bad_input_is_named() -> Result<()> {
    let ((attention, _, plan), [q, k, v]) = (planned(Solo, &config())?, qkv());
    let tape = Tape::new(&attention);
    for (k, expected) in [
        (Tensor::new(), "k has no value"),
        (k.to_kind(Kind::Double), "k has type Double"),
        (k.to_kind(Kind::Half), "k has type f16"),
        (k.detach().to_sparse_sparse_dim(1), "k has the layout Sparse"),
        (k.internal_neg_view(), "k has a pending negation"),
        (k.flatten(1, 2), "k has shape [23, 32]"),
        (k.narrow(0, 0, 11), "k has shape [11, 2, 16]"),
    ] {
        assert_refused(tape.attend(&plan, Inputs::new(&q, &k, &v)), expected);
    }
    let inputs = Inputs::new(&q, &k, &v);
    assert_refused(tape.attend(&plan, inputs.sinks(&random(0, &[3]))), "sinks has shape [3");
    assert_refused(tape.attend(&plan, inputs.sinks(&Tensor::new())), "sinks has no value");
    assert_refused(tape.backward(&Tensor::new()), "the loss has no value");
    assert_refused(ringattn_tch::device(Device::Mps), "unsupported");
    assert_refused(ringattn_tch::device(Device::Cuda(1 << 20)), "unavailable");
    Ok(())
}
