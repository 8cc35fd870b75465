"""What every HTTP API is made of: a call and its JSON body, a reply, and a route."""

import asyncio
import codecs
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from engine.server.access import MAX_REQUEST_BYTES, Role
from engine.server.http.errors import error_body, status_of
from engine.text.errors import RequestError, invalid_field, not_json

BODY_SECONDS = 60
MAX_ORDER_BYTES = 64 << 10
JSON = {"Content-Type": "application/json"}
# These say something of the caller, and nothing of the answer.
_IGNORED = ("model", "user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")
_Kind = TypeVar("_Kind")


class Call(Protocol):
    """A request, whichever server carries it. Its task is cancelled if the client goes."""

    method: str
    path: str
    headers: Mapping[str, str]  # found in any case

    async def read(self) -> bytes:
        """The next part of the body; empty at its end."""

    async def begin(self, headers: Mapping[str, str]) -> None:
        """Starts a reply with the status 200, in place of returning a `Reply`."""

    async def write(self, data: bytes) -> None: ...


class Reply(NamedTuple):
    body: bytes
    headers: Mapping[str, str]
    status: int = 200


def json_reply(value: Any, status: int = 200) -> Reply:
    return Reply(msgspec.json.encode(value), JSON, status)


def error_reply(error: RequestError) -> Reply:
    return json_reply(error_body(error), status_of(error))


class Endpoint(NamedTuple):
    method: str  # or several, as in an `Allow` header
    handle: Callable[[Call, Role], Awaitable[Reply | None]]  # None if it wrote to the call
    public: bool = False  # served with no key
    polled: bool = False  # by a page of ours, so its calls are no client's requests
    error_reply: Callable[[RequestError], Reply] = error_reply


async def read_body(http: Call, most: int = MAX_REQUEST_BYTES) -> bytes:
    too_large = RequestError("body_too_large", f"a body may have {most} bytes at most")
    if int(http.headers.get("Content-Length", 0)) > most:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while part := await http.read():
                body += part
                if len(body) > most:
                    raise too_large
    except TimeoutError:
        raise RequestError("timeout", f"the body did not arrive in {BODY_SECONDS} s") from None
    return bytes(body)


def read_object(body: bytes, keep: str = "") -> dict[str, Any]:
    """A null field is as good as none. `keep` is one that is read though it is usually ignored."""
    try:
        if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            body = body.decode("utf-16").encode()
        fields = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise not_json("the body", error) from error
    ignored = set(_IGNORED) - {keep}
    return {k: v for k, v in fields.items() if v is not None and k not in ignored}


async def read_fields(http: Call) -> dict[str, Any]:
    """Of a body that is small enough to be read on the event loop."""
    return read_object(await read_body(http, MAX_ORDER_BYTES))


def convert(fields: dict[str, Any], kind: type[_Kind]) -> _Kind:
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise invalid_field(error) from error


def take(fields: dict[str, Any], kind: type[_Kind]) -> _Kind:
    """Removes the fields that `kind` has."""
    names = kind.__struct_fields__  # type: ignore[attr-defined]
    return convert({name: fields.pop(name) for name in names if name in fields}, kind)
