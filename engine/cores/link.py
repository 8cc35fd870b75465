"""One core process, and the messages to and from it."""

import asyncio
import operator
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from engine.core import messages
from engine.core.messages import Alarm, Decisions, Emitted, Event, Failed, Ready, Start, Stats
from engine.framing import frame, unframe
from engine.request import Submit
from engine.workers import spawn
from graphs.errors import UserError

CoreEvent = Alarm | Emitted | Failed | Stats | Decisions


class DiedStarting(UserError):
    """Unlike a refusal, this may not happen again."""


class CoreLink(asyncio.Protocol):
    def __init__(self, on_event: Callable[[CoreEvent], None]) -> None:
        self._loop, self._on_event = asyncio.get_running_loop(), on_event
        self.ready: asyncio.Future[Ready] = self._loop.create_future()
        self.lost: asyncio.Future[None] = self._loop.create_future()
        self.heard = False  # set by any message, for whoever watches for a hang
        self._buffer = bytearray()
        self._outgoing: list[bytes] = []
        self._large: tuple[object, object] = (None, ())  # the last grammar and logit bias
        self._decode = msgspec.msgpack.Decoder(Event).decode

    async def start(self, start: Start) -> None:
        """Returns at once; `ready` tells when the core takes requests."""
        self._process, ours = spawn(start.program, stdout=2)
        try:
            self._transport, _ = await self._loop.create_connection(lambda: self, sock=ours)
        except BaseException:
            self._kill()
            raise
        self._transport.write(frame(start))

    def stop(self) -> None:
        """A core holds nothing that must be saved."""
        self._transport.abort()
        self._kill()

    def _kill(self) -> None:
        self.ready.cancel()
        self._process.kill()
        self._process.wait()

    def describe_exit(self) -> str:
        code = self._process.wait()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return f"the core process {how}"

    def send(self, command: messages.Command) -> None:
        """Commands given together arrive together, so the core refuses any before it runs one."""
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        if isinstance(command, Submit) and (command.grammar or command.sampling.logit_bias):
            command = self._abridged(command)
        self._outgoing.append(frame(command))

    def _abridged(self, submit: Submit) -> Submit:
        """What the choices of one request share crosses once."""
        before, self._large = self._large, (submit.grammar, submit.sampling.logit_bias)
        if not all(map(operator.is_, before, self._large)):
            return submit
        sampling = replace(submit.sampling, logit_bias=())
        return replace(submit, grammar=None, sampling=sampling, repeats=True)

    def _flush(self) -> None:
        data, self._outgoing = b"".join(self._outgoing), []
        if not self._transport.is_closing():
            self._transport.write(data)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        self.heard = True
        if self.ready.cancelled():
            return  # whoever started it has given up, and is about to stop it
        for event in map(self._decode, unframe(self._buffer)):
            if isinstance(event, messages.Published):
                for share in event.shares:
                    self._on_event(share)
            elif isinstance(event, Ready):
                self.ready.set_result(event)
            elif isinstance(event, messages.Refused):
                self.ready.set_exception(UserError(event.message))
            else:
                self._on_event(event.stats if isinstance(event, messages.Counted) else event)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.ready.done():
            self.ready.set_exception(DiedStarting(f"{self.describe_exit()} while starting"))
        if not self.lost.done():
            self.lost.set_result(None)
