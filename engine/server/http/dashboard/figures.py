"""Sums a core's windows into the figures of the last minute."""

from collections.abc import Iterable, Sequence
from itertools import takewhile, zip_longest

import msgspec

from engine.release.history import Point
from engine.server.recent import SECONDS


class Throughput(msgspec.Struct, frozen=True):
    tokens_per_s: float  # while busy, so that a pause between requests is not taken for slowness
    busy_seconds: float


class Drafting(msgspec.Struct, frozen=True):
    gain: float | None  # estimated: the speed of these rounds, over that of K=0
    mean_k: float
    drafted_share: float  # of the rounds
    reached_by_depth: list[int]
    accepted_by_depth: list[int]


def last_minute(history: Sequence[Point], now: float) -> list[Point]:
    return [*takewhile(lambda point: point.time > now - SECONDS, reversed(history))]


def throughput(points: Sequence[Point]) -> Throughput | None:
    busy = [point for point in points if point.tokens_per_s or point.running]
    if not (seconds := sum(point.seconds for point in busy)):
        return None
    return Throughput(sum(one.tokens_per_s * one.seconds for one in busy) / seconds, seconds)


def drafting(points: Sequence[Point]) -> Drafting | None:
    """None if no round ran."""
    if not (rounds := sum(point.rounds for point in points)):
        return None
    timed_ms = sum(point.timed_ms for point in points)
    return Drafting(
        gain=sum(point.plain_ms for point in points) / timed_ms if timed_ms else None,
        mean_k=sum((point.mean_k or 0) * point.rounds for point in points) / rounds,
        drafted_share=1 - sum((point.plain_share or 0) * point.rounds for point in points) / rounds,
        reached_by_depth=_by_depth(point.reached_by_depth for point in points),
        accepted_by_depth=_by_depth(point.accepted_by_depth for point in points),
    )


def _by_depth(windows: Iterable[list[int]]) -> list[int]:
    return [sum(counts) for counts in zip_longest(*windows, fillvalue=0)]
