//! The emulator must repeat what an H100 did, and round as IEEE 754 says.

use approx::abs_diff_eq;
use half::{bf16, f16};
use serde_json::Value;

use super::{Bench, TestParams};
use crate::DType;
use crate::device::cuda::driver::{Driver, TensorMapSpec};

fn recordings(probe: &str, expected: usize) -> Vec<Value> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/hopper/recorded.jsonl");
    let text = std::fs::read_to_string(path).unwrap();
    let all = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let found: Vec<_> = all.filter(|record| record["probe"] == probe).collect();
    assert_eq!(found.len(), expected);
    found
}

fn number(value: &Value) -> u32 {
    value.as_u64().unwrap() as u32
}

fn numbers(value: &Value) -> Vec<u32> {
    value.as_array().unwrap().iter().map(number).collect()
}

/// The recorded copies move boxes of a `[5, 6, 80]` tensor.
fn recorded_tensor(address: u64, [width, height, depth]: [u32; 3]) -> TensorMapSpec {
    let (extents, strides) = ([80, 6, 5, 1, 1], [160, 960, 0, 0]);
    let (box_extents, swizzle_bytes) = ([width, height, depth, 1, 1], 2 * width);
    TensorMapSpec { address, dtype: DType::Bf16, extents, strides, box_extents, swizzle_bytes }
}

#[test]
fn wgmma_reads_the_recorded_bytes() {
    for record in recordings("wgmma", 32) {
        let expected = numbers(&record["byte_of_mn_k"]);
        let mut arguments = vec![u32::from(record["operand"] == "A")];
        arguments
            .extend(["mn_major", "start", "lbo", "sbo", "mode"].map(|key| number(&record[key])));
        let zeros = vec![0; expected.len()];
        let found = Bench::new(0).run("probe_wgmma", [1, 128, 80_000], &zeros, &arguments);
        assert_eq!(found.unwrap(), expected, "{arguments:?}");
    }
}

#[test]
fn tma_moves_the_recorded_cells() {
    for (probe, result, store) in [("tma_load", "shared", false), ("tma_store", "tensor", true)] {
        for record in recordings(probe, 6) {
            let (bench, expected) = (Bench::new(0), numbers(&record[result]));
            let elements: Vec<u16> = (1..=2400).map(|i| if store { 0 } else { i }).collect();
            let (tensor, shared) = (bench.upload(&elements), bench.upload(&expected));
            let box_extents: [u32; 3] = numbers(&record["box"]).try_into().unwrap();
            let place = [number(&record["shared_offset"]), 2 * box_extents.iter().product::<u32>()];
            let arguments = [&[store.into()], &numbers(&record["at"])[..], &place].concat();

            let spec = recorded_tensor(tensor.address(), box_extents);
            let map = bench.driver.encode_tensor_map(&spec).unwrap();
            // SAFETY: the emulator checks the range.
            unsafe { bench.driver.zero(bench.runtime.stream(), shared.address(), shared.bytes()) }
                .unwrap();
            let params = TestParams { map, ..TestParams::new(&shared, &arguments) };
            bench.launch("probe_tma", [1, 32, 16384], params).unwrap();
            let found: Vec<u32> = if store {
                bench.download::<u16>(&tensor).unwrap().into_iter().map(u32::from).collect()
            } else {
                bench.download(&shared).unwrap()
            };
            assert_eq!(found, expected, "{probe} {arguments:?}");
        }
    }
}

#[test]
fn tensor_maps_are_refused_as_recorded() {
    let record = &recordings("encode_status", 1)[0];
    let good = recorded_tensor(4096, [64, 3, 4]);
    for (case, spec) in [
        ("zero_tokens", TensorMapSpec { extents: [80, 6, 0, 1, 1], ..good }),
        ("base_8_aligned", TensorMapSpec { address: 4104, ..good }),
        ("base_16_aligned", TensorMapSpec { address: 4112, ..good }),
        (
            "stride_of_8_bytes",
            TensorMapSpec { extents: [68, 6, 5, 1, 1], strides: [136, 816, 0, 0], ..good },
        ),
        ("box_257", TensorMapSpec { box_extents: [64, 1, 257, 1, 1], ..good }),
        ("box_wider_than_swizzle", TensorMapSpec { box_extents: [72, 3, 4, 1, 1], ..good }),
        (
            "box_wider_than_dim",
            TensorMapSpec { extents: [32, 6, 5, 1, 1], strides: [64, 384, 0, 0], ..good },
        ),
    ] {
        let refused = Bench::new(0).driver.encode_tensor_map(&spec).is_err();
        assert_eq!(refused, number(&record[case]) != 0, "{case}");
    }
}

#[test]
fn warp_matrices_have_the_recorded_layouts() {
    let expected = numbers(&recordings("warp_layouts", 1)[0]["out"]);
    for half in [0, 1] {
        let found = Bench::new(0).run("probe_warp_layouts", [1, 32, 1024], &[0; 896], &[half]);
        assert_eq!(found.unwrap(), expected);
    }
}

fn apply(operation: u32, inputs: &[u32]) -> impl Iterator<Item = (u32, u32)> {
    let arguments = [operation, inputs.len() as u32];
    let outputs = Bench::new(0).run("probe_arithmetic", [1, 32, 0], inputs, &arguments).unwrap();
    inputs.iter().copied().zip(outputs)
}

/// Every sign and exponent, and each tie of both 16-bit types with its neighbours.
fn awkward_floats() -> Vec<u32> {
    (0..1 << 20).flat_map(|high: u32| [0, 1, 0xFFF].map(|low| high << 12 | low)).collect()
}

#[test]
fn conversions_round_to_nearest_even() {
    let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    let floats = awkward_floats();
    for (x, found) in apply(0, &floats) {
        let expected = bf16::from_f32(f32::from_bits(x));
        assert!(same(bf16::from_bits(found as u16).into(), expected.into()), "{x:#x}");
    }
    for (x, found) in apply(1, &floats) {
        let expected = f16::from_f32(f32::from_bits(x));
        assert!(same(f16::from_bits(found as u16).into(), expected.into()), "{x:#x}");
    }
    for (x, found) in apply(2, &Vec::from_iter(0..1 << 16)) {
        assert!(same(f32::from_bits(found), f16::from_bits(x as u16).into()), "{x:#x}");
    }
}

#[test]
fn ex2_is_as_precise_as_the_hardware_and_flushes() {
    for (x, found) in apply(3, &awkward_floats()) {
        let (x, found) = (f32::from_bits(x), f32::from_bits(found));
        let expected = if x < -126.0 { 0.0 } else { x.exp2() };
        let close =
            found == expected || abs_diff_eq!(found / expected, 1.0, epsilon = 3.0 * f32::EPSILON);
        assert!(close || x.is_nan() && found.is_nan(), "2^{x} is {expected}, not {found}");
    }
}
