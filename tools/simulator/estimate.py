"""Estimates the scoreboard's times on an H100, beside other libraries' measured ones.

Each time is divided by the simulator's bias on that workload, from calibration.json. The ratio is
the best other library's time over ours, for both passes together.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
STANDARD_WORKLOADS = ROOT / "benches/workloads.json"
PEERS = ROOT / "benches/peers/h100.json"
# Simulated over measured time, by workload and pass.
BIASES = json.loads(Path(__file__).with_name("calibration.json").read_text())
USUAL_BIAS = statistics.median(bias for passes in BIASES.values() for bias in passes.values())
# With --quick the longest workloads run as one part in this many.
PARTS = {"llama-4k": 2, "llama-32k": 4, "mha-8k-full": 4, "gemma-8k": 4, "mla-4k": 2}
# With --shares these run on fewer ranks, each with as many tokens. Their stages are all alike.
FEWER_RANKS = {"cp8-one-doc": 3}
MULTIPROCESSORS = 132
DEVICES = {"sm90": "cuda", "sm80": "cuda-sm80"}
PASSES = ("fwd_ms", "bwd_ms")

Workload = dict[str, Any]
Times = dict[str, float]


def cut(workload: Workload, parts: int) -> Workload:
    """One part of its documents, or else of its heads."""
    lengths = workload["seqlens"]
    if len(lengths) >= parts:
        return workload | {"seqlens": lengths[: len(lengths) // parts]}
    return workload | {key: workload[key] // parts for key in ("heads", "kv_heads")}


def simulate(
    workload: Workload, options: argparse.Namespace, rank: int = 0, multiprocessors: int = 0
) -> tuple[Times | None, list[str]]:
    """The simulator's own times, unless it failed, and the lines that it printed."""
    name = workload["name"]
    environment = os.environ | {"SIM_VALUES": "0", "SIM_LOG": "1"}
    if multiprocessors:
        environment["SIM_MULTIPROCESSORS"] = str(multiprocessors)
    if options.profile:
        (options.profile / name).mkdir(parents=True, exist_ok=True)
        environment["SIM_PROFILE"] = str(options.profile / name)
    with tempfile.TemporaryDirectory() as folder:
        given, out = Path(folder, "workloads.json"), Path(folder, "times.json")
        given.write_text(json.dumps({"kernel": [workload]}))
        command = [options.scoreboard, given, out, "--device", DEVICES[options.family]]
        command += ["--estimate", "--rank", str(rank)]
        ran = subprocess.run(command, env=environment, capture_output=True, text=True)
        times = None if ran.returncode else json.loads(out.read_text())["workloads"][name]
    # These two kernels only prepare.
    log = [line for line in ran.stderr.splitlines() if not line.startswith(("fill", "spin"))]
    return times, log


def estimate(workload: Workload, options: argparse.Namespace) -> tuple[Times | None, list[str]]:
    name, is_standard = workload["name"], options.workloads == STANDARD_WORKLOADS
    parts = PARTS.get(name, 1) if options.quick else 1
    raw, log = simulate(cut(workload, parts), options)
    if not raw:
        return None, log
    biases = BIASES.get(name, {}) if options.family == "sm90" else {}
    times = {key: parts * raw[key] / biases.get(key, USUAL_BIAS) for key in PASSES}
    if is_standard:
        times["ratio"] = best_peer_ms(name, options.family) / sum(times.values())
    return {key: round(value, 4) for key, value in times.items() if value}, log


def print_shares(workload: Workload, options: argparse.Namespace, pool: ThreadPoolExecutor) -> None:
    """Runs one KV head on as much of the GPU, for each rank and for a single one."""
    name, parts = workload["name"], workload["kv_heads"]
    ranks = FEWER_RANKS.get(name, int(workload["ranks"]))
    multiprocessors = max(MULTIPROCESSORS // parts, 1)
    lengths = [length * ranks // workload["ranks"] for length in workload["seqlens"]]
    one_head = workload | {"heads": workload["heads"] // parts, "kv_heads": 1, "seqlens": lengths}

    def both_passes(ranks: int, rank: int) -> float:
        raw, log = simulate(one_head | {"ranks": ranks}, options, rank, multiprocessors)
        if not raw:
            sys.exit("\n".join([f"error: {name} failed", *log]))
        return float(sum(raw.values()) / USUAL_BIAS * parts * multiprocessors / MULTIPROCESSORS)

    alone, *shares = pool.map(both_passes, [1] + [ranks] * ranks, [0, *range(ranks)])
    slowest, mean = max(shares), statistics.mean(shares)
    print(
        f"{name:<16} {sum(lengths)} tokens   slowest rank {slowest:.3f} ms   mean {mean:.3f} ms"
        f"   one rank's time over {ranks}: {alone / ranks:.3f} ms   (estimated)",
        flush=True,
    )


def best_peer_ms(workload: str, family: str) -> float:
    """For both passes, or 0 if none ran. FlashAttention-2 alone uses the sm_80 instructions."""
    peers = json.loads(PEERS.read_text())["workloads"].get(workload, {})
    timed = [times for peer, times in peers.items() if family == "sm90" or peer == "fa2"]
    timed = [times for times in timed if isinstance(times, dict)]
    return sum(min((float(times[key]) for times in timed), default=0) for key in PASSES)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/estimate", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="all by default")
    add("--workloads", type=Path, default=STANDARD_WORKLOADS, help="another file gets no ratios")
    add("--family", choices=DEVICES, default="sm90", help="sm80 is set against FlashAttention-2")
    add("--quick", action="store_true", help="run a part of each long workload")
    add("--shares", action="store_true", help="each rank's share of the parallel workloads")
    add("--profile", type=Path, metavar="FOLDER", help="gets the waits of each instruction")
    add("--json", type=Path, metavar="FILE", help="gets the results")
    add("--scoreboard", required=True, help=argparse.SUPPRESS)
    return parser.parse_args()


def chosen_workloads(options: argparse.Namespace) -> list[Workload]:
    try:
        listed = json.loads(options.workloads.read_text())[
            "parallel" if options.shares else "kernel"
        ]
        known = {workload["name"]: workload for workload in listed}
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"error: cannot read workloads from {options.workloads}: {error!r}")
    if unknown := [name for name in options.names if name not in known]:
        sys.exit(f"error: no workload is named {', '.join(unknown)}")
    return [known[name] for name in options.names or known]


def main() -> None:
    options = parse()
    workloads = chosen_workloads(options)
    results: dict[str, Times] = {}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        if options.shares:
            for workload in workloads:
                print_shares(workload, options, pool)
            return
        outcomes = pool.map(lambda workload: estimate(workload, options), workloads)
        for workload, (times, log) in zip(workloads, outcomes, strict=True):
            line = "FAILED"
            if times:
                results[workload["name"]] = times
                line = f"forward {times['fwd_ms']:9.4f} ms   backward {times['bwd_ms']:9.4f} ms"
                line += f"   ratio {times['ratio']:.3f}" if "ratio" in times else ""
                line += "   (estimated)"
            print(f"{workload['name']:<16} {line}", *log, sep="\n    ", flush=True)
    if options.json:
        scores = {"device": "NVIDIA H100 80GB HBM3, estimated", "workloads": results}
        options.json.write_text(json.dumps(scores, indent=1) + "\n")
    if len(results) < len(workloads):
        sys.exit("error: a workload failed")
    if ratios := [times["ratio"] for times in results.values() if "ratio" in times]:
        mean = statistics.geometric_mean(ratios)
        print(f"geometric mean of {len(ratios)} ratios: {mean:.3f} (estimated, not measured)")


if __name__ == "__main__":
    main()
