"""Times other libraries on the kernel workloads, and with --ours this crate as well.

A library that fails, or whose results differ from the first one's, gets its reason and no time.
One that is not installed stops the run before anything is timed.
"""

import argparse
import importlib.util
import json
import multiprocessing
import subprocess
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from subprocess import PIPE
from threading import Barrier

import torch
from contenders import CONTENDERS, MODULES
from timing import Passes, Problem, Workload, gpu_ms, read_workloads

Scores = dict[str, object]


def prepare(problem: Problem, without: list[str]) -> dict[str, Passes | str]:
    prepared: dict[str, Passes | str] = {}
    first: list[torch.Tensor] = []
    for name, contender in CONTENDERS.items():
        if name in without:
            prepared[name] = "left out"
            continue
        try:
            forward, backward = contender(problem)
            results = [tensor.float() for tensor in (forward().detach(), *backward())]
        except ImportError:
            raise
        except Exception as failure:  # Each library has its own ways to refuse a workload.
            prepared[name] = str(failure)[:160]
            continue
        first = first or results
        errors = [float((a - b).norm() / b.norm()) for a, b in zip(results, first, strict=True)]
        is_right = all(error < 2e-2 for error in errors)
        prepared[name] = (forward, backward) if is_right else f"wrong: differs by {errors}"
    return prepared


class Ours:
    """The scoreboard on one workload. It checks its results at once, and times when told to."""

    def __init__(self, scoreboard: Path, workloads: Path, name: str) -> None:
        self.name, self.folder = name, tempfile.TemporaryDirectory()
        self.out = Path(self.folder.name, "scores.json")
        paths = map(str, (scoreboard.resolve(), workloads, self.out))
        command = [*paths, "--wait", "--only", name]
        self.process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)

    def wait_until_checked(self) -> None:
        assert self.process.stdout
        self.process.stdout.readline()

    def time(self) -> Scores | None:
        """None if it failed, which it has then explained."""
        print(self.process.communicate("\n")[0], end="", flush=True)
        if self.process.returncode:
            return None
        return dict(json.loads(self.out.read_text())["workloads"][self.name])


def measure(
    workload: Workload,
    arguments: argparse.Namespace,
    prepared_everywhere: Barrier,
    gpu_lock: AbstractContextManager[object],
) -> tuple[Scores, Scores | None]:
    """Compiles and checks beside the other workloads, then times with the GPU to itself."""
    try:
        ours = arguments.ours and Ours(arguments.ours[0], arguments.workloads, workload.name)
        prepared = prepare(Problem(workload), arguments.without)
        torch.cuda.empty_cache()
        if ours:
            ours.wait_until_checked()
    except BaseException:
        traceback.print_exc()
        prepared_everywhere.abort()
        raise
    prepared_everywhere.wait()
    with gpu_lock:
        peers: Scores = {}
        for name, passes in prepared.items():
            if isinstance(passes, str):
                peers[name] = passes
            else:
                peers[name] = {"fwd_ms": gpu_ms(passes[0]), "bwd_ms": gpu_ms(passes[1])}
        print(workload.name, json.dumps(peers), flush=True)
        return peers, ours.time() if ours else None


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--ours", type=Path, nargs=2, metavar=("SCOREBOARD", "OUT"))
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--without", nargs="+", default=[], choices=CONTENDERS)
    arguments = parser.parse_args()
    needed = {name: module for name, module in MODULES.items() if name not in arguments.without}
    if missing := " ".join(name for name, module in needed.items() if not is_installed(module)):
        parser.error(f"a peer is missing: install requirements.txt, or pass --without {missing}")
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
        scores = {name: result[index] for name, result in results.items() if result[index]}
        report = {"device": torch.cuda.get_device_name(), "workloads": scores}
        path.write_text(json.dumps(report, indent=1) + "\n")
    if arguments.ours and (failed := [name for name, (_, ours) in results.items() if not ours]):
        raise SystemExit(f"the scoreboard failed on {', '.join(failed)}")


if __name__ == "__main__":
    main()
