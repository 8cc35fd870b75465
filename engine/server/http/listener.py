"""Accepts HTTP connections, up to a limit, and drops those that stay silent."""

import asyncio
import logging
import socket
from collections.abc import Mapping
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from engine.server.access import client_of, too_many_connections
from engine.server.http.gateway import Gateway
from engine.text.errors import invalid

SILENT_SECONDS = 75  # before a connection's first request, and between two
READER_SECONDS = 60  # that a client may leave a full buffer unread
_FLUSH_SECONDS = 2
_SMALL_BYTES = 16 << 10


class _Server(web.Server):
    """aiohttp's low-level server: the router is ours, so that Ray Serve can use it too."""

    def __init__(self, gateway: Gateway, limit: int) -> None:
        log = logging.getLogger(__name__)
        log.addFilter(_is_our_fault)
        super().__init__(
            self._handle,
            handler_cancellation=True,  # so a vanished client's generations are cancelled
            keepalive_timeout=SILENT_SECONDS,
            auto_decompress=False,
            access_log=None,
            logger=log,
        )
        self._gateway, self._limit = gateway, limit
        self._unheard: dict[Any, asyncio.TimerHandle] = {}
        self._count = 0

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._count += 1
        self._unheard[handler] = self._loop.call_later(SILENT_SECONDS, transport.abort)
        if self._count > self._limit:
            reply = self._gateway.turn_away(too_many_connections(self._limit), client_of(transport))
            headers = {**reply.headers, "Connection": "close", "Content-Length": len(reply.body)}
            head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            transport.write(f"HTTP/1.1 503 Service Unavailable\r\n{head}\r\n".encode() + reply.body)
            transport.close()

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self._count -= 1
        self._heard(handler)

    def _heard(self, handler: web.RequestHandler) -> None:
        if timer := self._unheard.pop(handler, None):
            timer.cancel()

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        self._heard(http.protocol)
        call = _Call(http)
        if reply := await self._gateway.answer(call, http.remote):
            return web.Response(body=reply.body, status=reply.status, headers=reply.headers)
        return call.response


class _Call:
    def __init__(self, http: web.BaseRequest) -> None:
        self._http, self.method, self.path = http, http.method, http.path
        self.headers: Mapping[str, str] = http.headers
        self.response = web.StreamResponse()
        self._holds_body = http.headers.get("Expect", "").lower() == "100-continue"

    async def read(self) -> bytes:
        if self._holds_body and self._http.transport:
            self._holds_body = False
            self._http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            return await self._http.content.readany()
        except (web.RequestPayloadError, HttpProcessingError) as error:
            raise invalid(f"the body cannot be read: {error}") from error

    async def begin(self, headers: Mapping[str, str]) -> None:
        self.response.headers.update(headers)
        await self.response.prepare(self._http)

    async def write(self, data: bytes) -> None:
        transport = self._http.transport
        if transport is None or len(data) + transport.get_write_buffer_size() < _SMALL_BYTES:
            await self.response.write(data)  # it cannot wait, so it is spared the cost of a timer
            return
        timer = asyncio.get_running_loop().call_later(READER_SECONDS, transport.abort)
        try:
            await self.response.write(data)
        finally:
            timer.cancel()


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A client that sends nonsense or hangs up must not be able to fill the log."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | ConnectionError | web.RequestPayloadError)


async def serve_http(listener: socket.socket, gateway: Gateway, limit: int) -> None:
    server = _Server(gateway, limit)
    accepting = await asyncio.get_running_loop().create_server(server, sock=listener, backlog=1024)
    try:
        await asyncio.Event().wait()
    finally:
        accepting.close()
        server.pre_shutdown()
        await server.shutdown(_FLUSH_SECONDS)
