//! Small seeded problems, and a communicator that counts.

use std::fmt::Debug;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use ringattn::*;

/// The CPU, and the emulated GPUs if they are built. The latter defer their streams, and fault on
/// any access outside live memory.
pub fn devices() -> Vec<fn() -> Device> {
    vec![
        Device::cpu,
        #[cfg(feature = "emulator")]
        || Device::emulated(Family::Sm90).unwrap(),
        #[cfg(feature = "emulator")]
        || Device::emulated(Family::Sm80).unwrap(),
    ]
}

/// Values that f16 holds exactly.
pub fn values(seed: u64, count: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    (0..count).map(|_| half::f16::from_f32(random.random_range(-2.0..2.0)).to_f32()).collect()
}

pub fn tensor(device: &Device, seed: u64, shape: [usize; 3]) -> Tensor {
    Tensor::from_f32(device, &values(seed, shape.iter().product()), DType::Bf16, shape).unwrap()
}

pub struct Layer {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub d_out: Tensor,
}

impl Layer {
    pub fn new(device: &Device, rows: usize, [heads, kv_heads, dim]: [usize; 3]) -> Self {
        let draw = |seed, heads| tensor(device, seed, [rows, heads, dim]);
        Self {
            q: draw(1, heads),
            k: draw(2, kv_heads),
            v: draw(3, kv_heads),
            d_out: draw(4, heads),
        }
    }

    pub fn inputs(&self) -> Inputs<'_> {
        Inputs::new(&self.q, &self.k, &self.v)
    }

    /// Out, dQ, dK and dV, possibly still being computed.
    pub fn enqueue(&self, attention: &Attention, plan: &Plan) -> Result<[Tensor; 4]> {
        let saved = attention.forward(plan, &self.inputs())?;
        let gradients = attention.backward(plan, &self.inputs(), &saved, &self.d_out)?;
        Ok([saved.out, gradients.q, gradients.k, gradients.v])
    }

    pub fn run(&self, attention: &Attention, plan: &Plan) -> Result<Vec<Vec<f32>>> {
        self.enqueue(attention, plan)?.iter().map(Tensor::to_f32).collect()
    }
}

/// Asserts an error whose message has all of `words`, and returns it.
#[track_caller]
pub fn refused<T: Debug>(result: Result<T>, words: &[&str]) -> Error {
    let error = result.unwrap_err();
    assert!(
        words.iter().all(|word| error.to_string().contains(word)),
        "{error:?} ({error}) lacks one of {words:?}"
    );
    error
}

pub struct Counting {
    inner: Threads,
    bytes: [AtomicU64; 2],
}

impl Counting {
    pub fn new(inner: Threads) -> std::sync::Arc<Self> {
        Self { inner, bytes: Default::default() }.into()
    }

    /// The bytes received and sent since the last call.
    pub fn take(&self) -> [u64; 2] {
        self.bytes.each_ref().map(|count| count.swap(0, Relaxed))
    }
}

impl Communicator for Counting {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn size(&self) -> usize {
        self.inner.size()
    }

    fn exchange(&self, exchange: Exchange<'_>) -> Result<()> {
        self.bytes[0].fetch_add(
            exchange.receives.iter().map(|message| message.bytes() as u64).sum(),
            Relaxed,
        );
        self.bytes[1]
            .fetch_add(exchange.sends.iter().map(|message| message.bytes() as u64).sum(), Relaxed);
        self.inner.exchange(exchange)
    }
}
