"""The loop: admit, plan, launch, publish."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable

from engine.control.policy import Policy
from engine.core.counters import Counters
from engine.core.messages import Emitted, Level, Limits, Pages, Stats
from engine.core.planner import Planner
from engine.core.rounds import InFlight, Rounds
from engine.core.scheduler import Scheduler
from graphs.runner import Runner


class Core:
    """A plain object: `process.py` steps one for a server, tests and benchmarks step their own."""

    def __init__(
        self,
        runner: Runner,
        policy: Policy,
        clock: Callable[[], float] = time.perf_counter,
        limits: Limits | None = None,
    ) -> None:
        self.runner, self.spec = runner, runner.spec
        self.limits = limits = limits or Limits()
        self.level, self.counters = Level.ENABLED, Counters(self.spec)
        self.scheduler = Scheduler(runner, limits, lambda request: self.planner.release(request))
        self._rounds = Rounds(runner, self.scheduler, self.counters, clock)
        self._in_flight: InFlight | None = None
        self._events: list[Emitted] = []  # published, and not yet handed over
        self.use(policy)

    def use(self, policy: Policy) -> None:
        """Only while it is idle, as a policy has state for each request."""
        self.policy, limits = policy, self.limits
        self.max_gap_ms = policy.costs.gap_ms(limits.max_gap_ms) if policy.costs else math.inf
        self.planner: Planner = Planner(
            self.spec, self.scheduler, policy, self._rounds, limits.draft_prefill, self.max_gap_ms
        )
        if not self.speculation:
            self.planner.allow_drafts(False)

    @property
    def idle(self) -> bool:
        scheduler = self.scheduler
        return not (scheduler.running or scheduler.waiting or self._in_flight or self._events)

    @property
    def speculation(self) -> bool:
        return self.level == Level.ENABLED

    @speculation.setter
    def speculation(self, enabled: bool) -> None:
        self.move_to(Level.ENABLED if enabled else Level.TARGET_ONLY)

    def move_to(self, level: Level) -> None:
        """No move touches the target's KV or a published token."""
        if self.level == Level.UNLOADED:
            return
        if self.speculation != (level == Level.ENABLED):
            self.planner.allow_drafts(level == Level.ENABLED)
        if level.depth >= Level.TARGET_ONLY.depth:
            self._publish()
        if level.depth >= Level.PROPOSER_QUIESCED.depth:
            self.policy.quiesce()
        if level == Level.UNLOADED and not self.spec.followed:  # every program runs a head
            self.runner.device.unload_draft()
        self.level = level

    def step(self) -> list[Emitted]:
        """One launch, for all who are ready and some prompts. A step that raises can be retried."""
        try:
            self._step()
        except BaseException:
            self._roll_back()
            raise
        events, self._events = self._events, []
        return events

    def _step(self) -> None:
        if self.scheduler.waiting:
            for request in self.scheduler.admit():
                self.planner.admit(request)
        plan = self.planner.plan(self._in_flight is not None)
        if plan.needs_published and self._in_flight:
            self._publish()  # the next step plans again, from those tokens
            return
        launched = self.planner.launch(plan)
        if self._in_flight:
            self._publish()
        self._in_flight = launched
        if plan.needs_published or not self.runner.device.queues:
            self._publish()
        elif launched and not self.scheduler.running:
            self._abandon()  # it is all padding, and an idle core must hold nothing of the device's

    def _publish(self) -> None:
        if flight := self._in_flight:
            self._in_flight, before = None, self.scheduler.served
            self.policy.observe(seen := self._rounds.publish(flight, self._events))
            if seen.ms and (costs := self.policy.costs):
                made = self.scheduler.served - before
                self.counters.timed_ms += seen.ms
                self.counters.plain_ms += costs.plain_ms(seen, flight.lanes) * made / flight.lanes

    def _abandon(self) -> None:
        self._in_flight, self._rounds.disturbed = None, True

    def _roll_back(self) -> None:
        """What was published stands, and the device is loaded from it again."""
        self._abandon()
        for request in self.scheduler.running.copy():
            self._rounds.restart(request)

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
            cache_states=dict(
                Counter(self.planner.state_of(one).value for one in scheduler.running)
            ),
            speculation=self.speculation,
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
