//! The devices to test on, a check of error messages, and a communicator that counts bytes.

use std::fmt::Debug;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ringattn::*;
use ringattn_support::problem::{Array, seeded};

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

pub fn tensor(device: &Device, seed: u64, shape: [usize; 3]) -> Tensor {
    Array::random(shape, DType::Bf16, &mut seeded(seed)).upload(device).unwrap()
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
