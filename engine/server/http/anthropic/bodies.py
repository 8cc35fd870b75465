"""Reads Anthropic's request bodies into our own. What cannot be honoured is refused by name."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from engine.server.http.anthropic.content import Conversation
from engine.server.http.calls import convert, read_object, take
from engine.server.http.fields import (
    Fields,
    Strict,
    allow_only,
    as_json,
    ignore,
    refuse,
    renaming,
    tell_template,
    translate_shared,
)
from engine.text.chat import Effort
from engine.text.dialect import thinking_switch
from engine.text.errors import invalid
from engine.text.jobs import Job, Jobs
from engine.text.request import Request

OUR_NAMES = {"stop": "stop_sequences", "response_format": "output_config"}
# Of caching, billing and where to run. `safeguards` asks for verdicts on calls; we give none, and
# the client then makes its own.
_IGNORED = ["cache_control", "diagnostics", "speed", "inference_geo", "server_timeout_minutes"]
_IGNORED += ["billing_policy", "fallbacks", "fallback_credit_token", "safeguards"]
_IGNORED += ["anthropic_version", "anthropic_beta", "betas"]
_Thoughts = Literal["shown", "omitted", "dropped"]  # an omitted one travels in its signature


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    input_schema: dict[str, Any] | None = None
    description: str | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None

    def __post_init__(self) -> None:
        if self.type not in (None, "custom"):
            raise ValueError(f"`{self.type[:60]}` is not supported; give a tool its `input_schema`")
        if self.input_schema is None:
            raise ValueError("a tool needs its `input_schema`")

    def as_function(self) -> Fields:
        description = self.description
        if self.input_examples:
            examples = as_json(self.input_examples, "tools").decode()
            description = f"{description or ''}\nExamples of its input: {examples}".lstrip()
        function = {"name": self.name, "description": description, "strict": self.strict}
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


class _ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Strict):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    display: str | None = None
    block_binding: Any = None  # it governs the check of signatures, and we check none


class _Format(Strict):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Strict):
    effort: Effort | None = None
    format: _Format | None = None


class _Edit(Strict):
    """The one edit that leaves the history as it is."""

    type: Literal["clear_thinking_20251015"]
    keep: Any = None

    def __post_init__(self) -> None:
        if self.keep not in ("all", {"type": "all"}):
            raise ValueError("`keep` can only be `all` here")


class _ContextManagement(Strict):
    edits: list[_Edit] | None = None


class _Own(msgspec.Struct):
    """The fields that `Request` has in another form, or lacks."""

    tools: list[_Tool] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: _Format | None = None  # its name in the first beta
    stop_sequences: list[str] | None = None
    context_management: _ContextManagement | None = None


class _Limit(msgspec.Struct):
    max_tokens: Annotated[int, msgspec.Meta(ge=1)]


class Options(NamedTuple):
    thoughts: _Thoughts
    eager: frozenset[str]  # the tools whose input is streamed before it is known to be JSON
    return_token_ids: bool


def read_request(jobs: Jobs, body: bytes) -> tuple[Job, Options]:
    convert(fields := read_object(body), _Limit)
    options = _translate(fields)
    with renaming(OUR_NAMES):
        return jobs.make(jobs.prompts.fitted(convert(fields, Request))), options


def count_tokens(jobs: Jobs, body: bytes) -> int:
    _translate(fields := read_object(body))
    with renaming(OUR_NAMES):
        request = jobs.prompts.fitted(convert(fields, Request))
        return len(jobs.prompts.encode_request(request, to_fit=False))


def _translate(fields: Fields) -> Options:
    refuse(fields, "prompt", "logprobs", *OUR_NAMES)
    ignore(fields, *_IGNORED)
    allow_only(fields, {"mcp_servers": [], "resumption": {"type": "disabled"}})
    conversation, own = take(fields, Conversation), take(fields, _Own)
    fields["messages"], continues = conversation.as_chat()
    if format := own.output_config.format or own.output_format:
        if continues:
            raise invalid(
                "a format cannot go with a last message of the assistant", "output_config"
            )
        fields["response_format"] = {
            "type": "json_schema",
            "json_schema": {"schema": format.schema},
        }
    fields.setdefault("continue_final_message", continues)
    if (thoughts := _translate_thinking(fields, own.thinking)) != "dropped":
        fields.setdefault("reasoning_effort", conversation.effort or own.output_config.effort)
    fields["stop"] = own.stop_sequences
    _translate_tools(fields, own.tools, own.tool_choice)
    eager = frozenset(tool.name for tool in own.tools if tool.eager_input_streaming or tool.strict)
    return Options(thoughts, eager, translate_shared(fields))


def _translate_tools(fields: Fields, tools: list[_Tool], choice: _ToolChoice) -> None:
    named = {"type": "function", "function": {"name": choice.name}}
    fields["tools"] = [tool.as_function() for tool in tools]
    fields["tool_choice"] = {"any": "required", "tool": named}.get(choice.type, choice.type)
    if choice.disable_parallel_tool_use:
        fields["parallel_tool_calls"] = False


def _translate_thinking(fields: Fields, thinking: _Thinking | None) -> _Thoughts:
    if thinking is None:
        return "shown"
    on = thinking.type != "disabled"
    tell_template(fields, **thinking_switch(on), thinking_budget=thinking.budget_tokens)
    return "dropped" if not on else "omitted" if thinking.display == "omitted" else "shown"
