//! Attention over two sets of keys, merged.

use ringattn::candle::{Inputs, Tape};
use ringattn::{Batch, Config, Documents, Saved, Sharding, Solo};

use super::*;

const KEYS: usize = 9;

/// Takes `[2, tokens, heads, dim]` tensors, and cuts the keys at `cut`.
fn merged([q, k, v]: [&Tensor; 3], sinks: Option<&Tensor>, cut: usize) -> Result<Saved<Tensor>> {
    let attention = attention(Solo)?;
    let tape = Tape::new(&attention);
    let part = |first, keys, sinks: Option<&Tensor>| {
        let documents = Documents::from_lengths(&[q.dim(1)?])?.with_keys(&[0, keys], keys)?;
        let batch = Batch::packed(&vec![Sharding::contiguous(&documents, 1)?; 2])?;
        let (k, v) = (k.narrow(1, first, keys)?, v.narrow(1, first, keys)?);
        let inputs = sinks.into_iter().fold(Inputs::new(q, &k, &v), Inputs::sinks);
        tape.attend(&attention.plan(&batch, &Config::new(4, 2, 8))?, inputs)
    };
    tape.merge(&part(0, cut, sinks)?, &part(cut, k.dim(1)? - cut, None)?)
}

#[test]
fn a_merge_has_the_values_and_gradients_of_attention_over_all_keys() -> Result<()> {
    let keys = |seed| variable(seed, (2, KEYS, 2, 8));
    let (q, k, v, logits) = (variable(1, (2, 5, 4, 8)), keys(2), keys(3), variable(4, 4));
    let flat = [&q, &k, &v].map(|x| x.flatten_to(1).unwrap());
    for (sinks, cut) in [(None, 0), (None, 4), (Some(&logits), 4), (Some(&logits), KEYS)] {
        let plain = Plain { window: [None; 2], sinks, ..Plain::causal(8) };
        let [out, lse] = plain.packed(flat.each_ref(), [&[0, 5, 10], &[0, 9, 18]])?;
        let found = merged([&q, &k, &v], sinks, cut)?;
        assert_close(&found.out.flatten_to(1)?, &out, 1e-5);
        assert_close(&found.lse.flatten_from(1)?, &lse, 1e-5);
        for (found, expected) in [(&found.out, &out), (&found.lse, &lse)] {
            let (found, expected) = (loss_of(found)?.backward()?, loss_of(expected)?.backward()?);
            let inputs = [&q, &k, &v, &logits].into_iter().filter(|x| expected.get(x).is_some());
            assert_gradients(&found, &expected, &Vec::from_iter(inputs), 1e-5);
        }
    }
    Ok(())
}

#[test]
fn queries_that_see_nothing_in_either_part_get_no_gradient() -> Result<()> {
    let (q, none) = (variable(1, (2, 5, 4, 8)), random(2, (2, 0, 2, 8)));
    let gradients = loss_of(&merged([&q, &none, &none], None, 0)?.out)?.backward()?;
    assert_close(gradients.get(&q).unwrap(), &q.zeros_like()?, 0.0);
    Ok(())
}

#[test]
fn parts_of_other_shapes_are_refused() -> Result<()> {
    let (attention, out) = (attention(Solo)?, random(1, (6, 4, 8)));
    let part = |out: &Tensor, lse| Saved::without_remainder(out.clone(), random(2, lse));
    let tape = Tape::new(&attention);
    let (good, flipped) = (part(&out, (4, 6)), part(&out, (6, 4)));
    assert_refused(tape.merge(&good, &part(&out.unsqueeze(0)?, (4, 6))), "out has shape [1, 6");
    assert_refused(tape.merge(&flipped, &flipped), "lse has shape [6, 4");
    Ok(())
}
