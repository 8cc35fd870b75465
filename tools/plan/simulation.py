"""Serves scripts on a virtual device, with the very scheduler and controller that a server has."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from engine.control.names import make_policy
from engine.core.loop import Core
from engine.core.messages import Limits
from graphs.bundle.priors import Evidence
from graphs.bundle.surface import Surface
from graphs.runner import Runner
from graphs.sampling import Sampling
from graphs.spec import Spec
from tools.load.generator import CoreTarget, Job, run_load
from tools.plan.device import Clock, VirtualDevice
from tools.plan.recording import Script


class Server(NamedTuple):
    """All of a server that the simulation needs."""

    spec: Spec
    surface: Surface
    pages: int
    priors: Sequence[Evidence] = ()
    proposer: str = "auto"
    limits: Limits = Limits()
    temperature: float = 0.0


class Simulation(CoreTarget):
    def __init__(
        self, server: Server, policy: str, scripts: Sequence[Script], seed: int = 0
    ) -> None:
        spec, surface, pages, priors, proposer, limits, self._temperature = server
        # A recording has neither the drafter's runners-up nor its scores.
        draft = replace(spec.draft, halts=False) if spec.draft and spec.halts else spec.draft
        spec = replace(spec, draft=draft, trees=())
        self.clock, self._scripts = Clock(), scripts
        self.device = VirtualDevice(spec, surface, scripts, self.clock, seed)
        made = make_policy(policy, spec, surface, priors, proposer)
        core = Core(Runner(spec, self.device, pages), made, self.clock, limits)
        super().__init__(core, self.clock, self._skip)

    def _skip(self, seconds: float) -> None:
        self.clock.seconds += seconds

    def jobs(self, count: int | None = None) -> Iterator[Job]:
        """So many of the scripts that are left, or all. The device knows a script by its seed."""
        for key in range(len(self.served), len(self._scripts))[:count]:
            script, temperature = self._scripts[key], self._temperature
            sampling = Sampling(max_tokens=script.max_tokens, temperature=temperature, seed=key)
            yield Job(script.prompt, sampling)

    def submit(self, arrived: float | None = None) -> None:
        self.send(next(self.jobs()), arrived)

    def closed_loop(self, concurrency: int, count: int | None = None) -> Self:
        run_load(self, self.jobs(count), concurrency)
        return self

    def open_loop(self, arrivals: Sequence[float]) -> Self:
        run_load(self, self.jobs(len(arrivals)), arrivals=arrivals)
        return self

    @property
    def flying(self) -> int:
        return len(self.in_flight)

    @property
    def goodput(self) -> float:
        return sum(len(one.tokens) for one in self.served) / self.clock()

    def gaps(self) -> np.ndarray:
        return np.concatenate([np.diff(one.times) for one in self.served])
