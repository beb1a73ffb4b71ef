#!/usr/bin/env bash
# Builds and runs the README's first Rust example as a new user would: outside this checkout, from
# `cargo package` output and from the last commit by git URL, with and without nvcc, as a binary and
# as a shared library. Then an nvcc that is newer than cudarc appears on the PATH.
source "$(dirname "$0")/tools.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fetch_cuda
cargo package --package ringattn --quiet --no-verify --allow-dirty --target-dir "$work/packed"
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

# These four bytes start every fatbin.
has_kernels() { LC_ALL=C grep -qP '\x50\xed\x55\xba' target/debug/libshared.so; }

fail() {
  echo "$1" >&2
  exit 1
}

unset NVCC CUDA_HOME CUDA_PATH RINGATTN_ARCHS CARGO_TARGET_DIR
with_nvcc=NVCC=$tools/cuda/nvidia/cu13/bin/nvcc
# An installed toolkit cannot be hidden from the build, so it is told to build no kernels instead.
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
    built=$without_nvcc
    has_kernels && built=$with_nvcc
    [[ $built == "$setting" ]] || fail "the library must hold kernels if it was built with nvcc, and only then"
  done
done

echo "examples/ring.rs needs no other crate"
mkdir examples
cp "$work/ringattn/examples/ring.rs" examples
env ${without_nvcc:+"$without_nvcc"} cargo build --quiet --example ring

wheels cuda-newest nvidia-cuda-nvcc==13.5.79.post1 nvidia-{cuda-crt,nvvm}==13.5.79 \
  nvidia-cuda-runtime==13.5.76 nvidia-cuda-cccl==13.3.5.0.6
newest=$tools/cuda-newest/nvidia/cu13/bin

build_without_nvcc() {
  cargo clean --quiet --package ringattn
  cargo build --quiet
  ! has_kernels || fail "a build without nvcc must hold no kernels"
  [[ $(cargo build 2>&1) != *Compiling* ]] || fail "a build without nvcc must not be repeated"
}

build_with_newest() {
  echo "nvcc 13.5 $1"
  cargo build --quiet
  has_kernels || fail "the library must hold kernels once nvcc $1"
  target/debug/user
}

if has_toolkit; then
  echo "skipped, as a toolkit is installed: nvcc appears after a build without it"
else
  mkdir "$work/bin"
  PATH=$work/bin:$PATH
  build_without_nvcc
  printf '#!/usr/bin/env bash\nexec %q "$@"\n' "$newest/nvcc" >"$work/bin/nvcc"
  chmod +x "$work/bin/nvcc"
  build_with_newest "is installed in a folder of the PATH"
  rm "$work/bin/nvcc"
  build_without_nvcc
  PATH=$newest:$PATH build_with_newest "joins the PATH"
fi
# Only a fresh build of cudarc can ask nvcc for its version.
cargo clean --quiet --package cudarc
PATH=$newest:$PATH build_with_newest "is on the PATH from the start"
