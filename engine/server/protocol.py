"""The line protocol's JSON: what a line asks for, and the lines that answer it."""

from collections.abc import Callable
from typing import Any

import msgspec

from engine.core.messages import Decisions, Stats
from engine.release.orders import Order, Status
from engine.server.generation import Generation
from engine.server.reader import Parsed
from engine.server.results import result_fields
from engine.server.writer import encode, encoded
from engine.text.answer import Delta, call_deltas
from engine.text.chat import Message
from engine.text.errors import RequestError, invalid, invalid_field, not_json
from engine.text.request import Id, Request


class _Control(msgspec.Struct, tag_field="op", forbid_unknown_fields=True, kw_only=True):
    id: Id = None


class AuthOp(_Control, tag="auth"):
    key: str


class CancelOp(_Control, tag="cancel"):
    pass


class StatsOp(_Control, tag="stats"):
    pass


class DecisionsOp(_Control, tag="decisions"):
    pass


class MetricsOp(_Control, tag="metrics"):
    pass


class SpeculationOp(_Control, tag="speculation"):
    enabled: bool


class OrderOp(_Control, tag="control"):
    order: Order


class Envelope(msgspec.Struct):
    """What is read of a line before all else, so that even its error can carry the id."""

    id: Id = None
    op: str | None = None


Address = dict[str, Any]  # the fields that tell which line a reply answers
Control = AuthOp | CancelOp | StatsOp | DecisionsOp | MetricsOp | SpeculationOp | OrderOp

_decode_envelope = msgspec.json.Decoder(Envelope).decode
_decode_request = msgspec.json.Decoder(Request).decode
_decode_control = msgspec.json.Decoder(Control).decode
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def read_envelope(text: bytes, number: int) -> Envelope:
    try:
        return _decode_envelope(text)
    except msgspec.ValidationError as error:
        raise invalid(f"line {number}: {error}") from error
    except _UNREADABLE as error:
        raise not_json(f"line {number}", error) from error


def read_control(text: bytes, number: int) -> Control:
    control: Control = _read(_decode_control, text, number)
    return control


def parse_request(numbered: tuple[int, bytes]) -> Parsed:
    return Parsed([_read(_decode_request, numbered[1], numbered[0])])


def parse_chat(numbered: tuple[int, bytes]) -> Parsed:
    try:
        return Parsed([Request(messages=[Message("user", numbered[1].decode())])])
    except UnicodeDecodeError as error:
        raise invalid(f"line {numbered[0]} is not UTF-8 text; save it as UTF-8") from error


def _read(decode: Callable[[bytes], Any], text: bytes, number: int) -> Any:
    try:
        return decode(text)
    except msgspec.ValidationError as error:
        raise invalid(f"line {number}: {invalid_field(error)}") from error
    except _UNREADABLE as error:
        raise not_json(f"line {number}", error) from error


def read_key(text: bytes) -> str:
    """Empty if the line shows none."""
    try:
        op = _decode_control(text)
    except _UNREADABLE:
        return ""
    return op.key if isinstance(op, AuthOp) else ""


def address(id: Id, number: int | None = None) -> Address:
    """Replies come in any order, so those to a line that has no id carry its number."""
    return {"id": None, "line": number} if id is None and number else {"id": id}


def line(to: Address, **fields: Any) -> bytes:
    return encode(to | fields) + b"\n"


def error_line(to: Address, error: RequestError) -> bytes:
    return line(to, error={"code": error.code, "message": str(error)})


def delta_line(to: Address, delta: Delta) -> bytes:
    fields = to | {"delta": delta.text, "token_ids": delta.tokens}
    if delta.reasoning:
        fields["reasoning"] = delta.reasoning
    if delta.calls:
        fields["tool_calls"] = call_deltas(delta.calls)
    return encode(fields) + b"\n"


def report_line(to: Address, report: Stats | Decisions | Status | bytes) -> bytes:
    if isinstance(report, Status):
        return line(to, status=report)
    if isinstance(report, bytes):
        return line(to, metrics=report.decode())
    if isinstance(report, Decisions):
        return line(to, decisions=report.decisions)
    return line(to, stats=report)


def last_line(to: Address, generation: Generation) -> bytes:
    if generation.error is not None:
        return error_line(to, generation.error)
    return line(to, done=True, **result_fields(generation, encoded))
