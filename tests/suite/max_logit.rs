//! Each head's largest score.

use anyhow::Result;
use ringattn::{Config, DType, Documents, Inputs, Tensor};

use crate::Suite;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    tests!(suite: barely_the_largest, negative_with_options, of_wide_heads, of_nothing, needs_a_buffer_exactly_if_asked_for);
}

/// Scores are sums in f32 and are never rounded, so their maximum gets the tolerance of f32.
fn exactly(problem: &Problem) -> Result<Expected> {
    let mut expected = Expected::new(problem)?;
    let exact = &expected.exact.max_logit;
    expected.tolerances[6] = ringattn::reference::tolerance(exact, exact, DType::F32);
    Ok(expected)
}

/// One score is slightly larger than many equal ones. A softmax that rescales lazily would miss it.
fn barely_the_largest(backend: Backend) -> Result<()> {
    for key in [3, 350, 690] {
        let mut problem = Problem::full(&[2], Heads::new(2, 1, 64))?.with_keys(&[0, 700], 0)?;
        problem.config = problem.config.max_logit();
        problem.operands.q.values.fill(0.5);
        problem.operands.k.set_rows(|row| if row == key { 0.53125 } else { 0.5 });
        close("max_logit", &SOLO.run(backend, &problem)?.max_logit, &[2.125; 2], 0.0)?;
    }
    Ok(())
}

/// All scores are negative. The sinks, the padding and the zeros that fill a tile must not count.
fn negative_with_options(backend: Backend) -> Result<()> {
    let documents = Documents::from_lengths(&[90, 7, 140])?.padded_to(250)?;
    let mut problem = Problem::random(documents, Heads::new(6, 2, 32), 5).with_sinks();
    let Operands { q, k, .. } = &mut problem.operands;
    q.values.iter_mut().for_each(|value| *value = value.abs());
    k.values.iter_mut().for_each(|value| *value = -value.abs());
    let slopes = [0.5, 0.25, 0.1, 0.05, 0.02, 0.0];
    let problem =
        problem.with_options(|config| config.causal().alibi(slopes).dropout(0.5).max_logit());
    let expected = exactly(&problem)?;
    assert!(expected.exact.max_logit.iter().all(|&largest| largest < 0.0));
    for setup in Setup::each_strategy(4).chain([SOLO]) {
        Setup { heads_k_stride: Some(1), repeats: 1, ..setup }
            .check(backend, &problem, &expected)?;
    }
    Ok(())
}

fn of_wide_heads(backend: Backend) -> Result<()> {
    let problem = Problem::causal(&[70, 9], Heads::new(2, 1, 320))?.with_options(Config::max_logit);
    let expected = exactly(&problem)?;
    Setup::each_strategy(2)
        .try_for_each(|setup| setup.check(backend, &problem, &expected).map(drop))
}

fn of_nothing(backend: Backend) -> Result<()> {
    let problem = Problem::causal(&[5], Heads::new(2, 1, 64))?.with_keys(&[0, 0], 0)?.with_sinks();
    let results = SOLO.run(backend, &problem.with_options(Config::max_logit))?;
    assert_eq!(results.max_logit, [f64::NEG_INFINITY; 2]);
    Ok(())
}

fn needs_a_buffer_exactly_if_asked_for(backend: Backend) -> Result<()> {
    let (attention, config) = (solo(backend)?, Config::new(2, 2, 8));
    let documents = Documents::from_lengths(&[3])?;
    let plans =
        [config.clone(), config.max_logit()].map(|config| attention.plan(&documents, &config));
    let x = Tensor::zeros(attention.group().device(), DType::Bf16, [3, 2, 8])?;
    let (inputs, [plain, asking]) = (Inputs::new(&x, &x, &x), plans);
    let (plain, asking) = (plain?, asking?);
    for (made_by, given_to) in [(&plain, &asking), (&asking, &plain)] {
        let mut saved = attention.forward(made_by, &inputs)?;
        let error = attention.forward_into(given_to, &inputs, saved.view_mut()).unwrap_err();
        assert!(error.to_string().contains("max_logit"), "{error}");
    }
    Ok(())
}
