"""One client of the line protocol, on standard input or on a socket."""

import asyncio
import re
import time
from collections.abc import Awaitable, Coroutine
from functools import partial
from typing import Any, Protocol, cast

from engine.core.messages import AskDecisions, AskStats
from engine.release.deployment import Deployment
from engine.release.orders import execute
from engine.server import protocol
from engine.server.access import MAX_REQUEST_BYTES, Keys, Role
from engine.server.generation import Generation, Generator, Notify
from engine.server.lines import read_lines
from engine.server.plain_chat import PlainChat, Reply
from engine.server.protocol import Address, address
from engine.server.reader import Parse
from engine.server.request_log import RequestLog
from engine.server.writer import is_large, written
from engine.text.answer import Delta
from engine.text.errors import RequestError
from engine.text.request import Id

# At any of these, a client's next line is not read until it has caught up.
MAX_IN_FLIGHT, MAX_QUESTIONS = 1024, 16
MAX_UNREAD_BYTES = 4 << 20
# A client that has not shown a key gets little of the server's time and memory.
_KEY_SECONDS, _KEY_LINE = 10, 4096
_HTTP = re.compile(rb"[A-Z]{3,7} \S+ HTTP/\d")


class Channel(Protocol):
    client: str  # for the log

    async def read(self) -> bytes:
        """Empty at the end of the input."""

    def write(self, data: bytes) -> None:
        """Never blocks."""

    async def drain(self) -> None:
        """Waits while more than `MAX_UNREAD_BYTES` are unread."""

    async def vanished(self) -> None:
        """Returns once nobody will read what is written."""


class _Rejected(RequestError):
    """An error that ends the connection."""


class Connection:
    def __init__(
        self,
        generator: Generator,
        log: RequestLog,
        channel: Channel,
        role: Role,
        keys: Keys | None = None,
    ) -> None:
        """Only a network client is given `keys`, with which it may raise its role."""
        self._generator, self._channel, self._role, self._keys = generator, channel, role, keys
        self._deployment = cast(Deployment, generator.core)  # only `engine serve` speaks lines
        self._chat, self._log = PlainChat(channel.write), log
        self._in_flight: set[Generation] = set()
        self._by_id: dict[Id, Generation] = {}
        self._asking: set[asyncio.Task[None]] = set()
        self._one_finished = asyncio.Event()

    async def run(self) -> bool:
        """Serves until all is answered (true) or the client vanishes (false)."""
        serving = asyncio.create_task(self._serve())
        watching = asyncio.create_task(self._channel.vanished())
        try:
            await asyncio.wait([serving, watching], return_when=asyncio.FIRST_COMPLETED)
            return serving.done() and serving.result()
        finally:
            for generation in list(self._in_flight):
                generation.cancel()
            for task in (serving, watching, *self._asking):
                task.cancel()

    async def _serve(self) -> bool:
        try:
            async with asyncio.timeout(None if self._role else _KEY_SECONDS) as deadline:
                async for number, line in read_lines(self._channel.read, self._longest_line):
                    await self._take(number, line)
                    deadline.reschedule(None)
                    await self._channel.drain()
                    await self._fewer_than(MAX_IN_FLIGHT, MAX_QUESTIONS)
        except _Rejected as error:
            self._refuse(address(None), error)
        except OSError:  # which a timeout is too
            return False
        await self._fewer_than(1, 1)
        return True

    def _longest_line(self) -> int:
        return MAX_REQUEST_BYTES if self._role else _KEY_LINE

    async def _take(self, number: int, line: bytes | None) -> None:
        # Any web page can make a browser send HTTP here, with lines of its choosing in the body.
        if self._keys and number == 1 and _HTTP.match(line or b""):
            raise _Rejected("invalid_json", "this port takes JSON lines; HTTP needs --http")
        if not self._role:
            self._check_key(protocol.read_key(line or b""))
        if line is None:
            message = f"line {number} is too long; a line may have {MAX_REQUEST_BYTES} bytes"
            self._refuse(address(None, number), RequestError("line_too_long", message))
        elif line.startswith(b"{"):
            await self._take_json(number, line)
        else:
            await self._take_chat(number, line)

    def _check_key(self, key: str) -> None:
        if self._keys and any(self._keys):
            if not (role := self._keys.role_of(key)):
                advice = 'first send {"op":"auth", "key":"…"} with the right key'
                raise _Rejected("unauthorized", advice)
            self._role = role

    async def _fewer_than(self, requests: int, questions: int) -> None:
        while len(self._in_flight) >= requests or len(self._asking) >= questions:
            self._one_finished.clear()
            await self._one_finished.wait()

    def _send(self, line: bytes) -> None:
        self._chat.before_json()
        self._channel.write(line)

    def _refuse(self, to: Address, error: RequestError) -> None:
        self._generator.metrics.failed(error.code)
        self._send(protocol.error_line(to, error))
        self._log.write(to | {"client": self._channel.client}, error=error)

    async def _take_json(self, number: int, line: bytes) -> None:
        self._chat.before_json()
        to = address(None, number)
        try:
            envelope = protocol.read_envelope(line, number)
            to = address(envelope.id, number)
            if envelope.op is None:
                await self._start(envelope.id, number, line)
            else:
                self._control(to, protocol.read_control(line, number))
        except _Rejected:
            raise
        except RequestError as error:
            self._refuse(to, error)

    def _control(self, to: Address, op: protocol.Control) -> None:
        if isinstance(op, protocol.AuthOp):
            self._check_key(op.key)
            self._send(protocol.line(to, auth={"operator": self._role == Role.OPERATOR}))
        elif isinstance(op, protocol.SpeculationOp):
            if self._role < Role.OPERATOR:
                raise RequestError("forbidden", "this needs the operator's key")
            self._deployment.set_speculation(op.enabled)
            self._send(protocol.line(to, speculation={"enabled": op.enabled}))
        elif isinstance(op, protocol.CancelOp):
            if generation := self._by_id.get(op.id):
                generation.cancel()
        elif isinstance(op, protocol.OrderOp):
            operator = self._role == Role.OPERATOR
            self._answer(to, execute(self._deployment, op.order, operator))
        elif isinstance(op, protocol.MetricsOp):
            self._answer(to, self._generator.metrics.scrape(self._deployment))
        else:  # the core is asked at once, so that it answers as of this line
            question = AskStats() if isinstance(op, protocol.StatsOp) else AskDecisions()
            self._answer(to, self._deployment.ask(question))

    def _answer(self, to: Address, asked: Awaitable[Any]) -> None:
        async def answer() -> None:
            try:
                self._send(protocol.report_line(to, await asked))
            except RequestError as error:
                self._refuse(to, error)

        self._spawn(answer())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._asking.add(task := asyncio.create_task(work))
        task.add_done_callback(self._asking.discard)
        task.add_done_callback(lambda _: self._one_finished.set())
        return task

    async def _start(self, id: Id, number: int, line: bytes) -> None:
        if id in self._by_id:
            raise RequestError("duplicate_id", "a request with this id is still running")
        notify = partial(self._on_json, address(id, number))
        generation = await self._begin(protocol.parse_request, number, line, notify)
        if id is not None:
            self._by_id[id] = generation

    async def _take_chat(self, number: int, line: bytes) -> None:
        reply = self._chat.ask()
        try:
            await self._begin(protocol.parse_chat, number, line, partial(self._on_chat, reply))
        except RequestError as error:
            self._generator.metrics.failed(error.code)
            self._chat.answer(reply, f"error: {error}", done=True)
            self._log.write({"line": number, "client": self._channel.client}, error=error)

    async def _begin(self, parse: Parse, number: int, line: bytes, notify: Notify) -> Generation:
        def hear(generation: Generation, delta: Delta) -> None:
            notify(generation, delta)
            if generation.finished:
                asked = {"id": job.id, "line": number, "client": self._channel.client}
                self._log.write(asked, [generation], total_ms=generation.elapsed_ms)

        arrived = time.monotonic()
        [job], _ = await self._generator.reader.read(parse, (number, line), len(line))
        self._in_flight.add(generation := self._generator.start(job, hear, arrived))
        return generation

    def _on_json(self, to: Address, generation: Generation, delta: Delta) -> None:
        if generation.job.stream and any(delta):
            self._send(protocol.delta_line(to, delta))
        if not generation.finished:
            return
        job = generation.job
        if not generation.error and is_large(job, len(generation.answer.tokens), len(job.prompt)):
            self._generator.keep_for(self._spawn(self._send_large(to, generation)))
        else:
            self._send(protocol.last_line(to, generation))
            self._forget(generation)

    async def _send_large(self, to: Address, generation: Generation) -> None:
        self._send(await written(True, protocol.last_line, to, generation))
        self._forget(generation)

    def _on_chat(self, reply: Reply, generation: Generation, delta: Delta) -> None:
        text = f"\nerror: {generation.error}" if generation.error else delta.text
        self._chat.answer(reply, text, generation.finished)
        if generation.finished:
            self._forget(generation)

    def _forget(self, generation: Generation) -> None:
        self._in_flight.remove(generation)
        self._by_id.pop(generation.job.id, None)
        self._one_finished.set()
