"""Messages, tools and response formats as clients write them, and as templates take them."""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

MAX_TOOLS = 128
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_Name = Annotated[str, Meta(pattern=r"\A[\w.:-]{1,128}\Z")]


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None

    def __post_init__(self) -> None:
        if self.type == "refusal":
            self.text = self.refusal
        if self.type not in ("text", "refusal") or self.text is None:
            raise ValueError(f"only parts of the type `text` can be read, not `{self.type[:40]}`")


class Called(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class Call(msgspec.Struct):
    function: Called
    id: str | None = None
    type: Literal["function"] = "function"


class Message(msgspec.Struct, omit_defaults=True):
    """Clients send a reply back with whatever they added to it, so other fields are passed over."""

    role: Annotated[str, Meta(min_length=1, max_length=64)]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    refusal: str | None = None
    # These would change the answer, and we lack them.
    audio: None = None
    function_call: None = None
    images: Annotated[list[Any], Meta(max_length=0)] | None = None
    prefix: bool | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError("the message needs `content`")
        if self.prefix:
            raise ValueError("`prefix` is not read; set `continue_final_message` in the request")

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text or "" for part in self.content)
        return self.content or self.refusal or ""

    def for_template(self) -> dict[str, Any]:
        reasoning = self.reasoning or self.reasoning_content or self.thinking
        known = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
            "thinking": reasoning,
            "tool_calls": [_call_for_template(call) for call in self.tool_calls or []],
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.text} | {k: v for k, v in known.items() if v}


def _call_for_template(call: Call) -> dict[str, Any]:
    """Templates write arguments as JSON themselves, so they must be given the value."""
    arguments: Any = call.function.arguments
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            arguments = call.function.arguments  # cut short, say; the model sees what it wrote
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or "", "type": "function", "function": function}


class Function(_Strict):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class _Named(_Strict):
    name: str


class NamedTool(_Strict):
    type: Literal["function"]
    function: _Named


class JsonSchema(_Strict):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("`json_schema` goes with the type `json_schema`, and only with it")


Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | NamedTool
