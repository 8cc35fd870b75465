"""The routes that vLLM has beside OpenAI's: the tokenizer, health and metrics."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST

from engine.server.access import Role
from engine.server.generation import Generator
from engine.server.http.calls import (
    Call,
    Endpoint,
    Reply,
    convert,
    json_reply,
    read_body,
    read_object,
    take,
)
from engine.server.http.errors import error_body
from engine.text.errors import RequestError, invalid
from engine.text.jobs import Jobs
from engine.text.request import Count, Request, check_tokens

MAX_DETOKENIZED = 1 << 20  # tokens
_TOKENIZED = {"prompt", "messages", "tools", "chat_template_kwargs"}
_TOKENIZED |= {"add_generation_prompt", "continue_final_message", "reasoning_effort", "suffix"}


class _Tokenizing(msgspec.Struct):
    add_special_tokens: bool = True


class _Detokenizing(msgspec.Struct, forbid_unknown_fields=True):
    tokens: Annotated[list[Count], msgspec.Meta(max_length=MAX_DETOKENIZED)]


def _tokenize(jobs: Jobs, body: bytes) -> Reply:
    fields = read_object(body)
    adds = take(fields, _Tokenizing).add_special_tokens
    for name in fields.keys() - _TOKENIZED:
        raise invalid(f"this route has no field `{name[:100]}`", name[:100])
    ids = jobs.prompts.encode_request(convert(fields, Request), adds, to_fit=False)
    context = jobs.bundle.spec.max_context
    return json_reply({"tokens": ids, "count": len(ids), "max_model_len": context})


def _detokenize(jobs: Jobs, body: bytes) -> Reply:
    tokens = convert(read_object(body), _Detokenizing).tokens
    check_tokens("tokens", tokens, jobs.bundle.spec)
    return json_reply({"prompt": jobs.prompts.tokenizer.decode(tokens, skip_special_tokens=False)})


def routes(generator: Generator) -> dict[str, Endpoint]:
    async def in_worker(work: Callable[[Jobs, bytes], Reply], http: Call, role: Role) -> Reply:
        body = await read_body(http)
        return await generator.reader.run(len(body), work, body)

    async def health(http: Call, role: Role) -> Reply:
        trouble = generator.core.trouble
        fault = generator.refusal or (RequestError("core_stalled", trouble) if trouble else None)
        return json_reply(error_body(fault), 503) if fault else json_reply({"status": "ok"})

    async def metrics(http: Call, role: Role) -> Reply:
        text = await generator.metrics.scrape(generator.core)
        return Reply(text, {"Content-Type": CONTENT_TYPE_LATEST})

    return {
        "/tokenize": Endpoint("POST", partial(in_worker, _tokenize)),
        "/detokenize": Endpoint("POST", partial(in_worker, _detokenize)),
        "/health": Endpoint("GET", health, public=True),
        "/metrics": Endpoint("GET", metrics),
    }
