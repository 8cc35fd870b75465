"""The versions that a server runs, where each request goes, and the moves between them."""

import asyncio
import contextlib
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from engine.core.messages import AskDecisions, AskStats, Level, Ready, Start, Stats
from engine.cores.routing import Outcome, Route
from engine.cores.supervisor import HANG_SECONDS, START_SECONDS
from engine.release import history, versions
from engine.release.guards import SLOW_DRAFTS, Guards
from engine.release.instance import Instance
from engine.release.journal import Journal
from engine.release.rollout import Rollout
from engine.release.shadow import Shadow
from engine.release.state import (
    PRIOR_RELEASE,
    Cause,
    Event,
    Plan,
    Stage,
    State,
    Trial,
    Version,
    VersionState,
)
from engine.text.errors import RequestError
from engine.text.jobs import Job
from engine.text.request import check_prompt
from graphs.bundle.source import Bundle
from graphs.errors import UserError

Purpose = Literal["deploy", "rollback", "speculation"]
OPERATOR = Cause("operator")
_UNGATED = Cause("speed_gate_skipped", "the operator ordered that its speed not be judged")
_KEPT_PRIORS = 16
_NEXT: dict[Stage, Stage] = {"shadow": "canary", "canary": "full"}


class Setup(NamedTuple):
    """What a deployment begins with. `start` has the options that all its cores share."""

    start: Start
    state: State
    cause: Cause
    journal: Journal
    guards: Guards = Guards()
    hang_seconds: float = HANG_SECONDS

    @classmethod
    def of_bundle(cls, bundle: Bundle, start: Start, journal: Journal | None = None) -> "Setup":
        given = versions.of_bundle(bundle, start.policy, start.threads)
        journal = journal or Journal()
        return cls(start, *versions.resume(journal, given), journal)


class Candidate(NamedTuple):
    instance: Instance
    rollout: Rollout


class Loading:
    """The wait for a new core, and the orders that arrive during it."""

    def __init__(self, purpose: Purpose, task: "asyncio.Task[Any]") -> None:
        self.purpose, self._task, self.cancelled = purpose, task, False
        self.level = Level.ENABLED  # the lowest that was ordered since it began

    def cancel(self) -> None:
        self.cancelled = self.cancelled or self._task.cancel()

    def catch_up(self, instance: Instance) -> None:
        """An order that was given while a core started is the later one, so it holds for it."""
        if self.level.depth > instance.core.level.depth:
            instance.withdraw(self.level, OPERATOR)


class Deployment:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.journal = setup, setup.journal
        self.prior, self.epoch = list(setup.state.prior), setup.state.epoch
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.active = self._make(setup.state.active)
        self.candidate: Candidate | None = None
        self.retiring: set[Instance] = set()  # finishing the requests that they began
        self.history = deque[history.Point](maxlen=history.KEPT_POINTS)
        self.reasons = Counter[str]()  # of the events since the start
        self.loading: Loading | None = None
        self.on_event: Callable[[Event], None] = lambda event: None
        self._past_restarts = 0
        self._tasks: set[asyncio.Task[None]] = set()

    async def launch(self) -> None:
        await self.active.core.launch()

    async def supervise(self) -> Ready:
        ready, state, last = await self.active.ready(), self.setup.state, self.journal.state
        failure = None
        if trial := state.trial:
            try:
                if versions.unproven_setup(trial.seat.version):
                    raise UserError(versions.UNPROVEN.detail)
                self._enter(await self._load(trial.seat), trial)
            except (UserError, OSError) as error:
                failure = Cause("candidate_lost", str(error))
        before = last.active.level if last else "none"
        self.record(self.active.version, self.setup.cause, before, state.active.level)
        if trial and failure:
            self.record(trial.seat.version, failure, trial.stage, "aborted")
        elif trial:
            self._apply_gate()  # the server may have ended between a verdict and its move
        return ready

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for instance in (*self.instances, *self.retiring):
            instance.stop()

    # What the front asks of it.

    @property
    def instances(self) -> list[Instance]:
        return [self.active, self.candidate.instance] if self.candidate else [self.active]

    @property
    def serving(self) -> Instance:
        """The one that gets most requests."""
        full = self.candidate and self.candidate.rollout.stage == "full"
        return self.instances[-1] if full else self.active

    @property
    def restarts(self) -> int:
        running = (*self.instances, *self.retiring)
        return self._past_restarts + sum(instance.core.restarts for instance in running)

    @property
    def trouble(self) -> str | None:
        return self.serving.core.trouble

    @property
    def stats(self) -> Stats | None:
        return self.serving.core.stats

    def route(self, job: Job) -> Instance:
        new = self.candidate
        takes = new and len(job.prompt) < new.instance.spec.max_context and new.rollout.takes()
        instance = new.instance if new and takes else self.active
        # It was read a moment ago, and a release with a shorter context may have come since.
        check_prompt(job.prompt, instance.spec)
        instance.requests += 1
        return instance

    def finished(self, route: Route, outcome: Outcome) -> None:
        assert isinstance(route, Instance)
        route.finished(outcome)
        cut_short = outcome.error == "shutdown" or self.lost.done()  # and by no fault of a deploy
        if self.candidate and route in self.instances and not cut_short:
            self.candidate.rollout.finished(route is self.candidate.instance, outcome)
            self._apply_gate()

    def ask(self, question: AskStats | AskDecisions) -> "asyncio.Future[Any]":
        return self.serving.core.ask(question)

    def set_speculation(self, enabled: bool) -> None:
        if not enabled:
            self.withdraw(Level.TARGET_ONLY)
            return
        if any(instance.core.level == Level.UNLOADED for instance in self.instances):
            raise RequestError("refused", "the draft is unloaded; run `engine ctl speculation on`")
        for instance in self.instances:
            instance.enable(OPERATOR)
        if self.loading:
            self.loading.level = Level.ENABLED

    # What an operator asks of it.

    def withdraw(self, level: Level) -> None:
        for instance in (*self.instances, *self.retiring):
            instance.withdraw(level, OPERATOR)
        if self.loading:
            self.loading.level = max(self.loading.level, level, key=lambda one: one.depth)

    async def enable(self) -> None:
        if self.active.core.level != Level.UNLOADED:
            self.set_speculation(True)
            return
        with self._exclusive_load("speculation") as loading:
            self._replace(await self._load(replace(self.active.state, level=Level.ENABLED)))
        self.record(self.active.version, OPERATOR, Level.UNLOADED, Level.ENABLED)
        loading.catch_up(self.active)

    async def deploy(self, find: Callable[[Version], Version], plan: Plan) -> None:
        """`find` is given what is serving, and may take its time to name what comes next."""
        with self._exclusive_load("deploy") as loading:
            version = await asyncio.to_thread(find, self.active.version)
            news = await asyncio.to_thread(versions.differences, version, self.active.version)
            instance = await self._load(VersionState(version))
        self._enter(instance, Trial(instance.state, plan, "shadow"))
        self.record(instance.version, Cause("operator", "; ".join(news)), "none", "shadow")
        if plan.skip_speed_gate:
            self.record(instance.version, _UNGATED, "shadow", "shadow")
        loading.catch_up(instance)
        self._apply_gate()

    def promote(self, force: bool) -> None:
        if not self.candidate:
            raise UserError("no deploy is under way")
        rollout = self.candidate.rollout
        if rollout.verdict != "passed" and rollout.stage != "full" and not force:
            state = rollout.verdict or f"at {rollout.done} of {rollout.bound} requests"
            raise UserError(f"the {rollout.stage} is {state}; wait, or add --force")
        self._advance(self.candidate, Cause("operator", "forced") if force else OPERATOR)

    def abort(self, cause: Cause) -> None:
        assert self.candidate
        (instance, rollout), self.candidate, self.active.shadow = self.candidate, None, None
        self._retire(instance)
        self.record(instance.version, cause, rollout.stage, "aborted")

    async def roll_back(self) -> None:
        with self._exclusive_load("rollback") as loading:
            version = await asyncio.to_thread(versions.before, self._state())
            unproven, left = await asyncio.to_thread(versions.unproven_setup, version), self.active
            for instance in (left, *self.retiring):
                instance.withdraw(Level.UNLOADED, OPERATOR)  # which also makes room
            level = Level.TARGET_ONLY if unproven else Level.ENABLED
            try:
                self._replace(await self._load(VersionState(version, level, doubt=unproven)))
            except (UserError, OSError) as error:
                raise UserError(f"the rollback stopped at UNLOADED: {error}") from error
        del self.prior[-1:]
        self.record(left.version, OPERATOR, Level.UNLOADED, PRIOR_RELEASE)
        self.record(self.active.version, versions.UNPROVEN if unproven else OPERATOR, "none", level)
        loading.catch_up(self.active)

    # What its cores tell it.

    @property
    def contended(self) -> bool:
        trial = self.candidate and self.candidate.rollout
        return bool(self.loading or (trial and trial.stage != "full" and not trial.verdict))

    def record(self, version: Version, cause: Cause, before: str, after: str) -> None:
        self.epoch += before != after
        self.reasons[cause.reason] += 1
        event = Event(time.time(), self.epoch, version.id, version.profile, before, after, cause)
        self.journal.append(event, self._state())
        self.on_event(event)

    def on_trouble(self, instance: Instance, cause: Cause) -> None:
        if self.candidate and instance is self.candidate.instance:
            excused = self.candidate.rollout.plan.skip_speed_gate and cause.reason in SLOW_DRAFTS
            if not excused:
                self.abort(cause)

    def on_window(self, instance: Instance, window: history.Window) -> None:
        if instance is self.serving:
            self.history.append(history.point(instance.version.id, self.epoch, window))

    def _on_lost(self, instance: Instance, reason: str) -> None:
        if instance is self.active and not self.lost.done():
            self.lost.set_result(reason)
        else:
            instance.core.abandon(reason)

    def _state(self) -> State:
        trial = None
        if self.candidate:
            instance, rollout = self.candidate
            trial = Trial(instance.state, rollout.plan, rollout.stage, rollout.verdict)
        return State(self.setup.state.origin, self.active.state, [*self.prior], trial, self.epoch)

    def _enter(self, instance: Instance, trial: Trial) -> None:
        rollout = Rollout(trial.plan, trial.stage)
        if trial.verdict:
            rollout.verdict, rollout.done = trial.verdict, rollout.bound
        self.candidate, self.active.shadow = Candidate(instance, rollout), None
        if trial.stage != "shadow":
            return

        def judge(failure: Cause | None) -> None:
            if self.candidate and self.candidate.instance is instance:
                self.candidate.rollout.shadowed(failure)
                self._apply_gate()

        exact = instance.promise == self.active.promise == "token-equal"
        same = exact and versions.give_same_tokens(instance.version, self.active.version)
        context = instance.spec.max_context
        self.active.shadow = Shadow(self.active.core, instance.core, same, judge, context)

    def _apply_gate(self) -> None:
        assert self.candidate
        instance, rollout = self.candidate
        last = self.journal.state and self.journal.state.trial
        if rollout.failure:
            self.abort(rollout.failure)
        elif rollout.verdict == "passed" and (rollout.stage != "canary" or rollout.plan.auto):
            self._advance(self.candidate, Cause("gate_passed"))
        elif rollout.verdict and last and not last.verdict:
            self.record(instance.version, Cause(f"gate_{rollout.verdict}"), rollout.stage, "held")

    def _advance(self, candidate: Candidate, cause: Cause) -> None:
        instance, rollout = candidate
        if stage := _NEXT.get(rollout.stage):
            self._enter(instance, Trial(instance.state, rollout.plan, stage))
            self.record(instance.version, cause, rollout.stage, stage)
            self._apply_gate()
            return
        self.prior, self.candidate = [*self.prior, self.active.version][-_KEPT_PRIORS:], None
        self._replace(instance)
        self.record(instance.version, cause, rollout.stage, "active")

    @contextlib.contextmanager
    def _exclusive_load(self, purpose: Purpose) -> Iterator[Loading]:
        if self.candidate or (self.loading and self.loading.purpose == "deploy"):
            raise UserError("a deploy is under way; let it end, or roll it back")
        if self.loading:
            raise UserError("an earlier order is under way, and starts a core; let it end")
        task = asyncio.current_task()
        assert task
        self.loading = loading = Loading(purpose, task)
        try:
            yield loading
        except asyncio.CancelledError:
            if not loading.cancelled or task.uncancel():
                raise  # the server is ending
            raise UserError(f"the {purpose} was rolled back before it began") from None
        finally:
            self.loading = None

    def _make(self, state: VersionState, reserved_bytes: int = 0) -> Instance:
        version, shared = state.version, self.setup.start
        start = replace(
            shared,
            bundle=version.path,
            bundle_id=version.id,
            policy=version.policy,
            proposer="auto" if version.released else shared.proposer,
            threads=version.threads,
            kv_tokens=version.kv_tokens or shared.kv_tokens,
            reserved_bytes=reserved_bytes,
        )
        instance = Instance(self, state, start, self.setup.guards, self.setup.hang_seconds)
        instance.core.lost.add_done_callback(lambda lost: self._on_lost(instance, lost.result()))
        return instance

    async def _load(self, state: VersionState) -> Instance:
        """The core itself refuses to start if memory is short."""
        reserved = sum(one.untouched_bytes() for one in (self.active, *self.retiring))
        instance = self._make(state, reserved)
        await instance.core.launch()
        try:
            async with asyncio.timeout(START_SECONDS):
                await instance.ready()
        except TimeoutError:
            instance.stop()
            raise UserError(f"the core process was not ready in {START_SECONDS:g} s") from None
        except BaseException:
            instance.stop()
            raise
        return instance

    def _replace(self, instance: Instance) -> None:
        self._retire(self.active)
        self.active = instance

    def _retire(self, instance: Instance) -> None:
        self.retiring.add(instance)
        self.spawn(self._stop_once_idle(instance))

    async def _stop_once_idle(self, instance: Instance) -> None:
        while instance.requests:
            await asyncio.sleep(0.05)
        # Questions are answered in order, so after this one nobody is left waiting. A core that
        # crashed is not loaded again for them: memory may be what it died of.
        if instance.core.up:
            with contextlib.suppress(RequestError):
                await instance.core.ask(AskStats())
        instance.stop()
        instance.core.abandon("the core that was asked has been retired; ask again")
        self.retiring.remove(instance)
        self._past_restarts += instance.core.restarts

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """It ends with the server, and not with the client who asked for it."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
