"""The steps that run the suite's GPU tests."""

import re
import subprocess
from collections import deque
from collections.abc import Callable, Iterator

from .machine import sanitizer
from .process import Process
from .report import Verdict
from .run import Run

# Between them these launch every kernel.
SMOKE = re.compile("::kernels::")
# Tests that run apart from the others, by the GiB of memory that one needs.
HUGE = {10: re.compile("thousand_repeats|stride_past_2_31"), 38: re.compile("elements_past_2_31")}
# The sanitizer is slow to instrument a kernel. These reach the fused and split passes, and a ring.
SANITIZED = re.compile("::kernels::(plain|general|few_queries|several_blocks)::dim_128_bf16")


def list_tests(run: Run, *options: str) -> list[str]:
    command = [str(run.bundle / "suite"), "--list", *options]
    listing = subprocess.check_output(command, text=True, timeout=run.timeout)
    return run.select(re.findall(r"^(?:\[simulated\] )?(cuda\S*): test$", listing, re.MULTILINE))


def runnable_tests(run: Run, is_wanted: Callable[[str], object]) -> list[str]:
    """Leaves out, and reports, those that the suite ignores here, as for want of a second GPU."""
    ignored = list(filter(is_wanted, list_tests(run, "--ignored")))
    for name in ignored:
        with run.report.check(name) as check:
            check.verdict = Verdict.IGNORED
    return [name for name in list_tests(run) if is_wanted(name) and name not in ignored]


def run_tests(run: Run, names: list[str], processes: int, seconds: float) -> None:
    """Each process takes one test after another, and is replaced when one fails or hangs.

    So a fault belongs to the one test that was running, and few contexts are made.
    """
    waiting = deque(names)

    def take() -> Iterator[str]:
        while True:
            try:
                yield waiting.popleft()
            except IndexError:
                return

    def work(_: int) -> None:
        process = None
        for name in take():
            with run.report.check(name) as check:
                run.budget.left()
                command = [str(run.bundle / "suite"), "--names-from-stdin"]
                check.process = process = process or Process(command, run.budget)
                process.send(name)
                process.expect(f"passed {name}", seconds)
            if check.verdict is not Verdict.PASSED:
                process = None
        if process:
            process.kill()

    run.side_by_side(work, range(processes), processes)


def smoke(run: Run) -> None:
    # On a later GPU the first test of the sm_80 family waits for the driver to compile its PTX.
    run_tests(run, runnable_tests(run, SMOKE.search), run.jobs, run.timeout)


def suite(run: Run) -> None:
    others = [SMOKE, *HUGE.values()]
    names = runnable_tests(run, lambda name: not any(other.search(name) for other in others))
    # Tests of many ranks are the longest, and would leave the other cores idle at the end.
    names.sort(key=lambda name: not re.search("::(ranks|property)::", name))
    run_tests(run, names, run.jobs, run.timeout)


def huge(run: Run) -> None:
    for gib, pattern in HUGE.items():
        names = runnable_tests(run, pattern.search)
        if processes := min(run.jobs, run.machine.room_for(gib)):
            run_tests(run, names, processes, 2 * run.timeout)
        else:
            run.report.not_run(names, f"needs {gib} GiB")


def memcheck(run: Run) -> None:
    names = runnable_tests(run, SANITIZED.search)
    if run.machine.is_simulated:
        return run.report.not_run(names, "the sanitizer needs a real GPU")
    if not (program := sanitizer()):
        return run.report.not_run(names, "compute-sanitizer is not installed")
    command = [program, "--tool", "memcheck", "--error-exitcode", "1", str(run.bundle / "suite")]

    def sanitize(name: str) -> None:
        run.execute(name, [*command, "--exact", name], 2 * run.timeout)

    run.side_by_side(sanitize, names, run.jobs)
