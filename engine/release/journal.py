"""An append-only file of events. Each line also has the state after it, so the last is enough."""

import fcntl
import os
import sys
from codecs import BOM_UTF8
from collections import deque
from pathlib import Path

import msgspec

from engine.release.state import Event, State
from graphs.errors import UserError

FORMAT_VERSION = 1
KEPT_EVENTS = 200  # in memory
_OPENING = b'{"format_version":%d,"event":' % FORMAT_VERSION
_SNIFFED = 4096  # bytes


class _Versioned(msgspec.Struct):
    format_version: int


class _Line(_Versioned):
    event: Event
    state: State


class Journal:
    """With no path it is kept in memory alone."""

    def __init__(self, path: Path | None = None) -> None:
        self.path, self.events = path, deque[Event](maxlen=KEPT_EVENTS)
        self.state: State | None = None
        self.torn = False  # whether a record after `state` is lost
        self.error: str | None = None  # of the last write
        self._file: int | None = None
        self._unended = False
        if path:
            self._file = _open_alone(path)
            try:
                self._read(path)
            except BaseException:
                self.close()
                raise

    def append(self, event: Event, state: State) -> None:
        """A full disk is reported, and must not stop a rollback."""
        self.events.append(event)
        self.state = state
        if self._file is None:
            return
        line = b"\n" * self._unended + msgspec.json.encode(_Line(FORMAT_VERSION, event, state))
        try:
            rest, self._unended = line + b"\n", True
            while rest:
                rest = rest[os.write(self._file, rest) :]
            os.fsync(self._file)
            self._unended, self.error = False, None
        except OSError as error:
            self.error = f"cannot write {self.path}: {error.strerror}"
            print(f"warning: {self.error}; a restart will not know", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _read(self, path: Path) -> None:
        with path.open("rb") as file:
            # Even the first lines may be torn, or be the zeros that a lost write leaves.
            lines = file.read(_SNIFFED).removeprefix(BOM_UTF8).replace(b"\0", b"").splitlines()
            first = next((line for line in lines if not _OPENING.startswith(line)), _OPENING)
            if not first.startswith(_OPENING):
                self._take(path, first)  # which names a later version
                raise UserError(f"{path} is not a journal; give --journal another file")
            file.seek(0)
            for raw in file:
                self._unended = not raw.endswith(b"\n")
                if line := raw.removeprefix(BOM_UTF8).strip():
                    self._take(path, line)

    def _take(self, path: Path, line: bytes) -> None:
        try:
            version = msgspec.json.decode(line, type=_Versioned).format_version
            if version > FORMAT_VERSION:
                ours = FORMAT_VERSION
                raise UserError(
                    f"{path} has format version {version}, and this release reads {ours}"
                )
            record = msgspec.json.decode(line, type=_Line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            self.torn = True
        else:
            self.events.append(record.event)
            self.state, self.torn = record.state, False


def _open_alone(path: Path) -> int:
    try:
        if path.exists() and not path.is_file():  # a pipe would hold up the start for ever
            raise UserError(f"{path} is not a plain file; give --journal another")
        path.parent.mkdir(parents=True, exist_ok=True)
        file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    except OSError as error:
        remedy = "give --journal a file that you may write"
        raise UserError(f"cannot keep a journal in {path}: {error.strerror}; {remedy}") from error
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(file)
        raise UserError(f"another server is using {path}; give each its own --journal") from None
    return file
