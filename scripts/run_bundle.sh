#!/usr/bin/env bash
# run [STEP...]: checks and times ringattn on this machine's GPU. scripts/bundle copies it there.
#
# The default steps are suite, memcheck, nccl and scoreboard. Two more are longer: benches, and peers,
# which needs benches/peers/requirements.txt. nccl needs libnccl.so.2 on the library path.
# Each command gets LIMIT seconds. Logs and results go to OUT.
set -uo pipefail
out=$(realpath -m "${OUT:-$(dirname "$0")/results}")
mkdir -p "$out"
cd "$(dirname "$0")" || exit

# The suite and the benchmarks would otherwise skip the GPU, and pass.
export RINGATTN_REQUIRE_GPU=1

status=0
summary=()
attempt() {
  local name=$1 verdict=passed
  shift
  echo "=== $name"
  timeout --kill-after 10 "${LIMIT:-600}" "$@" 2>&1 | tee "$out/$name.log" ||
    { verdict="FAILED with status $?" && status=1; }
  summary+=("$name: $verdict")
}

[[ $# -gt 0 ]] || set -- suite memcheck nccl scoreboard
for step in "$@"; do
  case $step in
    suite) attempt suite ./suite cuda ;;
    memcheck)
      attempt memcheck compute-sanitizer --tool memcheck --error-exitcode 1 \
        ./suite cuda --skip thousand --skip past_2_31
      ;;
    nccl)
      for ranks in 2 4; do
        attempt "nccl-$ranks" ./nccl --share-gpu $ranks
        attempt "nccl-$ranks-killed" ./nccl --share-gpu $ranks --kill $((ranks - 1))
      done
      ;;
    scoreboard) attempt scoreboard ./scoreboard benches/workloads.json "$out/scoreboard.json" ;;
    benches) CRITERION_HOME=$out/criterion attempt benches ./attention --bench '^(cuda|share|enqueue|(plan|growth)/cuda)' ;;
    peers)
      attempt peers python3 benches/peers/gpu.py benches/workloads.json "$out/peers.json" \
        --ours scoreboard "$out/ours.json"
      attempt table python3 benches/peers/compare.py "$out"/{ours,peers}.json --chart "$out/chart.svg"
      ;;
    *) summary+=("$step: no such step") && status=1 ;;
  esac
done
printf '%s\n' "${summary[@]}"
exit $status
