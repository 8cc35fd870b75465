"""The front's event loop on a thread of its own, and what it hands to other threads."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any

import msgspec

from engine.core.messages import Start
from engine.cores.supervisor import Supervisor
from engine.server.generation import Generation, Generator, running
from engine.server.results import result_fields
from engine.text.answer import Delta, call_deltas
from engine.text.errors import RequestError
from engine.text.jobs import Job
from graphs.bundle.source import Bundle


class Completion(msgspec.Struct, frozen=True):
    """A whole answer. Its fields are those of the line protocol's last line."""

    text: str
    token_ids: list[int]
    finish_reason: str
    usage: dict[str, int]
    speculation: dict[str, int]
    timing: dict[str, float | None]
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = []
    logprobs: list[dict[str, Any]] | None = None
    prompt_logprobs: list[dict[str, Any] | None] | None = None


class Chunk(msgspec.Struct, frozen=True):
    """What one round added. The last has the whole answer too."""

    text: str
    token_ids: list[int]
    reasoning: str
    tool_calls: list[dict[str, Any]]
    completion: Completion | None


Outcome = Completion | RequestError
Cancel = Callable[[], object]


class Front:
    """Its methods are for other threads. Only making and closing it wait."""

    def __init__(self, bundle: Bundle, start: Start) -> None:
        self._loop, self._lock = asyncio.new_event_loop(), threading.Lock()
        self._started: Future[Generator] = Future()
        self._task = self._loop.create_task(self._serve(bundle, start))
        self._closed, self._ended = False, threading.Event()
        self._width = bundle.spec.slots + min(bundle.spec.slots, start.limits.max_queue)
        threading.Thread(target=self._run, daemon=True).start()
        try:
            self._generator = self._started.result()
        except BaseException:
            self.close()
            raise
        self.jobs = self._generator.jobs

    def stream(self, job: Job, tell: Callable[[Chunk | RequestError], object]) -> Cancel:
        started: list[Generation] = []

        def notify(generation: Generation, delta: Delta) -> None:
            tell(generation.error or _chunk(generation, delta))

        def begin() -> None:
            try:
                started.append(self._generator.start(job, notify))
            except RequestError as error:
                tell(error)

        def cancel() -> None:
            for generation in started:
                generation.cancel()

        self._begin(begin)
        return partial(self._call, cancel)

    def answer(self, jobs: Sequence[Job | RequestError], raises: bool) -> Future[list[Outcome]]:
        """If it `raises`, the first failure ends them all, as does cancelling the future."""
        answers = _Answers(self._generator, jobs, self._width, raises)
        self._begin(answers.fill)
        answers.future.add_done_callback(lambda _: self._call(answers.cancel))
        return answers.future

    def close(self) -> None:
        self._call(self._task.cancel, last=True)
        self._ended.wait()

    def _begin(self, function: Callable[[], object]) -> None:
        if not self._call(function):
            raise RequestError("shutdown", "the engine is closed")

    def _call(self, function: Callable[[], object], last: bool = False) -> bool:
        with self._lock:
            was_open, self._closed = not self._closed, self._closed or last
            if was_open:
                self._loop.call_soon_threadsafe(function)
            return was_open

    def _run(self) -> None:
        with contextlib.suppress(asyncio.CancelledError), contextlib.closing(self._loop):
            try:
                self._loop.run_until_complete(self._task)
            finally:
                self._ended.set()

    async def _serve(self, bundle: Bundle, start: Start) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                started = running(bundle, Supervisor(start), start.policy)
                generator, _ = await stack.enter_async_context(started)
            except Exception as error:
                self._started.set_exception(error)
            else:
                stack.callback(generator.fail_all, RequestError("shutdown", "the engine is closed"))
                self._started.set_result(generator)
                await asyncio.wait([generator.core.lost])
                generator.fail_all(RequestError("core_died", generator.core.lost.result()))
            # Only `close` ends the loop, so no call is left unanswered.
            await asyncio.Event().wait()


class _Answers:
    """Any number of jobs, of which the core is given a few at a time. It lives on the loop."""

    def __init__(
        self, generator: Generator, jobs: Sequence[Job | RequestError], width: int, raises: bool
    ) -> None:
        self.future: Future[list[Outcome]] = Future()
        self._generator, self._width, self._raises = generator, width, raises
        self._waiting, self._running = deque(enumerate(jobs)), dict[int, Generation]()
        self._outcomes: dict[int, Outcome] = {}

    def fill(self) -> None:
        while self._waiting and len(self._running) < self._width and not self.future.done():
            index, job = self._waiting.popleft()
            try:
                if isinstance(job, RequestError):
                    raise job
                self._running[index] = self._generator.start(job, partial(self._notify, index))
            except RequestError as error:
                self._record(index, error)
        if not (self._waiting or self._running):
            with contextlib.suppress(InvalidStateError):  # it has failed, or was cancelled
                self.future.set_result([one for _, one in sorted(self._outcomes.items())])

    def cancel(self) -> None:
        for generation in [*self._running.values()]:
            generation.cancel()

    def _notify(self, index: int, generation: Generation, delta: Delta) -> None:
        if generation.finished:
            del self._running[index]
            self._record(index, generation.error or Completion(**result_fields(generation)))
            self.fill()

    def _record(self, index: int, outcome: Outcome) -> None:
        self._outcomes[index] = outcome
        if self._raises and isinstance(outcome, RequestError) and not self.future.done():
            if len(self._outcomes) + len(self._running) + len(self._waiting) > 1:
                outcome = placed(outcome, index)
            with contextlib.suppress(InvalidStateError):
                self.future.set_exception(outcome)


def placed(error: RequestError, index: int) -> RequestError:
    """For one of several prompts."""
    return RequestError(error.code, f"prompt {index}: {error}", error.field)


def _chunk(generation: Generation, delta: Delta) -> Chunk:
    whole = Completion(**result_fields(generation)) if generation.finished else None
    return Chunk(delta.text, list(delta.tokens), delta.reasoning, call_deltas(delta.calls), whole)
