"""Reads the items of a conversation. Fields that clients add to them are passed over."""

from typing import Any, Literal

import msgspec

from engine.server.http.blocks import unpack_thought
from engine.server.http.calls import convert
from engine.server.http.openai.responses.store import Needs, Recalled, response_of
from engine.server.http.openai.responses.tools import CUSTOM_INPUT, full_name
from engine.text.chat import Message
from engine.text.errors import RequestError
from engine.text.turns import Turns

_TEXTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class _Part(msgspec.Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None

    def __post_init__(self) -> None:
        if self.type not in _TEXTS or (self.text is None and self.refusal is None):
            raise ValueError(f"only parts that are text can be read, not `{self.type[:40]}`")


class _Item(msgspec.Struct, tag_field="type", omit_defaults=True):
    pass


class _Message(_Item, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_Part]


class _Reasoning(_Item, tag="reasoning"):
    content: list[_Part] | None = None
    encrypted_content: str | None = None
    summary: list[_Part] | None = None


class _FunctionCall(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(_Item, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _FunctionOutput(_Item, tag="function_call_output"):
    output: str | list[_Part]
    call_id: str | None = None


class _CustomOutput(_FunctionOutput, tag="custom_tool_call_output"):
    pass


class _Reference(_Item, tag="item_reference"):
    id: str


Item = (
    _Message
    | _Reasoning
    | _FunctionCall
    | _CustomCall
    | _FunctionOutput
    | _CustomOutput
    | _Reference
)


class _Input(msgspec.Struct):
    input: list[Item]


_decode_items = msgspec.json.Decoder(list[Item]).decode


def read_items(given: Any, previous: str | None, recalled: Recalled) -> list[Item]:
    """The whole conversation, with what is stored put in the place of its ids."""
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    for item in given if isinstance(given, list) else ():
        if isinstance(item, dict) and not item.get("type"):
            item["type"] = "item_reference" if "id" in item and "role" not in item else "message"
    items = convert({"input": given}, _Input).input
    others = {response_of(item.id) for item in items if isinstance(item, _Reference)}
    if (previous or others) and not recalled:
        raise Needs(previous, others)
    outputs = {x["id"]: x for id in others for x in msgspec.json.decode(recalled[id].output)}
    items = [_named(one.id, outputs) if isinstance(one, _Reference) else one for one in items]
    if not previous:
        return items
    return (
        _decode_items(recalled[previous].input) + _decode_items(recalled[previous].output) + items
    )


def _named(id: str, outputs: dict[str, Any]) -> Item:
    if id not in outputs:
        raise RequestError("not_found", f"the item `{id[:100]}` was not found", "input")
    return convert({"input": [outputs[id]]}, _Input).input[0]


def as_chat(instructions: str | None, items: list[Item]) -> list[Message]:
    turns = Turns()
    if instructions:
        turns.say("system", instructions)
    for item in items:
        match item:
            case _Message():
                turns.say("system" if item.role == "developer" else item.role, _text(item.content))
            case _Reasoning():
                packed = unpack_thought(item.encrypted_content)
                turns.think(_text(item.content) or packed or _text(item.summary))
            case _FunctionCall():
                turns.call(item.call_id, full_name(item.namespace, item.name), item.arguments)
            case _CustomCall():
                arguments = {CUSTOM_INPUT: item.input}
                turns.call(item.call_id, full_name(item.namespace, item.name), arguments)
            case _FunctionOutput():
                turns.result(item.call_id, _text(item.output))
    return turns.messages


def _text(content: str | list[_Part] | None) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text or part.refusal or "" for part in content or ())
