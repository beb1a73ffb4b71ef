//! The functions with candle-flash-attn's signatures.

use ringattn::candle::flash::*;

use super::*;

const SLOPES: [f32; 4] = [0.5, 0.25, 0.125, 0.0625];

/// The options that the five functions of either kind are called with, in their order.
fn expectations() -> [Plain<'static>; 5] {
    let causal = Plain { scale: 0.25, ..Plain::causal(8) };
    let windowed = Plain { window: [Some(2), Some(1)], ..causal };
    let slopes = Some(&SLOPES[..]);
    [
        causal,
        windowed,
        Plain { slopes, window: [None; 2], ..causal },
        Plain { slopes, ..windowed },
        Plain { slopes, softcap: Some(0.5), ..windowed },
    ]
}

fn check(outs: [Tensor; 5], inputs: [&Tensor; 3], offsets: [&[u32]; 2]) -> Result<()> {
    let flat = inputs.map(|x| x.flatten_to(D::Minus(3)).unwrap());
    for (out, plain) in outs.iter().zip(expectations()) {
        let expected = plain.packed(flat.each_ref(), offsets)?[0].reshape(inputs[0].shape())?;
        assert_close(out, &expected, 1e-5);
        assert_gradients(
            &loss_of(out)?.backward()?,
            &loss_of(&expected)?.backward()?,
            &inputs,
            1e-5,
        );
    }
    Ok(())
}

#[test]
fn batched() -> Result<()> {
    let (slopes, left, right) = (&Tensor::new(&SLOPES, &Device::Cpu)?, Some(2), Some(1));
    // More plans than are kept, and then the first ones again.
    for keys in [6, 9, 6] {
        let q = &variable(1, (2, 6, 4, 8));
        let (k, v) = (&variable(2, (2, keys, 2, 8)), &variable(3, (2, keys, 2, 8)));
        let outs = [
            flash_attn(q, k, v, 0.25, true)?,
            flash_attn_windowed(q, k, v, 0.25, left, right)?,
            flash_attn_alibi(q, k, v, slopes, 0.25, false)?,
            flash_attn_alibi_windowed(q, k, v, slopes, 0.25, left, right)?,
            flash_attn_alibi_windowed_softcap(q, k, v, Some(slopes), 0.25, left, right, 0.5)?,
        ];
        assert_close(&flash_attn(q, k, v, 0.25, true)?, &outs[0], 0.0);
        check(outs, [q, k, v], [&[0, 6, 12], &[0, 1, 2].map(|row| row * keys as u32)])?;
    }
    Ok(())
}

#[test]
fn variable_length() -> Result<()> {
    let (slopes, left, right) = (&Tensor::new(&SLOPES, &Device::Cpu)?, Some(2), Some(1));
    let rows = [0, 3, 10_u32];
    for keys in [rows, [0, 6, 14]] {
        let (q, shape) = (&variable(1, (10, 4, 8)), (keys[2] as usize, 2, 8));
        let (k, v) = (&variable(2, shape), &variable(3, shape));
        let (cu_q, cu_k) = (&Tensor::new(&rows, &Device::Cpu)?, &Tensor::new(&keys, &Device::Cpu)?);
        let outs = [
            flash_attn_varlen(q, k, v, cu_q, cu_k, 7, 8, 0.25, true)?,
            flash_attn_varlen_windowed(q, k, v, cu_q, cu_k, 7, 8, 0.25, left, right)?,
            flash_attn_varlen_alibi(q, k, v, slopes, cu_q, cu_k, 7, 8, 0.25, false)?,
            flash_attn_varlen_alibi_windowed(q, k, v, slopes, cu_q, cu_k, 7, 8, 0.25, left, right)?,
            flash_attn_varlen_alibi_windowed_softcap(
                q,
                k,
                v,
                Some(slopes),
                cu_q,
                cu_k,
                7,
                8,
                0.25,
                left,
                right,
                0.5,
            )?,
        ];
        check(outs, [q, k, v], [&rows, &keys])?;
    }
    Ok(())
}

#[test]
fn bad_input_is_named() -> Result<()> {
    let (x, past_the_end) = (&random(1, (8, 2, 8)), &Tensor::new(&[0, 9_u32], &Device::Cpu)?);
    let varlen = flash_attn_varlen(x, x, x, past_the_end, past_the_end, 9, 9, 1.0, true);
    assert_refused(varlen, "cu_seqlens[1] is 9");
    assert_refused(flash_attn(x, x, x, 1.0, true), "unexpected rank");
    let (one, two) = (&x.reshape((1, 8, 2, 8))?, &x.reshape((2, 4, 2, 8))?);
    assert_refused(flash_attn(one, two, two, 1.0, true), "the batch axis");
    assert_refused(flash_attn(one, one, one, f32::NAN, true), "scale is NaN");
    Ok(())
}
