"""The reply to a chat or a raw prompt: its choices and their usage, whole or in chunks."""

from collections.abc import Iterator
from typing import Any

from engine.server.http.errors import error_body
from engine.server.http.openai.bodies import Options
from engine.server.http.openai.choices import Json, ResponseBuilder, usage
from engine.server.http.responder import Shape
from engine.server.writer import encode
from engine.text.answer import Delta
from engine.text.errors import RequestError

_DONE = b"data: [DONE]\n\n"


class CompletionShape(Shape):
    def __init__(self, options: Options, builder: ResponseBuilder) -> None:
        super().__init__()
        self.n, self._builder, self._options = options.n, builder, options.stream_options

    def whole(self) -> Iterator[bytes]:
        frame = encode(self._builder.head | {"choices": [0], "usage": self._usage()})
        before, _, after = frame.rpartition(b"[0]")
        for index, generation in enumerate(self.generations):
            yield (b"," if index else before + b"[") + encode(
                self._builder.whole(index, generation)
            )
        yield b"]" + after

    def opening(self) -> bytes:
        return b"".join(map(self._chunk, self._builder.openings(len(self.generations))))

    def events(self, index: int, delta: Delta, last: bool) -> bytes:
        generation = self.generations[index]
        finish = generation.answer.finish_reason if last else None
        return self._chunk(self._builder.chunk(index, generation, delta, finish))

    def closing(self) -> bytes:
        if not self._options.include_usage:
            return _DONE
        return _event(self._builder.head | {"choices": [], "usage": self._usage()}) + _DONE

    def failure(self, error: RequestError) -> bytes:
        return _event(error_body(error)) + _DONE

    def echoes(self, index: int) -> bool:
        return self._builder.echoes(index)

    def _usage(self) -> Json:
        return usage(self.generations, self.n)

    def _chunk(self, choice: Json) -> bytes:
        chunk, options = self._builder.head.copy(), self._options
        chunk["choices"] = (choice,)
        if options.include_usage or options.continuous_usage_stats:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return _event(chunk)


def _event(value: Any) -> bytes:
    return b"data: %b\n\n" % encode(value)
