"""Serves requests on a core as they arrive, and records what became of each one."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import msgspec

from engine.core.loop import Core
from engine.core.messages import Emitted, Logprob, Submit
from graphs.sampling import Sampling
from graphs.spec import Bucket
from plugins.records import Status
from tools.bench.arms import Trace
from tools.bench.prompts import Prompt

_NO_PROMPT = Prompt("all", [])


class Job(NamedTuple):
    prompt: list[int]
    sampling: Sampling
    arrival: float = 0.0  # seconds into the replay


class Outcome(msgspec.Struct):
    arrived: float
    end: Literal["done", "timeout", "broken"] = "timeout"
    times: list[float] = []  # of each chunk
    sizes: list[int] = []
    tokens: list[int] = []
    logprobs: list[Logprob] = []


class Replay(msgspec.Struct, frozen=True):
    """One policy's turn at one set of requests."""

    seconds: float
    outcomes: list[Outcome]
    reached: list[int] = []  # drafts whose turn came, by depth
    accepted: list[int] = []
    rounds: list[tuple[Bucket, int]] = []
    preemptions: int = 0

    @property
    def completed(self) -> list[Trace]:
        done = (one for one in self.outcomes if one.end == "done")
        return [Trace(_NO_PROMPT, one.arrived, one.times, one.sizes, one.tokens) for one in done]

    @property
    def useful_tokens(self) -> int:
        """An answer that was cut off took time, and is worth nothing."""
        return sum(len(one.tokens) for one in self.outcomes if one.end == "done")

    @property
    def timeouts(self) -> int:
        return sum(one.end == "timeout" for one in self.outcomes)


class Trial(msgspec.Struct, frozen=True):
    """One block of one load under every policy, back to back. It is kept whole or not at all."""

    block: int
    load: int
    replays: dict[str, Replay]  # in the order that they ran


def replay(
    core: Core,
    jobs: Sequence[Job],
    concurrency: int | None = None,
    timeout: float = math.inf,
    clock: Callable[[], float] = time.perf_counter,
    sleep: Callable[[float], None] = time.sleep,
) -> Replay:
    """On a new core. With `concurrency` a request starts whenever one ends.

    Otherwise a request's wait counts from when it was due, even if a step was under way then.
    """
    coming, outcomes, flying = deque(jobs), list[Outcome](), dict[int, Outcome]()
    started, now = clock(), 0.0
    while coming or flying:
        if not flying and coming[0].arrival > now:
            sleep(coming[0].arrival - now)
            now = max(clock() - started, coming[0].arrival)
        while coming and coming[0].arrival <= now and len(flying) < (concurrency or math.inf):
            prompt, sampling, arrival = coming.popleft()
            key = len(outcomes)
            taken = core.scheduler.submit(Submit(key, prompt, sampling))
            assert taken, "a block is never longer than the queue"
            flying[key] = Outcome(now if concurrency else arrival)
            outcomes.append(flying[key])
        events = core.step()
        now = clock() - started
        while flying and now - flying[oldest := next(iter(flying))].arrived > timeout:
            core.scheduler.cancel(oldest)
            del flying[oldest]
        for event in events:
            _record(outcomes[event.key], event, now)
            if event.status != Status.RUNNING and (ended := flying.pop(event.key, None)):
                ended.end = "done"
            if event.status == Status.BROKEN:
                outcomes[event.key].end = "broken"
    while not core.idle:  # a round may be queued for a request that timed out
        core.step()
    counters, preemptions = core.counters, core.scheduler.preemptions
    rounds = [*counters.rounds.items()]
    return Replay(now, outcomes, counters.reached, counters.accepted, rounds, preemptions)


def _record(outcome: Outcome, event: Emitted, now: float) -> None:
    outcome.times.append(now)
    outcome.sizes.append(len(event.tokens))
    outcome.tokens += event.tokens
    outcome.logprobs += event.logprobs or []
