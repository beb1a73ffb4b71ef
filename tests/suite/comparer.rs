//! The checks themselves must be able to fail.

use anyhow::{Result, ensure};
use ringattn_support::expected::tensors_mut;

use crate::Suite;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    tests!(suite: sees_one_wrong_row_and_nan, sees_one_missing_key);
}

fn sees_one_wrong_row_and_nan(backend: Backend) -> Result<()> {
    let problem = Problem::causal(&[50; 40], Heads::new(2, 1, 8))?.with_sinks();
    let mut expected = Expected::new(&problem)?;
    let right = SOLO.check(backend, &problem, &expected)?;
    let faults: [fn(&mut Vec<f64>); 3] = [
        |values| values[1] = f64::NAN,
        |values| _ = values.pop(),
        // The last row takes its neighbour's values.
        |values| {
            let (length, width) = (values.len(), (values.len() / 2000).max(1));
            values.copy_within(length - 2 * width..length - width, length - width);
        },
    ];
    for tensor in 0..6 {
        for (index, fault) in faults.iter().enumerate() {
            let mut wrong = right.clone();
            fault(tensors_mut(&mut wrong)[tensor]);
            let fails = expected.check(&wrong).is_err() && same_bits(&right, &wrong).is_err();
            ensure!(fails, "fault {index} in result {tensor} passed");
        }
        let value = std::mem::replace(&mut tensors_mut(&mut expected.exact)[tensor][1], f64::NAN);
        ensure!(expected.check(&right).is_err(), "NaN in expected result {tensor} passed");
        tensors_mut(&mut expected.exact)[tensor][1] = value;
    }
    Ok(())
}

fn sees_one_missing_key(backend: Backend) -> Result<()> {
    let problem = Problem::causal(&[600], Heads::new(1, 1, 8))?;
    let expected = with_exact_lse(Expected::new(&problem)?);
    SOLO.check(backend, &problem, &expected)?;
    let last_query_misses_a_key = problem.with_options(|config| config.window_left(598));
    ensure!(expected.check(&SOLO.run(backend, &last_query_misses_a_key)?).is_err());
    Ok(())
}
