"""Reads a request for a response into our own. What cannot be honoured is refused by name."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from engine.server.http.calls import convert, read_object, take
from engine.server.http.fields import (
    Fields,
    Strict,
    Verbosity,
    allow_only,
    as_json,
    ignore,
    refuse,
    renaming,
    tell_template,
    translate_shared,
)
from engine.server.http.openai.bodies import CACHE_HINTS
from engine.server.http.openai.responses.items import as_chat, read_items
from engine.server.http.openai.responses.store import Recalled
from engine.server.http.openai.responses.tools import Origin, translate_tools
from engine.text.chat import Effort
from engine.text.errors import ContextTooLong, RequestError, invalid
from engine.text.jobs import Job, Jobs
from engine.text.request import Request, TopCount

OUR_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}
# Of the caller, of where to run, and of tools and inputs that are refused anyway.
_IGNORED = ["client_metadata", "access_programs", "storage_routing", "background_options"]
_IGNORED += ["stream_options", "max_tool_calls", "image", *CACHE_HINTS]
# A response repeats these settings, with these values if they were not given.
_REPEATED: Fields = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": {"effort": None, "summary": None},
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "truncation": "disabled",
}


class _Reasoning(Strict):
    effort: Effort | None = None
    mode: Literal["standard"] | None = None
    context: str | None = None  # the template decides which earlier thoughts the model sees
    summary: str | None = None  # the thought itself is returned
    generate_summary: str | None = None


class _Format(Strict):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.schema is not None):
            raise ValueError("`schema` goes with the type `json_schema`, and only with it")


class _Text(Strict):
    format: _Format | None = None
    verbosity: Verbosity | None = None


class _CacheOptions(msgspec.Struct):
    prewarm: bool = False


class _Own(msgspec.Struct):
    """The fields that `Request` has in another form, or lacks."""

    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    text: _Text = msgspec.field(default_factory=_Text)
    include: list[str] = []
    top_logprobs: TopCount = 0
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, Any] | None = None
    prompt_cache_options: _CacheOptions | None = None


class Options(NamedTuple):
    repeated: dict[str, msgspec.Raw]
    history: bytes | None  # the items that led to it, if it is to be stored
    origins: dict[str, Origin]
    packs_thoughts: bool
    return_token_ids: bool


def read_request(jobs: Jobs, body: bytes, recalled: Recalled) -> tuple[Job, Options]:
    fields = read_object(body, keep="metadata")
    truncates = fields.get("truncation") == "auto"
    options = _translate(fields, recalled)
    try:
        with renaming(OUR_NAMES):
            return jobs.make(jobs.prompts.fitted(convert(fields, Request))), options
    except ContextTooLong as error:
        if not truncates:
            raise
        reason = f"`truncation` is not supported, and {error}"
        raise RequestError(error.code, reason, "truncation") from None


def count_tokens(jobs: Jobs, body: bytes, recalled: Recalled) -> int:
    _translate(fields := read_object(body), recalled)
    with renaming(OUR_NAMES):
        request = jobs.prompts.fitted(convert(fields, Request))
        return len(jobs.prompts.encode_request(request, to_fit=False))


def _translate(fields: Fields, recalled: Recalled) -> Options:
    refuse(fields, "prompt", "logprobs", *OUR_NAMES)
    allow_only(fields, {"background": False, "context_management": []})
    repeated = {k: msgspec.Raw(as_json(fields.get(k, v), k)) for k, v in _REPEATED.items()}
    own = take(fields, _Own)
    ignore(fields, *_IGNORED)
    if own.prompt_cache_options and own.prompt_cache_options.prewarm:
        raise invalid("`prewarm` is not supported", "prompt_cache_options")
    items = read_items(fields.pop("input", []), own.previous_response_id, recalled)
    if not (messages := as_chat(own.instructions, items)):
        raise invalid("`input` is missing or empty", "input")
    fields |= {"messages": messages, "max_tokens": own.max_output_tokens}
    fields.setdefault("reasoning_effort", own.reasoning.effort)
    tell_template(fields, verbosity=own.text.verbosity)
    if format := own.text.format:
        schema = None if format.schema is None else {"schema": format.schema}
        fields["response_format"] = {"type": format.type, "json_schema": schema}
    origins = translate_tools(fields)
    if own.top_logprobs or "message.output_text.logprobs" in own.include:
        if origins:  # a round's tokens may be of both a text and a call
            raise invalid("logprobs cannot go with `tools` here; chat has both", "top_logprobs")
        fields["logprobs"] = own.top_logprobs
    history = msgspec.json.encode(items) if own.store else None
    packs = "reasoning.encrypted_content" in own.include
    return Options(repeated, history, origins, packs, translate_shared(fields))
