"""A checkpoint's chat template: a program that is run as transformers runs it."""

import datetime
import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine.text.errors import RequestError, invalid

Messages = list[dict[str, Any]]
_MARK = "Mark7f3a9c"  # a text that no template writes by itself
_QUESTION = {"role": "user", "content": "Hi"}


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens

    def render(self, messages: Messages, variables: Mapping[str, Any], prompting: bool) -> str:
        """`prompting` adds what begins the assistant's turn."""
        given = {"tools": None, "documents": None, **variables, **self._special_tokens}
        try:
            return self._compiled.render(given, messages=messages, add_generation_prompt=prompting)
        except (RequestError, MemoryError):
            raise
        except Exception as error:  # a template is a program, and can fail as any program can
            reason = f"the chat template refused these messages: {str(error)[:500]}"
            raise invalid(reason, "messages") from error

    def render_open(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        """Up to the end of the last message's text, so that the model goes on with it."""
        last = messages[-1] | {"content": f"{messages[-1]['content']}{_MARK} "}
        text, found, after = self.render([*messages[:-1], last], variables, False).rpartition(_MARK)
        if not found:
            raise invalid("the chat template leaves out the message to be continued", "messages")
        return text if after.startswith(" ") else text.rstrip()  # it trims messages

    def syntax_error(self) -> str | None:
        try:
            _ = self._compiled
        except jinja2.TemplateSyntaxError as error:
            return f"line {error.lineno}: {error.message}"
        return None

    def probe(self, messages: Messages, variables: Mapping[str, Any], prompting: bool) -> str:
        """As `render`, but a refusal is an answer too: no text."""
        try:
            return self.render(messages, variables, prompting)
        except RequestError:
            return ""

    @functools.cached_property
    def takes_system(self) -> bool:
        system = {"role": "system", "content": _MARK}
        return _MARK in self.probe([system, _QUESTION], {"tools": []}, False)

    @functools.cached_property
    def takes_later_system(self) -> bool:
        system, answer = {"role": "system", "content": _MARK}, {"role": "assistant", "content": "A"}
        messages = [system, system, _QUESTION, answer, _QUESTION, system]
        return self.probe(messages, {"tools": []}, True).count(_MARK) == 3

    @functools.cached_property
    def takes_two_questions(self) -> bool:
        question = {"role": "user", "content": _MARK}
        return self.probe([question, question], {"tools": []}, True).count(_MARK) == 2

    @functools.cached_property
    def closing(self) -> str:
        """What it writes after an answer."""
        answer = {"role": "assistant", "content": _MARK}
        return self.probe([_QUESTION, answer], {"tools": []}, False).partition(_MARK)[2]

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        if self._source is None:
            raise invalid("this model has no chat template; send `prompt` instead of `messages`")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
        # These tags only mark the assistant's text for training.
        source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", self._source)
        return environment.from_string(source)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which a prompt must not."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
