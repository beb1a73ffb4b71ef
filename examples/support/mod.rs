//! What the examples `attend` and `ring` share with the test suite.

#![allow(dead_code, reason = "each program that includes this module uses a part of it")]

pub mod backend;
pub mod expected;
pub mod file;
#[cfg(test)]
pub mod parity;
pub mod problem;
pub mod ranks;
