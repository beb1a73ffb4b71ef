"""Times other libraries on the kernel workloads, and with --ours this crate in turn with them.

A library that fails, or whose results differ from the first one's, gets its reason and no time.
"""

import argparse
import json
import multiprocessing
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from threading import Barrier

import torch
from contenders import CONTENDERS
from timing import Passes, Problem, Workload, gpu_ms, read_workloads

Scores = dict[str, object]


def prepare(problem: Problem) -> dict[str, Passes | str]:
    prepared: dict[str, Passes | str] = {}
    first: list[torch.Tensor] = []
    for name, contender in CONTENDERS.items():
        try:
            forward, backward = contender(problem)
            results = [tensor.float() for tensor in (forward().detach(), *backward())]
        except Exception as failure:  # Each library has its own ways to refuse a workload.
            prepared[name] = str(failure)[:160]
            continue
        first = first or results
        errors = [float((a - b).norm() / b.norm()) for a, b in zip(results, first, strict=True)]
        is_right = all(error < 2e-2 for error in errors)
        prepared[name] = (forward, backward) if is_right else f"wrong: differs by {errors}"
    return prepared


def time_ours(scoreboard: Path, workloads: Path, name: str) -> Scores:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "scores.json")
        subprocess.run([scoreboard.resolve(), workloads, out, "--only", name], check=True)
        return dict(json.loads(out.read_text())["workloads"][name])


def measure(
    workload: Workload,
    arguments: argparse.Namespace,
    compiled: Barrier,
    turn: AbstractContextManager[object],
) -> tuple[Scores, Scores]:
    """Compiles beside the other workloads, then times with the GPU to itself."""
    try:
        prepared = prepare(Problem(workload))
        torch.cuda.empty_cache()
    finally:
        compiled.wait()
    with turn:
        peers: Scores = {}
        for name, passes in prepared.items():
            if isinstance(passes, str):
                peers[name] = passes
            else:
                peers[name] = {"fwd_ms": gpu_ms(passes[0]), "bwd_ms": gpu_ms(passes[1])}
        print(workload.name, json.dumps(peers), flush=True)
        if not arguments.ours:
            return peers, {}
        return peers, time_ours(arguments.ours[0], arguments.workloads, workload.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--ours", type=Path, nargs=2, metavar=("SCOREBOARD", "OUT"))
    parser.add_argument("--only", nargs="+", metavar="NAME")
    arguments = parser.parse_args()
    workloads = {w.name: w for w in read_workloads(arguments.workloads, "kernel")}
    names = list(dict.fromkeys(arguments.only or workloads))
    if unknown := set(names) - workloads.keys():
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(names), spawn) as pool:
        shared = (arguments, manager.Barrier(len(names)), manager.Lock())
        jobs = {name: pool.submit(measure, workloads[name], *shared) for name in names}
        results = {name: job.result() for name, job in jobs.items()}
    paths = [arguments.out, *(arguments.ours or [])[1:]]
    for index, path in enumerate(paths):
        scores = {name: result[index] for name, result in results.items()}
        report = {"device": torch.cuda.get_device_name(), "workloads": scores}
        path.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
