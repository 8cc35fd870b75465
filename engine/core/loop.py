"""The loop: admit, prefill, plan, replay, publish."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable

from engine.control.decisions import PLAIN, Action, Load
from engine.control.policy import Policy
from engine.core.counters import Counters
from engine.core.messages import Emitted, Level, Limits, Pages, Stats
from engine.core.prefill import Prefiller
from engine.core.requests import Request
from engine.core.rounds import Flight, Rounds
from engine.core.scheduler import Scheduler
from graphs.runner import Runner

_PAGES_A_LANE = 2  # the most that one request can take for a round and the round behind it


class Core:
    """A plain object: `process.py` steps one for a server, tests and benchmarks step their own."""

    def __init__(
        self,
        runner: Runner,
        policy: Policy,
        clock: Callable[[], float] = time.perf_counter,
        limits: Limits | None = None,
    ) -> None:
        self.runner, self.spec, self.policy = runner, runner.spec, policy
        self.limits = limits = limits or Limits()
        self.scheduler = Scheduler(runner, limits)
        self.counters = Counters(self.spec.ks[-1])
        self.max_gap_ms = policy.costs.gap_ms(limits.max_gap_ms) if policy.costs else math.inf
        self._prefiller = Prefiller(runner, self.scheduler.pages, self.counters, policy.costs)
        self._rounds = Rounds(runner, self.scheduler, self.counters, clock)
        self.level, self._speculation, self._action = Level.ENABLED, True, PLAIN
        self._flight: Flight | None = None
        self._events: list[Emitted] = []  # published, and not yet handed over

    @property
    def idle(self) -> bool:
        scheduler = self.scheduler
        return not (scheduler.running or scheduler.waiting or self._flight or self._events)

    @property
    def speculation(self) -> bool:
        return self._speculation

    @speculation.setter
    def speculation(self, enabled: bool) -> None:
        self.move_to(Level.ENABLED if enabled else Level.TARGET_ONLY)

    def move_to(self, level: Level) -> None:
        """No move touches the target's KV or a published token."""
        if self.level == Level.UNLOADED:
            return
        if self._speculation != (level == Level.ENABLED):
            self._speculation = not self._speculation
            self.policy.new_epoch()
        if level.depth >= Level.TARGET_ONLY.depth:
            self._land()
        if level.depth >= Level.PROPOSER_QUIESCED.depth:
            self.policy.quiesce()
            for request in (*self.scheduler.running, *self.scheduler.waiting.values()):
                request.lookup, request.with_draft, request.wants_draft = None, False, False
        if level == Level.UNLOADED:
            self.runner.device.unload_draft()
        self.level = level

    def step(self) -> list[Emitted]:
        """Some prefill, then one round for all who are ready. A step that raises can be retried."""
        try:
            self._step()
        except BaseException:
            self._roll_back()
            raise
        events, self._events = self._events, []
        return events

    def _step(self) -> None:
        self._admit()
        # Masks are made from published tokens, so a guided request's rounds never overlap.
        if guided := any([request.guide for request in self.scheduler.running]):  # noqa: C419
            self._land()
        ready = self._ready()
        if ready:
            self._action = (
                self.policy.choose(ready, self._load(ready)) if self._speculation else PLAIN
            )
            ready = self._prepare(ready, self._action)
        action, epoch = self._action, self.policy.epoch
        guided_k = self.policy.guided_k(action) * self._speculation if guided else None
        flight = self._rounds.launch(ready, action, epoch, guided_k) if ready else None
        self._land()
        self._flight = flight
        # Host drafts are made from published tokens, so no round is queued behind theirs.
        if flight and (
            not self.runner.device.queues
            or flight.bucket.hosted
            or guided
            or action.proposer == "remote"
        ):
            self._land()
        elif flight and not self.scheduler.running:
            self._abandon()  # it is all padding, and an idle core must hold nothing of the device's

    def _admit(self) -> None:
        """Seats newcomers, and prefills those who need it."""
        mode, policy = self.limits.draft_prefill, self.policy
        for request in self.scheduler.admit():
            early = policy.may_draft if mode == "always" else mode == "eligible" and policy.drafting
            request.with_draft = early and request.speculate and self._speculation
            if request.speculate and self._speculation:
                policy.admit(request)
        self._prefiller.begin_step()
        if unready := [request for request in self.scheduler.running if not request.prefilled]:
            self._prefiller.prompts(unready, self._prefill_budget())

    def _ready(self) -> list[Request]:
        """Prefilled, and not sure to end in the round that is in flight."""
        running = self.scheduler.running
        return [r for r in running if r.prefilled and (not r.ahead or r.limit - r.length > 1)]

    def _prepare(self, ready: list[Request], action: Action) -> list[Request]:
        """Does what must come before a round, and returns who can still take part."""
        tight = self.scheduler.pages.available < _PAGES_A_LANE * len(ready)
        behind = self._behind(ready, action)
        # Each of these starts from the published tokens, so it waits for the round in flight.
        if self._flight and (tight or behind or action.proposer == "lookup"):
            self._land()
            ready, behind = self._ready(), [one for one in behind if one.prefilled and one.backlog]
        if behind:
            self._prefiller.drafts(behind, self._prefill_budget())
        return self.scheduler.reserve(ready) if tight else ready

    def _behind(self, ready: list[Request], action: Action) -> list[Request]:
        """Whose draft is to catch up now."""
        if action.proposer == "model":
            return [r for r in ready if not r.drafting and r.depth and r.speculate and r.backlog]
        if self.limits.draft_prefill == "always" and self._speculation:
            chunk = self.spec.chunk_sizes[0]
            return [one for one in ready if one.with_draft and one.backlog >= chunk]
        return []

    def _prefill_budget(self) -> float:
        """What the bound on a stream's gap leaves beside the coming round."""
        running, costs = self.scheduler.running, self.policy.costs
        if costs is None or not any(r.prefilled and (r.rounds or r.ahead) for r in running):
            return math.inf
        tokens = sum(request.length for request in running)
        return self.max_gap_ms - costs.longest_round_ms(self._action, len(running), tokens)

    def _load(self, ready: list[Request]) -> Load:
        scheduler, left_ms = self.scheduler, self.max_gap_ms - self._prefiller.spent_ms
        waiting, pages = len(scheduler.waiting), scheduler.pages.available
        return Load(
            len(scheduler.running) - len(ready), waiting, scheduler.preemptions, pages, left_ms
        )

    def _land(self) -> None:
        if flight := self._flight:
            self._flight, before = None, self.scheduler.served
            self.policy.observe(seen := self._rounds.publish(flight, self._events))
            if seen.ms and (costs := self.policy.costs):
                lanes, made = len(flight.requests), self.scheduler.served - before
                self.counters.timed_ms += seen.ms
                self.counters.plain_ms += costs.plain_ms(seen, lanes) * made / lanes

    def _abandon(self) -> None:
        self._flight, self._rounds.disturbed = None, True

    def _roll_back(self) -> None:
        """What was published stands, and the device is loaded from it again."""
        self._abandon()
        for request in self.scheduler.running:
            request.unload()

    def stats(self) -> Stats:
        counters, scheduler, costs = self.counters, self.scheduler, self.policy.costs
        pages, remote = scheduler.pages, self.policy.remote_stats()
        return Stats(
            rounds_by_k=counters.rounds_by_k,
            rounds_by_proposer=counters.rounds_by_proposer,
            reached_by_depth=counters.reached,
            accepted_by_depth=counters.accepted,
            tokens=scheduler.served,
            preemptions=scheduler.preemptions,
            refusals=scheduler.refusals,
            dropped_results=counters.dropped,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            cache_states=dict(Counter(request.state.value for request in scheduler.running)),
            speculation=self._speculation,
            level=self.level,
            timed_ms=counters.timed_ms + (remote.totals.wait_ms if remote else 0.0),
            plain_ms=counters.plain_ms,
            saturated=self.policy.saturated,
            drift=costs.drift() if costs else None,
            max_gap_ms=self.max_gap_ms if costs else None,
            pages=Pages(pages.total, pages.free, pages.cached),
            core_pid=os.getpid(),
            remote=remote,
        )
