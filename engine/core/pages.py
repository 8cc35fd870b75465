"""Which KV pages each slot owns. One page number serves the target's pool and the draft's."""

import numpy as np

from graphs.buffers import pages_for
from graphs.runner import Runner


class PageTable:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.total = runner.pages
        # A stack: the pages used last are used next, so memory is touched only as load needs it.
        self._free = list(reversed(range(self.total)))
        self._owned: list[list[int]] = [[] for _ in range(runner.spec.slots)]

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, slot: int, positions: int) -> bool:
        """Gives the slot room for `positions`, if that many pages are free."""
        owned = self._owned[slot]
        missing = pages_for(positions) - len(owned)
        if missing > self.free:
            return False
        if missing > 0:
            taken = [self._free.pop() for _ in range(missing)]
            self._runner.map_pages(slot, len(owned), np.array(taken, np.int32))
            owned += taken
        return True

    def release(self, slot: int) -> None:
        self._free += reversed(self._owned[slot])
        self._owned[slot].clear()
