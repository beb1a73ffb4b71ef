#!/usr/bin/env bash
# Shows that the simulated tests can fail. It swaps two operands in a copy of cuda/ptx/, which the
# emulator never reads, and requires the suite to find wrong values in both families.
source "$(dirname "$0")/tools.sh"

fetch_cuda
copy=target/simulator/planted
rm -rf $copy
mkdir -p $copy
# Files keep their times, so that a second run builds nothing.
cp -Rp Cargo.{toml,lock} README.md benches build build.rs cuda docs examples src support tch tests $copy

header=cuda/ptx/arithmetic.cuh
sed -i 's/\(cvt.rn.bf16x2.f32 %0\), %2, %1;/\1, %1, %2;/' $copy/$header
touch -r $header $copy/$header
if cmp --quiet $header $copy/$header; then
  echo "error: $header no longer has the instruction that this check alters" >&2
  exit 1
fi

# Only the kernels of head dim 64 run below, so the copy builds no others.
for table in cuda/sm{80,90}/instances.inc; do
  sed -i -zE 's/\n[A-Z_]+\([0-9]{3},[^)]*\)//g' "$copy/$table"
  touch -r "$table" "$copy/$table"
done

# With `offline` the dependencies are those that scripts/test has built. The rest runs too briefly
# to be worth optimising.
suite=$(NVCC=$tools/cuda/nvidia/cu13/bin/nvcc RINGATTN_ARCHS=80,90 executables build \
  --manifest-path $copy/Cargo.toml --target-dir "${CARGO_TARGET_DIR:-target}" \
  --config profile.dev.opt-level=0 --features offline --test suite | cut -d' ' -f2-)
for architecture in 90 80; do
  output=$(SIM_ARCHITECTURE=$architecture scripts/simulate "$suite" --exact \
    cuda::kernels::plain::dim_64_bf16 2>&1) || true
  if ! grep "out is off by" <<<"$output"; then
    printf '%s\n' "$output" "error: the planted fault was missed on sm_$architecture" >&2
    exit 1
  fi
done
echo "The planted fault was caught."
