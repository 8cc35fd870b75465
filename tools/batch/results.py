"""A batch's output file, which is also its only record of how far it has come.

Results are appended in the order of the requests, and each one's `id` holds a hash of its request's
line and one of the model. So a later run can tell whether the file is the start of its own.
"""

import fcntl
import itertools
import os
import re
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import msgspec

from graphs.bundle.source import Bundle
from graphs.errors import UserError
from graphs.storage import digest
from tools.batch.requests import Line

FORMAT_VERSION = 1
_ID = re.compile(rf"batch_req_v{FORMAT_VERSION}_(?P<model>\w+)_(?P<line>\w+)")
_START = b'{"id":"batch_req_'  # of every line
_REMEDY = "choose another -o, or delete it to begin again"


class Response(msgspec.Struct, frozen=True):
    status_code: int
    request_id: str
    body: msgspec.Raw


class _Error(msgspec.Struct, frozen=True):
    code: str
    message: str


class _Result(msgspec.Struct, frozen=True):
    id: str
    custom_id: str | None
    response: Response | None
    error: _Error | None


class Results:
    """Nothing in the file changes until `begin`."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a plain file, from which a later run could go on")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self._file = path, path.open("a+b")
        self.count = self.failed = 0
        self.first_failure = ""
        self._model: str | None = None
        self._end, self._ended = 0, True  # of the last whole result; whether with a newline
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise UserError(f"another `engine batch` is writing {path}") from None

    def close(self) -> None:
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())

    async def pass_over_answered(self, lines: AsyncIterator[Line]) -> None:
        """Takes from `lines` those whose results are there."""
        for result, found in self._read():
            if (line := await anext(lines, None)) is None:
                raise UserError(f"{self.path} has more results than there are requests; {_REMEDY}")
            if found["line"] != line.digest:
                raise UserError(
                    f"result {self.count + 1} in {self.path} is not for line {line.number} of the "
                    f"requests as that is now; put the line back, {_REMEDY}"
                )
            self._model = found["model"]
            self._count(line, result.response)

    def begin(self, bundle: Bundle) -> None:
        """Drops the part of a line that a killed run may have left."""
        if self._model not in (None, model := _identity(bundle)):
            raise UserError(
                f"{self.path} was begun with another model, weight format, back end or chat "
                f"template, or another --activation-bits or --kv; go on with that one, {_REMEDY}"
            )
        self._model = model
        if self._file.seek(0, os.SEEK_END) > self._end:
            self._file.truncate(self._end)
        self._file.write(b"" if self._ended else b"\n")

    def append(self, line: Line, response: Response | None) -> None:
        fault = _Error(line.fault.code, f"line {line.number}: {line.fault}") if line.fault else None
        id = f"batch_req_v{FORMAT_VERSION}_{self._model}_{line.digest}"
        self._file.write(msgspec.json.encode(_Result(id, line.custom_id, response, fault)) + b"\n")
        self._file.flush()
        self._count(line, response)

    def _count(self, line: Line, response: Response | None) -> None:
        self.count += 1
        if response is None or response.status_code != 200:
            self.failed += 1
            if not self.first_failure:
                cause = line.fault or (response and _message(response))
                self.first_failure = f"line {line.number}: {str(cause)[:300]!r}"

    def _read(self) -> Iterator[tuple[_Result, re.Match[str]]]:
        self._file.seek(0)
        for number in itertools.count(1):
            # The start first, since some other file may be one huge line.
            if (text := self._file.readline(len(_START))) == _START:
                text += self._file.readline()
            elif text.isspace():
                continue
            result = _decode(text)
            if result and (found := _ID.fullmatch(result.id)):
                self._end, self._ended = self._file.tell(), text.endswith(b"\n")
                yield result, found
            elif result or text.endswith(b"\n") or not _START.startswith(text[: len(_START)]):
                raise UserError(
                    f"line {number} of {self.path} is no result of `engine batch`; {_REMEDY}"
                )
            else:
                return


def _decode(text: bytes) -> _Result | None:
    try:
        return msgspec.json.decode(text, type=_Result)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _message(response: Response) -> object:
    """Every API of ours has it in the same place."""
    return msgspec.json.decode(response.body)["error"]["message"]


def _identity(bundle: Bundle) -> str:
    manifest, text = bundle.manifest, bundle.text
    parts = (manifest.hashes.tokenizer, text.chat_template, text.tool_template)
    return digest([*manifest.arithmetic, *parts])[:12]
