"""Gets an outcome for every step, whatever its worker does: fail, crash or hang."""

import contextlib
import itertools
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import msgspec

from tools.selftest.report import Outcome


def run_steps(
    names: list[str], command: Callable[[list[str]], list[str]], seconds: float, step_seconds: float
) -> Iterator[Outcome]:
    """`command` makes a worker for some steps. All of them together get `seconds`."""
    left, deadline = list(names), time.monotonic() + seconds
    while left and time.monotonic() < deadline:
        with _worker(command(left)) as worker:
            assert worker.stdout
            while left:
                patience = max(0.0, min(step_seconds, deadline - time.monotonic()))
                name = left.pop(0)
                if not select.select([worker.stdout], [], [], patience)[0]:
                    outcome = Outcome(name, "failed", message=f"no result in {patience:.0f} s")
                elif line := worker.stdout.readline():
                    outcome = msgspec.json.decode(line, type=Outcome)
                else:
                    outcome = Outcome(name, "failed", message=f"its process died ({worker.wait()})")
                yield outcome
                if outcome.status == "failed":
                    break
    for name in left:
        yield Outcome(name, "failed", message="not run: the time was spent")


def run_side_by_side(
    groups: list[list[str]], command: Callable[[list[str]], list[str]], seconds: float
) -> list[Outcome]:
    """A worker for each group of steps that time nothing. Most of their work is the host's."""

    def run(names: list[str]) -> list[Outcome]:
        return list(run_steps(names, command, seconds, seconds))

    with ThreadPoolExecutor(len(groups)) as pool:
        return [*itertools.chain(*pool.map(run, groups))]


@contextlib.contextmanager
def _worker(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, process_group=0) as worker:
        try:
            yield worker
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)  # its compilers too
