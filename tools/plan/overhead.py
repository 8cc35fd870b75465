"""The host's CPU time between replays, on a device that does nothing.

python -m tools.plan.overhead
"""

import gc
import time
from typing import NamedTuple

import click
import msgspec
import numpy as np

from engine.core.messages import Limits
from engine.request import Submit
from graphs import host
from graphs.bundle.surface import Cost, Surface
from graphs.program.buffers import pages_for
from graphs.sampling import Sampling
from graphs.spec import Spec
from tools.cli import run
from tools.flags import option, saves_report
from tools.plan.recording import Script
from tools.plan.simulation import Server, Simulation
from tools.selftest.models import TINY, make_spec
from tools.stats import median_and_range
from tools.tables import print_table

FORMAT_VERSION = 1
POLICIES = ("off", "fixed:3@model", "fixed:3@lookup", "adaptive@lookup", "adaptive")
_AGREEMENT, _COPIED, _COPY_LENGTH = 0.8, 0.5, 12
_WARM_ROUNDS = 64


class Case(NamedTuple):
    batch: int
    context: int
    queued: int


CASES = [Case(b, *rest) for b in (1, 64) for rest in ((256, 0), (16_384, 0), (256, 10_000))]


class Figure(msgspec.Struct):
    """Microseconds a round: the mean of each turn, and of those the median and the extremes."""

    policy: str
    batch: int
    context: int
    queued: int
    median_us: float
    least_us: float
    most_us: float


class Report(msgspec.Struct):
    format_version: int
    machine: str
    figures: list[Figure]


def _server(case: Case, longest: int) -> Server:
    """Shaped like a GPU on which drafts pay at every batch size, so that every path is busy."""
    batches = tuple(2**power for power in range((case.batch - 1).bit_length() + 1))
    spec: Spec = make_spec(TINY, TINY, "bf16", batches, (0, 1, 2, 3, 5), (64, 2048), longest)
    costs = {b.name: Cost(5 + 0.5 * b.k * b.drafted, 0.005, 0, 2**30) for b in spec.buckets}
    costs |= {chunk.name: Cost(1, 0.001, 0, 2**30) for chunk in spec.chunks}
    limits = Limits(max_queue=case.queued, prefix_cache=True, draft_prefill="always")
    return Server(spec, Surface(costs), case.batch * pages_for(longest), limits=limits)


def made_up_script(
    context: int, length: int, random: np.random.Generator, copied: float = _COPIED
) -> Script:
    """Words of a Zipf distribution, with a share of the answer copied from earlier in runs."""
    tokens = (random.zipf(1.2, context + length) % 50_000).tolist()
    for at in range(context, context + length - _COPY_LENGTH, _COPY_LENGTH):
        if random.random() < copied:
            source = random.integers(at - _COPY_LENGTH)
            tokens[at : at + _COPY_LENGTH] = tokens[source : source + _COPY_LENGTH]
    agreed = "".join(np.where(random.random(length) < _AGREEMENT, "1", "0"))
    return Script("made up", tokens[:context], tokens[context:], agreed, length)


class _TimedCore:
    """A core in the midst of decoding, whose device's own time is taken off the clock."""

    def __init__(self, policy: str, case: Case, scripts: list[Script]) -> None:
        longest = case.context + scripts[0].max_tokens
        virtual = Simulation(_server(case, longest), policy, scripts)
        self._core, self._device_ns, replay = virtual.core, 0, virtual.device.replay

        def untimed(program: str) -> None:
            start = time.thread_time_ns()
            replay(program)
            self._device_ns += time.thread_time_ns() - start

        virtual.device.replay = untimed  # type: ignore[method-assign]
        for _ in scripts:
            virtual.submit()
        for key in range(case.batch, case.batch + case.queued):
            assert virtual.core.scheduler.submit(Submit(key, [1] * 32, Sampling(max_tokens=1)))
        while len(virtual.core.step()) < case.batch:
            pass
        self.time(_WARM_ROUNDS)

    def time(self, rounds: int) -> float:
        core, before = self._core, self._core.stats()
        self._device_ns, start = 0, time.thread_time_ns()
        for _ in range(rounds):
            core.step()
        spent = time.thread_time_ns() - start - self._device_ns
        after = core.stats()
        ended = (before.running, before.waiting) != (after.running, after.waiting)
        assert not ended, "a request ended while it was being timed"
        return spent / rounds / 1000


def measure(cases: list[Case], turns: int, rounds: int) -> list[Figure]:
    """All take turns, so that a change in the machine's speed falls on all alike."""
    random, length = np.random.default_rng(0), 6 * (turns * rounds + _WARM_ROUNDS + 256)
    scripts = {
        c: [made_up_script(c.context, length, random) for _ in range(c.batch)] for c in cases
    }
    cores = {(p, case): _TimedCore(p, case, scripts[case]) for p in POLICIES for case in cases}
    gc.collect()
    times = [[core.time(rounds) for core in cores.values()] for _ in range(turns)]
    spreads = map(median_and_range, np.transpose(times))
    return [Figure(p, *case, *one) for (p, case), one in zip(cores, spreads, strict=True)]


@click.command()
@option("--turns", click.IntRange(1, 100), 15)
@option("--rounds", click.IntRange(1, 10_000), 128, "In each turn.")
@option("--batch", click.IntRange(1, 256), help="Only this size, at a short context.")
@saves_report
def main(turns: int, rounds: int, batch: int | None) -> Report:
    """Measure the host's CPU time a round, by batch size, context and length of the queue."""
    cases = [Case(batch, 256, 0)] if batch else CASES
    figures = measure(cases, turns, rounds)
    rows = [
        [
            f"batch {case.batch}, context {case.context:,}, {case.queued:,} queued",
            *(
                f"{one.median_us:.0f} ({one.least_us:.0f} to {one.most_us:.0f})"
                for one in figures[index :: len(cases)]
            ),
        ]
        for index, case in enumerate(cases)
    ]
    print_table("Host CPU time, microseconds a round", ["", *POLICIES], rows)
    return Report(FORMAT_VERSION, host.processor(), figures)


if __name__ == "__main__":
    run(main, "python -m tools.plan.overhead")
