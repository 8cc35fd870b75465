"""One client of the line protocol, on standard input or on a socket."""

import asyncio
from functools import partial
from typing import Protocol

from engine.core.messages import AskDecisions, AskStats, Decisions, Stats
from engine.front import protocol
from engine.front.answer import Delta
from engine.front.errors import RequestError, invalid
from engine.front.generation import Generation, Generator
from engine.front.lines import read_lines
from engine.front.plain_chat import PlainChat, Reply
from engine.front.request import Id, Message, Request

# At either of these, a client's next line is not read until it has caught up.
MAX_IN_FLIGHT = 1024
MAX_UNREAD_BYTES = 16 << 20


class Channel(Protocol):
    async def read(self) -> bytes:
        """Empty at the end of the input."""

    def write(self, data: bytes) -> None:
        """Never blocks."""

    async def drain(self) -> None:
        """Waits while more than `MAX_UNREAD_BYTES` are unread."""

    async def vanished(self) -> None:
        """Returns once nobody will read what is written."""


class Connection:
    def __init__(self, generator: Generator, channel: Channel) -> None:
        self._generator, self._channel = generator, channel
        self._chat = PlainChat(channel.write)
        self._flying: set[Generation] = set()
        self._by_id: dict[Id, Generation] = {}
        self._unanswered = 0  # control lines
        self._landed = asyncio.Event()

    async def run(self) -> bool:
        """Serves until all is answered (true) or the client vanishes (false)."""
        serving = asyncio.create_task(self._serve())
        watching = asyncio.create_task(self._channel.vanished())
        try:
            await asyncio.wait([serving, watching], return_when=asyncio.FIRST_COMPLETED)
            return serving.done() and serving.result()
        finally:
            serving.cancel()
            watching.cancel()
            for generation in list(self._flying):
                generation.cancel()

    def fail_all(self, error: RequestError) -> None:
        for generation in list(self._flying):
            generation.fail(error)

    async def _serve(self) -> bool:
        try:
            async for line in read_lines(self._channel.read, protocol.MAX_LINE):
                if line is None:
                    message = f"a line may have {protocol.MAX_LINE} bytes at most"
                    self._send(protocol.error_line(None, RequestError("line_too_long", message)))
                elif line.startswith(b"{"):
                    await self._take_json(line)
                else:
                    await self._take_chat(line)
                await self._channel.drain()
                await self._fewer_than(MAX_IN_FLIGHT)
        except OSError:
            return False
        await self._fewer_than(1)
        return True

    async def _fewer_than(self, count: int) -> None:
        while len(self._flying) + self._unanswered >= count:
            self._landed.clear()
            await self._landed.wait()

    def _send(self, line: bytes) -> None:
        self._chat.make_way()
        self._channel.write(line)

    async def _take_json(self, line: bytes) -> None:
        self._chat.make_way()
        id, core = None, self._generator.core
        try:
            envelope = protocol.read_envelope(line)
            id = envelope.id
            body = protocol.read_body(line, envelope)
            if isinstance(body, Request):
                await self._start(body)
            elif isinstance(body, protocol.StatsOp | protocol.DecisionsOp):
                self._unanswered += 1
                question = AskStats() if isinstance(body, protocol.StatsOp) else AskDecisions()
                core.ask(question, partial(self._on_report, id))
            elif isinstance(body, protocol.SpeculationOp):
                core.set_speculation(body.enabled)
                self._send(protocol.speculation_line(id, body.enabled))
            elif generation := self._by_id.get(id):
                generation.cancel()
        except RequestError as error:
            self._send(protocol.error_line(id, error))

    async def _start(self, request: Request) -> None:
        if request.id in self._by_id:
            raise RequestError("duplicate_id", "a request with this id is still running")
        generation = await self._generator.start(request, self._on_json)
        self._flying.add(generation)
        if request.id is not None:
            self._by_id[request.id] = generation

    async def _take_chat(self, line: bytes) -> None:
        reply = self._chat.ask()
        try:
            request = Request(messages=[Message("user", _as_text(line))])
            self._flying.add(await self._generator.start(request, partial(self._on_chat, reply)))
        except RequestError as error:
            self._chat.answer(reply, f"error: {error}", done=True)

    def _on_json(self, generation: Generation, delta: Delta) -> None:
        if generation.request.stream and (delta.tokens or delta.text):
            self._send(protocol.delta_line(generation.request.id, delta))
        if generation.finished:
            self._send(protocol.last_line(generation))
            self._land(generation)

    def _on_chat(self, reply: Reply, generation: Generation, delta: Delta) -> None:
        text = f"\nerror: {generation.error}" if generation.error else delta.text
        self._chat.answer(reply, text, generation.finished)
        if generation.finished:
            self._land(generation)

    def _on_report(self, id: Id, report: Stats | Decisions) -> None:
        self._send(protocol.report_line(id, report))
        self._unanswered -= 1
        self._landed.set()

    def _land(self, generation: Generation) -> None:
        self._flying.remove(generation)
        self._by_id.pop(generation.request.id, None)
        self._landed.set()


def _as_text(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError as error:
        raise invalid("the line is not UTF-8 text") from error
