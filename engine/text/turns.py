"""A chat from an API that sends it in blocks or items, as turns that a template will take."""

import itertools
from typing import Any

from engine.text.chat import Call, Called, Message
from engine.text.templates import ChatTemplate


class _Turn:
    def __init__(self, role: str, answers: str | None = None) -> None:
        self.role, self.answers = role, answers  # the id of a call
        self.texts, self.thoughts, self.calls = list[str](), list[str](), list[Call]()


class Turns:
    """All that the assistant thinks, says and calls in a row is one message."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    @property
    def messages(self) -> list[Message]:
        return [
            Message(
                turn.role,
                "\n".join(filter(None, turn.texts)),
                tool_calls=turn.calls or None,
                tool_call_id=turn.answers,
                reasoning="\n".join(turn.thoughts) or None,
            )
            for turn in self._turns
        ]

    def say(self, role: str, text: str, joins: bool = False) -> None:
        """With `joins`, it goes into the last turn if that has the same role."""
        self._turn(role, joins or role == "assistant").texts.append(text)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant", True).thoughts.append(text)

    def call(self, id: str, name: str, arguments: str | dict[str, Any]) -> None:
        self._turn("assistant", True).calls.append(Call(Called(name, arguments), id))

    def result(self, id: str | None, text: str) -> None:
        self._turns.append(turn := _Turn("tool", id))
        turn.texts.append(text)

    def _turn(self, role: str, joins: bool) -> _Turn:
        if not (joins and self._turns and self._turns[-1].role == role):
            self._turns.append(_Turn(role))
        return self._turns[-1]


def fitted(messages: list[Message], template: ChatTemplate) -> list[Message]:
    """Agents send system messages anywhere, and the user's in a row, whatever the model is."""
    if not template.takes_later_system:
        first = next((at for at, one in enumerate(messages) if one.role != "system"), len(messages))
        first *= template.takes_system
        later = [Message("user", x.text) if x.role == "system" else x for x in messages[first:]]
        messages = _joined(messages[:first], "system") + later
    return messages if template.takes_two_questions else _joined(messages, "user")


def _joined(messages: list[Message], role: str) -> list[Message]:
    joined: list[Message] = []
    for has_role, group in itertools.groupby(messages, lambda one: one.role == role):
        run = [*group]
        joined += [Message(role, "\n\n".join(one.text for one in run))] if has_role else run
    return joined
