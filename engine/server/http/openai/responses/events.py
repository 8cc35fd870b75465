"""An answer as a response and its items: whole, or as the events of a stream."""

import itertools
import time
from collections.abc import Iterable
from typing import Any

import msgspec

from engine.server.generation import Generator
from engine.server.http.blocks import Block, BlockShape, Events, Json, pack_thought
from engine.server.http.errors import error_body
from engine.server.http.openai.choices import logprob_entries
from engine.server.http.openai.responses.bodies import Options
from engine.server.http.openai.responses.store import Store, Stored, item_id, new_id
from engine.server.http.openai.responses.tools import CUSTOM_INPUT
from engine.server.writer import encode
from engine.text.answer import Delta
from engine.text.errors import RequestError

# For each kind of item: how its id begins, the name of its text's events, and that text's field.
_KINDS = {
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}


class ResponseShape(BlockShape):
    def __init__(self, generator: Generator, options: Options, store: Store) -> None:
        super().__init__()
        self._jobs, self._options, self._store = generator.jobs, options, store
        self._id, self._model, self._created = new_id(), generator.model_name, int(time.time())
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._response: Json = {}  # once it has ended
        self._logprobs: list[Any] = []  # of the text that has been sent
        self._seen = self._scored = 0  # tokens

    def reply(self) -> Json:
        return self._response

    def opening(self) -> bytes:
        response = self._snapshot("in_progress")
        kinds = ("response.created", "response.in_progress")
        return self.written({"type": kind, "response": response} for kind in kinds)

    def closing(self) -> bytes:
        kind = f"response.{self._response['status']}"
        return self.written([{"type": kind, "response": self._response}])

    def failure(self, error: RequestError) -> bytes:
        """Clients look for the cause in the first event, under its `error`, or in the second."""
        cause = error_body(error)["error"]
        code = "server_error" if cause["type"] == "server_error" else "invalid_prompt"
        failed = self._snapshot("failed") | {"error": {"code": code, "message": str(error)}}
        told = cause | {"type": "error", "error": cause}
        return self.written([told, {"type": "response.failed", "response": failed}])

    def written(self, events: Iterable[Json]) -> bytes:
        return super().written(one | {"sequence_number": next(self._numbers)} for one in events)

    def take(self, delta: Delta, last: bool) -> Events:
        self._seen += len(delta.tokens)
        yield from super().take(delta, last)
        if last:
            self._response = self._ended()
            self._keep()  # before the client hears of the end, since it may name it at once

    def _keep(self) -> None:
        if (history := self._options.history) is not None:
            self._store.put(self._id, Stored(encode(self._response), history, encode(self._output)))

    def opened(self, block: Block) -> Events:
        item = self._item(block, "", "in_progress")
        parts = item.get("content", [])
        item |= {"content": []} if parts else {}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        for part in parts:
            yield self._event(block, "response.content_part.added", part=part)

    def grown(self, block: Block, text: str) -> Events:
        if (kind := self._kind(block)) != "custom_tool_call":  # whose text is still inside JSON
            logprobs = {"logprobs": self._new_logprobs()} if kind == "message" else {}
            yield self._event(block, f"{_KINDS[kind][1]}.delta", delta=text, **logprobs)

    def closed(self, block: Block, cut: bool) -> Events:
        kind, text = self._kind(block), block.text
        _, name, field = _KINDS[kind]
        more: Json = {"name": self._options.origins[block.name].name} if block.name else {}
        if kind == "custom_tool_call":
            yield self._event(block, f"{name}.delta", delta=(text := _free_text(text)))
        elif kind == "message":
            self._new_logprobs()
            more = {"logprobs": self._logprobs}
        yield self._event(block, f"{name}.done", **{field: text}, **more)
        self._output.append(item := self._item(block, text, "incomplete" if cut else "completed"))
        for part in item.get("content", []):
            yield self._event(block, "response.content_part.done", part=part)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}
        self._logprobs = []

    def _kind(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        return "custom_tool_call" if self._options.origins[block.name].custom else "function_call"

    def _item_id(self, block: Block) -> str:
        return item_id(_KINDS[self._kind(block)][0], self._id, block.index)

    def _event(self, block: Block, kind: str, **fields: Any) -> Json:
        event = {"type": kind, "item_id": self._item_id(block), "output_index": block.index}
        return event | fields if block.kind == "call" else event | {"content_index": 0} | fields

    def _item(self, block: Block, text: str, status: str) -> Json:
        kind = self._kind(block)
        item: Json = {"id": self._item_id(block), "type": kind, "status": status}
        if kind == "message":
            part = {"type": "output_text", "text": text, "annotations": []}
            return item | {"role": "assistant", "content": [part | {"logprobs": self._logprobs}]}
        if kind == "reasoning":
            if self._options.packs_thoughts and text:
                item["encrypted_content"] = pack_thought(text)
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        origin = self._options.origins[block.name]
        item |= {"call_id": block.call_id, "name": origin.name, _KINDS[kind][2]: text}
        return item | ({"namespace": origin.namespace} if origin.namespace else {})

    def _new_logprobs(self) -> list[Any]:
        """Of the tokens since the last text, but not of the reasoning or the stop token."""
        answer, sampling = self.answer, self.job.sampling
        if sampling.logprobs is None or not self._seen:
            return []
        start = max(self._scored, answer.reasoning_tokens)
        self._scored = end = self._seen - (answer.tokens[self._seen - 1] in sampling.stop_tokens)
        entries = logprob_entries(self._jobs, answer.tokens[start:end], answer.logprobs[start:end])
        self._logprobs += entries
        return entries

    def _snapshot(self, status: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self._model,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "background": False,
            "temperature": self.job.sampling.temperature,
            "top_p": self.job.sampling.top_p,
            **self._options.repeated,
        }

    def _ended(self) -> Json:
        answer, cut = self.answer, self.answer.finish_reason == "length"
        response = self._snapshot("incomplete" if cut else "completed")
        response["incomplete_details"] = {"reason": "max_output_tokens"} if cut else None
        response["completed_at"] = None if cut else int(time.time())
        response["usage"] = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": answer.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": len(answer.tokens),
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + len(answer.tokens),
        }
        return response | ({"token_ids": answer.tokens} if self._options.return_token_ids else {})


def _free_text(arguments: str) -> str:
    """What the model wrote, if that is not the object that it was asked for."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, str])[CUSTOM_INPUT]
    except (msgspec.DecodeError, KeyError):
        return arguments
