"""Keeps the samples of a profile that is taken in a server's idle moments."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import msgspec

from graphs import host
from graphs.bundle.derived import read_measured
from graphs.bundle.source import Bundle
from graphs.bundle.surface import Shape
from graphs.storage import write_record

FORMAT_VERSION = 1
Times = tuple[float, float]  # milliseconds until the results were read, and until the launch ended


class _Sample(msgspec.Struct, frozen=True, array_like=True):
    shape: Shape
    times: Times
    waiting: float  # as a profile's


class _Record(msgspec.Struct, frozen=True):
    format_version: int
    samples: list[_Sample]


class SampleLog:
    """Each sample is stored as it is taken, so a later start goes on where this one ended."""

    def __init__(
        self, bundle: Bundle, path: Path, threads: int, was_paused: Callable[[], bool]
    ) -> None:
        """`was_paused` tells whether this process was stopped since it was last asked."""
        self._path, self._threads, self._was_paused = path, threads, was_paused
        found = read_measured(bundle, path, _Record, FORMAT_VERSION)
        self._samples = found.samples if found else []
        self._unused: dict[Shape, list[Times]] = defaultdict(list)
        for sample in reversed(self._samples):
            self._unused[sample.shape].append(sample.times)

    def take(self, shape: Shape, run: Callable[[], Times]) -> Times:
        if earlier := self._unused[shape]:
            return earlier.pop()
        self._was_paused()
        while True:
            watch, times = host.watch_waiting(self._threads), run()
            waiting = watch()
            if not self._was_paused():
                break
        self._samples.append(_Sample(shape, times, round(waiting, 3)))
        write_record(self._path, _Record(FORMAT_VERSION, self._samples))
        return times

    def waiting(self) -> float:
        """Over the time of the samples alone."""
        total = sum(sample.times[0] for sample in self._samples)
        return sum(sample.times[0] * sample.waiting for sample in self._samples) / total
