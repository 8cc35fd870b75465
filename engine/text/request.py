"""A generation request as clients write it, and the sampling settings that it comes to."""

import secrets
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from engine.text.chat import (
    NO_PARAMETERS,
    Effort,
    Function,
    Message,
    NamedTool,
    ResponseFormat,
    ToolChoice,
    Tools,
)
from engine.text.errors import ContextTooLong, invalid
from graphs.checkpoints.text_settings import TextSettings
from graphs.sampling import Sampling
from graphs.spec import Spec
from plugins.records import MAX_LOGPROBS, MAX_STOPS

MAX_STOP_STRINGS, MAX_STOP_LENGTH = 32, 1024
MAX_PREDICTION_LENGTH = 1 << 20  # characters
MAX_DEPTH = 64  # of a schema, or of any other value that a client shapes freely

Id = Annotated[str, Meta(max_length=256)] | int | None
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
_Value = TypeVar("_Value")


class Request(msgspec.Struct, forbid_unknown_fields=True):
    """An option that is null or absent takes its default."""

    id: Id = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    prompt: str | None = None
    prompt_ids: list[Count] | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=1000)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: list[Count] | None = None
    ignore_eos: bool | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=1000)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    logit_bias: dict[Count, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    stream: bool | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None
    speculate: bool | None = None
    verifier: Literal["auto", "coupled", "rejection"] | None = None
    response_format: ResponseFormat | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    prediction: Annotated[str, Meta(max_length=MAX_PREDICTION_LENGTH)] | None = None
    reasoning_effort: Effort | None = None
    suffix: str | None = None

    def __post_init__(self) -> None:
        if [self.messages, self.prompt, self.prompt_ids].count(None) != 2:
            raise ValueError("give exactly one of `messages`, `prompt` and `prompt_ids`")
        if self.seed is not None and not -(2**63) <= self.seed < 2**64:
            raise ValueError("`seed` must fit in 64 bits")
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise ValueError("`min_tokens` is greater than `max_tokens`")
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise ValueError("`max_tokens` must be 1 or more, unless the prompt is being scored")
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("`continue_final_message` cannot go with `add_generation_prompt`")
        if self.suffix and self.prompt is None:
            raise ValueError("`suffix` needs a `prompt` that is text")
        self._check_constraints()
        self._check_tools()

    def _check_constraints(self) -> None:
        given = self._constraints()
        if len(given) > 1 or (given and self.must_call):
            raise ValueError(f"`{given[0]}` cannot go with `{[*given, 'tool_choice'][1]}`")
        schema = self.response_format and self.response_format.json_schema
        free = {
            "response_format": schema and schema.schema,
            "tools": [tool.function.parameters for tool in self.tools or []],
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        for name, value in free.items():
            if value and too_deep(value):
                raise ValueError(f"`{name}` is nested more than {MAX_DEPTH} deep")

    def _check_tools(self) -> None:
        names = [tool.function.name for tool in self.tools or []]
        for name in ("tools", "chat_template_kwargs", "continue_final_message"):
            if getattr(self, name) and self.messages is None:
                raise ValueError(f"`{name}` needs `messages`")
        if len(set(names)) < len(names):
            raise ValueError("`tools` has two functions of one name")
        if self.must_call and not names:
            raise ValueError("`tool_choice` demands a call, and there are no tools")
        if isinstance(self.tool_choice, NamedTool) and self.tool_choice.function.name not in names:
            raise ValueError("`tool_choice` names a function that is not among the tools")

    def _constraints(self) -> list[str]:
        formatted = self.response_format is not None and self.response_format.type != "text"
        given = {
            "regex": self.regex is not None,
            "choice": self.choice,
            "response_format": formatted,
        }
        return [name for name, value in given.items() if value]

    @property
    def constraint(self) -> str | None:
        """The field that constrains the content, if one does."""
        return next(iter(self._constraints()), None)

    @property
    def functions(self) -> list[Function]:
        """Those that the model is told of."""
        return [] if self.tool_choice == "none" else [tool.function for tool in self.tools or []]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "none", "auto")

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls is not False and not isinstance(self.tool_choice, NamedTool)

    @property
    def callable(self) -> list[Function]:
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            return [one for one in self.functions if one.name == choice.function.name]
        return self.functions

    @property
    def call_is_fixed(self) -> bool:
        """Whether it demands one call of one function that has no parameters."""
        if not self.must_call or self.may_call_several or len(self.callable) > 1:
            return False
        return self.callable[0].parameters in (None, {}, NO_PARAMETERS)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        holders = [one for one in level if isinstance(one, dict | list)]
        if not holders:
            return False
        level = [x for one in holders for x in (one.values() if isinstance(one, dict) else one)]
    return True


def check_prompt(prompt: list[int], spec: Spec) -> None:
    if not prompt:
        raise invalid("the prompt is empty")
    if len(prompt) >= spec.max_context:
        raise ContextTooLong(len(prompt), "tokens", spec.max_context)
    check_tokens("prompt", prompt, spec)


def make_sampling(request: Request, spec: Spec, text: TextSettings) -> Sampling:
    check_tokens("stop_token_ids", request.stop_token_ids or [], spec)
    check_tokens("logit_bias", list(request.logit_bias or {}), spec)
    stops = {*(request.stop_token_ids or []), *([] if request.ignore_eos else text.eos_tokens)}
    if len(stops) > MAX_STOPS:
        raise invalid(f"`stop_token_ids` and the model's EOS tokens may be {MAX_STOPS} at most")
    defaults, verifier = text.defaults, request.verifier or "auto"
    return Sampling(
        max_tokens=request.max_tokens or spec.max_context,
        min_tokens=request.min_tokens or 0,
        stop_tokens=tuple(sorted(stops)),
        temperature=_temperature(request, text),
        top_k=_first(request.top_k, defaults.top_k, last=0),
        top_p=_first(request.top_p, defaults.top_p, last=1.0),
        min_p=_first(request.min_p, defaults.min_p, last=0.0),
        repetition_penalty=_first(
            request.repetition_penalty, defaults.repetition_penalty, last=1.0
        ),
        frequency_penalty=request.frequency_penalty or 0.0,
        presence_penalty=request.presence_penalty or 0.0,
        logit_bias=tuple((request.logit_bias or {}).items()),
        logprobs=request.logprobs,
        seed=_first(request.seed, last=secrets.randbits(64)),
        rejection=verifier == "rejection" or (verifier == "auto" and request.seed is None),
    )


def _temperature(request: Request, text: TextSettings) -> float:
    """A checkpoint that does not sample is greedy, unless the request plainly expects sampling."""
    defaults = text.defaults
    samples = _first(defaults.do_sample, last=defaults.temperature is not None)
    expects = any(
        o is not None for o in (request.seed, request.top_k, request.top_p, request.min_p)
    )
    usual = _first(defaults.temperature, last=1.0) if samples or expects else 0.0
    return _first(request.temperature, last=usual)


def _first(*choices: _Value | None, last: _Value) -> _Value:
    return next((choice for choice in choices if choice is not None), last)


def check_tokens(field: str, tokens: list[int], spec: Spec) -> None:
    if tokens and max(tokens) >= spec.vocab:
        reason = f"`{field}` has the token id {max(tokens)}; this model's end at {spec.vocab - 1}"
        raise invalid(reason, field)
