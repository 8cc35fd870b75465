"""Adds the replicas' statistics up, so that they read as those of one large core."""

from typing import Any, NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from engine.core.messages import Pages, Stats

ANSWER_SECONDS = 2.0
_COUNTERS = (
    *("rounds_by_k", "rounds_by_proposer", "reached_by_depth", "accepted_by_depth"),
    *("tokens", "preemptions", "refusals", "dropped_results", "timed_ms", "plain_ms"),
)
_GAUGES = ("running", "waiting", "cache_states", "pages")
_GONE: dict[str, Any] = {"running": 0, "waiting": 0, "cache_states": {}, "pages": Pages(0, 0, 0)}


class Report(NamedTuple):
    replica: str
    restarts: int  # of its core
    answer: Any


class Totals:
    """Keeps each core's last counts: Prometheus would read a sum that fell as a new start."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, int], Stats] = {}

    @property
    def restarts(self) -> int:
        return sum(dict(sorted(self._last)).values())  # each replica's highest

    def update(self, reports: list[Report]) -> Stats | None:
        """None until a replica has answered. What cannot be added is the first one's."""
        live = {(one.replica, one.restarts): one.answer for one in reports}
        gone = {core: replace(s, **_GONE) for core, s in self._last.items() if core not in live}
        self._last = live | gone
        if not (every := list(self._last.values())):
            return None
        sums = {name: _add([getattr(s, name) for s in every]) for name in _COUNTERS + _GAUGES}
        return replace(
            every[0],
            speculation=any(stats.speculation for stats in live.values()),
            saturated=any(stats.saturated for stats in live.values()),
            **sums,
        )


def _add(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, dict):
        keys = {key for value in values for key in value}
        return {key: sum(value.get(key, 0) for value in values) for key in sorted(keys)}
    if isinstance(first, list):
        return [sum(column) for column in zip(*values, strict=True)]
    if isinstance(first, msgspec.Struct):
        return type(first)(*_add([list(astuple(value)) for value in values]))
    return sum(values)
