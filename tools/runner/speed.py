"""The steps that measure time. Nothing else uses the GPU while one of them times."""

import json
import sys
import tempfile
import threading
from pathlib import Path

from .process import Process
from .report import Verdict
from .run import Run

# For the largest of the standard workloads.
GIB_FOR_A_WORKLOAD = 4


def list_workloads(run: Run) -> list[str]:
    return run.select(fields["name"] for fields in json.loads(run.workloads.read_text())["kernel"])


def scoreboard(run: Run) -> None:
    names = list_workloads(run)
    at_once = max(1, min(run.jobs, run.machine.room_for(GIB_FOR_A_WORKLOAD)))
    times: dict[str, object] = {}
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, len(names), at_once):
            times |= score_together(run, names[first : first + at_once], Path(folder))
    scores = {"device": run.machine.gpu, "workloads": times}
    (run.out / "scoreboard.json").write_text(json.dumps(scores, indent=1) + "\n")


def score_together(run: Run, names: list[str], folder: Path) -> dict[str, object]:
    """A process for each workload. They check side by side, and then time one at a time."""
    all_checked, gpu_lock = threading.Barrier(len(names)), threading.Lock()
    times: dict[str, object] = {}
    lines: dict[str, str] = {}

    def score(index: int) -> None:
        name, out = names[index], folder / f"{index}.json"
        with run.report.check(name) as check:
            try:
                command = [run.bundle / "scoreboard", run.workloads, out]
                check.process = Process([*command, "--wait", "--only", name], run.budget)
                check.process.expect("checked", 2 * run.timeout)
            finally:
                all_checked.wait()
            with gpu_lock:
                check.process.send("")
                check.process.finish(run.timeout / 2)
        if check.verdict is Verdict.PASSED:
            times[name] = json.loads(out.read_text())["workloads"][name]
            lines[name] = check.output[-1]

    run.side_by_side(score, range(len(names)), len(names))
    run.report.note(*(lines[name] for name in names if name in lines))
    return {name: times[name] for name in names if name in times}


def peers(run: Run) -> None:
    if not (names := list_workloads(run)):
        return
    scripts = run.bundle / "benches/peers"
    ours, theirs = run.out / "ours.json", run.out / "peers.json"
    measure = [scripts / "gpu.py", run.workloads, theirs]
    options = ["--ours", str(run.bundle / "scoreboard"), str(ours), "--only", *names]
    measured = run.execute("peers", [sys.executable, *measure, *options], float("inf"))
    if measured.verdict is Verdict.PASSED:
        compare = [sys.executable, str(scripts / "compare.py"), str(ours), str(theirs)]
        table = run.execute("table", [*compare, "--chart", run.out / "chart.svg"], run.timeout)
        run.report.note(*table.output)


def benches(run: Run) -> None:
    chosen = "^(cuda|share|enqueue|(plan|growth)/cuda)"
    environment = {"CRITERION_HOME": str(run.out / "criterion")}
    run.execute("benches", [run.bundle / "attention", "--bench", chosen], float("inf"), environment)
