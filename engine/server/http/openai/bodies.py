"""Reads OpenAI's request bodies into our own. What cannot be honoured is refused by name."""

from typing import Annotated, Any, NamedTuple

import msgspec

from engine.server.http.calls import convert, read_object, take
from engine.server.http.fields import (
    Verbosity,
    allow_only,
    ignore,
    refuse,
    tell_template,
    translate_shared,
)
from engine.server.reader import Parsed
from engine.text.errors import invalid
from engine.text.request import Request, TopCount

MAX_N, MAX_CHOICES = 16, 256  # answers to one prompt, and to one request
_COMPLETION_TOKENS = 16  # OpenAI's default for a raw prompt

CACHE_HINTS = ("prompt_cache_retention", "prompt_cache_options")
_ONLY = {
    "modalities": ["text"],
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "use_beam_search": False,
    "length_penalty": 1,
}


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class _Structured(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's names for a constraint."""

    json: dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None


class _Extras(msgspec.Struct):
    """The fields that a line of our own protocol lacks."""

    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_N)] = 1
    best_of: int | None = None
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    structured_outputs: _Structured | None = None
    guided_json: dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None


class _ChatOptions(msgspec.Struct):
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    verbosity: Verbosity | None = None


class _CompletionOptions(msgspec.Struct):
    prompt: str | list[Any]
    echo: bool = False


class Options(NamedTuple):
    """What shapes the reply: `n` answers to each of some prompts."""

    n: int
    stream_options: StreamOptions
    return_token_ids: bool
    echo: bool = False


def parse_chat(body: bytes) -> Parsed:
    fields = read_object(body)
    options, own = _common(fields, "prompt"), take(fields, _ChatOptions)
    if "messages" not in fields:
        raise invalid("`messages` is missing", "messages")
    if own.top_logprobs and not own.logprobs:
        raise invalid("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
    if own.logprobs:
        fields["logprobs"] = own.top_logprobs or 0
    if own.max_completion_tokens:
        fields["max_tokens"] = own.max_completion_tokens
    tell_template(fields, verbosity=own.verbosity)
    return Parsed([convert(fields, Request)], options.n, options)


def parse_completion(body: bytes) -> Parsed:
    fields = read_object(body)
    options = _common(fields, "messages")
    own = take(fields, _CompletionOptions)
    prompts = own.prompt
    if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
        prompts = [prompts]
    if len(prompts) * options.n > MAX_CHOICES:
        raise invalid(f"prompts times `n` may be {MAX_CHOICES} at most", "prompt")
    if "max_tokens" not in fields:
        least = fields.get("min_tokens")
        fields["max_tokens"] = max(_COMPLETION_TOKENS, least if isinstance(least, int) else 0)
    if own.echo and ("logprobs" in fields or fields["max_tokens"] == 0):
        fields["prompt_logprobs"] = fields.get("logprobs", 0)
    if own.echo and fields.get("suffix"):
        raise invalid("`suffix` cannot go with `echo`", "suffix")
    suffix = {"suffix": fields.get("suffix")}
    given = [suffix | {"prompt" if isinstance(x, str) else "prompt_ids": x} for x in prompts]
    requests = [convert(one, Request) for one in (fields | given[0], *given[1:])]
    return Parsed(requests, options.n, options._replace(echo=own.echo))


def _common(fields: dict[str, Any], foreign: str) -> Options:
    refuse(fields, foreign)
    ignore(fields, "store", *CACHE_HINTS)
    allow_only(fields, _ONLY)
    return_token_ids, options = translate_shared(fields), take(fields, _Extras)
    if options.best_of not in (None, options.n):
        raise invalid("`best_of` can only equal `n` here", "best_of")
    guided = _Structured(options.guided_json, options.guided_regex, options.guided_choice)
    for constraint in filter(None, (options.structured_outputs, guided)):
        _constrain(fields, constraint)
    return Options(options.n, options.stream_options, return_token_ids)


def _constrain(fields: dict[str, Any], asked: _Structured) -> None:
    schema = {"type": "json_schema", "json_schema": {"schema": asked.json}}
    ours = {"regex": asked.regex, "choice": asked.choice}
    for name, value in (ours | {"response_format": None if asked.json is None else schema}).items():
        if value is not None and fields.setdefault(name, value) is not value:
            raise invalid(f"`{name}` is given twice, under two names", name)
