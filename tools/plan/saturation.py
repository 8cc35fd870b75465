"""Whether a core keeps a full GPU busy, while requests end and arrive all the time.

python -m tools.plan.saturation

The device is simulated and queues its work. The host's time is real.
"""

import gc
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import click
import msgspec
import numpy as np

from engine.control.names import make_policy
from engine.core.audit import Auditor
from engine.core.loop import Core
from engine.core.messages import Limits
from engine.framing import frame
from engine.request import Submit
from graphs import host
from graphs.bundle.surface import Cost, Surface
from graphs.program.buffers import pages_for
from graphs.runner import Runner
from graphs.sampling import Sampling
from graphs.spec import Spec
from tools.cli import run
from tools.flags import option, saves_report
from tools.plan.device import Clock, VirtualDevice
from tools.plan.overhead import made_up_script
from tools.plan.recording import Script
from tools.selftest.models import TINY, make_spec
from tools.stats import median_and_range
from tools.tables import print_table

FORMAT_VERSION = 1
_CONTEXT = 32_768
_SCRIPTS = 64


class Case(NamedTuple):
    policy: str
    drafter: bool = False
    slots: int = 256
    prompt: int = 512
    answer: int = 512
    pool: int = 400_000  # tokens
    copied: float = 0.0  # the share of an answer that repeats earlier text


CASES = [
    Case("off"),
    Case("adaptive"),
    Case("adaptive", drafter=True),
    Case("fixed:1", drafter=True),
    Case("adaptive", slots=16, prompt=16_384),
]


class Turn(NamedTuple):
    host_us: float  # a step
    idle_percent: float  # of the device
    tokens_per_s: float


class QueuedDevice(VirtualDevice):
    """Works beside the host. The clock is the host's, and `cpu_seconds` tells how it moves."""

    queues = True

    def __init__(
        self, spec: Spec, surface: Surface, scripts: list[Script], cpu_seconds: Callable[[], float]
    ) -> None:
        self.clock, self._cpu_seconds, self._mark = Clock(), cpu_seconds, cpu_seconds()
        super().__init__(spec, surface, scripts, self.clock)
        self.host_seconds = self.idle_seconds = self._free_at = 0.0

    def resume(self) -> None:
        """The time since `charge` was not the core's."""
        self._mark = self._cpu_seconds()

    def charge(self) -> None:
        spent = self._cpu_seconds() - self._mark
        self._mark += spent
        self.host_seconds += spent
        self.clock.seconds += spent

    def replay(self, program: str) -> None:
        self.charge()
        now = self.clock.seconds
        self.idle_seconds += max(0.0, now - self._free_at)
        self.clock.seconds = max(now, self._free_at)
        super().replay(program)
        self._free_at, self.clock.seconds = self.clock.seconds, now
        self.resume()

    def fetch(self, buffer: str, rows: int) -> Callable[[], np.ndarray]:
        found, done = self.read(buffer, rows), self._free_at

        def collect() -> np.ndarray:
            self.charge()
            self.clock.seconds = max(self.clock.seconds, done)
            return found

        return collect


def _gpu(case: Case) -> tuple[Spec, Surface]:
    """About an 8B model on an H100: 6 ms for one request, 14 for 256, 25 µs for a prompt's row."""
    batches = tuple(2**power for power in range(case.slots.bit_length()))
    sizes, draft = (256, 1024, 4096), TINY if case.drafter else None
    spec = make_spec(TINY, draft, "bf16", batches, (0, 1, 2, 3, 5), sizes, _CONTEXT)
    costs = {b.name: Cost(6 + 0.5 * b.k * b.drafted, 0.02, 1.5e-5, 2**30) for b in spec.buckets}
    for chunk in spec.chunks:
        share = 1.0 if chunk.role == "target" else 0.1
        costs[chunk.name] = Cost(5 * share, 0.025 * share, 0, 2**30)
    return spec, Surface(costs)


class FullCore:
    """A closed loop with as many clients as slots. A step is what a core's process does."""

    def __init__(self, case: Case, cpu_seconds: Callable[[], float] = time.thread_time) -> None:
        random, (spec, surface) = np.random.default_rng(0), _gpu(case)
        self._scripts = [
            made_up_script(case.prompt, case.answer, random, case.copied) for _ in range(_SCRIPTS)
        ]
        self._keys, self._case = itertools.count(), case
        self.device = QueuedDevice(spec, surface, self._scripts, cpu_seconds)
        runner = Runner(spec, self.device, pages_for(case.pool))
        policy = make_policy(case.policy, spec, surface)
        self.core = Core(runner, policy, self.device.clock, Limits(prefix_cache=True))
        self._auditor, self._decode = Auditor(self.core), msgspec.msgpack.Decoder(Submit).decode
        # The first answers have every length, so that ends are spread evenly from then on.
        self._arrived = [self._next(1 + n * case.answer // case.slots) for n in range(case.slots)]

    def time(self, steps: int) -> Turn:
        device, scheduler = self.device, self.core.scheduler
        device.host_seconds = device.idle_seconds = 0.0
        began, served = device.clock(), scheduler.served
        for _ in range(steps):
            device.resume()
            for body in self._arrived:
                scheduler.submit(self._decode(body))
            b"".join(map(frame, self._auditor.step()))
            device.charge()
            ended = self._case.slots - len(scheduler.running) - len(scheduler.waiting)
            self._arrived = [self._next(self._case.answer) for _ in range(ended)]
        seconds, host_us = device.clock() - began, 1e6 * device.host_seconds / steps
        rate = (scheduler.served - served) / seconds
        return Turn(host_us, 100 * device.idle_seconds / seconds, rate)

    def _next(self, tokens: int) -> bytes:
        """Its first token is its own, so the prefix cache works and finds nothing."""
        index = (key := next(self._keys)) % _SCRIPTS
        sampling = Sampling(max_tokens=tokens, temperature=0.0, seed=index)
        prompt = [key, *self._scripts[index].prompt[1:]]
        return msgspec.msgpack.encode(Submit(key, prompt, sampling))


def measure(cases: list[Case], turns: int, steps: int) -> list[dict[str, Any]]:
    """All take turns, so that a change in the machine's speed falls on all alike."""
    cores = [FullCore(case) for case in cases]
    for case, core in zip(cases, cores, strict=True):
        core.time(2 * case.answer)  # until the pool is full of cached pages
    gc.freeze()  # as a core's process does
    timed = np.array([[core.time(steps) for core in cores] for _ in range(turns)])
    gc.unfreeze()
    return [
        case._asdict() | dict(zip(Turn._fields, map(median_and_range, own), strict=True))
        for case, own in zip(cases, timed.transpose(1, 2, 0), strict=True)
    ]


@click.command()
@option("--turns", click.IntRange(1, 100), 9)
@option("--steps", click.IntRange(1, 10_000), 256, "In each turn.")
@saves_report
def main(turns: int, steps: int) -> dict[str, Any]:
    """Measure the core's CPU time under a full load, and how long a GPU would wait for it."""
    figures = measure(CASES, turns, steps)
    rows = [
        [
            "{slots} of {prompt} in, {answer} out, {policy}".format(**one)
            + ", drafter" * one["drafter"],
            *("{:g} ({:g} to {:g})".format(*one[name]) for name in Turn._fields),
        ]
        for one in figures
    ]
    header = ["", "host, µs a step", "device idle, %", "tokens/s"]
    print_table("A full core on a simulated GPU", header, rows)
    return {"format_version": FORMAT_VERSION, "machine": host.processor(), "figures": figures}


if __name__ == "__main__":
    run(main, "python -m tools.plan.saturation")
