//! The arithmetic that trainers get wrong.

mod batches;
mod groups;
mod losses;
mod recipes;

use approx::assert_abs_diff_eq;
use ringattn::train::{
    LossScale, Mesh, PaddingMask, Partition, Reduction, Sampler, Targets, sum_gradients,
};
use ringattn::{
    Attention, Communicator, Config, Device, Documents, Error, Group, Inputs, Result, Sharding,
    Solo, Tensor, Threads, ViewMut,
};
use ringattn_support::errors::assert_refused;

const IGNORE: i64 = -100;

fn on_ranks<T: Send>(ranks: usize, body: impl Fn(&Group) -> Result<T> + Sync) -> Vec<T> {
    Threads::run(ranks, |communicator| body(&Group::new(Device::cpu(), communicator)?)).unwrap()
}

fn lengths(lengths: &[usize]) -> Documents {
    Documents::from_lengths(lengths).unwrap()
}

fn causal() -> Config {
    Config::new(1, 1, 1).causal()
}

#[track_caller]
fn assert_close(found: f64, expected: f64) {
    assert_abs_diff_eq!(found, expected, epsilon = 1e-6);
}
