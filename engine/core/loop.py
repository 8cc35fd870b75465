"""The loop: admit, prefill, plan, replay, publish."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from engine.control.policy import Load, Policy
from engine.core.counters import Counters
from engine.core.messages import Emitted, Logprob, Pages, Stats
from engine.core.scheduler import Scheduler
from graphs.runner import Launched, Runner, empty_plan
from graphs.spec import Bucket, Role
from plugins.records import Status

_HORIZON = 256  # a request that may run longer than this is not assumed to


class _Flight(NamedTuple):
    """A round that was launched and is not yet published."""

    bucket: Bucket
    launched: Launched
    drafting: list[int]


class Core:
    """A plain object: `process.py` steps one for a server, tests and benchmarks step their own."""

    def __init__(
        self, runner: Runner, policy: Policy, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.runner, self.spec, self.policy, self.clock = runner, runner.spec, policy, clock
        self._flight: _Flight | None = None
        self.scheduler = Scheduler(runner)
        self.requests = self.scheduler.requests
        self.counters = Counters(self.spec.ks[-1])
        self.speculation = True
        self._plan = empty_plan(self.spec.slots)

    @property
    def idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting or self._flight)

    def step(self) -> list[Emitted]:
        """At most one prefill chunk for each model, then one round for all who are ready."""
        requests, scheduler = self.requests, self.scheduler
        for slot in scheduler.admit():
            self._load(slot)
        self._prefill("target", [s for s in scheduler.running if requests.uncached(s, "target")])
        ready = [s for s in scheduler.running if self._is_ready(s)]
        if not ready:
            return self._land()

        eligible = [s for s in ready if self.speculation and requests.entries[s].submit.speculate]
        k = self.policy.choose(self._describe(ready, eligible)) if eligible else 0
        behind = [slot for slot in eligible if k and not self._draft_ready(slot)]
        # A catch-up and a preemption both start from the published tokens, so they wait for them.
        events = self._land() if behind or scheduler.pages.free < 2 * len(ready) else []
        ready = [slot for slot in ready if slot in requests.entries]
        self._prefill("draft", [s for s in behind if s in ready and not requests.draft_ready(s)])
        drafting = [slot for slot in eligible if k and self._draft_ready(slot)]
        depths = scheduler.reserve({s: self._depth(s, k) if s in drafting else 0 for s in ready})
        if not depths:
            return events + self._land()

        bucket = self.spec.bucket_for(len(depths), k if any(depths.values()) else 0)
        logprobs = any(requests.entries[s].submit.sampling.logprobs is not None for s in depths)
        launched = self.runner.launch(bucket, self._fill(bucket, depths, drafting), logprobs)
        self.counters.rounds_by_k[bucket.k] += 1
        events += self._land()
        self._flight = _Flight(bucket, launched, drafting if bucket.drafted else [])
        for slot, depth in depths.items():
            requests.ahead[slot] = depth + 1
        return events if self.runner.device.queues else events + self._land()

    def stats(self) -> Stats:
        counters, scheduler = self.counters, self.scheduler
        return Stats(
            rounds_by_k=dict(sorted(counters.rounds_by_k.items())),
            reached_by_depth=list(counters.reached),
            accepted_by_depth=list(counters.accepted),
            tokens=counters.tokens,
            preemptions=scheduler.preemptions,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            speculation=self.speculation,
            pages=Pages(scheduler.pages.total, scheduler.pages.free, cached=0),
            core_pid=os.getpid(),
        )

    def _load(self, slot: int) -> None:
        sampling = self.requests.entries[slot].submit.sampling
        self.runner.load(slot, sampling, self.requests.next_cursor(slot))

    def _prefill(self, role: Role, behind: list[int]) -> None:
        """One chunk, for the most urgent of the slots that are behind."""
        if not behind:
            return
        requests, slot = self.requests, behind[0]
        start, left = int(requests.cached[role][slot]), requests.uncached(slot, role)
        chunk = self.spec.chunk_for(role, left)
        end = start + min(left, chunk.size)
        self.runner.prefill(chunk, slot, start, requests.tokens[slot, start:end])
        requests.cached[role][slot] = end
        self.counters.prefills += 1
        if role == "draft" and requests.draft_ready(slot):
            self._load(slot)  # so that the device learns the draft's new length

    def _is_ready(self, slot: int) -> bool:
        """Prefilled, and not sure to end in the round that is in flight."""
        flying = int(self.requests.ahead[slot] > 0)
        return not self.requests.uncached(slot, "target") and self._left(slot) > flying

    def _draft_ready(self, slot: int) -> bool:
        """Once the round in flight is done."""
        if self._flight and self.requests.ahead[slot]:
            return slot in self._flight.drafting or self.requests.uncached(slot, "draft") == 0
        return self.requests.draft_ready(slot)

    def _left(self, slot: int) -> int:
        return int(self.requests.limit[slot] - self.requests.length[slot])

    def _depth(self, slot: int, k: int) -> int:
        # The last token of a budget needs no draft: the target emits one of its own.
        return min(k, self._left(slot) - 1)

    def _describe(self, ready: list[int], eligible: list[int]) -> Load:
        behind = [slot for slot in eligible if not self._draft_ready(slot)]
        return Load(
            requests=len(ready),
            speculating=len(eligible),
            backlog=sum(self.requests.uncached(slot, "draft") for slot in behind),
            horizon=sum(min(self._left(slot), _HORIZON) for slot in ready),
        )

    def _fill(self, bucket: Bucket, depths: dict[int, int], drafting: list[int]) -> np.ndarray:
        plan = self._plan[: bucket.batch]
        plan["slot"][len(depths) :] = -1
        for lane, (slot, depth) in enumerate(depths.items()):
            # No host drafts at all is how a lane tells the draft model to leave it alone.
            plan[lane] = (slot, depth, slot not in drafting, False, 0)
        return plan

    def _land(self) -> list[Emitted]:
        """Waits for the round in flight, if there is one, and publishes it."""
        if self._flight is None:
            return []
        (bucket, launched, _), self._flight = self._flight, None
        requests, events = self.requests, []
        requests.ahead[:] = 0
        logprobs = launched.logprobs().reshape(bucket.batch, -1) if launched.logprobs else None
        for lane, result in enumerate(launched.results().tolist()):
            slot, generation, status, depth, accepted, count, _, target, draft, tokens = result
            if slot not in requests.entries or generation != requests.generation[slot]:
                continue
            submit, tokens, reported = requests.entries[slot].submit, tokens[:count].tolist(), None
            requests.publish(slot, tokens, target, draft)
            if (top := submit.sampling.logprobs) is not None:
                assert logprobs is not None
                reported = _report(logprobs[lane, :count], min(top, self.spec.vocab))
            self.counters.count_lane(depth, accepted, count)
            if depth and count:
                self.policy.observe(min(depth, count), accepted)
            if status != Status.RUNNING:
                self.scheduler.evict(slot)
            events.append(Emitted(submit.key, tokens, depth, accepted, status, reported))
        return events


def _report(records: np.ndarray, top: int) -> list[Logprob]:
    return [
        Logprob(logprob, tokens[:top].tolist(), values[:top].tolist())
        for logprob, tokens, values in records.tolist()
    ]
