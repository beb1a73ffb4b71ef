#!/usr/bin/env bash
# Runs recipes of the manual as a new user would: in a project outside this checkout, which gets
# the last commit by git URL. Each adapter trains, and the recipe for a GPU runs on the simulator.
source "$(dirname "$0")/tools.sh"

fetch_cuda
use_libtorch
export NVCC=$tools/cuda/nvidia/cu13/bin/nvcc
source="git = \"file://$repository\", rev = \"$(git rev-parse HEAD)\""
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/src"
cd "$work"

# block PAGE LANGUAGE: the first such block of code on a page, with the lines that rustdoc hides.
block() {
  awk -v fence="\`\`\`$2" '/^```/ && inside { exit } inside { sub(/^# /, ""); print } $0 == fence { inside = 1 }' \
    "$repository/docs/$1"
}

# build PAGE: builds src/main.rs with the dependencies that a page lists.
build() {
  {
    printf '[package]\nname = "user"\nedition = "2024"\n\n'
    block "$1" toml | sed "s|git = \"[^\"]*\"|$source|"
  } >Cargo.toml
  # The workspace's versions, so that tch is not built a second time.
  cp "$repository/Cargo.lock" .
  unoptimised build --quiet
}

program=$repository/target/unoptimised/debug/user
for page in candle.md tch.md; do
  block $page rust >src/main.rs
  step build $page
  "$program"
done

printf '#[allow(unused)]\nfn main() -> Result<(), Box<dyn std::error::Error>> {\n%s\n}\n' "$(block api.md rust,no_run)" >src/main.rs
build tch.md
SIM_VALUES=0 step "$repository/scripts/simulate" "$program"
