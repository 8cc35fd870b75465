"""Sends the tokens of very short rounds together: to wake the front costs more than a token."""

import time
from collections.abc import Callable

from engine.core.messages import Emitted, Published

HOLD_SECONDS = 0.02  # at most, if rounds keep their pace
_MOST_ROUNDS = 32


class Outbox:
    """An answer's first token and its last are never held."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._held, self._rounds = clock, list[Emitted](), 0
        self._sent = self._last = clock()
        self._keys: list[int] = []  # of the last round, if it was short

    def put(self, shares: list[Emitted], steady: bool) -> list[Published]:
        """What to send now. `steady` says that the next round should be like this one."""
        before, self._last = self._last, self._clock()
        self._held += shares
        self._rounds += 1
        in_time = 2 * self._last - before < self._sent + HOLD_SECONDS
        short = 2 * (self._last - before) < HOLD_SECONDS
        earlier, self._keys = self._keys, []
        if short:
            self._keys = [one.key for one in shares if not one.status]
        goes_on = self._keys == earlier and len(earlier) == len(shares)
        hold = steady and in_time and goes_on and self._rounds < _MOST_ROUNDS
        return [] if hold else self.flush()

    def flush(self) -> list[Published]:
        held, self._held, self._rounds, self._sent = self._held, [], 0, self._last
        return [Published(held)] if held else []
