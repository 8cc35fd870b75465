"""The replicas, as the front's `Cores`. A request whose replica dies goes on at another."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from msgspec.structs import replace
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator

from engine.core.messages import AskDecisions, AskStats, Decisions, Emitted, Failed, Stats
from engine.cores.routing import Cancel, Listener
from engine.replicas.conversations import conversation_of
from engine.replicas.replica import is_last
from engine.replicas.reports import ANSWER_SECONDS, Report, Totals
from engine.request import Submit
from engine.text.errors import RequestError
from engine.text.jobs import Job

_MAX_FAILURES = 5  # replicas in a row that are lost under a request, with no token made
_PAUSE_SECONDS = 0.2  # times the losses in a row: Ray's router learns of one a moment after us


class Replicas:
    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle, self._totals = handle, Totals()
        self.stats: Stats | None = None
        self._heard = 0  # times that a replica has sent tokens
        self._silent_at: int | None = None  # `_heard` at the last question, if none answered it
        self._checking: asyncio.Task[list[Report]] | None = None
        # Never done: Ray goes on starting replicas.
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def restarts(self) -> int:
        return self._totals.restarts

    @property
    def trouble(self) -> str | None:
        """As last found. Asking has it looked at again, so that an unused service is left idle."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._reports(AskStats()))
        silent = self._silent_at == self._heard
        return "no replica answers; see `serve status`" if silent else None

    def route(self, job: Job) -> "_Route":
        options = {"method_name": "run", "session_id": conversation_of(job)}
        handle = self._handle.options(stream=True, **options)  # type: ignore[arg-type]
        return _Route(handle, self._hear)

    def _hear(self) -> None:
        self._heard += 1

    def ask(self, question: AskStats | AskDecisions) -> "asyncio.Future[Any]":
        return asyncio.create_task(self._ask(question))

    async def _ask(self, question: AskStats | AskDecisions) -> Any:
        reports = await self._reports(question)
        if isinstance(question, AskDecisions):
            return reports[0].answer if reports else Decisions([])
        self.stats = self._totals.update(reports)
        if self.stats:
            return self.stats
        raise RequestError("core_died", "no replica has answered yet; see `serve status`")

    async def _reports(self, question: AskStats | AskDecisions) -> list[Report]:
        heard = self._heard
        reports = [one for one in await self._broadcast(question) if isinstance(one, Report)]
        self._silent_at = None if reports else heard
        return reports

    async def _broadcast(self, question: AskStats | AskDecisions) -> list[Any]:
        try:
            # Not `results_async`, which drops every answer when one replica is silent.
            results = self._handle.broadcast("report", question).results
            return await asyncio.to_thread(
                results, timeout_s=2 * ANSWER_SECONDS, return_exceptions=True
            )
        except (TimeoutError, RayServeException):
            return []


class _Route(NamedTuple):
    handle: DeploymentHandle[Any]
    on_tokens: Callable[[], None]

    def submit(self, submit: Submit, listener: Listener) -> Cancel:
        def hear(event: Emitted | Failed) -> None:
            if isinstance(event, Emitted):
                self.on_tokens()
            listener(event)

        return _Relay(self.handle, submit, hear).cancel


class _Relay:
    """Brings one request's events to its listener, from as many replicas as that takes."""

    def __init__(self, handle: DeploymentHandle[Any], submit: Submit, listener: Listener) -> None:
        self._handle, self._submit, self._listener = handle, submit, listener
        self._output: list[int] = []
        self._rounds, self._losses, self._over = 0, 0, False
        self._task = asyncio.create_task(self._run())

    def cancel(self) -> None:
        if not self._over:
            self._over = True
            self._task.cancel()

    async def _run(self) -> None:
        while True:
            try:
                await self._follow_one()
            except BackPressureError:
                if not self._rounds:  # a stream that has begun waits for room
                    self._tell(Failed(0, "queue_full", "the queue is full; try later"))
            except (RayError, RayServeException) as error:
                self._losses += 1
                if self._losses == _MAX_FAILURES:
                    reason = f"{_MAX_FAILURES} replicas in a row failed it: {type(error).__name__}"
                    self._tell(Failed(0, "core_died", reason))
            if self._over:
                return
            await asyncio.sleep(_PAUSE_SECONDS * max(1, self._losses))

    async def _follow_one(self) -> None:
        resumed = replace(self._submit, output=[*self._output], rounds=self._rounds)
        stream = cast(DeploymentResponseGenerator[Any], self._handle.remote(resumed))
        try:
            async for events in stream:
                for event in events:
                    self._tell(event)
        except asyncio.CancelledError:
            with contextlib.suppress(RayError, RayServeException):  # of a call that had failed
                stream.cancel()  # type: ignore[no-untyped-call]
            raise

    def _tell(self, event: Emitted | Failed) -> None:
        if self._over:
            return
        self._over = is_last(event)
        if isinstance(event, Emitted):
            self._output += event.tokens
            self._rounds, self._losses = self._rounds + 1, 0
        self._listener(event)
