//! What the examples, the benchmarks and the test suite share.

#![allow(dead_code, reason = "each program that includes this module uses a part of it")]

pub mod backend;
pub mod expected;
pub mod file;
#[cfg(test)]
pub mod parity;
pub mod problem;
pub mod ranks;
