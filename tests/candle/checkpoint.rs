//! Recomputed layers on one rank.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ringattn::candle::{Inputs, Tape};
use ringattn::{Config, Documents, Plan, Solo};

use super::*;

/// A global and a local layer's plan, both with dropout.
fn planned() -> Result<(Attention, [Plan; 2])> {
    let (attention, documents) = (attention(Solo)?, Documents::from_lengths(&[5, 7])?);
    let config = Config::new(2, 2, 8).causal().dropout(0.25);
    let global = attention.plan(&documents, &config)?;
    let local = attention.plan(&documents, &config.sliding_window(3))?;
    Ok((attention, [global, local]))
}

#[test]
fn a_checkpoint_changes_no_value_and_no_gradient() -> Result<()> {
    let (attention, plans) = planned()?;
    let (x, gate, unused) = (variable(1, (12, 2, 8)), variable(2, 8), variable(3, 8));
    let weights = [variable(4, (2, 8)), variable(5, (2, 8))];
    let owned = weights.clone();
    let layer = move |tape: &Tape<'_>, [x, gate, _]: [&Tensor; 3]| {
        let (mut x, mut penalty) = (x.broadcast_mul(gate)?, Tensor::new(0_f32, x.device())?);
        for (plan, weight) in plans.iter().zip(&owned) {
            let y = x.broadcast_mul(weight)?;
            let saved = tape.attend(plan, Inputs::new(&y, &y, &x).seed(7))?;
            (x, penalty) = ((x + saved.out)?, (penalty + saved.lse.sqr()?.mean_all()?)?);
        }
        Ok([x, penalty])
    };
    let run = |checkpoints: bool| {
        let (tape, ignored) = (Tape::new(&attention), unused.exp()?);
        let apply = |x: &Tensor| match checkpoints {
            true => tape.checkpoint([x, &gate, &ignored], layer.clone()),
            false => layer(&tape, [x, &gate, &ignored]),
        };
        let [hidden, penalty] = apply(&x)?;
        let [out, _] = apply(&hidden)?;
        let loss = ((loss_of(&out)? + loss_of(&hidden)?)? + penalty)?;
        Result::Ok((tape.backward(&loss)?, loss))
    };
    let (found, expected) = (run(true)?, run(false)?);
    assert_close(&found.1, &expected.1, 0.0);
    assert_gradients(&found.0, &expected.0, &[&x, &gate, &weights[0], &weights[1]], 1e-5);
    Ok(())
}

#[test]
fn a_layer_that_does_not_repeat_its_calls_is_refused() -> Result<()> {
    let (attention, plans) = planned()?;
    let cases: [(&[usize], &str); 3] =
        [(&[1], "another plan"), (&[], "attention calls"), (&[0, 0], "attention calls")];
    for (second_time, expected) in cases {
        let (tape, plans, runs) = (Tape::new(&attention), plans.clone(), AtomicUsize::new(0));
        let [out] = tape.checkpoint([&variable(1, (12, 2, 8))], move |tape, [x]| {
            let mut x = x.clone();
            for &plan in [&[0], second_time][runs.fetch_add(1, Relaxed)] {
                x = tape.attend(&plans[plan], Inputs::new(&x, &x, &x).seed(0))?.out;
            }
            Ok([x])
        })?;
        assert_refused(tape.backward(&out.sum_all()?), expected);
    }
    Ok(())
}
