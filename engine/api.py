"""The Python API: a bundle served to the script that opened it."""

import asyncio
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from collections.abc import Generator as Stream
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec

from engine.control.names import read_policy
from engine.core.messages import Limits, Start
from engine.cores.supervisor import Supervisor
from engine.early import early_start
from engine.server.generation import Generation, Generator, running
from engine.server.results import result_fields
from engine.text.answer import Delta, call_deltas
from engine.text.errors import RequestError, invalid_field
from engine.text.request import Request
from graphs import host
from graphs.bundle.source import Bundle

Messages = str | Sequence[Mapping[str, Any]]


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


class Engine:
    """Starts a core for a bundle. Calls from several threads are batched together.

    The options are those of `engine serve`. Use it in a `with`, or call `close`.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str] | Bundle,
        *,
        policy: str = "adaptive",
        proposer: str = "auto",
        kv_tokens: int | None = None,
        threads: int | None = None,
        **limits: Any,
    ) -> None:
        opened = bundle if isinstance(bundle, Bundle) else Bundle(Path(bundle))
        threads = threads or host.default_threads()
        read_policy(policy, opened.spec, proposer)
        scheduling = msgspec.structs.replace(Limits(prefix_cache=True), **limits)
        start = Start(str(opened.path.resolve()), policy, threads, kv_tokens, proposer, scheduling)
        start = early_start(opened, start) or start
        self._front = _Front(opened, msgspec.structs.replace(start, bundle_id=opened.manifest.id))
        self._finalizer = weakref.finalize(self, self._front.close)

    def generate(self, messages: Messages | None = None, **options: Any) -> Completion:
        """Answers a user's message, a list of messages, a raw `prompt=`, or `prompt_ids=`.

        The options are the line protocol's. A request that fails raises `RequestError`.
        """
        return next(one.completion for one in self.stream(messages, **options) if one.completion)

    def stream(self, messages: Messages | None = None, **options: Any) -> Stream[Chunk, None, None]:
        """Like `generate`, a round at a time. Leaving the stream early cancels the request."""
        said = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        try:
            request = msgspec.convert(options | {"messages": said}, Request)
        except msgspec.ValidationError as error:
            raise invalid_field(error) from None
        return self._chunks(request)

    def _chunks(self, request: Request) -> Stream[Chunk, None, None]:
        heard: queue.SimpleQueue[Chunk | BaseException] = queue.SimpleQueue()
        cancel = self._front.start(request, heard.put)
        try:
            while isinstance(chunk := heard.get(), Chunk):
                yield chunk
                if chunk.completion:
                    return
            raise chunk
        finally:
            cancel()

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Front:
    """The front's event loop, on a thread of its own."""

    def __init__(self, bundle: Bundle, start: Start) -> None:
        self._loop, self._lock = asyncio.new_event_loop(), threading.Lock()
        self._generator: Future[Generator] = Future()
        self._task = self._loop.create_task(self._serve(bundle, start))
        self._closed, self._ended = False, threading.Event()
        threading.Thread(target=self._run, daemon=True).start()
        try:
            self._generator.result()
        except BaseException:
            self.close()
            raise

    def start(
        self, request: Request, tell: Callable[[Chunk | BaseException], None]
    ) -> Callable[[], object]:
        """Returns the function that cancels it."""
        generator, started = self._generator.result(), list[Generation]()
        job = generator.jobs.make(request)

        def begin() -> None:
            try:
                started.append(generator.start(job, lambda *news: tell(_chunk(*news))))
            except RequestError as error:
                tell(error)

        def cancel() -> None:
            for generation in started:
                generation.cancel()

        if not self._call(begin):
            raise RequestError("shutdown", "the engine is closed")
        return partial(self._call, cancel)

    def close(self) -> None:
        self._call(self._task.cancel, last=True)
        self._ended.wait()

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
                self._generator.set_exception(error)
            else:
                stack.callback(generator.fail_all, RequestError("shutdown", "the engine is closed"))
                self._generator.set_result(generator)
                await asyncio.wait([generator.core.lost])
                generator.fail_all(RequestError("core_died", generator.core.lost.result()))
            # Only `close` ends the loop, so no call is left unanswered.
            await asyncio.Event().wait()


def _chunk(generation: Generation, delta: Delta) -> Chunk | RequestError:
    if generation.error:
        return generation.error
    whole = Completion(**result_fields(generation)) if generation.finished else None
    return Chunk(delta.text, list(delta.tokens), delta.reasoning, call_deltas(delta.calls), whole)
