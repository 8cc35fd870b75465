"""Reads a batch's input file, a line at a time."""

import hashlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from engine.server.access import MAX_REQUEST_BYTES
from engine.server.lines import read_lines
from engine.text.errors import RequestError, invalid_field, not_json
from graphs.errors import UserError

_READ_BYTES = 64 << 10
_STREAMING = ("stream", "stream_options")  # a result is always whole


class Line(NamedTuple):
    number: int  # in the file, blank lines included
    digest: str  # of its text and its place among the requests
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    fault: RequestError | None = None  # why it is no request


class _Named(msgspec.Struct):
    custom_id: str


class _Request(msgspec.Struct):
    url: str
    body: dict[str, msgspec.Raw]
    method: Literal["POST"] = "POST"


async def read_requests(path: Path) -> AsyncIterator[Line]:
    """Every line that is not blank."""
    taken: set[int] = set()  # hashes, as an id may be long
    with path.open("rb") as file:

        async def read() -> bytes:
            return file.read(_READ_BYTES)

        place = 0
        async for number, text in read_lines(read, lambda: MAX_REQUEST_BYTES):
            place += 1
            digest = hashlib.sha256(b"%d %b" % (place, text or b"")).hexdigest()[:20]
            line = _parse(Line(number, digest), text)
            if not line.fault and hash(line.custom_id) in taken:
                fault = RequestError("duplicate_custom_id", "an earlier line has this `custom_id`")
                line = line._replace(fault=fault)
            elif not line.fault:
                taken.add(hash(line.custom_id))
            yield line


def _parse(line: Line, text: bytes | None) -> Line:
    if text is None:
        too_long = f"a line may have {MAX_REQUEST_BYTES >> 20} MiB at most"
        return line._replace(fault=RequestError("line_too_long", too_long))
    try:
        line = line._replace(custom_id=msgspec.json.decode(text, type=_Named).custom_id)
        request = msgspec.json.decode(text, type=_Request)
    except msgspec.ValidationError as error:
        return line._replace(fault=invalid_field(error))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        return line._replace(fault=not_json("the line", error))
    body = {name: value for name, value in request.body.items() if name not in _STREAMING}
    return line._replace(url=request.url, body=msgspec.json.encode(body))


async def count_requests(path: Path) -> int:
    """Bad lines count too, but a file that has nothing else is refused."""
    if not path.is_file():
        state = "is not a plain file, which can be read again" if path.exists() else "is missing"
        raise UserError(f"{path} {state}")
    count, sound, first = 0, False, None
    async for line in read_requests(path):
        count, sound, first = count + 1, sound or not line.fault, first or line
    if not sound:
        found = f" (line {first.number}: {first.fault})" if first else ""
        example = '{"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [...]}}'
        raise UserError(f"{path} holds no request{found}; each line is like {example}")
    return count
