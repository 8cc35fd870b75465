"""Keeps a core running. One that dies or hangs is replaced, and its requests go on."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from engine.core import messages
from engine.core.messages import Alarm, AskDecisions, AskStats, Emitted, Failed, Level, Stats
from engine.cores.link import CoreEvent, CoreLink, DiedStarting
from engine.cores.routing import Cancel, Listener
from engine.request import Submit
from engine.text.errors import RequestError
from graphs.errors import UserError, warn

HANG_SECONDS = 60.0
START_SECONDS = 600.0  # for any core but a server's first
_SUSPECT = 2  # crashes that a request has been in
# Cores in a row that die before they are given a request. No client can add to these.
_MAX_FAILURES = 5
_TICK_SECONDS = 0.5
# A core is stalled once it has been silent for so long, and so many of its longest launches.
_STALL_SECONDS, _STALL_LAUNCHES = 2.5, 3


@dataclass(slots=True)
class _Tracked:
    """All that a new core needs to take a request up."""

    submit: Submit
    listener: Listener
    output: list[int]
    rounds: int
    crashes: int = 0


class Supervisor:
    def __init__(self, start: messages.Start, hang_seconds: float = HANG_SECONDS) -> None:
        self._start, self._hang_seconds = start, hang_seconds
        self._link, self.up = CoreLink(self._on_event), False
        self._keys = itertools.count()
        self._sent: dict[int, _Tracked] = {}
        self._held: dict[int, _Tracked] = {}  # while no core is up, or a suspect runs alone
        self._isolated: int | None = None  # that suspect
        self._asking: deque[tuple[AskStats | AskDecisions, asyncio.Future[Any]]] = deque()
        self.level, self._failures = Level.ENABLED, 0
        self._watch: asyncio.Task[None] | None = None
        self._abandoned: str | None = None
        self._silent, self._stall_seconds = 0.0, _STALL_SECONDS
        self.restarts = 0
        self.stats: Stats | None = None
        # After an alarm the level must move, or the next core would speculate again.
        self.on_alarm: Callable[[Alarm], object] = lambda _: self.set_speculation(False)
        self.on_crash: Callable[[str], object] = lambda _: None
        # Its result says why no core can be kept running.
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def trouble(self) -> str | None:
        if not self.up:
            return "the core is being replaced"
        stalled = self._silent >= self._stall_seconds
        return f"the core has not answered for {self._silent:.0f} s" if stalled else None

    @property
    def silent_seconds(self) -> float:
        return self._silent

    async def launch(self) -> None:
        await self._link.start(self._start)

    async def supervise(self) -> messages.Ready:
        """Returns once the first core is ready, and watches over it from then on."""
        ready, self.up = await self._link.ready, True
        self._stall_seconds += _STALL_LAUNCHES * ready.longest_launch_ms / 1000
        self.move_to(self.level)
        self._watch = asyncio.create_task(self._keep_running())
        return ready

    def stop(self) -> None:
        if self._watch:
            self._watch.cancel()
        self._link.stop()
        self.up = False

    def abandon(self, reason: str) -> None:
        """Fails all that it holds, once it is lost or stopped, and every question from now on."""
        self._abandoned = reason
        while self._asking:
            if not (asker := self._asking.popleft()[1]).cancelled():
                asker.set_exception(RequestError("core_died", reason))
        while self._held:
            key, request = self._held.popitem()
            request.listener(Failed(key, "core_died", reason))

    def route(self, job: object) -> Self:
        return self

    def submit(self, submit: Submit, listener: Listener) -> Cancel:
        key = next(self._keys)
        request = _Tracked(replace(submit, key=key), listener, [*submit.output], submit.rounds)
        if self.up and self._isolated is None:
            self._send(request)
        elif len(self._held) < self._start.limits.max_queue + 1:
            self._held[key] = request
        else:
            full = Failed(key, "queue_full", "the queue is full while the core recovers; try later")
            asyncio.get_running_loop().call_soon(listener, full)
        return partial(self._cancel, key)

    def _cancel(self, key: int) -> None:
        self._held.pop(key, None)
        if key in self._sent:
            self._link.send(messages.Cancel(key))
            self._end(key)

    def set_speculation(self, enabled: bool) -> None:
        self.move_to(Level.ENABLED if enabled else Level.TARGET_ONLY)

    def move_to(self, level: Level) -> None:
        self.level = level
        if self.up:
            self._link.send(messages.SetLevel(level))

    def ask(self, question: AskStats | AskDecisions) -> "asyncio.Future[Any]":
        self._asking.append((question, asker := asyncio.get_running_loop().create_future()))
        if self.up:
            self._link.send(question)
        elif self._abandoned:
            self.abandon(self._abandoned)
        return asker

    def _send(self, request: _Tracked) -> None:
        self._sent[request.submit.key] = request
        self._failures = -1  # if this core dies, that may be the request's doing
        self._link.send(replace(request.submit, output=request.output, rounds=request.rounds))

    def _on_event(self, event: CoreEvent) -> None:
        if isinstance(event, Alarm):
            warn(f"{event.detail}; speculation is off")
            self.on_alarm(event)
        elif not isinstance(event, Emitted | Failed):
            self.stats = event if isinstance(event, Stats) else self.stats
            if not (asker := self._asking.popleft()[1]).cancelled():
                asker.set_result(event)
        elif request := self._sent.get(event.key):
            if isinstance(event, Failed) or event.status:
                self._end(event.key)
            else:
                request.output += event.tokens
                request.rounds += 1
            request.listener(event)

    def _end(self, key: int) -> None:
        del self._sent[key]
        if key == self._isolated:
            self._isolated = None
            self._send_held()

    def _send_held(self) -> None:
        """The next suspect, alone; or if none is left, all that were held."""
        if self.up:
            suspects = (key for key, request in self._held.items() if request.crashes >= _SUSPECT)
            self._isolated = next(suspects, None)
            for key in list(self._held) if self._isolated is None else [self._isolated]:
                self._send(self._held.pop(key))

    async def _keep_running(self) -> None:
        reason = await self._until_gone()
        while True:
            self._take_back(reason)
            self.on_crash(reason)
            if self._failures >= _MAX_FAILURES:
                self.lost.set_result(f"{reason}, {_MAX_FAILURES} times in a row")
                return
            warn(f"{reason}; starting another")
            try:
                async with asyncio.timeout(START_SECONDS):
                    await self._replace()
            except DiedStarting as error:
                reason = str(error)
            except TimeoutError:
                self._link.stop()
                reason = f"the core process was not ready in {START_SECONDS:g} s"
            except (UserError, OSError) as error:
                self.lost.set_result(f"{reason}, and another would not start: {error}")
                return
            else:
                reason = await self._until_gone()

    async def _until_gone(self) -> str:
        """A core answers a question between any two steps, so a silent one is asked."""
        link, self._silent = self._link, 0.0
        while self._silent < self._hang_seconds:
            link.heard = False
            if (await asyncio.wait([link.lost], timeout=_TICK_SECONDS))[0]:
                return link.describe_exit()
            # Counted in ticks, so that a front that was itself held up does not blame the core.
            self._silent = 0.0 if link.heard else self._silent + _TICK_SECONDS
            if self._silent == _TICK_SECONDS:
                self.ask(AskStats()).cancel()
        link.stop()
        return f"the core process was silent for {self._hang_seconds:g} s"

    def _take_back(self, reason: str) -> None:
        """Takes back all that the core had. A suspect that was alone with it is the culprit."""
        self.up, self._failures = False, self._failures + 1
        requests, culprit, self._sent, self._isolated = self._sent, self._isolated, {}, None
        for request in requests.values():
            request.crashes += 1
        self._held = requests | self._held
        if culprit is not None:
            message = f"{reason} while it ran this request alone"
            self._held.pop(culprit).listener(Failed(culprit, "request_killed_core", message))

    async def _replace(self) -> None:
        link = CoreLink(self._on_event)
        # The cores that it first made room for have since taken that memory, or gone.
        await link.start(replace(self._start, reserved_bytes=0))
        self._link = link
        await link.ready
        self.up, self.restarts = True, self.restarts + 1
        self.move_to(self.level)
        for question, _ in self._asking:
            link.send(question)
        self._send_held()
