"""Checks and times ringattn on this machine's GPU, and ends with a report to paste into a bug.

steps, of which the first six are the default:
  smoke       a test of each kernel
  scoreboard  checks and times each workload
  nccl        two and four ranks over NCCL, also with one killed
  suite       the other tests, but for the huge ones
  memcheck    a few tests under compute-sanitizer
  huge        the tests that need many GiB, or a thousand repeats
  peers       times other libraries too; needs benches/peers/requirements.txt
  benches     criterion's benchmarks

The status is 0 only if every chosen check ran and passed, but for tests that the suite ignores on
this kind of machine, which the report names.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from .machine import examine
from .nccl import nccl
from .process import Budget
from .report import Report
from .run import Run
from .speed import benches, peers, scoreboard
from .suite import huge, memcheck, smoke, suite

DEFAULT_STEPS = [smoke, scoreboard, nccl, suite, memcheck, huge]
STEPS = {step.__name__: step for step in [*DEFAULT_STEPS, peers, benches]}
# The memory of one CUDA context and an ordinary test.
GIB_FOR_A_JOB = 1.5


def positive(text: str) -> int:
    if (number := int(text)) <= 0:
        raise ValueError(text)
    return number


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help="run in the order given")
    add("--budget", type=positive, default=570, metavar="SECONDS", help="for the whole run (570)")
    add("--timeout", type=positive, default=60, metavar="SECONDS", help="for a test (60)")
    add("--jobs", type=positive, help="processes at once (one for each core, memory allowing)")
    add("--only", type=pattern, default="", metavar="REGEX", help="of tests' and workloads' names")
    add("--skip", type=pattern, metavar="REGEX")
    add("--workloads", type=Path, metavar="FILE", help="in place of benches/workloads.json")
    add("--out", type=Path, default=os.environ.get("OUT"), help="$OUT, or results in the bundle")
    add("--bundle", type=Path, required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [step for step in options.steps if step not in STEPS]:
        parser.error(f"no step is named {', '.join(unknown)}; choose from {', '.join(STEPS)}")
    return options


def main() -> int:
    options = parse()
    budget, machine, bundle = Budget(options.budget), examine(), options.bundle.resolve()
    out = (options.out or bundle / "results").resolve()
    out.mkdir(parents=True, exist_ok=True)
    report = Report(out, (bundle / "commit").read_text().strip(), machine)
    run = Run(
        bundle=bundle,
        out=out,
        workloads=options.workloads or bundle / "benches/workloads.json",
        only=options.only,
        skip=options.skip,
        jobs=options.jobs or max(1, min(machine.cores, machine.room_for(GIB_FOR_A_JOB))),
        timeout=options.timeout,
        budget=budget,
        machine=machine,
        report=report,
    )
    # The suite and the benchmarks would otherwise skip a GPU that they cannot open, and pass.
    os.environ["RINGATTN_REQUIRE_GPU"] = "1"
    # An interrupted run still kills its processes, and reports.
    for interruption in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(interruption, lambda *_: budget.cancel())

    for step in [STEPS[name] for name in options.steps] or DEFAULT_STEPS:
        with report.step(step.__name__):
            step(run)
    print(f"\n{report.text()}", end="")
    return 0 if report.has_passed() else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        sys.exit(f"error: {error}")
