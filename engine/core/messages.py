"""What the front and a core say to each other: msgpack, each message behind its length."""

import struct

import msgspec

from graphs.sampling import Sampling


class _Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    pass


class Start(_Message, frozen=True):
    """The first message to a core process."""

    bundle: str
    policy: str
    threads: int
    kv_tokens: int | None


class Submit(_Message, frozen=True):
    key: int  # never used twice
    prompt: list[int]
    sampling: Sampling
    speculate: bool = True
    priority: int = 0  # lower goes first


class Cancel(_Message, frozen=True):
    key: int


class SetSpeculation(_Message, frozen=True):
    enabled: bool


class AskStats(_Message, frozen=True):
    """Answered in order."""


class Ready(_Message, frozen=True):
    kv_tokens: int
    promise: str


class Refused(_Message, frozen=True):
    """The core could not start, for a reason that the user can mend."""

    message: str


class Logprob(msgspec.Struct, frozen=True, array_like=True):
    logprob: float
    top_tokens: list[int]
    top_logprobs: list[float]


class Emitted(_Message, frozen=True):
    """One request's share of one round."""

    key: int
    tokens: list[int]
    drafted: int
    accepted: int
    status: int
    logprobs: list[Logprob] | None


class Pages(msgspec.Struct, frozen=True):
    total: int
    free: int
    cached: int


class Stats(_Message, frozen=True):
    rounds_by_k: dict[int, int]
    reached_by_depth: list[int]  # drafts whose turn came
    accepted_by_depth: list[int]
    tokens: int
    preemptions: int
    running: int
    waiting: int
    speculation: bool
    pages: Pages
    core_pid: int


Command = Submit | Cancel | SetSpeculation | AskStats
Event = Ready | Refused | Emitted | Stats

LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode


def frame(message: _Message) -> bytes:
    body = _encode(message)
    return LENGTH.pack(len(body)) + body


def unframe(buffer: bytearray) -> list[bytes]:
    """Takes the whole messages off the front of `buffer`."""
    bodies, at = [], 0
    while at + LENGTH.size <= len(buffer):
        end = at + LENGTH.size + LENGTH.unpack_from(buffer, at)[0]
        if end > len(buffer):
            break
        bodies.append(bytes(buffer[at + LENGTH.size : end]))
        at = end
    del buffer[:at]
    return bodies
