#!/usr/bin/env bash
# Builds and runs the README's first Rust example as a new user would: outside this checkout, from
# `cargo package` output and from the last commit by git URL, with and without nvcc, as a binary and
# as a shared library.
source "$(dirname "$0")/tools.sh"

repository=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fetch_cuda
cargo package --quiet --no-verify --allow-dirty --target-dir "$work/packed"
mkdir -p "$work/ringattn" "$work/user/src"
tar -xf "$work"/packed/package/ringattn-*.crate -C "$work/ringattn" --strip-components 1

cd "$work/user"
awk '/^```/ && inside { exit } inside; /^```rust/ { inside = 1 }' "$work/ringattn/README.md" >src/main.rs
cat >src/lib.rs <<'RUST'
include!("main.rs");

#[unsafe(no_mangle)]
pub extern "C" fn run() -> i32 {
    println!("{:?}", ringattn::Device::cuda(0));
    i32::from(std::process::Termination::report(main()) != std::process::ExitCode::SUCCESS)
}
RUST

unset NVCC CUDA_HOME CUDA_PATH RINGATTN_ARCHS CARGO_TARGET_DIR
with_nvcc=NVCC=$tools/cuda/nvidia/cu13/bin/nvcc
# A toolkit that is installed cannot be hidden, only declined.
without_nvcc=$(has_toolkit && echo RINGATTN_ARCHS=none || echo)

for source in "path = '$work/ringattn'" "git = 'file://$repository', rev = '$(git -C "$repository" rev-parse HEAD)'"; do
  cat >Cargo.toml <<TOML
[package]
name = "user"
edition = "2024"

[lib]
name = "shared"
crate-type = ["cdylib"]

[dependencies]
ringattn = { $source }

[profile.dev]
debug = false
TOML
  for setting in "$with_nvcc" "$without_nvcc"; do
    echo "ringattn = { $source } ${setting:-and no nvcc}"
    env ${setting:+"$setting"} cargo build --quiet
    target/debug/user
    python3 -c 'import ctypes; exit(ctypes.CDLL("target/debug/libshared.so").run())'
    # Fatbins start with this number.
    built=$without_nvcc
    LC_ALL=C grep -qP '\x50\xed\x55\xba' target/debug/libshared.so && built=$with_nvcc
    if [[ $built != "$setting" ]]; then
      echo "the library must hold kernels if it was built with nvcc, and only then" >&2
      exit 1
    fi
  done
done
