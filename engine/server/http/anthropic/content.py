"""Reads Anthropic's messages and their blocks. Fields that clients add to them are passed over."""

from typing import Annotated, Any, Literal

import msgspec

from engine.server.http.blocks import unpack_thought
from engine.text.chat import Effort, Message
from engine.text.errors import invalid
from engine.text.turns import Turns

# Claude Code's note to Anthropic's billing. It differs each time, so no prefix would be shared.
_ATTRIBUTION = "x-anthropic-billing-header:"


class _Block(msgspec.Struct, tag_field="type"):
    pass


class Text(_Block, tag="text"):
    text: str


class _PlainSource(_Block, tag="text"):
    data: str


class _BlockSource(_Block, tag="content"):
    content: str | list[Text]


class _Citations(msgspec.Struct):
    enabled: bool = False


class _Document(_Block, tag="document"):
    source: _PlainSource | _BlockSource
    title: str | None = None
    context: str | None = None
    citations: _Citations | None = None

    def __post_init__(self) -> None:
        if self.citations and self.citations.enabled:
            raise ValueError("`citations` is not supported")

    @property
    def text(self) -> str:
        source = self.source
        said = source.data if isinstance(source, _PlainSource) else _text_of(source.content)
        return "\n".join(filter(None, [self.title, self.context, said]))


class _ToolReference(_Block, tag="tool_reference"):
    text: str = msgspec.field(name="tool_name")  # the model is shown every tool anyway


class _Thinking(_Block, tag="thinking"):
    thinking: str
    signature: str | None = None


class _Redacted(_Block, tag="redacted_thinking"):
    pass


class _ToolUse(_Block, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(_Block, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text | _Document | _ToolReference] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


class _Said(msgspec.Struct, tag_field="role"):
    pass


class _User(_Said, tag="user"):
    content: str | list[Text | _Document | _ToolResult]


class _Assistant(_Said, tag="assistant"):
    content: str | list[Text | _Thinking | _Redacted | _ToolUse]


class _TurnConfig(msgspec.Struct, forbid_unknown_fields=True):
    effort: Effort | None = None


class _System(_Said, tag="system"):
    content: str | list[Text] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _TurnConfig | None = None


class Conversation(msgspec.Struct):
    messages: Annotated[list[_User | _Assistant | _System], msgspec.Meta(min_length=1)]
    system: str | list[Text] = ""

    @property
    def effort(self) -> Effort | None:
        """The last that a system message has set."""
        configs = (one.output_config for one in reversed(self.messages) if isinstance(one, _System))
        return next((config.effort for config in configs if config and config.effort), None)

    def as_chat(self) -> tuple[list[Message], bool]:
        """Our messages, and whether the model is to go on with the last."""
        turns = Turns()
        kept = (x.text for x in _blocks(self.system) if not x.text.startswith(_ATTRIBUTION))
        if system := "\n".join(kept):
            turns.say("system", system)
        users = (at for at, one in enumerate(self.messages) if isinstance(one, _User))
        last_user = max(users, default=0)
        for at, message in enumerate(self.messages):
            if not isinstance(message, _System):
                for block in _blocks(message.content):
                    _add(turns, "user" if isinstance(message, _User) else "assistant", block)
            elif message.content and not (
                message.clear_at == "next_user_message" and at < last_user
            ):
                turns.say("system", _text_of(message.content))
        return _with_prefill(turns.messages)


def _add(turns: Turns, role: str, block: _Block) -> None:
    match block:
        case Text() | _Document():
            turns.say(role, block.text, joins=True)
        case _Thinking():
            turns.think(block.thinking or unpack_thought(block.signature))
        case _ToolUse():
            turns.call(block.id, block.name, block.input)
        case _ToolResult():
            failed = block.is_error or block.status == "failed"  # templates have no field for it
            turns.result(block.tool_use_id, "Error: " * failed + _text_of(block.content or ""))


def _with_prefill(messages: list[Message]) -> tuple[list[Message], bool]:
    if not messages or (last := messages[-1]).role != "assistant":
        return messages, False
    if last.tool_calls:
        raise invalid("the last `tool_use` needs a `tool_result` after it", "messages")
    return (messages, True) if last.text else (messages[:-1], False)


def _blocks(content: str | list[Any]) -> list[Any]:
    return [Text(content)] if isinstance(content, str) else content


def _text_of(content: str | list[Any]) -> str:
    return "\n".join(block.text for block in _blocks(content))
