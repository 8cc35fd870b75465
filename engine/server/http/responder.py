"""Runs one HTTP request's generations, and sends their answers, whole or as server-sent events."""

import asyncio
from collections.abc import Iterator
from functools import partial

from engine.server.generation import Generation, Generator
from engine.server.http.calls import JSON, Call
from engine.server.writer import is_large, written
from engine.text.answer import Delta
from engine.text.errors import RequestError
from engine.text.jobs import Job

_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
Taken = list[tuple[int, Delta, bool]]  # choices, each with a delta and whether that is its last
_BYTES_A_WRITE = 16 << 10


class Shape:
    """How an API writes one reply. `whole` and `events` run in a thread if logprobs are many."""

    n = 1  # answers to each prompt

    def __init__(self) -> None:
        self.generations: list[Generation] = []  # in the order of the choices

    def whole(self) -> Iterator[bytes]:
        """In parts, since the choices together may be huge."""
        raise NotImplementedError

    def opening(self) -> bytes:
        """A stream's first events. The first token has come by then."""
        raise NotImplementedError

    def events(self, index: int, delta: Delta, last: bool) -> bytes:
        raise NotImplementedError

    def closing(self) -> bytes:
        raise NotImplementedError

    def failure(self, error: RequestError) -> bytes:
        """In place of `closing`."""
        raise NotImplementedError

    def echoes(self, index: int) -> bool:
        """Whether this choice's next event begins with its prompt."""
        return False


class Responder:
    """Deltas wait here for a slow reader. They are no larger than the answers that they make up."""

    def __init__(self, generator: Generator, shape: Shape) -> None:
        self._generator, self._shape, self._generations = generator, shape, shape.generations
        self._pending: Taken = []
        self._any_pending = asyncio.Event()
        self._running, self._streams = 0, False

    async def run(self, http: Call, jobs: list[Job], arrived: float) -> None:
        generator, generations = self._generator, self._generations
        self._streams = jobs[0].stream
        if jobs[0].sampling.logprobs is not None:
            generator.keep_for(asyncio.current_task())
        try:
            for job in jobs:
                for choice in range(self._shape.n):
                    notify = partial(self._on_event, len(generations))
                    first = generations[-choice] if choice else None
                    generations.append(generator.start(job, notify, arrived, choice, first))
            self._running = len(generations)
            await (self._stream(http) if self._streams else self._whole(http))
        finally:
            for generation in generations:
                generation.cancel()

    def _on_event(self, index: int, generation: Generation, delta: Delta) -> None:
        if self._streams or generation.finished:
            self._pending.append((index, delta, generation.finished))
            self._any_pending.set()

    async def _next(self) -> Taken:
        await self._any_pending.wait()
        self._any_pending.clear()
        taken, self._pending = self._pending, []
        for index, _, last in taken:
            if last:
                self._running -= 1
                if error := self._generations[index].error:
                    raise error
        return taken

    async def _whole(self, http: Call) -> None:
        while self._running:
            await self._next()
        generations, parts = self._generations, self._shape.whole()
        tokens = sum(len(generation.answer.tokens) for generation in generations)
        prompts = sum(len(generation.job.prompt) for generation in generations)
        if not is_large(generations[0].job, tokens, prompts):
            data = b"".join(parts)
            await http.begin(JSON | {"Content-Length": str(len(data))})
            await http.write(data)
            return
        await http.begin(JSON)
        while data := await written(True, lambda: next(parts, b"")):
            await http.write(data)

    async def _stream(self, http: Call) -> None:
        # The status waits for the first token, so that a full queue or a bad grammar has its own.
        taken = await self._next()
        data = self._shape.opening()
        await http.begin(_HEADERS)
        try:
            while True:
                for index, delta, last in taken:
                    data += await self._events(index, delta, last)
                    if len(data) > _BYTES_A_WRITE:
                        await http.write(data)
                        data = await asyncio.sleep(0, b"")  # a write need not let others run
                if not self._running:
                    break
                if data:
                    await http.write(data)
                data, taken = b"", await self._next()
            data += self._shape.closing()
        except RequestError as error:
            data = self._shape.failure(error)
        await http.write(data)

    async def _events(self, index: int, delta: Delta, last: bool) -> bytes:
        job, shape = self._generations[index].job, self._shape
        large = is_large(job, len(delta.tokens), len(job.prompt) * shape.echoes(index))
        return await written(large, shape.events, index, delta, last)
