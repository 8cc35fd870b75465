"""The Python API: a bundle or a model, served to the script that opened it."""

import asyncio
import contextlib
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Sequence
from collections.abc import Generator as Stream
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, overload

from msgspec.structs import replace

from engine.api.front import Chunk, Completion, Front
from engine.api.opening import open_bundle
from engine.api.prompts import Conversation, Messages, jobs_of, request_of, several
from engine.control.names import read_policy
from engine.core.messages import Limits, Start
from engine.early import early_start
from engine.text.errors import RequestError
from engine.text.request import Request
from graphs import host
from graphs.backends import Progress
from graphs.build.options import BuildOptions
from graphs.build.upkeep import hold
from graphs.bundle.source import Bundle
from graphs.errors import tell

__all__ = ["AsyncEngine", "Chunk", "Completion", "Engine"]
Prompts = list[str] | Sequence[Conversation]


class Engine:
    """Starts a core for a bundle, or for a model, which is first built into the cache.

    The options are those of `engine serve`. Calls from several threads are batched together.
    Use it in a `with`, or call `close`.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str] | Bundle,
        *,
        policy: str = "adaptive",
        proposer: str = "auto",
        kv_tokens: int | None = None,
        threads: int | None = None,
        preset: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        named = options.keys() & BuildOptions.__struct_fields__
        building = {name: _plain(options.pop(name)) for name in named}
        limits = replace(Limits(prefix_cache=True), **options)
        start = Start("", policy, threads or host.default_threads(), kv_tokens, proposer, limits)
        if not isinstance(bundle, Bundle):
            start, file = replace(start, bundle=os.fspath(bundle)), Path(preset) if preset else None
            bundle, _ = open_bundle(start, building, file, _tell_stages())
        read_policy(policy, bundle.spec, proposer)
        start = replace(start, bundle=str(bundle.path.resolve()), bundle_id=bundle.manifest.id)
        with contextlib.ExitStack() as stack:
            stack.enter_context(hold(bundle.path))
            self._front = Front(bundle, early_start(bundle, start) or start)
            stack.callback(self._front.close)
            self._finalizer = weakref.finalize(self, stack.pop_all().close)

    @overload
    def generate(self, messages: Messages, **options: Any) -> Completion: ...
    @overload
    def generate(self, messages: Prompts, **options: Any) -> list[Completion]: ...
    @overload
    def generate(self, messages: None = None, **options: Any) -> Any: ...
    def generate(self, messages: Messages | Prompts | None = None, **options: Any) -> Any:
        """Answers a user's message, a list of messages, a raw `prompt=`, or `prompt_ids=`.

        Given a list of any one of these, it answers them together and returns a list.
        The options are the line protocol's. A request that fails raises `RequestError`, or with
        `return_exceptions=True` has that in place of its answer.
        """
        call = _Call(messages, options)
        future = self._front.answer(jobs_of(self._front.jobs, call.asked, call.raises), call.raises)
        try:
            return call.shaped(future.result())
        finally:
            future.cancel()

    def stream(self, messages: Messages | None = None, **options: Any) -> Stream[Chunk, None, None]:
        """One answer, a round at a time. Leaving the stream early cancels the request."""
        return self._chunks(request_of(options | {"messages": messages}))

    def _chunks(self, request: Request) -> Stream[Chunk, None, None]:
        heard: queue.SimpleQueue[Chunk | RequestError] = queue.SimpleQueue()
        cancel = self._front.stream(self._front.jobs.make(request), heard.put)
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


class AsyncEngine:
    """`Engine` for asyncio, with the same arguments. Nothing of it blocks the caller's loop.

    It starts in the background, and `async with` or the first call waits for that. Cancelling a
    task cancels its requests.
    """

    def __init__(self, bundle: str | os.PathLike[str], **options: Any) -> None:
        thread = ThreadPoolExecutor(1)
        self._opening = thread.submit(Engine, bundle, **options)
        thread.shutdown(wait=False)

    @overload
    async def generate(self, messages: Messages, **options: Any) -> Completion: ...
    @overload
    async def generate(self, messages: Prompts, **options: Any) -> list[Completion]: ...
    @overload
    async def generate(self, messages: None = None, **options: Any) -> Any: ...
    async def generate(self, messages: Messages | Prompts | None = None, **options: Any) -> Any:
        call, front = _Call(messages, options), await self._front()
        jobs = await asyncio.to_thread(jobs_of, front.jobs, call.asked, call.raises)
        return call.shaped(await asyncio.wrap_future(front.answer(jobs, call.raises)))

    async def stream(
        self, messages: Messages | None = None, **options: Any
    ) -> AsyncGenerator[Chunk, None]:
        request, front = request_of(options | {"messages": messages}), await self._front()
        loop, heard = asyncio.get_running_loop(), asyncio.Queue[Chunk | RequestError]()

        def hear(chunk: Chunk | RequestError) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(heard.put_nowait, chunk)

        cancel = front.stream(await asyncio.to_thread(front.jobs.make, request), hear)
        try:
            while isinstance(chunk := await heard.get(), Chunk):
                yield chunk
                if chunk.completion:
                    return
            raise chunk
        finally:
            cancel()

    async def close(self) -> None:
        await asyncio.to_thread(_close_once_open, self._opening)

    async def __aenter__(self) -> Self:
        try:
            await self._front()
        except asyncio.CancelledError:
            asyncio.get_running_loop().run_in_executor(None, _close_once_open, self._opening)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _front(self) -> Front:
        if not self._opening.done():  # shielded, as other calls may be waiting for it too
            await asyncio.shield(asyncio.wrap_future(self._opening))
        return self._opening.result()._front


class _Call:
    """The arguments of `generate`."""

    def __init__(self, messages: object, options: dict[str, Any]) -> None:
        self.raises = not options.pop("return_exceptions", False)
        listed = several(fields := options | {"messages": messages})
        self.asked, self._single = [fields] if listed is None else listed, listed is None

    def shaped(self, outcomes: list[Any]) -> Any:
        return outcomes[0] if self._single else outcomes


def _close_once_open(opening: Future[Engine]) -> None:
    if opening.exception() is None:
        opening.result().close()


def _plain(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _tell_stages() -> Progress:
    told: set[str] = set()

    def progress(stage: str, done: int, total: int) -> None:
        if stage not in told:
            told.add(stage)
            tell(f"{stage}...")

    return progress
