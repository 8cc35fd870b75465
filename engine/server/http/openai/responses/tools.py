"""Each kind of tool that a client runs itself, as the function that the model is offered."""

from typing import Any, Literal, NamedTuple

import msgspec

from engine.server.http.calls import take
from engine.server.http.fields import Fields

CUSTOM_INPUT = "input"  # the one parameter of a tool that takes free text


class _Tagged(msgspec.Struct, tag_field="type"):
    pass


class _Function(_Tagged, tag="function"):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def schema(self) -> Fields:
        return {"parameters": self.parameters, "strict": self.strict}


class _Format(msgspec.Struct):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""

    def __post_init__(self) -> None:
        if self.type != "text" and self.syntax != "regex":
            raise ValueError(f"a grammar in `{self.syntax[:40]}` is not supported; `regex` is")


class _Custom(_Tagged, tag="custom"):
    name: str
    description: str | None = None
    format: _Format | None = None

    def schema(self) -> Fields:
        text = {"type": "string"}
        if self.format and self.format.type != "text":
            text["pattern"] = f"^(?:{self.format.definition})$"
        shape = {"properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        parameters = {"type": "object", **shape, "additionalProperties": False}
        return {"parameters": parameters, "strict": "pattern" in text or None}


class _Namespace(_Tagged, tag="namespace"):
    name: str
    tools: list[_Function | _Custom]
    description: str | None = None


class _NamedFunction(_Tagged, tag="function"):
    name: str
    namespace: str | None = None


class _NamedCustom(_NamedFunction, tag="custom"):
    pass


class _Allowed(_Tagged, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[_NamedFunction | _NamedCustom]


class _Offer(msgspec.Struct):
    tools: list[_Function | _Custom | _Namespace] = []
    tool_choice: Literal["none", "auto", "required"] | _NamedFunction | _NamedCustom | _Allowed = (
        "auto"
    )


class Origin(NamedTuple):
    """The client's tool that a function stands for."""

    namespace: str | None
    name: str
    custom: bool


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def translate_tools(fields: Fields) -> dict[str, Origin]:
    """Rewrites `tools` and `tool_choice` as `Request` has them. The result is by function."""
    offer, origins, functions = take(fields, _Offer), {}, []
    for entry in offer.tools:
        space, tools = (entry, entry.tools) if isinstance(entry, _Namespace) else (None, [entry])
        for at, tool in enumerate(tools):
            origin = Origin(space.name if space else None, tool.name, isinstance(tool, _Custom))
            origins[name := full_name(origin.namespace, tool.name)] = origin
            # A namespace's description may be long, so only its first tool carries it.
            about = [space.description if space and not at else None, tool.description]
            description = "\n".join(filter(None, about)) or tool.description
            functions.append({"name": name, "description": description} | tool.schema())
    choice: Any = offer.tool_choice
    if isinstance(choice, _Allowed):
        allowed = {full_name(one.namespace, one.name) for one in choice.tools}
        functions, choice = [one for one in functions if one["name"] in allowed], choice.mode
    elif isinstance(choice, _NamedFunction):
        choice = {
            "type": "function",
            "function": {"name": full_name(choice.namespace, choice.name)},
        }
    fields["tools"] = [{"type": "function", "function": function} for function in functions]
    fields["tool_choice"] = choice
    return origins
