"""An answer as a run of blocks, for the APIs whose streams open, fill and close one at a time."""

import base64
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from engine.server.http.responder import Shape
from engine.server.writer import encode
from engine.text.answer import Answer, Delta
from engine.text.calls import CallPiece, joined
from engine.text.jobs import Job

Json = dict[str, Any]
Events = Iterator[Json]
Kind = Literal["thought", "text", "call"]
_PACKED = "draftgraph.1."


class Block:
    def __init__(self, kind: Kind, index: int, call: CallPiece | None) -> None:
        self.kind, self.index, self.pieces = kind, index, list[str]()
        self.call_id, self.name = (call.id or "", call.name or "") if call else ("", "")

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class BlockShape(Shape):
    """The blocks are the same wherever the rounds end, and whether or not they are streamed."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[Block] = []
        self._said = 0  # characters of text

    @property
    def job(self) -> Job:
        return self.generations[0].job

    @property
    def answer(self) -> Answer:
        return self.generations[0].answer

    @property
    def _call(self) -> Block:
        """The latest."""
        return next(block for block in reversed(self.blocks) if block.kind == "call")

    def reply(self) -> Json:
        """Once the last block has closed."""
        raise NotImplementedError

    def opened(self, block: Block) -> Events:
        raise NotImplementedError

    def grown(self, block: Block, text: str) -> Events:
        raise NotImplementedError

    def closed(self, block: Block, cut: bool) -> Events:
        """It is `cut` if the answer ran out of tokens in it."""
        raise NotImplementedError

    def whole(self) -> Iterator[bytes]:
        for _ in self.take(self.answer.whole, last=True):
            pass
        yield encode(self.reply())

    def events(self, index: int, delta: Delta, last: bool) -> bytes:
        return self.written(self.take(delta, last))

    def written(self, events: Iterable[Json]) -> bytes:
        return b"".join(
            [b"event: %b\ndata: %b\n\n" % (e["type"].encode(), encode(e)) for e in events]
        )

    def take(self, delta: Delta, last: bool) -> Events:
        # One round may end a call, say something and begin another.
        calls, text = joined(delta.calls), delta.text
        if calls and not calls[0].id:
            yield from self._grow(self._call, calls.pop(0).arguments)
        yield from self._write("thought", delta.reasoning)
        for call in calls:
            before, text = text[: call.after - self._said], text[call.after - self._said :]
            yield from self._write("text", before)
            yield from self._open("call", call)
            yield from self._grow(self._call, call.arguments)
        yield from self._write("text", text)
        if last:
            if not self.blocks:  # clients read the first without looking
                yield from self._open("text")
            yield from self.closed(self.blocks[-1], self.answer.finish_reason == "length")

    def _write(self, kind: Kind, text: str) -> Events:
        if not text:
            return
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(kind)
        self._said += len(text) * (kind == "text")
        yield from self._grow(self.blocks[-1], text)

    def _open(self, kind: Kind, call: CallPiece | None = None) -> Events:
        if self.blocks:
            yield from self.closed(self.blocks[-1], False)
        self.blocks.append(block := Block(kind, len(self.blocks), call))
        yield from self.opened(block)

    def _grow(self, block: Block, text: str) -> Events:
        if text:
            block.pieces.append(text)
            yield from self.grown(block, text)


def pack_thought(text: str) -> str:
    """For a field that clients send back unread. It is encoded, and not encrypted."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_thought(packed: str | None) -> str:
    """Empty if another server made it."""
    if not (packed and packed.startswith(_PACKED)):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    except ValueError:
        return ""
