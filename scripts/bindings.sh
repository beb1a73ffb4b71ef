#!/usr/bin/env bash
# scripts/bindings.sh [--check]: writes the Rust side of the C headers, or checks that it is current.
# The output is committed, so that users need no libclang.
source "$(dirname "$0")/tools.sh"
mode=${1:-}

fetch_cuda
fetch_nccl
wheels clang libclang==18.1.1
cargo install --quiet --debug --locked --root "$tools" bindgen-cli@0.73.2
export LIBCLANG_PATH=$tools/clang/clang/native

# generate OUTPUT BINDGEN_ARGUMENT... -- CLANG_ARGUMENT...
generate() {
  local output=$1 bindings
  shift
  # The libclang wheel has no stddef.h of its own.
  bindings=$("$tools/bin/bindgen" --rust-target 1.100 --rust-edition 2024 --no-include-path-detection \
    --rustfmt-configuration-file "$PWD/rustfmt.toml" "$@" -isystem "$(c++ -print-file-name=include)")
  if [[ $mode != --check ]]; then
    echo "$bindings" >"$output"
  elif ! diff -u "$output" - <<<"$bindings"; then
    echo "$output is out of date: run scripts/bindings.sh" >&2
    exit 1
  fi
}

generate src/comm/nccl/bindings.rs "$tools/nccl/nvidia/nccl/include/nccl.h" \
  --no-doc-comments --no-layout-tests --no-prepend-enum-name --merge-extern-blocks \
  --allowlist-function 'nccl(Get(Version|UniqueId|ErrorString|LastError)|Group(Start|End)|Send|Recv|Broadcast)' \
  --allowlist-function 'ncclComm(InitRankConfig|Finalize|Destroy|Abort|GetAsyncError|Count|UserRank)' \
  --allowlist-var 'NCCL_(VERSION_CODE|UNIQUE_ID_BYTES)' \
  -- -I "$tools/cuda/nvidia/cu13/include"

generate src/device/cuda/params.rs cuda/params.h \
  --no-doc-comments --no-layout-tests --no-prepend-enum-name --explicit-padding --with-derive-default \
  --with-derive-custom-struct '.*=bytemuck::Pod,bytemuck::Zeroable' \
  -- -Wno-pragma-once-outside-header
