//! The function with flash-attn's arguments.

use ringattn_tch::{FlashOptions, flash_attn_varlen_func};

use super::*;

fn qkv(keys: i64) -> [Tensor; 3] {
    [variable(1, &[TOKENS, 4, 16]), variable(2, &[keys, 2, 16]), variable(3, &[keys, 2, 16])]
}

fn flash([q, k, v]: &[Tensor; 3], offsets: [&[i64]; 2], options: FlashOptions) -> Result<Tensor> {
    let [of_q, of_k] = offsets.map(|offsets| Tensor::from_slice(offsets).to_kind(Kind::Int));
    Ok(flash_attn_varlen_func(q, k, v, &of_q, &of_k, TOKENS, TOKENS, options)?)
}

#[track_caller]
fn assert_same(found: &Tensor, expected: &Tensor, qkv: &[Tensor; 3]) {
    assert_close(found, expected, 1e-5);
    let all = |out| gradients(&loss_of(out), &qkv.each_ref());
    assert_close(&all(found), &all(expected), 1e-5);
}

#[test]
fn masks_are_those_of_flash_attn() -> Result<()> {
    let (qkv, defaults) = (qkv(TOKENS), FlashOptions::default());
    let both_sides = |left, right| causal_mask(left).logical_or(&causal_mask(right).tr());
    for (causal, window_size, mask) in [
        (false, (-1, -1), both_sides(TOKENS, TOKENS)),
        (true, (-1, -1), causal_mask(TOKENS)),
        (true, (3, 5), causal_mask(3)),
        (false, (3, 5), both_sides(3, 5)),
    ] {
        let out = flash(&qkv, [&OFFSETS; 2], FlashOptions { causal, window_size, ..defaults })?;
        assert_same(&out, &pytorch_attention(qkv.each_ref(), &mask), &qkv);
    }
    Ok(())
}

#[test]
fn scale_softcap_and_alibi_with_more_keys_than_queries() -> Result<()> {
    let (qkv, slopes) = (qkv(30), Tensor::from_slice(&[0.5_f32, 0.25, 0.125, 0.0]));
    let options = FlashOptions {
        softmax_scale: Some(0.7),
        softcap: 2.0,
        alibi_slopes: Some(&slopes),
        ..FlashOptions::default()
    };
    let count = |count| Tensor::arange(count, (Kind::Double, Device::Cpu));
    let distances = (count(TOKENS).unsqueeze(1) + (30 - TOKENS) - count(30)).abs();
    let [expected, _] = plain_attention(qkv.each_ref(), |products| {
        (products * 0.35).tanh() * 2.0 - slopes.reshape([4, 1, 1]) * &distances
    });
    assert_same(&flash(&qkv, [&[0, TOKENS], &[0, 30]], options)?, &expected, &qkv);
    Ok(())
}

#[test]
fn dropout_follows_the_manual_seed() -> Result<()> {
    let (qkv, options) = (qkv(TOKENS), FlashOptions { dropout_p: 0.5, ..FlashOptions::default() });
    let attend = || flash(&qkv, [&OFFSETS; 2], options);
    // No other test draws from libtorch's generator.
    tch::manual_seed(1);
    let (first, second) = (attend()?, attend()?);
    tch::manual_seed(1);
    assert!(first.equal(&attend()?) && !first.equal(&second));
    Ok(())
}

#[test]
fn bad_input_is_named() {
    let (qkv, defaults) = (qkv(TOKENS), FlashOptions::default());
    assert_refused(flash(&qkv, [&[0, 9, 4]; 2], defaults), "cu_seqlens[2] is 4");
    let always = FlashOptions { dropout_p: 1.0, ..defaults };
    assert_refused(flash(&qkv, [&OFFSETS; 2], always), "dropout is 1");
    let by_sample = FlashOptions { alibi_slopes: Some(&random(0, &[3, 4])), ..defaults };
    assert_refused(flash(&qkv, [&OFFSETS; 2], by_sample), "alibi_slopes has shape [3, 4]");
    let ([q, k, v], floats) = (&qkv, &Tensor::from_slice(&[0.0, 23.0]));
    let outcome = flash_attn_varlen_func(q, k, v, floats, floats, 0, 0, defaults);
    assert_refused(outcome, "cu_seqlens_q has type Double");
}
