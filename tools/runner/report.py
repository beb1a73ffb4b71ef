"""The outcome of each check: all of it in a log, and what matters in a short report."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from .machine import Machine
from .process import Failed, NotRun, Process

FAILURES_SHOWN = 8
LINES_OF_A_FAILURE = 3
LINE_LENGTH = 300
# What the test harness prints around every test.
ROUTINE = ("running 1 test", "failures:", "test result:", "---- ", "FAILED")


def shortened(line: str) -> str:
    """Keeps the end too, because an error's cause comes after its context."""
    half = LINE_LENGTH // 2
    return line if len(line) <= LINE_LENGTH else f"{line[:half]} ... {line[-half:]}"


class Verdict(Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    NOT_RUN = "not run"
    # The suite says that this kind of machine cannot run it.
    IGNORED = "ignored"


@dataclass
class Check:
    """One test, workload or command."""

    name: str
    verdict: Verdict = Verdict.PASSED
    reason: str = ""
    output: list[str] = field(default_factory=list)
    # The process whose output belongs to this check.
    process: Process | None = None

    def explanation(self) -> list[str]:
        telling = [line for line in self.output if not line.startswith(ROUTINE)]
        telling = [line for line in telling if not line.endswith(self.name)]
        lines = [f"{self.name} {self.reason}", *telling[-LINES_OF_A_FAILURE:]]
        return [f"{'    ' if at else '  '}{shortened(line)}" for at, line in enumerate(lines)]


@dataclass
class Step:
    name: str
    checks: list[Check] = field(default_factory=list)
    # Results that the report repeats, such as times.
    notes: list[str] = field(default_factory=list)
    seconds: float = 0

    def summary(self) -> list[str]:
        counts = Counter(
            f"not run ({check.reason})" if check.verdict is Verdict.NOT_RUN else check.verdict.value
            for check in self.checks
        )
        tally = ", ".join(f"{count} {label}" for label, count in counts.items())
        lines = [f"{self.name:<10} {self.seconds:4.0f} s  {tally or 'nothing selected'}"]
        lines += [f"  {note}" for note in self.notes]
        lines += [
            f"  {c.name} cannot run here" for c in self.checks if c.verdict is Verdict.IGNORED
        ]
        failures = [check for check in self.checks if check.verdict is Verdict.FAILED]
        for check in failures[:FAILURES_SHOWN]:
            lines += check.explanation()
        if len(failures) > FAILURES_SHOWN:
            lines.append(f"  and {len(failures) - FAILURES_SHOWN} more, in log.txt")
        return lines


class Report:
    def __init__(self, folder: Path, commit: str, machine: Machine) -> None:
        self.folder, self.commit, self.machine = folder, commit, machine
        self.steps: list[Step] = []
        self.lock = threading.Lock()
        (folder / "log.txt").write_text("")

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        self.steps.append(step := Step(name))
        started = time.monotonic()
        try:
            yield
        finally:
            step.seconds = time.monotonic() - started
            print(step.summary()[0], flush=True)
            (self.folder / "report.txt").write_text(self.text())

    @contextlib.contextmanager
    def check(self, name: str) -> Iterator[Check]:
        """Records how the body ends, and lets the run go on."""
        check, started = Check(name), time.monotonic()
        try:
            yield check
        except Failed as failure:
            check.verdict, check.reason = Verdict.FAILED, str(failure)
        except NotRun as obstacle:
            check.verdict, check.reason = Verdict.NOT_RUN, str(obstacle)
        check.output = check.process.take_output() if check.process else []
        heading = f"=== {check.verdict.value} {name} in {time.monotonic() - started:.1f} s"
        with self.lock, (self.folder / "log.txt").open("a") as log:
            self.steps[-1].checks.append(check)
            print(f"{heading} {check.reason}".rstrip(), *check.output, sep="\n", file=log)

    def not_run(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            with self.check(name):
                raise NotRun(reason)

    def note(self, *lines: str) -> None:
        self.steps[-1].notes += lines

    def verdicts(self) -> set[Verdict]:
        return {check.verdict for step in self.steps for check in step.checks}

    def has_passed(self) -> bool:
        return self.verdicts() - {Verdict.IGNORED} == {Verdict.PASSED}

    def text(self) -> str:
        machine = self.machine
        result = "FAILED" if Verdict.FAILED in self.verdicts() else "incomplete"
        result = "passed" if self.has_passed() else result
        lines = [
            f"ringattn {self.commit} on {machine.gpu}, {machine.gpu_gib:.0f} GiB",
            f"driver for CUDA {machine.cuda_version}; {machine.cores} cores, "
            f"{machine.host_gib:.0f} GiB",
            *(line for step in self.steps for line in step.summary()),
            f"result: {result}" + (", simulated and not on a GPU" if machine.is_simulated else ""),
        ]
        return "\n".join(lines) + "\n"
