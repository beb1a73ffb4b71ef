//! The attention op on one rank.

use ringattn::candle::{Inputs, Tape};
use ringattn::{Batch, Config, Documents, Plan, Saved, Sharding, Solo};

use super::*;

const OFFSETS: &[u32] = &[0, 5, 12];

fn config() -> Config {
    Config::new(4, 2, 8).causal()
}

fn planned(config: &Config) -> Result<(Attention, Plan)> {
    let attention = attention(Solo)?;
    let plan = attention.plan(&Documents::from_cu_seqlens(OFFSETS)?, config)?;
    Ok((attention, plan))
}

fn qkv() -> [Tensor; 3] {
    [variable(1, (12, 4, 8)), variable(2, (12, 2, 8)), variable(3, (12, 2, 8))]
}

#[test]
fn out_lse_and_sinks_are_differentiable() -> Result<()> {
    let (attention, plan) = planned(&config().v_dim(16))?;
    let ([q, k, _], v, sinks) = (qkv(), variable(3, (12, 2, 16)), variable(4, 4));
    let Saved { out, lse, .. } =
        Tape::new(&attention).attend(&plan, Inputs::new(&q, &k, &v).sinks(&sinks))?;
    let plain =
        Plain { sinks: Some(&sinks), ..Plain::causal(8) }.packed([&q, &k, &v], [OFFSETS; 2])?;
    assert_close(&out, &plain[0], 1e-5);
    assert_close(&lse, &plain[1], 1e-5);

    // One graph serves several backward passes, which use either output or both.
    let both = |out, lse| loss_of(out)? + loss_of(lse)?;
    let found = both(&out, &lse)?.backward()?;
    assert_gradients(&found, &both(&plain[0], &plain[1])?.backward()?, &[&q, &k, &v, &sinks], 1e-5);
    for (found, expected) in [&out, &lse].into_iter().zip(&plain) {
        let (found, expected) = (loss_of(found)?.backward()?, loss_of(expected)?.backward()?);
        assert_gradients(&found, &expected, &[&q, &k, &sinks], 1e-5);
    }
    Ok(())
}

#[test]
fn the_largest_logits_are_constants_that_a_replay_keeps() -> Result<()> {
    let (attention, cpu) = (attention(Solo)?, &candle_core::Device::Cpu);
    let plan =
        attention.plan(&Documents::from_lengths(&[2])?, &Config::new(2, 2, 1).max_logit())?;
    let x = candle_core::Var::from_slice(&[1f32, 2.0, -3.0, 0.5], (2, 2, 1), cpu)?.into_inner();
    let (tape, inputs) = (Tape::new(&attention), Inputs::new(&x, &x, &x));
    let first = tape.attend(&plan, inputs)?;
    for saved in [tape.replay(&plan, inputs, &first)?, first] {
        let logits = saved.max_logit.expect("the config asks for them");
        assert_eq!((logits.to_vec1::<f32>()?, logits.track_op()), (vec![9.0, 4.0], false));
    }
    Ok(())
}

#[test]
fn any_one_input_may_be_the_only_variable() -> Result<()> {
    let (attention, plan) = planned(&config())?;
    let [q, k, v] = qkv();
    let all = [q, k, v, variable(4, 4)];
    let attend = |[q, k, v, sinks]: &[Tensor; 4]| {
        loss_of(&Tape::new(&attention).attend(&plan, Inputs::new(q, k, v).sinks(sinks))?.out)
    };
    let expected = attend(&all)?.backward()?;
    let constants = all.each_ref().map(Tensor::detach);
    assert!(!attend(&constants)?.track_op());
    for (index, input) in all.iter().enumerate() {
        let mut inputs = constants.clone();
        inputs[index] = input.clone();
        assert_gradients(&attend(&inputs)?.backward()?, &expected, &[input], 0.0);
    }
    Ok(())
}

#[test]
fn the_remainder_reaches_the_backward_pass_and_a_replay() -> Result<()> {
    let (attention, cpu) = (attention(Solo)?, &candle_core::Device::Cpu);
    let plan = attention.plan(&Documents::from_lengths(&[2])?, &Config::new(1, 1, 1))?;
    let narrow =
        |values: [f32; 2]| Tensor::from_slice(&values, (2, 1, 1), cpu)?.to_dtype(DType::BF16);
    // Out lies halfway between two numbers of the type.
    let (k, v) = (narrow([1.0; 2])?, narrow([1.0, 1.0 + 1.0 / 128.0])?);
    let q = Var::from_tensor(&k)?;
    let (tape, inputs) = (Tape::new(&attention), Inputs::new(&q, &k, &v));
    let largest_d_q = |saved: &Saved<Tensor>| -> Result<f64> {
        let d_q = values(saved.out.sum_all()?.backward()?.get(&q).unwrap());
        Ok(d_q.into_iter().map(f64::abs).fold(0.0, f64::max))
    };
    let saved = tape.attend(&plan, inputs)?;
    assert!(largest_d_q(&saved)? < 1e-6);
    assert!(largest_d_q(&tape.replay(&plan, inputs, &saved)?)? < 1e-6);
    let rounded = Saved::without_remainder(saved.out, saved.lse);
    assert!(largest_d_q(&tape.replay(&plan, inputs, &rounded)?)? > 1e-3);
    Ok(())
}

#[test]
fn half_precision() -> Result<()> {
    let (attention, plan) = planned(&config())?;
    // The bounds allow two roundings of a value below 2, to bf16's 8 bits or f16's 11.
    for (dtype, bound) in [(DType::BF16, 2e-2), (DType::F16, 2e-3)] {
        let narrow = |x: Tensor| {
            Var::from_tensor(&x.detach().to_dtype(dtype).unwrap()).unwrap().into_inner()
        };
        let ([q, k, v], sinks) = (qkv().map(narrow), narrow(random(4, 4)));
        let out = Tape::new(&attention).attend(&plan, Inputs::new(&q, &k, &v).sinks(&sinks))?.out;
        let [plain, _] =
            Plain { sinks: Some(&sinks), ..Plain::causal(8) }.packed([&q, &k, &v], [OFFSETS; 2])?;
        assert_eq!(out.dtype(), dtype);
        assert_close(&out, &plain, bound);
        let (found, expected) = (loss_of(&out)?.backward()?, loss_of(&plain)?.backward()?);
        assert_gradients(&found, &expected, &[&q, &k, &v, &sinks], bound);
    }
    Ok(())
}

#[test]
fn any_strides_give_the_same_bits() -> Result<()> {
    let attention = attention(Solo)?;
    let row = Sharding::contiguous(&Documents::from_lengths(&[2, 4])?, 1)?;
    let plan = attention.plan(&Batch::packed(&[row.clone(), row])?, &config())?;
    type Arrange = fn(&Tensor) -> Result<Tensor>;
    let cases: [(&[usize], Arrange); 6] = [
        (&[2, 6, 8, 8], |fused| Ok(fused.clone())),
        (&[8, 12, 8], |by_head| by_head.transpose(0, 1)),
        (&[2, 8, 6, 8], |by_head| by_head.transpose(1, 2)),
        (&[2, 9, 8, 11], |larger| larger.narrow(1, 2, 6)?.narrow(3, 3, 8)),
        (&[12, 8, 8], |last_is_heads| last_is_heads.transpose(1, 2)),
        (&[12, 1, 8], |one_head| one_head.expand((12, 8, 8))),
    ];
    for (shape, arrange) in cases {
        let source = variable(1, shape);
        let run = |prepare: Arrange| {
            let heads =
                |first, count| prepare(&arrange(&source)?.narrow(D::Minus2, first, count)?);
            let (q, k, v) = (heads(0, 4)?, heads(4, 2)?, heads(6, 2)?);
            let out = Tape::new(&attention).attend(&plan, Inputs::new(&q, &k, &v))?.out;
            Result::Ok((loss_of(&out)?.backward()?, out))
        };
        let (found, expected) = (run(|x| Ok(x.clone()))?, run(Tensor::force_contiguous)?);
        assert_close(&found.1, &expected.1, 0.0);
        assert_gradients(&found.0, &expected.0, &[&source], 0.0);
    }
    Ok(())
}

#[test]
fn batches_have_a_leading_axis() -> Result<()> {
    let attention = attention(Solo)?;
    let row = |lengths: &[u32]| Sharding::contiguous(&Documents::from_lengths(lengths)?, 1);
    let rows = [row(&[5, 1])?, row(&[6])?];
    let flat = qkv();
    let [plain, lse] = Plain::causal(8).packed(flat.each_ref(), [&[0, 5, 6, 12]; 2])?;
    for batch in [Batch::packed(&rows)?, Batch::sequential(&rows)?] {
        let [q, k, v] = flat.each_ref().map(|x| x.reshape((2, 6, (), 8)).unwrap());
        let saved = Tape::new(&attention)
            .attend(&attention.plan(&batch, &config())?, Inputs::new(&q, &k, &v))?;
        assert_close(&saved.out, &plain.reshape((2, 6, 4, 8))?, 1e-5);
        assert_close(&saved.lse, &lse.reshape((4, 2, 6))?, 1e-5);
        let (found, expected) = (loss_of(&saved.out)?.backward()?, loss_of(&plain)?.backward()?);
        assert_gradients(&found, &expected, &flat.each_ref(), 1e-5);
    }
    Ok(())
}

#[test]
fn both_passes_drop_what_the_seed_says() -> Result<()> {
    let ((attention, plan), [q, k, v]) = (planned(&config().dropout(0.5))?, qkv());
    let attend = |inputs| Result::Ok(Tape::new(&attention).attend(&plan, inputs)?.out);
    let inputs = Inputs::new(&q, &k, &v);
    let out = attend(inputs.seed(1))?;
    assert_eq!(values(&out), values(&attend(inputs.seed(1))?));
    assert_ne!(values(&out), values(&attend(inputs.seed(2))?));
    assert_refused(attend(inputs), "the seed is missing");
    // The loss is linear in v, so it is v · dV exactly if the masks agree.
    let loss = loss_of(&out)?;
    assert_close(&(loss.backward()?.get(&v).unwrap() * &v)?.sum_all()?, &loss, 1e-4);
    Ok(())
}

#[test]
fn bad_input_is_named() -> Result<()> {
    let ((attention, plan), [q, k, v]) = (planned(&config())?, qkv());
    let (tape, inputs) = (Tape::new(&attention), Inputs::new(&q, &k, &v));
    let with_k = |k: Tensor| tape.attend(&plan, Inputs::new(&q, &k, &v));
    assert_refused(with_k(k.to_dtype(DType::F64)?), "k has type F64");
    assert_refused(with_k(k.to_dtype(DType::F16)?), "k has type f16");
    assert_refused(with_k(k.flatten_from(1)?), "k has shape [12, 16]");
    assert_refused(with_k(k.narrow(0, 0, 11)?), "k has shape [11, 2, 8]");
    assert_refused(with_k(k.reshape((2, 6, 2, 8))?), "the batch axis of q's");
    assert_refused(tape.attend(&plan, inputs.sinks(&random(0, 3))), "sinks has shape [3");
    let sharding = Sharding::contiguous(&Documents::from_cu_seqlens(OFFSETS)?, 1)?;
    assert_refused(tape.tokens_to_heads(&sharding, &random(0, 12)), "needs [rows, heads, ..]");
    assert_refused(tape.gather(&sharding, &random(0, ())), "needs [rows, ..]");
    let saved = tape.attend(&plan, inputs)?;
    let wrong = Saved::new(saved.out.clone(), saved.lse.clone(), saved.out.clone());
    assert_refused(tape.replay(&plan, inputs, &wrong), "the saved remainder has");
    let swapped = Saved::without_remainder(saved.out, saved.lse.t()?);
    assert_refused(tape.replay(&plan, inputs, &swapped), "the saved LSE has");
    Ok(())
}

#[test]
fn a_replay_refuses_the_result_of_another_plan() -> Result<()> {
    let ((attention, global), [q, k, v]) = (planned(&config())?, qkv());
    let plan = |config| attention.plan(&Documents::from_cu_seqlens(OFFSETS)?, &config);
    let (tape, inputs) = (Tape::new(&attention), Inputs::new(&q, &k, &v));
    let saved = tape.attend(&global, inputs)?.map(Tensor::detach);
    assert_refused(tape.replay(&plan(config().sliding_window(3))?, inputs, &saved), "another plan");
    assert_close(&tape.replay(&plan(config())?, inputs, &saved)?.out, &saved.out, 0.0);
    Ok(())
}

#[test]
fn nothing_at_all() -> Result<()> {
    let (attention, x) = (attention(Solo)?, variable(1, (0, 2, 8)));
    let plan = attention.plan(&Documents::from_lengths(&[0])?, &Config::new(2, 2, 8))?;
    let out = Tape::new(&attention).attend(&plan, Inputs::new(&x, &x, &x))?.out;
    assert_eq!(out.sum_all()?.backward()?.get(&x).unwrap().dims(), [0, 2, 8]);
    Ok(())
}

#[test]
fn dropping_the_results_frees_the_graph_although_gradients_stay() -> Result<()> {
    let communicator = std::sync::Arc::new(Solo);
    let (attention, [q, k, v]) = (attention(communicator.clone())?, qkv());
    let plan = attention.plan(&Documents::from_cu_seqlens(OFFSETS)?, &config())?;
    let out = Tape::new(&attention).attend(&plan, Inputs::new(&q, &k, &v))?.out;
    let _gradients = Tape::new(&attention).backward(&out.sqr()?.mul(&q)?.sum_all()?)?;
    // The graph holds the last handle, and so the communicator.
    drop((attention, plan));
    assert_eq!(std::sync::Arc::strong_count(&communicator), 2);
    drop(out);
    assert_eq!(std::sync::Arc::strong_count(&communicator), 1);
    Ok(())
}
