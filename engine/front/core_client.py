"""Starts a core process, and carries messages to and from it."""

import asyncio
import itertools
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from engine.core import messages
from engine.core.messages import (
    Decisions,
    Emitted,
    Event,
    Failed,
    Ready,
    Refused,
    Start,
    Stats,
    Submit,
    frame,
)
from graphs.errors import UserError
from plugins.records import Status

CORE_MODULE = "engine.core.process"


class CoreClient(asyncio.Protocol):
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[Ready] = loop.create_future()
        self.lost: asyncio.Future[None] = loop.create_future()
        self._buffer = bytearray()
        self._outgoing: list[bytes] = []
        self._decode = msgspec.msgpack.Decoder(Event).decode
        self._keys = itertools.count()
        self._listeners: dict[int, Callable[[Emitted | Failed], None]] = {}
        self._asking: deque[asyncio.Future[Stats | Decisions]] = deque()

    async def start(self, start: Start) -> None:
        """Returns at once; `ready` tells when the core takes requests."""
        ours, theirs = socket.socketpair()
        with theirs:
            # -P keeps a `tools` or `plugins` in the working directory from shadowing ours.
            command = [sys.executable, "-P", "-m", CORE_MODULE, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()]
            )
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_connection(lambda: self, sock=ours)
        self._transport.write(frame(start))

    def stop(self) -> None:
        """A core holds nothing that must be saved."""
        self.ready.cancel()
        self._transport.abort()
        self._process.kill()
        self._process.wait()

    def describe_exit(self) -> str:
        code = self._process.wait()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return f"the core process {how}"

    def submit(self, submit: Submit, listener: Callable[[Emitted | Failed], None]) -> int:
        """Returns the key that it gives the request."""
        key = next(self._keys)
        self._listeners[key] = listener
        self._send(msgspec.structs.replace(submit, key=key))
        return key

    def cancel(self, key: int) -> None:
        """Its listener hears nothing more."""
        if self._listeners.pop(key, None):
            self._send(messages.Cancel(key))

    def set_speculation(self, enabled: bool) -> None:
        self._send(messages.SetSpeculation(enabled))

    def ask(self, question: messages.AskStats | messages.AskDecisions) -> "asyncio.Future[Any]":
        self._asking.append(asyncio.get_running_loop().create_future())
        self._send(question)
        return self._asking[-1]

    def _send(self, command: messages.Command) -> None:
        """Commands given together arrive together, so the core refuses any before it runs one."""
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outgoing.append(frame(command))

    def _flush(self) -> None:
        data, self._outgoing = b"".join(self._outgoing), []
        if not self._transport.is_closing():
            self._transport.write(data)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        for event in map(self._decode, messages.unframe(self._buffer)):
            if isinstance(event, Emitted | Failed):
                listener = self._listeners.get(event.key)
                if isinstance(event, Failed) or event.status != Status.RUNNING:
                    self._listeners.pop(event.key, None)
                if listener:
                    listener(event)
            elif isinstance(event, Stats | Decisions):
                if not (asker := self._asking.popleft()).cancelled():
                    asker.set_result(event)
            elif isinstance(event, Refused):
                self.ready.set_exception(UserError(event.message))
            else:
                self.ready.set_result(event)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.ready.done():
            self.ready.set_exception(UserError(f"{self.describe_exit()} while starting"))
        if not self.lost.done():
            self.lost.set_result(None)
