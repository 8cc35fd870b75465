"""What every call gets, in any API: an id, a browser's permission, and a line in the log."""

import re
import secrets
import time
from collections.abc import Mapping

from engine.server.generation import TRACE, Trace, own_fault
from engine.server.http import cors
from engine.server.http.calls import Call, Reply, json_reply
from engine.server.http.errors import error_body, status_of
from engine.server.http.router import Router
from engine.server.request_log import RequestLog
from engine.text.errors import RequestError

_SANE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_POLLED = ("/health", "/metrics", "/control", "/favicon.ico")
_REFUSED_ORDER = (403, 409)  # are worth a line, even on a route that is polled
_CLIENT_LEFT = 499  # as nginx logs it


class Gateway:
    def __init__(self, router: Router, log: RequestLog) -> None:
        self._router, self._origins, self._log = router, router.origins, log

    async def answer(self, http: Call, client: str | None = None) -> Reply | None:
        """None if the reply was written to `http`."""
        given = http.headers.get("X-Request-Id") or http.headers.get("Request-Id", "")
        id = given if _SANE_ID.fullmatch(given) else new_request_id()
        call = _Stamped(http, _id_headers(id) | self._origins.reply_headers(http.headers))
        trace, began, reply = Trace(), time.monotonic(), None
        token = TRACE.set(trace)
        try:
            reply = await self._route(call, trace)
        except ConnectionError:
            raise
        except Exception:
            reply = _refusal(own_fault(f"request {id}"), trace)
            if call.begun:  # only a broken connection can tell the client now
                raise ConnectionAbortedError from None
        finally:
            TRACE.reset(token)
            status = 200 if call.begun else reply.status if reply else _CLIENT_LEFT
            if self._is_logged(http, status):
                asked = {"id": id, "client": client, "origin": http.headers.get("Origin")}
                how = {"method": http.method, "path": http.path, "status": status}
                total_ms = 1000 * (time.monotonic() - began)
                self._log.write(asked | how, trace.generations, trace.error, total_ms)
        return reply and reply._replace(headers={**reply.headers, **call.stamp})

    def turn_away(self, error: RequestError, client: str | None) -> Reply:
        """For a connection whose request is never read."""
        reply, id = json_reply(error_body(error), status_of(error)), new_request_id()
        self._log.write({"id": id, "client": client, "status": reply.status}, error=error)
        return reply._replace(headers={**reply.headers, **_id_headers(id)})

    async def _route(self, http: Call, trace: Trace) -> Reply | None:
        if not cors.is_preflight(http.method, http.headers):
            return await self._router.answer(http)
        if self._origins.allows(http.headers):  # a browser sends no key with it
            return Reply(b"", cors.preflight_headers(http.headers), 204)
        return _refusal(RequestError("forbidden", "this page's origin needs --cors-origin"), trace)

    def _is_logged(self, http: Call, status: int) -> bool:
        route = self._router.find(path := http.path.rstrip("/"))
        polled = path in _POLLED or (route and route.polled)
        unasked = polled or cors.is_preflight(http.method, http.headers)
        return not unasked or status in _REFUSED_ORDER


def new_request_id() -> str:
    return f"req_{secrets.token_hex(12)}"


def _id_headers(id: str) -> dict[str, str]:
    """OpenAI's client reads the first, and Anthropic's the second."""
    return {"x-request-id": id, "request-id": id}


def _refusal(error: RequestError, trace: Trace) -> Reply:
    trace.error = error
    return json_reply(error_body(error), status_of(error))


class _Stamped:
    """A call whose reply gains some headers."""

    def __init__(self, http: Call, stamp: Mapping[str, str]) -> None:
        self.method, self.path, self.headers = http.method, http.path, http.headers
        self._http, self.stamp, self.begun = http, stamp, False

    async def read(self) -> bytes:
        return await self._http.read()

    async def begin(self, headers: Mapping[str, str]) -> None:
        self.begun = True
        await self._http.begin({**headers, **self.stamp})

    async def write(self, data: bytes) -> None:
        await self._http.write(data)
