//! The parity cases, embedded so that a test program runs anywhere.

use anyhow::Result;
use ringattn::reference::Results;

use crate::expected::{Expected, NAMES, from_tensors};
use crate::file::File;
use crate::problem::Problem;

macro_rules! embed {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!("../../tests/data/parity/", $name, ".safetensors")))),*]
    };
}

pub static CASES: [(&str, &[u8]); 17] = embed![
    "alibi",
    "causal",
    "cross-length",
    "dim-512",
    "dlse",
    "full-f16",
    "gaps",
    "group-7",
    "images",
    "mla",
    "padded-tail",
    "prefix",
    "seqused",
    "sinks",
    "softcap",
    "window",
    "window-both"
];

/// PyTorch's results for the file that `problem` was read from.
pub fn expected(bytes: &[u8], problem: &Problem) -> Result<Expected> {
    Ok(Expected { exact: read_results(bytes, "expected.")?, ..Expected::new(problem)? })
}

/// The tensors whose names are `prefix` and a result's.
pub fn read_results(bytes: &[u8], prefix: &str) -> Result<Results> {
    let mut file = File::new(bytes)?;
    let mut read = |at: usize, axes: usize| -> Result<Vec<f64>> {
        let array = file.floats(&format!("{prefix}{}", NAMES[at]), &vec![("any", None); axes])?;
        Ok(array.into_iter().flat_map(|array| array.values).map(f64::from).collect())
    };
    Ok(from_tensors([
        read(0, 3)?,
        read(1, 2)?,
        read(2, 3)?,
        read(3, 3)?,
        read(4, 3)?,
        read(5, 1)?,
        read(6, 1)?,
    ]))
}
