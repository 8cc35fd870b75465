"""An answer as Anthropic's message: whole, or as the events of a stream."""

import secrets

import msgspec

from engine.server.http.anthropic.bodies import Options
from engine.server.http.anthropic.errors import error_body
from engine.server.http.blocks import Block, BlockShape, Events, Json, pack_thought
from engine.server.writer import encode
from engine.text.answer import Delta
from engine.text.errors import RequestError

_PING = {"type": "ping"}  # for a round that shows nothing, since clients give up on a silent stream


class MessageShape(BlockShape):
    def __init__(self, model: str, options: Options) -> None:
        super().__init__()
        self._options = options
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message"}
        self._head |= {"role": "assistant", "model": model}

    def reply(self) -> Json:
        content = [self._content(block, block.text) for block in self.blocks]
        return self._head | {"content": content} | self._stop() | self._totals()

    def opening(self) -> bytes:
        usage = self._prompt_usage() | {"output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return self.written([{"type": "message_start", "message": self._head | empty}])

    def closing(self) -> bytes:
        ending = {"type": "message_delta", "delta": self._stop()} | self._totals()
        return self.written([ending, {"type": "message_stop"}])

    def failure(self, error: RequestError) -> bytes:
        return self.written([error_body(error)])

    def take(self, delta: Delta, last: bool) -> Events:
        if delta.reasoning and self._options.thoughts == "dropped":
            delta = delta._replace(reasoning="")
            yield _PING
        yield from super().take(delta, last)

    def opened(self, block: Block) -> Events:
        content = self._content(block, "") | ({"signature": ""} if block.kind == "thought" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def grown(self, block: Block, text: str) -> Events:
        if block.kind == "text":
            yield _delta(block, "text_delta", text=text)
        elif block.kind == "thought" and self._options.thoughts == "shown":
            yield _delta(block, "thinking_delta", thinking=text)
        elif block.name in self._options.eager:
            yield _delta(block, "input_json_delta", partial_json=text)
        else:
            yield _PING

    def closed(self, block: Block, cut: bool) -> Events:
        content = self._content(block, block.text)
        if block.kind == "thought":
            yield _delta(block, "signature_delta", signature=content["signature"])
        elif block.kind == "call" and block.name not in self._options.eager:
            yield _delta(block, "input_json_delta", partial_json=encode(content["input"]).decode())
        yield {"type": "content_block_stop", "index": block.index}

    def _content(self, block: Block, text: str) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "call":
            call = {"id": block.call_id, "name": block.name, "input": _input(text)}
            return {"type": "tool_use"} | call
        shown, hidden = (text, "") if self._options.thoughts == "shown" else ("", text)
        return {"type": "thinking", "thinking": shown, "signature": pack_thought(hidden)}

    def _stop(self) -> Json:
        answer, sequence = self.answer, None
        if answer.finish_reason == "tool_calls":
            reason = "tool_use"
        elif answer.stop_string:
            reason, sequence = "stop_sequence", self.job.stops[answer.stop_string]
        elif answer.finish_reason != "length":
            reason = "end_turn"
        elif len(answer.tokens) < self.job.sampling.max_tokens:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _prompt_usage(self) -> Json:
        """Here the three add up to the prompt."""
        return {
            "input_tokens": self.answer.prompt_tokens - self.answer.cached_tokens,
            "cache_read_input_tokens": self.answer.cached_tokens,
            "cache_creation_input_tokens": 0,
        }

    def _totals(self) -> Json:
        answer = self.answer
        usage = self._prompt_usage() | {"output_tokens": len(answer.tokens)}
        usage["output_tokens_details"] = {"thinking_tokens": answer.reasoning_tokens}
        ids = {"token_ids": answer.tokens} if self._options.return_token_ids else {}
        return {"usage": usage, **ids}


def _delta(block: Block, kind: str, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}


def _input(arguments: str) -> object:
    """It must be an object. What is not goes back whole, in a form that no tool takes for input."""
    try:
        msgspec.json.decode(arguments or "{}", type=dict)
    except (msgspec.DecodeError, RecursionError):
        return {"INVALID_JSON": arguments}
    return msgspec.Raw(arguments or "{}")
