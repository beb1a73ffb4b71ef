//! Each kernel of `faults.cu` must pass as written, and be caught in each of its mistakes.

use super::{Bench, TestParams};
use crate::device::cuda::driver::{Driver, Family};

/// For a mistake that leaves NaN in the result, as the poison of unfinished work.
const POISONED: &str = "poisoned";

/// `symptoms` holds the words that must report each of the kernel's mistakes, in order.
fn check(kernel: &str, blocks: usize, symptoms: &[&str]) {
    let words = Vec::from_iter(0..1024);
    for seed in 0..8 {
        let run = |mistake| Bench::new(seed).run(kernel, [blocks, 128, 1024], &words, &[mistake]);
        assert_eq!(run(0).unwrap()[128..256], words[..128]);
        for (mistake, &symptom) in (1..).zip(symptoms) {
            if symptom == POISONED {
                assert!(run(mistake).unwrap()[128..256].contains(&u32::MAX), "mistake {mistake}");
                continue;
            }
            let report = run(mistake).expect_err(symptom).to_string();
            for expected in [symptom, kernel, "faults.cu:"] {
                assert!(
                    report.contains(expected),
                    "mistake {mistake}: no `{expected}` in {report}"
                );
            }
        }
    }
}

#[test]
fn mistakes_around_a_bulk_load() {
    let symptoms = [
        "missing wait: a copy to byte",
        "missing proxy fence: warp 0 read byte 0",
        "missing wait: a copy to byte",
        "expects 496 bytes, but its loads bring 512",
        "deadlock\n  block 0, from thread 0: mbar_wait",
        "holds no barrier",
    ];
    check("through_bulk_load", 1, &symptoms);
}

#[test]
fn mistakes_around_a_bulk_store() {
    let symptoms = [
        "missing proxy fence: warp 0 wrote byte 0",
        "missing wait: the thread exits during this store",
        "after this instruction began to read it",
        "invalid tensor map",
    ];
    check("through_bulk_store", 1, &symptoms);
}

#[test]
fn mistakes_around_wgmma() {
    let symptoms = [
        "missing proxy fence: warp 0 wrote byte 0",
        POISONED,
        "missing wait: the thread exits during this wgmma",
        "missing wgmma_fence",
        POISONED,
    ];
    check("through_wgmma", 1, &symptoms);
}

#[test]
fn mistakes_around_cp_async() {
    check("through_cp_async", 1, &["missing wait", POISONED, "divergent warp", "deadlock"]);
}

#[test]
fn bad_addresses() {
    let symptoms = [
        "at byte 4096 of the nearest, which has 4096",
        "out of bounds",
        "out of bounds: 4 bytes at byte 1024 of 1024 of shared memory",
        "misaligned",
        "misaligned: byte 4 of shared memory",
    ];
    check("through_addresses", 1, &symptoms);
}

#[test]
fn a_spin_that_never_ends() {
    check("through_turns", 4, &["a spin on global memory"]);
}

#[test]
fn a_kernel_may_use_neither_freed_memory_nor_another_devices() {
    let (owner, stranger) = (Bench::new(0), Bench::new(0));
    let data = owner.upload(&[0u32; 1024]);
    let params = TestParams::new(&data, &[]);
    let attempt = |bench: &Bench| {
        bench.launch("through_addresses", [1, 128, 1024], params)?;
        bench.runtime.synchronize(bench.runtime.stream())
    };
    attempt(&owner).unwrap();
    assert!(attempt(&stranger).unwrap_err().to_string().contains("no live allocation"));
    attempt(&owner).unwrap();
    drop(data);
    assert!(attempt(&owner).unwrap_err().to_string().contains("no live allocation"));
}

#[test]
fn shared_memory_is_that_of_the_smallest_gpu() {
    for (family, limit) in [(Family::Sm80, 99 << 10), (Family::Sm90, 227 << 10)] {
        let driver = super::Emulated::new(family, 0);
        assert!(driver.kernel(family, "through_turns", limit).is_ok());
        assert!(driver.kernel(family, "through_turns", limit + 1).is_err());
    }
}
