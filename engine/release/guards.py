"""Decides, from a core's counters over time, when speculation is doing harm."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from engine.control.decisions import Decision
from engine.control.pricing import NO_PAGES, UNSUPPORTED
from engine.core.messages import Stats
from engine.release.state import Cause

MIN_SPEEDUP = 0.9  # over K=0, at its lower bound
ENVELOPE = 2.0  # times the profile, relative to a plain round, that a program may take
CONFIDENCE = 1.645  # standard errors, for a one-sided 95% bound
_MOST_DOUBLINGS = 5
_REFUSALS = {UNSUPPORTED: "profile_unsupported", NO_PAGES: "reserve_breach"}

# Speculation rests for these, and no promise to a client has been broken.
SLOW_DRAFTS = ("profile_residual", "goodput_below_plain", "stability_margin")


class Guards(NamedTuple):
    """The settings of the performance triggers."""

    enabled: bool | None = None  # None guards releases and `adaptive`, and obeys a fixed policy
    slo_tpot_ms: float | None = None
    window_seconds: float = 1.0
    dwell: int = 10  # busy windows that a finding must span


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    count, mean = len(values), sum(values) / len(values)
    return mean, math.dist(values, [mean] * count) / math.sqrt(count * (count - 1))


def speedup(before: Stats, after: Stats) -> float | None:
    """How many times as fast as K=0 the rounds between two readings were."""
    spent = after.timed_ms - before.timed_ms
    return (after.plain_ms - before.plain_ms) / spent if spent > 0 else None


def _skew(stats: Stats) -> float:
    return max(stats.drift.misranked.values(), default=1.0) if stats.drift else 1.0


class _Window(NamedTuple):
    speedup: float
    saturated: bool
    skew: float
    tpots: Sequence[float]


class Guard:
    def __init__(self, settings: Guards) -> None:
        self._settings, self._windows = settings, deque[_Window](maxlen=settings.dwell)
        self._triggers = self._rested = 0

    def look(self, before: Stats, after: Stats, tpots: Sequence[float]) -> Cause | None:
        """Takes in one window of a core that may speculate."""
        if (found := speedup(before, after)) is None:
            return None
        self._windows.append(_Window(found, after.saturated, _skew(after), tpots))
        if len(self._windows) < self._settings.dwell or not (cause := self._judge()):
            return None
        self._windows.clear()
        self._triggers, self._rested = self._triggers + 1, 0
        return cause

    def rested(self) -> bool:
        """Called each window after a trigger. The first rest is three dwells, and each doubles."""
        self._rested += 1
        doublings = min(max(self._triggers - 1, 0), _MOST_DOUBLINGS)
        return self._rested >= 3 * self._settings.dwell << doublings

    def _judge(self) -> Cause | None:
        windows, slo = self._windows, self._settings.slo_tpot_ms
        mean, error = mean_and_error([window.speedup for window in windows])
        low = mean - CONFIDENCE * error
        if low > 1:
            return None  # whatever else is wrong would be worse without it
        if (skew := min(window.skew for window in windows)) > ENVELOPE:
            detail = "speculative rounds take far longer than the profile says"
            return Cause("profile_residual", detail, skew, ENVELOPE)
        if low < MIN_SPEEDUP and mean < 1:
            return Cause("goodput_below_plain", "speculation is slower than K=0", low, MIN_SPEEDUP)
        if mean < 1 and all(window.saturated for window in windows):
            return Cause("stability_margin", "the queue grows, and drafts do not pay", mean, 1)
        tpots = [ms for window in windows for ms in window.tpots]
        if slo and len(tpots) > 1:
            mean, error = mean_and_error(tpots)
            if (high := mean + CONFIDENCE * error) > slo:
                return Cause("tpot_above_slo", "tokens come more slowly than --slo-tpot", high, slo)
        return None


def transient_causes(stats: Stats, decision: Decision | None) -> Iterator[Cause]:
    """What keeps drafts out of some rounds. The controller has already acted on these."""
    if behind := stats.cache_states.get("draft_behind"):
        yield Cause("draft_not_ready", "the draft's prefill must run first", behind, scope="round")
    if stats.remote and stats.remote.trouble:
        yield Cause(f"remote_{stats.remote.trouble}", "drafts are local for now", scope="round")
    if (skew := _skew(stats)) > ENVELOPE:
        detail = "the profile is far off, and the controller goes by the times that it sees"
        yield Cause("profile_corrected", detail, skew, ENVELOPE, scope="round")
    if decision and not decision.k:
        for refusal in _REFUSALS.keys() & {one.refused for one in decision.candidates}:
            yield Cause(_REFUSALS[refusal], refusal, decision=decision.round, scope="round")
