"""One version, running on a core of its own, and watched."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from typing import Protocol

from msgspec.structs import replace

from engine.control.decisions import Decision
from engine.core.messages import Alarm, AskDecisions, AskStats, Level, Ready, Start, Stats
from engine.cores.routing import Cancel, Listener, Outcome
from engine.cores.supervisor import Supervisor
from engine.release.guards import Guard, Guards, transient_causes
from engine.release.history import Window
from engine.release.shadow import Shadow
from engine.release.state import Cause, Version, VersionState
from engine.release.versions import manifest_of
from engine.request import Submit
from engine.text.errors import RequestError
from graphs.memory import pool_bytes

_QUIET_SECONDS = 600  # between two records of the same passing trouble


class Owner(Protocol):
    @property
    def contended(self) -> bool:
        """Whether two cores share the machine, so that their times say nothing of speculation."""

    def record(self, version: Version, cause: Cause, before: str, after: str) -> None: ...

    def on_trouble(self, instance: "Instance", cause: Cause) -> None:
        """It crashed, or a trigger fired."""

    def on_window(self, instance: "Instance", window: Window) -> None: ...


class Instance:
    def __init__(
        self, owner: Owner, state: VersionState, start: Start, guards: Guards, hang_seconds: float
    ) -> None:
        self.version, self.cooling, self._unproven = state.version, state.cooling, state.doubt
        self.core = Supervisor(start, hang_seconds)
        self.core.move_to(state.level)
        self.core.on_alarm, self.core.on_crash = self._on_alarm, self._on_crash
        self.shadow: Shadow | None = None  # which repeats this one's requests
        self.requests = 0  # that were routed here and have not ended
        self.promise = ""
        self.spec = manifest_of(self.version.id, self.version.path).source.spec
        self.decision: Decision | None = None  # as last read
        self._owner, self._guards = owner, guards
        usual = state.version.released or state.version.policy.startswith("adaptive")
        guarded = usual or guards.slo_tpot_ms if guards.enabled is None else guards.enabled
        self._guard = Guard(guards) if guarded else None
        self._ended: list[Outcome] = []
        self._noted: dict[str, float] = {}
        self._watch: asyncio.Task[None] | None = None

    @property
    def state(self) -> VersionState:
        return VersionState(self.version, self.core.level, self.cooling, self._unproven)

    async def ready(self) -> Ready:
        ready = await self.core.supervise()
        self.promise, self._watch = ready.promise, asyncio.create_task(self._keep_watch())
        return ready

    def stop(self) -> None:
        if self._watch:
            self._watch.cancel()
        self.core.stop()

    def submit(self, submit: Submit, listener: Listener) -> Cancel:
        return (self.shadow or self.core).submit(submit, listener)

    def finished(self, outcome: Outcome) -> None:
        self.requests -= 1
        if len(self._ended) < 100_000:  # nothing takes them away while the core is down
            self._ended.append(outcome)

    def withdraw(self, level: Level, cause: Cause, cooling: bool = False) -> None:
        """Walks down to `level`, a step at a time. The core obeys between two rounds."""
        self.cooling, now = cooling, self.core.level
        # One that is already there still records why it is to stay.
        for step in list(Level)[now.depth + 1 : level.depth + 1] or [now]:
            self._move(step, cause)

    def enable(self, cause: Cause) -> None:
        assert self.core.level != Level.UNLOADED
        if self.core.level != Level.ENABLED:
            self.cooling = False
            self._move(Level.ENABLED, cause)

    async def read(self) -> Stats:
        asked, explained = self.core.ask(AskStats()), self.core.ask(AskDecisions())
        stats: Stats = (await asyncio.gather(asked, explained))[0]
        self.decision = next(reversed(explained.result().decisions), None)
        return stats

    def untouched_bytes(self) -> int:
        """On a CPU, a page costs memory only once it is used."""
        source, stats = manifest_of(self.version.id, self.version.path).source, self.core.stats
        lazy = source.backend in ("cpu", "reference")
        return pool_bytes(source.spec, stats.pages.free) if lazy and stats else 0

    def _move(self, level: Level, cause: Cause) -> None:
        before = self.core.level
        self.core.move_to(level)
        if cause.decision is None and self.decision:
            cause = replace(cause, decision=self.decision.round)
        self._owner.record(self.version, cause, before, level)

    def _on_alarm(self, alarm: Alarm) -> None:
        self._trigger(Cause(alarm.reason, alarm.detail, alarm.observed, 0, alarm.round), False)

    def _trigger(self, cause: Cause, cooling: bool) -> None:
        self.withdraw(Level.TARGET_ONLY, cause, cooling)
        self._owner.on_trouble(self, cause)

    def _on_crash(self, reason: str) -> None:
        cause = Cause("core_crashed", reason)
        self._owner.record(self.version, cause, self.core.level, self.core.level)
        self._owner.on_trouble(self, cause)

    async def _keep_watch(self) -> None:
        with contextlib.suppress(RequestError):  # the core is lost for good
            before, began = await self.read(), time.monotonic()
            while True:
                await asyncio.sleep(self._guards.window_seconds)
                after, now = await self.read(), time.monotonic()
                ended, self._ended = self._ended, []
                if after.core_pid == before.core_pid:  # or its counters began again
                    self._owner.on_window(self, Window(before, after, now - began, ended))
                    self._judge(before, after, ended)
                before, began = after, now

    def _judge(self, before: Stats, after: Stats, ended: list[Outcome]) -> None:
        guard, level = self._guard, self.core.level
        if self.cooling and (guard is None or guard.rested()):
            self.enable(Cause("rested", "speculation is tried again"))
        if not level == before.level == after.level == Level.ENABLED or self._owner.contended:
            return
        if after.tokens > before.tokens:
            self._note(transient_causes(after, self.decision))
        tpots = [one.tpot_ms for one in ended if one.tpot_ms]
        if guard and (cause := guard.look(before, after, tpots)):
            self._trigger(cause, cooling=True)

    def _note(self, troubles: Iterable[Cause]) -> None:
        now = time.monotonic()
        for cause in troubles:
            if now >= self._noted.get(cause.reason, now):
                self._noted[cause.reason] = now + _QUIET_SECONDS
                self._owner.record(self.version, cause, Level.ENABLED, Level.ENABLED)
