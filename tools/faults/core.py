"""A core that suffers the fault which a file names. It removes the file, so the next is sound."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from engine.core import process
from engine.core.loop import Core
from engine.core.messages import Emitted
from graphs.memory import declare

_STRIKE_AFTER = 2  # rounds, so that answers are under way
_FLATTERY = 20  # times as cheap as they are, in the wrong profile
_SLOWDOWN = 3


def _once_under_way(strike: Callable[[Core], None]) -> Callable[[Core], None]:
    def tamper(core: Core) -> None:
        step = core.step

        def waiting() -> list[Emitted]:
            started = any(request.rounds for request in core.scheduler.running)
            if started and core.counters.rounds.total() >= _STRIKE_AFTER:
                core.step = step  # type: ignore[method-assign]
                strike(core)
            return step()

        core.step = waiting  # type: ignore[method-assign]

    return tamper


def _poison_draft(core: Core) -> None:
    assert core.spec.draft
    for cache in core.spec.draft.caches("draft"):
        shape, dtype = declare(core.spec, 1)[cache.pool]
        nans = np.full(shape, np.nan, dtype)
        for page in (page for request in core.scheduler.running for page in request.pages):
            core.runner.device.write(cache.pool, nans, page * nans.size)


def _corrupt_page_table(core: Core) -> None:
    """A request's first page becomes another, so that its logits really go wrong."""
    request = next(one for one in core.scheduler.running if one.rounds)
    other = np.array([(request.pages[0] + 1) % core.runner.pages], np.int32)
    core.runner.device.write("page_table", other, request.slot * core.spec.table_width)


def _repeat_result(core: Core) -> None:
    device, fetch = core.runner.device, core.runner.device.fetch
    old = device.read("results", core.spec.slots)

    def stale(buffer: str, rows: int) -> Callable[[], np.ndarray]:
        device.fetch = fetch  # type: ignore[method-assign]
        fetch(buffer, rows)()
        return lambda: old[:rows]

    device.fetch = stale  # type: ignore[method-assign]


def _exhaust_memory(core: Core) -> None:
    """Just after a replay, when the device has moved on and the host has not."""
    device, fetch = core.runner.device, core.runner.device.fetch

    def failing(buffer: str, rows: int) -> Callable[[], np.ndarray]:
        device.fetch = fetch  # type: ignore[method-assign]
        raise MemoryError

    device.fetch = failing  # type: ignore[method-assign]


def _flatter_drafts(core: Core) -> None:
    assert core.policy.costs
    planes = core.policy.costs.planes
    for bucket, cost in planes.items():
        if bucket.k:
            parts = ("base_ms", "row_ms", "token_ms", "experts_ms")
            planes[bucket] = replace(cost, **{at: getattr(cost, at) / _FLATTERY for at in parts})


def _slow_down(core: Core) -> None:
    step = core.step

    def slow() -> list[Emitted]:
        began, events = time.monotonic(), step()
        time.sleep(0.01 + (_SLOWDOWN - 1) * (time.monotonic() - began))
        return events

    core.step = slow  # type: ignore[method-assign]


_FAULTS = {
    "nan-draft": _once_under_way(_poison_draft),
    "corrupt-page-table": _once_under_way(_corrupt_page_table),
    "stale-result": _once_under_way(_repeat_result),
    "exhausted-memory": _once_under_way(_exhaust_memory),
    "wrong-profile": _flatter_drafts,
    "slow-canary": _slow_down,
}


def main() -> None:
    order, tamper = Path(sys.argv[1]), None
    if order.exists():
        tamper = _FAULTS[order.read_text()]
        order.unlink()
    process.main(tamper)


if __name__ == "__main__":
    main()
