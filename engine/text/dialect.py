"""How a chat template deals with tools and reasoning, as rendering a few small chats shows.

A template is an untrusted program, so nothing here is worked out until a chat needs it: that is in
a worker, under the limits for reading a request.
"""

import json
from collections.abc import Collection
from functools import cached_property
from typing import Any, get_args

import msgspec

from engine.text import inlining
from engine.text.calls import CallParser, ToolFormat
from engine.text.chat import Effort, Function
from engine.text.families.hermes import Hermes
from engine.text.json_calls import JsonCalls
from engine.text.templates import ChatTemplate, Messages
from engine.text.thoughts import ThoughtFormat, ThoughtParser
from graphs.discovery import subclasses

TOOL_FORMATS: list[ToolFormat] = [one() for one in subclasses("engine.text.families", ToolFormat)]
# A subclass comes after its base, since it needs more evidence.
THOUGHT_FORMATS: list[ThoughtFormat] = [
    one()
    for one in sorted(subclasses("engine.text.families", ThoughtFormat), key=lambda t: len(t.mro()))
]
_TOOL_VARIABLES = ("tools", "xml_tools")  # by which a template may take the tools

# Texts that no template writes by itself.
_ASKED, _ANSWER, _THOUGHT, _RESULT = "Asked7f3a", "Answer7f3a", "Thought7f3a", "Result7f3a"
_NAME, _PURPOSE, _FIRST, _SECOND = "name7f3a", "Purpose7f3a", "First7f3a", "Second7f3a"
_QUESTION = {"role": "user", "content": _ASKED}
_REASONING = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), _THOUGHT)
_PROPERTIES = {
    "text": {"type": "string", "description": "A text"},
    "count": {"type": "integer", "description": "A count"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["text"]}
_FUNCTION = {"name": _NAME, "description": _PURPOSE, "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


def thinking_switch(on: bool) -> dict[str, Any]:
    """Templates know it by either name."""
    return {"enable_thinking": on, "thinking": on}


class Dialect:
    def __init__(self, template: ChatTemplate, tokens: Collection[str], for_tools: bool) -> None:
        """`tokens` are the vocabulary's added ones. A template `for_tools` may need some."""
        self.template, self._tokens, self._for_tools = template, tokens, for_tools

    @cached_property
    def thoughts(self) -> ThoughtFormat | None:
        answer = {"role": "assistant", "content": _ANSWER}
        rendered = [
            *(self._probe([_QUESTION], True, **thinking_switch(on)) for on in (True, False)),
            self._probe([_QUESTION, answer | _REASONING], False),
            self._probe([_QUESTION, inlining.thought_as_part(answer | _REASONING)], False),
            self._probe(_exchange(_FIRST, **_REASONING), True, tools=_TOOLS),
        ]
        text = "".join(rendered)
        shown = [one for one in THOUGHT_FORMATS if one.is_shown_in(text)]
        return shown[-1] if shown else next(filter(self._strips, THOUGHT_FORMATS), None)

    @cached_property
    def tools(self) -> ToolFormat:
        """The template's own format. Failing that, the one in which we tell the model to call."""
        return self._own_format or Hermes()

    def prepare(
        self, messages: Messages, tools: list[Any], fixed: bool = False
    ) -> tuple[Messages, dict[str, Any]]:
        """The messages and the variables with which the template shows all of a chat.

        If a grammar has `fixed` the whole call, words of our own would only use up the context.
        """
        if self.thoughts:
            messages = [*map(self.thoughts.adapt, messages)]
        if any("tool_calls" in one or one["role"] == "tool" for one in messages):
            messages = self._with_calls(messages)
        if any("thinking" in one for one in messages[:-1]) and self._takes_thought_as_part:
            messages = [*map(inlining.thought_as_part, messages[:-1]), messages[-1]]
        if not tools:
            return messages, {}
        if self._variable and (self._own_format or self._for_tools):
            return messages, {self._variable: [*map(self._described, tools)]}
        if fixed:
            return messages, {}
        return inlining.with_offer(messages, tools, self.template.takes_system), {}

    def effort_variables(self, asked: Effort) -> dict[str, Any]:
        """Some templates refuse all but a few levels, and get the nearest of those."""
        thinks, levels = asked != "none", get_args(Effort)
        taken = [level for level in self._efforts if (level != "none") == thinks]
        near = sorted(taken, key=lambda level: abs(levels.index(level) - levels.index(asked)))
        return thinking_switch(thinks) | ({"reasoning_effort": near[0]} if near else {})

    @cached_property
    def _efforts(self) -> list[Effort]:
        """Those that the template does not refuse, the highest first."""
        return [
            level
            for level in reversed(get_args(Effort))
            if self._probe([_QUESTION], True, reasoning_effort=level)
        ]

    def _with_calls(self, messages: Messages) -> Messages:
        format = self.tools
        if self._rendered_format:
            messages = [_with_ids(one, format) for one in messages]
            if not self._takes_words_with_calls:
                messages = [
                    one | {"content": ""} if "tool_calls" in one else one for one in messages
                ]
            return messages if self._takes_two_calls else inlining.one_call_a_turn(messages)
        if self._for_tools and _FIRST in self._exchange:
            return messages
        assert isinstance(format, JsonCalls)
        messages = [inlining.calls_as_text(one, format) for one in messages]
        takes_results = self._own_format and _RESULT in self._exchange
        return messages if takes_results else inlining.results_as_text(messages)

    def _described(self, tool: dict[str, Any]) -> dict[str, Any]:
        """Clients may leave out what some templates cannot do without."""
        function = tool["function"]
        if function.keys() >= _FUNCTION.keys() or self._takes_bare_tools:
            return tool
        empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return tool | {"function": function | {k: function.get(k, v) for k, v in empty.items()}}

    @cached_property
    def _variable(self) -> str | None:
        shown = (name for name in _TOOL_VARIABLES if _NAME in self._offer(name))
        return next(shown, None)

    @cached_property
    def _own_format(self) -> ToolFormat | None:
        if not self._variable or self._rendered_format or _FIRST in self._exchange:
            return self._rendered_format
        # It leaves calls to the content. It may tell the model their start, or have a token for it.
        known = [one for one in TOOL_FORMATS if isinstance(one, JsonCalls) and one.start]
        told = [one for one in known if one.start in self._offer(self._variable)]
        return next(iter(told or [one for one in known if one.start in self._tokens]), None)

    @cached_property
    def _rendered_format(self) -> ToolFormat | None:
        """The one whose parser gives back the call that the template has written."""
        if not self._variable:
            return None
        opening = self._offer(self._variable).rpartition(_ASKED)[2]
        said = self._exchange.rpartition(_ASKED)[2].removeprefix(opening).partition(_RESULT)[0]
        if self.thoughts:
            said = ThoughtParser(self.thoughts, False).push(said, last=True)[1]
        fitting = [one for one in TOOL_FORMATS if one.start in said and _reads_back(one, said)]
        return max(fitting, key=lambda one: len(one.start), default=None)

    @cached_property
    def _exchange(self) -> str:
        return self._probe(_exchange(_FIRST), True, **{self._variable or "tools": _TOOLS})

    @cached_property
    def _takes_two_calls(self) -> bool:
        return _SECOND in self._probe(_exchange(_FIRST, _SECOND), True, tools=_TOOLS)

    @cached_property
    def _takes_words_with_calls(self) -> bool:
        return bool(self._probe(_exchange(_FIRST, content=_ANSWER), True, tools=_TOOLS))

    @cached_property
    def _takes_bare_tools(self) -> bool:
        bare = [{"type": "function", "function": {"name": _NAME}}]
        return _NAME in self._probe([_QUESTION], True, **{self._variable or "tools": bare})

    @cached_property
    def _takes_thought_as_part(self) -> bool:
        answer = {"role": "assistant", "content": _ANSWER} | _REASONING
        field, part = (
            self._probe([_QUESTION, one], False)
            for one in (answer, inlining.thought_as_part(answer))
        )
        written = self.thoughts and self.thoughts.start + _THOUGHT
        return _THOUGHT not in field and bool(written and written in part)

    def _strips(self, format: ThoughtFormat) -> bool:
        """Whether it takes such a thought out of an earlier answer."""
        said = {"role": "assistant", "content": f"{format.start}{_THOUGHT}{format.end}{_ANSWER}"}
        rendered = self._probe([_QUESTION, said, _QUESTION], True)
        return _ANSWER in rendered and _THOUGHT not in rendered

    def _offer(self, variable: str) -> str:
        return self._probe([_QUESTION], True, **{variable: _TOOLS})

    def _probe(self, messages: Messages, prompting: bool, **variables: Any) -> str:
        needed = {"tools": _TOOLS} if self._for_tools else {}
        return self.template.probe(messages, needed | variables, prompting)


def _exchange(*texts: str, **fields: str) -> Messages:
    """A question, a call with each of these texts, and their results."""
    calls: list[dict[str, Any]] = [
        {"id": f"call0000{at}", "type": "function", "function": _call(text)}
        for at, text in enumerate(texts)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": _RESULT} for call in calls]
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls} | fields, *results]


def _call(text: str) -> dict[str, Any]:
    return {"name": _NAME, "arguments": {"text": text, "count": 7}}


def _reads_back(format: ToolFormat, said: str) -> bool:
    parser = CallParser(format, {_NAME: format.types(msgspec.convert(_FUNCTION, Function))})
    arguments = "".join(piece.arguments for piece in parser.push(said, last=True)[1])
    try:
        return bool(json.loads(arguments) == _call(_FIRST)["arguments"])
    except (ValueError, RecursionError):
        return False


def _with_ids(message: dict[str, Any], format: ToolFormat) -> dict[str, Any]:
    if calls := message.get("tool_calls"):
        return message | {
            "tool_calls": [one | {"id": format.fitting_id(one["id"])} for one in calls]
        }
    if message["role"] == "tool" and (id := format.fitting_id(message.get("tool_call_id", ""))):
        return message | {"tool_call_id": id}
    return message
