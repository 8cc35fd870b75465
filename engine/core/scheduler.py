"""Decides who holds slots and pages: admission in order of priority, and preemption."""

import bisect
import itertools

import numpy as np

from engine.core.messages import Submit
from engine.core.pages import PageTable
from engine.core.requests import Requests, Waiting
from graphs.buffers import pages_for
from graphs.runner import Runner


class Scheduler:
    def __init__(self, runner: Runner) -> None:
        self.requests, self.pages = Requests(runner.spec), PageTable(runner)
        self.running: list[int] = []  # slots, the most urgent first
        self.waiting: dict[int, Waiting] = {}  # by key
        self.preemptions = 0
        self._queue: list[tuple[int, int, int]] = []  # (priority, arrival, key), sorted
        self._free_slots = list(reversed(range(runner.spec.slots)))
        self._arrivals = itertools.count()

    def submit(self, submit: Submit) -> None:
        prompt = np.array(submit.prompt, np.int32)
        self._enqueue(Waiting(submit.priority, next(self._arrivals), submit, prompt))

    def cancel(self, key: int) -> None:
        if entry := self.waiting.pop(key, None):
            del self._queue[bisect.bisect_left(self._queue, (entry.priority, entry.arrival, key))]
        for slot in self.running:
            if self.requests.entries[slot].submit.key == key:
                self.evict(slot)
                return

    def admit(self) -> list[int]:
        """Seats waiting requests, strictly in order, and returns their slots."""
        admitted = []
        while self._queue and self._free_slots:
            entry = self.waiting[self._queue[0][2]]
            # A spare page for each running request keeps a newcomer from being preempted at once.
            if pages_for(len(entry.tokens)) + len(self.running) > self.pages.free:
                break
            del self.waiting[self._queue.pop(0)[2]]
            slot = self._free_slots.pop()
            self.requests.seat(slot, entry)
            self.pages.grow(slot, len(entry.tokens))
            bisect.insort(self.running, slot, key=lambda slot: self.requests.entries[slot][:2])
            admitted.append(slot)
        return admitted

    def reserve(self, depths: dict[int, int]) -> dict[int, int]:
        """Finds pages for a round, and returns the depths that fit, by slot.

        Every request's next token comes before anyone's drafts, so speculation preempts nobody.
        """
        longest = np.minimum(self.requests.length + self.requests.ahead, self.requests.limit)
        deepest = {s: min(longest[s] + d, self.requests.limit[s]) for s, d in depths.items()}
        for slot in depths:
            while slot in self.running and not self.pages.grow(slot, longest[slot]):
                self._enqueue(self.evict(self.running[-1]))
                self.preemptions += 1
        return {
            slot: depth if self.pages.grow(slot, deepest[slot]) else 0
            for slot, depth in depths.items()
            if slot in self.requests.entries
        }

    def evict(self, slot: int) -> Waiting:
        self.running.remove(slot)
        self.pages.release(slot)
        self._free_slots.append(slot)
        return self.requests.unseat(slot)

    def _enqueue(self, entry: Waiting) -> None:
        self.waiting[entry.submit.key] = entry
        bisect.insort(self._queue, (entry.priority, entry.arrival, entry.submit.key))
