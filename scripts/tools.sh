# shellcheck shell=bash
# Sourced by the other scripts: enters the repository, and fetches pinned tools into .tools.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
repository=$PWD
tools=$PWD/.tools
# Lets every profile and set of features share one build of the kernels.
export RINGATTN_CACHE=${RINGATTN_CACHE:-$PWD/target/kernels}

# The features of every test build. `offline` is `candle` without the `train` example's downloads.
# shellcheck disable=SC2034
test_features=emulator,offline

# step COMMAND...: announces a command, and runs it.
step() {
  echo "=== $* (at ${SECONDS}s)"
  "$@"
}

# wheels FOLDER REQUIREMENT...: makes .tools/FOLDER hold these Python packages.
wheels() {
  local folder=$tools/$1
  shift
  if [[ ! -f $folder/pins || $(<"$folder/pins") != "$*" ]]; then
    echo "Fetching $* into $folder" >&2
    rm -rf "$folder"
    PIP_ROOT_USER_ACTION=ignore \
      python3 -m pip install --quiet --disable-pip-version-check --target "$folder" "$@" >&2
    echo "$*" >"$folder/pins"
  fi
}

# nvcc, its headers and the disassembler. build.rs looks here if it finds no toolkit.
fetch_cuda() {
  # cargo cannot tell that nvcc has appeared, and would keep a build without kernels.
  [[ -d $tools/cuda ]] || touch build.rs
  wheels cuda nvidia-{cuda-nvcc,cuda-crt,nvvm}==13.0.88 nvidia-cuda-runtime==13.0.96 \
    nvidia-cuda-cccl==13.0.85 nvidia-cuda-{cuobjdump,nvdisasm}==13.5.76
}

# Searches as build/nvcc.rs does.
has_toolkit() {
  local path=${CUDA_HOME:+$CUDA_HOME/bin:}${CUDA_PATH:+$CUDA_PATH/bin:}$PATH:/usr/local/cuda/bin
  [[ -n ${NVCC:-} || -n $(PATH=$path type -P nvcc) ]]
}

ensure_nvcc() {
  [[ ${RINGATTN_ARCHS:-} == none ]] || has_toolkit || fetch_cuda
}

fetch_nccl() {
  wheels nccl nvidia-nccl-cu13==2.28.9
}

# Makes tch use the CPU part of PyTorch's wheel, in the version that it asks for. That part links
# two small CUDA libraries, but needs no GPU.
use_libtorch() {
  wheels torch --no-deps --no-compile torch==2.16.0 nvidia-cuda-{runtime,cupti}==13.2.86
  export LIBTORCH=$tools/torch/torch
  export LD_LIBRARY_PATH=$LIBTORCH/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  # tch would link this, and it needs gigabytes of other libraries.
  rm -f "$LIBTORCH/lib/libtorch_cuda.so"
}

# unoptimised COMMAND...: cargo, for code that takes far longer to optimise than to run. All projects
# share one folder, so that each dependency builds once.
unoptimised() {
  CARGO_TARGET_DIR=$repository/target/unoptimised \
    cargo "$1" --config "$repository/scripts/unoptimised.toml" "${@:2}"
}

# executables COMMAND [OPTION...]: runs cargo, and prints the name and path of each program built.
executables() {
  cargo "$@" --message-format json-render-diagnostics | python3 -c '
import json, sys
for message in map(json.loads, sys.stdin):
    if message.get("executable"):
        print(message["target"]["name"], message["executable"])'
}
