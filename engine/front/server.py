"""The front process: starts a core, serves clients, and ends cleanly."""

import asyncio
import contextlib
import signal
import socket
import sys
from typing import Any

from engine.core.messages import Start
from engine.front.connection import Channel, Connection
from engine.front.core_client import CoreClient
from engine.front.errors import RequestError
from engine.front.generation import Generator
from engine.front.sockets import SocketChannel, listening
from engine.front.stdio import StdioChannel
from graphs.bundle import Bundle
from graphs.errors import UserError

_FAREWELL_SECONDS = 2  # for last lines to reach clients


class _Front:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self.connections: set[Connection] = set()

    async def serve_stdio(self) -> None:
        channel = StdioChannel()
        try:
            await self._serve(channel)
            await channel.drain(allowed=0)
        except asyncio.CancelledError:
            await asyncio.wait_for(channel.drain(allowed=0), _FAREWELL_SECONDS)
            raise
        if channel.error is not None and not isinstance(channel.error, BrokenPipeError):
            raise UserError(f"cannot write to standard output: {channel.error.strerror}")

    async def serve_socket(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._serve_client, sock=listener, backlog=1024)
        try:
            await asyncio.Event().wait()
        finally:
            server.close()

    async def _serve_client(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        # Cancellation here means that the process is ending, which asyncio would log as a fault.
        with contextlib.closing(writer), contextlib.suppress(asyncio.CancelledError):
            if not await self._serve(SocketChannel(reader, writer)):
                writer.transport.abort()

    async def _serve(self, channel: Channel) -> bool:
        connection = Connection(self._generator, channel)
        self.connections.add(connection)
        try:
            return await connection.run()
        finally:
            self.connections.discard(connection)


async def serve(bundle: Bundle, start: Start, address: str | None) -> None:
    """Serves on `address`, or else on standard input until it ends."""
    with contextlib.ExitStack() as stack:
        listener, where = stack.enter_context(listening(address)) if address else (None, "stdin")
        core = CoreClient()
        await core.start(start)
        stack.callback(core.stop)
        front = _Front(Generator(bundle, core))  # the tokenizer loads while the weights do
        ready = await core.ready

        loop = asyncio.get_running_loop()
        stopping = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stopping.set)
        serving = loop.create_task(
            front.serve_socket(listener) if listener else front.serve_stdio()
        )
        print(
            f"ready on {where}: {bundle.spec.target.name}, {bundle.manifest.source.backend}, "
            f"policy {start.policy}, {ready.promise}, {ready.kv_tokens} KV tokens, "
            f"gaps up to {ready.max_gap_ms:.0f} ms",
            file=sys.stderr,
            flush=True,
        )
        ends: list[asyncio.Future[Any]] = [serving, core.lost, loop.create_task(stopping.wait())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if serving.done():
            serving.result()
            return

        lost = core.describe_exit() if core.lost.done() else None
        error = RequestError("core_died" if lost else "shutdown", lost or "the server is stopping")
        for connection in list(front.connections):
            connection.fail_all(error)
        serving.cancel()
        await asyncio.gather(serving, return_exceptions=True)
        if lost:
            raise UserError(lost)
