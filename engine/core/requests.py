"""The host's published state of each request: the authority, from which the device is loaded."""

from typing import NamedTuple

import numpy as np

from engine.core.messages import Submit
from graphs.runner import Cursor
from graphs.spec import Spec


class Waiting(NamedTuple):
    """A request that holds no slot: new, or preempted with the tokens it had."""

    priority: int
    arrival: int
    submit: Submit
    tokens: np.ndarray
    rounds: int = 0


class Requests:
    """One entry in each array for each slot."""

    def __init__(self, spec: Spec) -> None:
        def column() -> np.ndarray:
            return np.zeros(spec.slots, np.int64)

        self.entries: dict[int, Waiting] = {}  # by slot, as each was admitted
        self.tokens = np.zeros((spec.slots, spec.max_context), np.int32)
        self.length = column()  # prompt and output
        self.limit = column()
        self.cached = {"target": column(), "draft": column()}
        self.rounds = column()
        self.ahead = column()  # the most tokens that the round in flight may add
        self.generation = column()  # changes whenever the device's copy is overwritten

    def seat(self, slot: int, entry: Waiting) -> None:
        self.entries[slot] = entry
        self.tokens[slot, : len(entry.tokens)] = entry.tokens
        self.length[slot], self.rounds[slot] = len(entry.tokens), entry.rounds
        budget = len(entry.submit.prompt) + entry.submit.sampling.max_tokens
        self.limit[slot] = min(budget, self.tokens.shape[1])
        self.cached["target"][slot] = self.cached["draft"][slot] = self.ahead[slot] = 0

    def unseat(self, slot: int) -> Waiting:
        tokens = self.tokens[slot, : self.length[slot]].copy()
        return self.entries.pop(slot)._replace(tokens=tokens, rounds=int(self.rounds[slot]))

    def next_cursor(self, slot: int) -> Cursor:
        """What to load into the device. Results from before this are no longer published."""
        self.generation[slot] += 1
        return Cursor(
            tokens=self.tokens[slot, : self.length[slot]],
            prompt_length=len(self.entries[slot].submit.prompt),
            draft_length=int(self.cached["draft"][slot]),
            rounds=int(self.rounds[slot]),
            generation=int(self.generation[slot]),
        )

    def publish(self, slot: int, tokens: list[int], target_length: int, draft_length: int) -> None:
        start = self.length[slot]
        self.tokens[slot, start : start + len(tokens)] = tokens
        self.length[slot] = start + len(tokens)
        self.cached["target"][slot] = target_length
        # The device is not told of a draft's catch-up until it is complete.
        self.cached["draft"][slot] = max(draft_length, self.cached["draft"][slot])
        self.rounds[slot] += 1

    def uncached(self, slot: int, role: str) -> int:
        """The tokens that a prefill would have to cover: all that are missing but the frontier."""
        return int(self.length[slot] - 1 - self.cached[role][slot])

    def draft_ready(self, slot: int) -> bool:
        return self.uncached(slot, "draft") <= 1
