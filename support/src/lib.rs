//! What ringattn's tests, examples and benchmarks share. It uses the public API alone.
//!
//! Most of them make a [`problem::Problem`], run it on a [`backend::Backend`] as a [`ranks::Job`],
//! and compare the results with what is [`expected::Expected`].

pub mod backend;
pub mod errors;
pub mod expected;
pub mod file;
pub mod heap;
pub mod lone_rank;
pub mod parity;
pub mod passes;
pub mod problem;
pub mod ranks;
pub mod stopwatch;
#[cfg(feature = "candle")]
pub mod unfused;
pub mod workloads;
