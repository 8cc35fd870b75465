"""What every call gets around its route, in any API: an id, and a browser's permission."""

import re
import secrets
import traceback
from collections.abc import Mapping

from engine.server.http import cors
from engine.server.http.calls import Call, Reply, json_reply
from engine.server.http.errors import error_body, status_of
from engine.server.http.router import Router
from engine.text.errors import RequestError
from graphs.errors import warn

_SANE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)


def new_id() -> str:
    return f"req_{secrets.token_hex(12)}"


def id_headers(id: str) -> dict[str, str]:
    """OpenAI's client reads the first, and Anthropic's the second."""
    return {"x-request-id": id, "request-id": id}


class Gateway:
    def __init__(self, router: Router) -> None:
        self._router, self._origins = router, router.origins

    async def answer(self, http: Call) -> Reply | None:
        """None if the reply was written to `http`."""
        given = http.headers.get("X-Request-Id") or http.headers.get("Request-Id", "")
        id = given if _SANE_ID.fullmatch(given) else new_id()
        call = _Stamped(http, id_headers(id) | self._origins.reply_headers(http.headers))
        try:
            reply = await self._route(call)
        except Exception:
            if call.begun:  # only a broken connection can tell the client now
                raise
            warn(f"request {id} met a fault of ours:\n{traceback.format_exc()}")
            reply = _refusal(RequestError("internal_error", "see the server's log"))
        return reply and reply._replace(headers={**reply.headers, **call.stamp})

    async def _route(self, http: Call) -> Reply | None:
        if not cors.is_preflight(http.method, http.headers):
            return await self._router.answer(http)
        if self._origins.allows(http.headers):  # a browser sends no key with it
            return Reply(b"", cors.preflight_headers(http.headers), 204)
        return _refusal(RequestError("forbidden", "this page's origin needs --cors-origin"))


def _refusal(error: RequestError) -> Reply:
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
