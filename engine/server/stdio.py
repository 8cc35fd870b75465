"""Standard input and output as a channel.

Threads do the reading and writing, because either end may be a file, which asyncio cannot watch.
"""

import asyncio
import contextlib
import os
import queue
import threading
from collections.abc import Callable

from engine.server.connection import MAX_UNREAD_BYTES


class StdioChannel:
    client = "stdin"

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._wanted = threading.Semaphore(0)
        self._received: asyncio.Queue[bytes] = asyncio.Queue()
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._unwritten = 0
        self._wrote, self._broken = asyncio.Event(), asyncio.Event()
        self.error: OSError | None = None
        for work in (self._read_forever, self._write_forever):
            threading.Thread(target=work, daemon=True).start()

    async def read(self) -> bytes:
        self._wanted.release()
        return await self._received.get()

    def write(self, data: bytes) -> None:
        self._unwritten += len(data)
        self._outgoing.put(data)

    async def drain(self, allowed: int = MAX_UNREAD_BYTES) -> None:
        while self._unwritten > allowed and self.error is None:
            self._wrote.clear()
            await self._wrote.wait()

    async def vanished(self) -> None:
        await self._broken.wait()

    def _tell_loop(self, callback: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed; the process is ending
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _read_forever(self) -> None:
        while self._wanted.acquire():
            try:
                data = os.read(0, 1 << 16)
            except OSError:  # a terminal that went away, or no input at all
                data = b""
            self._tell_loop(self._received.put_nowait, data)

    def _write_forever(self) -> None:
        while True:
            left = data = self._outgoing.get()
            try:
                while left:
                    left = left[os.write(1, left) :]
            except OSError as error:
                self._tell_loop(self._on_error, error)
                return
            self._tell_loop(self._on_written, len(data))

    def _on_written(self, size: int) -> None:
        self._unwritten -= size
        self._wrote.set()

    def _on_error(self, error: OSError) -> None:
        self.error = error
        self._broken.set()
        self._wrote.set()
