"""Unix and TCP sockets: listening on them, and each client as a channel."""

import asyncio
import contextlib
import os
import re
import select
import socket
from collections.abc import Iterator
from pathlib import Path

from engine.server.access import client_of
from engine.server.connection import MAX_UNREAD_BYTES
from graphs.errors import UserError

_WATCH_SECONDS = 0.1


def host_and_port(address: str) -> tuple[str, int] | None:
    """None if it is a path."""
    tcp = re.fullmatch(r"\[?([^/]*?)\]?:(\d+)", address)
    return (tcp[1] or "127.0.0.1", int(tcp[2])) if tcp else None


@contextlib.contextmanager
def listening(address: str) -> Iterator[tuple[socket.socket, str]]:
    """Binds HOST:PORT or a path, and yields the socket with the address that it really got."""
    tcp = host_and_port(address)
    try:
        listener = _bind_tcp(*tcp) if tcp else _bind_unix(address)
    except (OSError, OverflowError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot listen on {address}: {reason}") from error
    with listener:
        if tcp:
            host, port = listener.getsockname()[:2]
            yield listener, f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        else:
            try:
                yield listener, address
            finally:
                Path(address).unlink(missing_ok=True)


def _bind_tcp(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=1024)
    # Each connection inherits these.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return listener


def _bind_unix(address: str) -> socket.socket:
    path = Path(address)
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(ConnectionRefusedError):
            probe.connect(address)
            raise UserError(f"another server is listening on {address}")
        path.unlink()  # left by a server that was killed
    elif path.exists():
        raise UserError(f"{address} exists and is not a socket; choose another path")
    before = os.umask(0o177)  # owner only, from its first moment
    try:
        return socket.create_server(address, family=socket.AF_UNIX, backlog=1024)
    finally:
        os.umask(before)


class SocketChannel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.client = client_of(writer.transport)
        self._socket = writer.get_extra_info("socket")
        writer.transport.set_write_buffer_limits(MAX_UNREAD_BYTES)

    async def read(self) -> bytes:
        data = await self._reader.read(1 << 16)
        if not data and self._socket.family != socket.AF_UNIX:
            # TCP does not say whether the client has only finished sending, or is gone. An urgent
            # byte tells: a live client's system drops it unseen, a closed one answers with a reset.
            with contextlib.suppress(OSError), self._socket.dup() as raw:
                raw.send(b" ", socket.MSG_OOB)
        return data

    def write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    async def drain(self) -> None:
        await self._writer.drain()

    async def vanished(self) -> None:
        # asyncio stops watching a socket at the end of its input, so the hang-up is polled for.
        while not self._writer.is_closing():
            hung_up = select.poll()
            hung_up.register(self._socket.fileno(), 0)
            if hung_up.poll(0):
                return
            await asyncio.sleep(_WATCH_SECONDS)
