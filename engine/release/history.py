"""The last quarter of an hour, a point for each window, for the dashboard."""

import contextlib
import os
import statistics
import time
from operator import sub
from pathlib import Path
from typing import NamedTuple

import msgspec

from engine.core.messages import Stats
from engine.cores.routing import Outcome
from engine.release.guards import speedup

KEPT_POINTS = 900


class Point(msgspec.Struct, frozen=True):
    time: float
    release: str
    epoch: int
    round: int  # the controller's decisions go by it
    requests_per_s: float
    tokens_per_s: float
    plain_tokens_per_s: float | None  # estimated: what K=0 would have made in the same time
    ttft_ms: tuple[float, float] | None  # the median and the worst of those that ended, as next
    tpot_ms: tuple[float, float] | None
    mean_k: float | None
    plain_share: float | None  # of the rounds, at K=0
    running: int
    waiting: int
    pages_used: float  # shares of the pool
    pages_cached: float
    resident_bytes: int | None  # of the core, on the host
    seconds: float = 0.0  # that the window lasted. The rest are its part of `Stats`' counters
    rounds: int = 0
    timed_ms: float = 0.0
    plain_ms: float = 0.0
    reached_by_depth: list[int] = []
    accepted_by_depth: list[int] = []


class Window(NamedTuple):
    """Two readings of one core, and the requests that ended between them."""

    before: Stats
    after: Stats
    seconds: float
    outcomes: list[Outcome]


def point(release: str, epoch: int, window: Window) -> Point:
    before, after, seconds, outcomes = window
    by_k = {k: count - before.rounds_by_k.get(k, 0) for k, count in after.rounds_by_k.items()}
    rounds, pages, faster = sum(by_k.values()), after.pages, speedup(before, after)
    resident = None
    with contextlib.suppress(OSError):  # the core has died since
        resident = resident_bytes(after.core_pid)
    speed = (after.tokens - before.tokens) / seconds
    return Point(
        time=time.time(),
        release=release,
        epoch=epoch,
        round=sum(after.rounds_by_k.values()),
        requests_per_s=len(outcomes) / seconds,
        tokens_per_s=speed,
        plain_tokens_per_s=speed / faster if faster else None,
        ttft_ms=_spread([one.ttft_ms for one in outcomes if one.ttft_ms]),
        tpot_ms=_spread([one.tpot_ms for one in outcomes if one.tpot_ms]),
        mean_k=sum(k * count for k, count in by_k.items()) / rounds if rounds else None,
        plain_share=by_k.get(0, 0) / rounds if rounds else None,
        running=after.running,
        waiting=after.waiting,
        pages_used=pages.used / pages.total,
        pages_cached=pages.cached / pages.total,
        resident_bytes=resident,
        seconds=seconds,
        rounds=rounds,
        timed_ms=after.timed_ms - before.timed_ms,
        plain_ms=after.plain_ms - before.plain_ms,
        reached_by_depth=[*map(sub, after.reached_by_depth, before.reached_by_depth)],
        accepted_by_depth=[*map(sub, after.accepted_by_depth, before.accepted_by_depth)],
    )


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _spread(values: list[float]) -> tuple[float, float] | None:
    return (statistics.median(values), max(values)) if values else None
