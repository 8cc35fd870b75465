"""The line protocol's JSON: what a line asks for, and the lines that answer it."""

from typing import Any

import msgspec

from engine.core.messages import Decisions, Stats
from engine.front.answer import Delta
from engine.front.errors import RequestError, invalid
from engine.front.generation import Generation
from engine.front.request import Id, Request

MAX_LINE = 8 << 20


class _Control(msgspec.Struct, tag_field="op", forbid_unknown_fields=True, kw_only=True):
    id: Id = None


class CancelOp(_Control, tag="cancel"):
    pass


class StatsOp(_Control, tag="stats"):
    pass


class DecisionsOp(_Control, tag="decisions"):
    pass


class SpeculationOp(_Control, tag="speculation"):
    enabled: bool


class Envelope(msgspec.Struct):
    """What is read of a line before all else, so that even its error can carry the id."""

    id: Id = None
    op: str | None = None


Control = CancelOp | StatsOp | DecisionsOp | SpeculationOp

_decode_envelope = msgspec.json.Decoder(Envelope).decode
_decode_request = msgspec.json.Decoder(Request).decode
_decode_control = msgspec.json.Decoder(Control).decode


def read_envelope(line: bytes) -> Envelope:
    try:
        return _decode_envelope(line)
    except msgspec.ValidationError as error:
        raise invalid(str(error)) from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError("invalid_json", f"the line is not valid JSON: {error}") from error


def read_body(line: bytes, envelope: Envelope) -> Request | Control:
    try:
        return _decode_request(line) if envelope.op is None else _decode_control(line)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(str(error)[:500]) from error


def _line(id: Id, **fields: Any) -> bytes:
    return msgspec.json.encode({"id": id, **fields}) + b"\n"


def error_line(id: Id, error: RequestError) -> bytes:
    return _line(id, error={"code": error.code, "message": str(error)})


def delta_line(id: Id, delta: Delta) -> bytes:
    return _line(id, delta=delta.text, token_ids=delta.tokens)


def report_line(id: Id, report: Stats | Decisions) -> bytes:
    if isinstance(report, Decisions):
        return _line(id, decisions=report.decisions)
    return _line(id, stats=msgspec.structs.asdict(report))


def speculation_line(id: Id, enabled: bool) -> bytes:
    return _line(id, speculation={"enabled": enabled})


def last_line(generation: Generation) -> bytes:
    request, answer = generation.request, generation.answer
    if generation.error is not None:
        return error_line(request.id, generation.error)
    fields: dict[str, Any] = {
        "done": True,
        "text": answer.text,
        "token_ids": answer.tokens,
        "finish_reason": answer.finish_reason,
        "usage": {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": len(answer.tokens),
            "cached_tokens": answer.cached_tokens,
        },
        "speculation": {
            "rounds": answer.rounds,
            "drafted": answer.drafted,
            "accepted": answer.accepted,
        },
        "timing": {"ttft_ms": generation.ttft_ms, "total_ms": generation.elapsed_ms},
    }
    if request.logprobs is not None:
        fields["logprobs"] = [
            {
                "token_id": token,
                "logprob": one.logprob,
                "top": [
                    {"token_id": other, "logprob": logprob}
                    for other, logprob in zip(one.top_tokens, one.top_logprobs, strict=True)
                ],
            }
            for token, one in zip(answer.tokens, answer.logprobs, strict=True)
        ]
    return _line(request.id, **fields)
