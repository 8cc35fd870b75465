"""Sends a batch's lines through the server's routes, and writes their results in order."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping

import msgspec

from engine.server.access import Keys
from engine.server.generation import Generator, own_fault
from engine.server.http.calls import json_reply
from engine.server.http.errors import error_body
from engine.server.http.gateway import new_request_id
from engine.server.http.router import Router
from graphs.errors import UserError
from tools.batch.requests import Line
from tools.batch.results import Response, Results

MAX_HELD_BYTES = 64 << 20  # of lines that are not written yet. Beyond it no more are begun
_LINE_BYTES = 1 << 10  # what one takes besides its text
Answered = tuple[int, Line, Response | None]  # with its place among the lines


class _Call:
    """A line as an HTTP request."""

    def __init__(self, line: Line) -> None:
        self.method, self.path = "POST", line.url
        self.headers: Mapping[str, str] = {}
        self._unread, self.written = line.body, bytearray()

    async def read(self) -> bytes:
        data, self._unread = self._unread, b""
        return data

    async def begin(self, headers: Mapping[str, str]) -> None:
        """Only its body is kept."""

    async def write(self, data: bytes) -> None:
        self.written += data


class Answering:
    """Later lines go on beside a long one, and their results wait for it."""

    def __init__(
        self, generator: Generator, results: Results, on_answer: Callable[[], object]
    ) -> None:
        self._generator, self._router = generator, Router(generator, Keys())
        self._results, self._on_answer = results, on_answer
        self._width = 2 * generator.jobs.bundle.spec.slots  # so a free slot never waits for us
        self._running: set[asyncio.Task[Answered]] = set()
        self._ended: asyncio.Queue[asyncio.Task[Answered]] = asyncio.Queue()
        self._unwritten: dict[int, tuple[Line, Response | None]] = {}
        self._held = 0

    async def run(self, lines: AsyncIterator[Line]) -> None:
        place = self._results.count
        try:
            async for line in lines:
                while len(self._running) >= self._width or self._held > MAX_HELD_BYTES:
                    await self._collect()
                self._running.add(task := asyncio.create_task(self._answer(place, line)))
                task.add_done_callback(self._ended.put_nowait)
                place, self._held = place + 1, self._held + _size(line)
            while self._running:
                await self._collect()
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

    async def _answer(self, place: int, line: Line) -> Answered:
        if line.fault:
            return place, line, None
        call = _Call(line)
        try:
            reply = await self._router.answer(call)
        except Exception:  # or no run could ever get past this line
            reply = json_reply(error_body(own_fault(f"line {line.number}")), 500)
        if refusal := self._generator.refusal:  # not the line's fault, so a later run tries again
            raise UserError(str(refusal))
        status, body = (reply.status, reply.body) if reply else (200, bytes(call.written))
        return place, line, Response(status, new_request_id(), msgspec.Raw(body))

    async def _collect(self) -> None:
        self._running.remove(task := await self._ended.get())
        place, line, response = task.result()
        self._unwritten[place] = line, response
        self._held += len(response.body) if response else 0
        self._on_answer()
        while due := self._unwritten.pop(self._results.count, None):
            self._results.append(*due)
            self._held -= _size(*due)


def _size(line: Line, response: Response | None = None) -> int:
    texts = (line.custom_id or "", line.url, line.body, response.body if response else b"")
    return _LINE_BYTES + sum(map(len, texts))
