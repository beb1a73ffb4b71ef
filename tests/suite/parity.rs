//! Agreement with PyTorch's float64 autograd.

use anyhow::Result;
use ringattn_support::expected::{NAMES, tensors};
use ringattn_support::file::read_problem;
use ringattn_support::parity::{CASES, expected, read_results};

use crate::Suite;
use crate::harness::*;

pub fn register(suite: &mut Suite) {
    for (name, bytes) in CASES {
        suite.add(name, move |backend| replay(backend, name, bytes));
    }
    suite.add_for(|backend| backend == Backend::Cpu, "reference", |_| reference());
}

fn replay(backend: Backend, name: &str, bytes: &[u8]) -> Result<()> {
    let problem = read_problem(bytes)?;
    let expected = expected(bytes, &problem)?;
    SOLO.check(backend, &problem, &expected)?;
    let ranks = match name {
        "causal" | "cross-length" | "full-f16" | "images" | "padded-tail" => Vec::from_iter(2..=8),
        _ => vec![3],
    };
    let setups = ranks.into_iter().flat_map(Setup::each_strategy);
    for (setup, placement) in setups.zip(PLACEMENTS.into_iter().cycle()) {
        for stride in divisors(problem.heads().kv) {
            let setup = Setup { placement, heads_k_stride: Some(stride), ..setup };
            setup.check(backend, &problem, &expected)?;
        }
    }
    Ok(())
}

fn reference() -> Result<()> {
    for (case, bytes) in CASES {
        let (ours, theirs) =
            (read_problem(bytes)?.reference().all()?, read_results(bytes, "expected.")?);
        for ((name, ours), theirs) in NAMES.iter().zip(tensors(&ours)).zip(tensors(&theirs)) {
            // The files hold f32, and so does the config's scale.
            close(&format!("{name} of {case}"), ours, theirs, 1e-5)?;
        }
    }
    Ok(())
}
