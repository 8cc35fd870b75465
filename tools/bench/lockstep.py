"""Races policies a step at a time, so that a machine whose speed swings slows all of them alike.

python -m tools.bench.lockstep BUNDLE --concurrency 8,16 --json REPORT.json

Each has a device of its own, and a clock that runs only during its own steps. The blocks and the
report are those of `engine bench`, whose arms take turns only from block to block.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence

import click

from engine.control.names import make_policy, read_policy, split_policies
from engine.core.loop import Core
from graphs.build.prepared import Prepared, prepare
from graphs.bundle.source import Bundle
from graphs.errors import UserError
from graphs.runner import Runner
from graphs.sampling import Sampling
from tools.bench.arms import Arm, MeteredCore, block_of
from tools.bench.prompts import Workload, seeded_jobs, workload_flags
from tools.bench.report import FORMAT_VERSION, ArmReport, Report, summarise
from tools.cli import run
from tools.flags import COUNT, bundle_argument, list_option, option, saves_report, threads_flag
from tools.load.generator import Block, CoreTarget, Job, run_load
from tools.progress import show_progress, track
from tools.tables import model_names, print_table, ratio_text


class Stopwatch:
    """A clock that stands but for the work that it times."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._seconds = clock, 0.0
        self._since: float | None = None

    def __call__(self) -> float:
        return self._seconds + (0.0 if self._since is None else self._clock() - self._since)

    def time(self, work: Callable[[], object]) -> None:
        self._since = self._clock()
        work()
        self._seconds, self._since = self(), None


def run_block(watches: dict[Arm, Stopwatch], jobs: Sequence[Job]) -> None:
    """A closed loop on each arm. The one that has had the least time takes the next step."""
    left = {arm: deque(jobs) for arm in watches}
    began = {arm: watch() for arm, watch in watches.items()}
    while busy := [arm for arm in watches if left[arm] or arm.target.in_flight]:
        arm = min(busy, key=lambda one: watches[one]() - began[one])
        while left[arm] and len(arm.target.in_flight) < arm.concurrency:
            arm.target.send(left[arm].popleft())
        watches[arm].time(arm.target.step)
    for arm, watch in watches.items():
        arm.blocks.append(Block(watch() - began[arm], arm.target.served[-len(jobs) :]))


def _start(prepared: Prepared, runner: Runner, name: str, level: int) -> tuple[Arm, Stopwatch]:
    spec, watch = runner.spec, Stopwatch()
    policy = make_policy(name, spec, prepared.profile.surface, prepared.priors)
    return Arm(name, level, MeteredCore(Core(runner, policy, watch), spec, watch)), watch


def _print(reports: list[ArmReport]) -> None:
    rows = [
        [
            f"{one.policy}, {one.concurrency}",
            f"{one.goodput_tokens_per_s:.1f}",
            ratio_text(one.goodput_ratio),
            ", ".join(f"{k}: {rounds}" for k, rounds in one.rounds_by_k.items()),
            "yes" if one.same_tokens else "NO",
        ]
        for one in reports
    ]
    header = ["", "tokens/s", f"over {reports[0].policy}", "rounds by K", "same tokens"]
    print_table("Goodput, in lockstep", header, rows)


@click.command()
@bundle_argument
@workload_flags
@option("--policies", str, "off,adaptive", "Compared with the first.")
@list_option("--concurrency", "8,16", "Requests in flight.")
@option("--blocks", COUNT, 8, "At each concurrency.")
@saves_report
@threads_flag
def main(
    bundle: Bundle,
    workload: Workload,
    policies: str,
    concurrency: list[int],
    blocks: int,
    threads: int,
) -> Report:
    """Compare the goodput of policies closely, on a machine whose speed swings."""
    spec, names, reports = bundle.spec, split_policies(policies), list[ArmReport]()
    if bundle.manifest.source.backend not in ("cpu", "reference"):
        raise UserError("a GPU works on while its clock stands; use `engine bench`")
    for name in names:
        read_policy(name, spec)
    work = seeded_jobs(bundle, workload.read(bundle), workload.max_tokens, workload.temperature)
    with show_progress() as progress, contextlib.ExitStack() as stack:
        prepared = prepare(bundle, threads, progress)
        runners, profile = [prepared.load(None) for _ in names], prepared.profile
        for runner in runners:
            stack.callback(runner.device.close)
            warm_up = [Job(work[0].prompt, Sampling(max_tokens=2))]
            run_load(CoreTarget(Core(runner, make_policy("off", spec))), warm_up)
        for level in concurrency:
            watches = dict(
                _start(prepared, *one, level) for one in zip(runners, names, strict=True)
            )
            for index in track(range(blocks), f"Concurrency {level}", progress):
                run_block(watches, block_of(work, level, index))
            arms, bandwidth = [*watches], runners[0].device.bandwidth()
            reports += [summarise(arm, arms[0], [bandwidth]) for arm in arms]
    _print(reports)
    prompts, _, max_tokens, temperature = workload
    source = (bundle.manifest.id, model_names(spec), profile.derived, profile.machine, threads)
    asked = (prompts.name if prompts else "built-in", max_tokens, temperature)
    return Report(FORMAT_VERSION, *source, *asked, reports, [])


if __name__ == "__main__":
    run(main, "python -m tools.bench.lockstep")
