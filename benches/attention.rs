//! Benchmarks.

#[path = "../examples/support/workloads.rs"]
mod workloads;

fn main() {}
