"""How the requests of the last minute ended, and how long they took."""

import math
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

SECONDS = 60
_SAMPLES = 200  # answers that are timed in each second, so that reading costs little at any load


class Timing(NamedTuple):
    ttft_ms: float | None
    tpot_ms: float | None


class Latency(msgspec.Struct, frozen=True):
    median: float
    p95: float


class Minute(msgspec.Struct, frozen=True):
    answered: int
    errors: dict[str, int]  # by code
    ttft_ms: Latency | None
    tpot_ms: Latency | None


@dataclass(slots=True)
class _Second:
    at: int
    answered: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    timings: list[Timing] = field(default_factory=list)


class Recent:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._seconds = clock, deque[_Second](maxlen=SECONDS)
        self.all_errors = Counter[str]()  # since the start

    def ended(self, timing: Timing, cancelled: bool) -> None:
        second = self._now()
        second.answered += not cancelled
        if len(second.timings) < _SAMPLES:
            second.timings.append(timing)

    def failed(self, code: str) -> None:
        self._now().errors[code] += 1
        self.all_errors[code] += 1

    def minute(self, under_way: Iterable[Timing] = ()) -> Minute:
        """Answers under way count as they stand, or a long one would show nothing until its end."""
        seconds = [one for one in self._seconds if one.at > self._clock() - SECONDS]
        timings = [*under_way, *(timing for one in seconds for timing in one.timings)]
        return Minute(
            answered=sum(one.answered for one in seconds),
            errors=sum((one.errors for one in seconds), Counter[str]()),
            ttft_ms=_latency(one.ttft_ms for one in timings),
            tpot_ms=_latency(one.tpot_ms for one in timings),
        )

    def _now(self) -> _Second:
        at = int(self._clock())
        if not self._seconds or self._seconds[-1].at != at:
            self._seconds.append(_Second(at))
        return self._seconds[-1]


def _latency(times: Iterable[float | None]) -> Latency | None:
    if not (known := sorted(one for one in times if one is not None)):
        return None
    return Latency(statistics.median(known), known[math.ceil(0.95 * len(known)) - 1])
