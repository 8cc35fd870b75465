"""The server's log: a line for each event, as text or JSON, and never a wait for its reader."""

import contextlib
import datetime
import io
import json
import os
import re
import select
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, TextIO

LogFormat = Literal["text", "json"]
LogLevel = Literal["info", "warning"]

MAX_UNWRITTEN_BYTES = 4 << 20  # past these, lines are dropped and counted
_FLUSH_SECONDS = 2
_LONGEST_OUTPUT = 1 << 14  # bytes of another's line, before it is broken
_BARE = re.compile(r"[\w.:/+@\[\]-]+", re.ASCII)
# What a terminal obeys, what some readers take for the end of a line, and what UTF-8 cannot hold.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Logging(NamedTuple):
    log_format: LogFormat = "text"
    log_level: LogLevel = "info"
    log_prompts: bool = False


class Log:
    """A thread does the writing, so a reader that stops costs lines and stalls no stream."""

    def __init__(self, settings: Logging, descriptor: int = 2) -> None:
        self.settings, self._descriptor = settings, descriptor
        self._changed = threading.Condition()
        self._waiting, self._dropped, self._closed = bytearray(), 0, False
        self._writer = threading.Thread(target=self._write_until_closed, daemon=True)
        self._writer.start()

    def event(self, name: str, fields: Mapping[str, Any]) -> None:
        """Fields that are None are left out."""
        if self.settings.log_level == "info":
            self._put(_event_line(self.settings.log_format, name, fields))

    def message(self, text: str) -> None:
        """A sentence of ours, at any level."""
        self._put(_message_line(self.settings.log_format, text))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._writer.join(_FLUSH_SECONDS)

    def _put(self, line: str) -> None:
        with self._changed:
            if len(self._waiting) < MAX_UNWRITTEN_BYTES:
                self._waiting += line.encode()
            else:
                self._dropped += 1
            self._changed.notify()

    def _write_until_closed(self) -> None:
        while data := self._take():
            with contextlib.suppress(OSError):  # a full disk may be emptied, so it goes on
                while data:
                    select.select([], [self._descriptor], [])  # it may have been made non-blocking
                    data = data[os.write(self._descriptor, data) :]

    def _take(self) -> memoryview:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            data, dropped, self._waiting, self._dropped = (
                self._waiting,
                self._dropped,
                bytearray(),
                0,
            )
        if dropped:
            lost = f"warning: standard error was not read, so {dropped} lines were dropped"
            data += _message_line(self.settings.log_format, lost).encode()
        return memoryview(data)


@contextlib.contextmanager
def capturing(settings: Logging) -> Iterator[Log]:
    """A log that also carries all that this process and its children write to standard error.

    Request lines may fill a pipe. A core's next warning would then wait, and every stream with it.
    """
    if sys.__stderr__ is None:  # it was closed, and its number may be another file's by now
        yield Log(settings, os.open(os.devnull, os.O_WRONLY))
        return
    real, (inlet, outlet) = os.dup(2), os.pipe()
    log = Log(settings, real)
    reader = threading.Thread(target=_carry, args=(inlet, log), daemon=True)
    reader.start()
    os.dup2(outlet, 2)
    os.close(outlet)
    try:
        with contextlib.redirect_stderr(sys.__stderr__):
            yield log
    finally:
        os.dup2(real, 2)
        reader.join(_FLUSH_SECONDS)
        log.close()


def _carry(descriptor: int, log: Log) -> None:
    with os.fdopen(descriptor, "rb") as pipe:
        while data := pipe.readline(_LONGEST_OUTPUT):
            text = data.decode(errors="replace").rstrip()
            # A traceback may quote a client, so the rest is set apart from our own lines.
            log.message(text if text.startswith("warning: ") else f"  {text}")


class JsonLines(io.TextIOBase):
    """Standard error before and after a server runs, for a reader that expects only JSON."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._unended = stream, ""

    def write(self, text: str) -> int:
        *lines, self._unended = (self._unended + text).split("\n")
        self._stream.writelines(_message_line("json", line) for line in lines if line.strip())
        return len(text)


def _message_line(format: LogFormat, text: str) -> str:
    if format == "text":
        return _ended(text)
    level, _, rest = text.partition(": ")
    level, text = (level, rest) if level in ("warning", "error") else ("info", text)
    event = "ready" if level == "info" and text.startswith("ready on ") else "message"
    return _ended(_to_json({"time": _now(), "level": level, "event": event, "message": text}))


def _event_line(format: LogFormat, name: str, fields: Mapping[str, Any]) -> str:
    known = {key: value for key, value in fields.items() if value is not None}
    if format == "json":
        return _ended(_to_json({"time": _now(), "level": "info", "event": name} | known))
    return _ended(" ".join([_now(), name, *(f"{key}={_value(known[key])}" for key in known)]))


def _value(value: object) -> str:
    return text if _BARE.fullmatch(text := str(value)) else _to_json(text)


def _ended(line: str) -> str:
    safe = line if line.isprintable() else _UNSAFE.sub(lambda one: f"\\u{ord(one[0]):04x}", line)
    return safe + "\n"


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
