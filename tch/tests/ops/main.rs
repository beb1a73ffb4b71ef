//! The tch ops, against libtorch's own.

mod attend;
mod failures;
mod flash;
mod model;
mod ranks;

use anyhow::Result;
use rand::{RngExt, SeedableRng};
use ringattn::{Attention, Communicator, Config, Documents, Plan, Sharding, Solo, Threads};
use ringattn_tch::{Inputs, Tape};
use tch::{Device, Kind, Tensor};

const OFFSETS: [i64; 4] = [0, 13, 14, 23];
const TOKENS: i64 = 23;

fn documents() -> Documents {
    Documents::from_cu_seqlens(&OFFSETS).unwrap()
}

/// One rank's handle and plan for its share of [`documents`].
fn planned(
    communicator: impl Communicator,
    config: &Config,
) -> Result<(Attention, Sharding, Plan)> {
    let sharding = Sharding::zigzag(&documents(), communicator.size())?;
    let attention = Attention::new(ringattn_tch::device(Device::Cpu)?, communicator)?;
    let plan = attention.plan(&sharding, config)?;
    Ok((attention, sharding, plan))
}

/// Values from -1 to 1. libtorch's own generator is shared by all threads, and so does not repeat.
fn random(seed: u64, shape: &[i64]) -> Tensor {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let values = (0..shape.iter().product()).map(|_| random.random_range(-1.0..1.0_f32));
    Tensor::from_slice(&Vec::from_iter(values)).reshape(shape)
}

fn variable(seed: u64, shape: &[i64]) -> Tensor {
    random(seed, shape).detach().set_requires_grad(true)
}

/// A loss in which each element has a weight of its own.
fn loss_of(tensor: &Tensor) -> Tensor {
    (tensor * random(99, &tensor.size())).sum(Kind::Float)
}

/// The gradients of all `inputs`, in one vector. The graph is kept for another pass.
fn gradients(loss: &Tensor, inputs: &[&Tensor]) -> Tensor {
    joined(Tensor::run_backward(&[loss], inputs, true, false))
}

fn joined(tensors: impl IntoIterator<Item = Tensor>) -> Tensor {
    Tensor::cat(&Vec::from_iter(tensors.into_iter().map(|tensor| tensor.flatten(0, -1))), 0)
}

/// `bound` is relative to the largest expected element.
#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor, bound: f64) {
    assert_eq!(found.size(), expected.size());
    let largest = |tensor: Tensor| tensor.abs().max().double_value(&[]);
    let expected = expected.to_kind(Kind::Double);
    let (error, scale) = (largest(found - &expected), largest(expected));
    assert!(scale > 0.0 && error <= bound * scale, "off by {error} in {scale}");
}

#[track_caller]
fn assert_refused<T, E: std::fmt::Display>(result: Result<T, E>, expected: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.contains(expected), "{message}");
}

/// `[tokens, tokens]`: whether a query sees a key of its document, at most `window` before its own.
fn causal_mask(window: i64) -> Tensor {
    let document = |token| OFFSETS.partition_point(|&offset| offset <= token);
    let sees =
        |query, key| document(query) == document(key) && (0..=window).contains(&(query - key));
    let mask = (0..TOKENS * TOKENS).map(|index| sees(index / TOKENS, index % TOKENS));
    Tensor::from_slice(&Vec::from_iter(mask)).reshape([TOKENS, TOKENS])
}

/// PyTorch's own attention, on `[tokens, heads, dim]` tensors.
fn pytorch_attention([q, k, v]: [&Tensor; 3], mask: &Tensor) -> Tensor {
    let [q, k, v] = [q, k, v].map(|x| x.transpose(0, 1).unsqueeze(0));
    let out = Tensor::scaled_dot_product_attention(&q, &k, &v, Some(mask), 0.0, false, None, true);
    out.squeeze_dim(0).transpose(0, 1)
}

/// Out and LSE from their definition, in f64. `shape` makes scores of `[heads, queries, keys]`
/// products, and may append keys that have no value.
fn plain_attention([q, k, v]: [&Tensor; 3], shape: impl Fn(Tensor) -> Tensor) -> [Tensor; 2] {
    let (heads, keys) = (q.size()[1], k.size()[0]);
    let [q, k, v] = [q, k, v].map(|x| {
        let repeated = x.repeat_interleave_self_int(heads / x.size()[1], 1, None);
        repeated.transpose(0, 1).to_kind(Kind::Double)
    });
    let scores = shape(q.matmul(&k.transpose(1, 2)));
    let out = scores.softmax(-1, None).narrow(2, 0, keys).matmul(&v);
    [out.transpose(0, 1), scores.logsumexp(-1, false)]
}
