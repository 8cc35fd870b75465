"""From text and messages to token ids."""

import functools
import re
import secrets
from collections.abc import Callable
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer

from engine.text.dialect import Dialect
from engine.text.errors import ContextTooLong, invalid
from engine.text.infill import Infill
from engine.text.request import MAX_DEPTH, Request, too_deep
from engine.text.templates import ChatTemplate, Messages
from engine.text.turns import fitted
from graphs.bundle.source import Bundle

# Of CPU time: for a request's JSON and its template, and for tokenizing one prompt.
READ_SECONDS, TOKENIZE_SECONDS = 1.0, 20.0
_USUAL_CHARACTERS = 8  # a text with more than these for each token of the context is sized first
Allow = Callable[[float], None]


class Prompts:
    def __init__(self, bundle: Bundle, allow: Allow = lambda seconds: None) -> None:
        """`allow` is told how long the next work may take, by which a worker sets its limit."""
        self._source, self._allow = bundle.tokenizer_json, allow
        self._max_context, text = bundle.spec.max_context, bundle.text
        self._vocab = bundle.spec.vocab
        self.tokenizer: Tokenizer = Tokenizer.from_str(self._source)
        self._added = self.tokenizer.get_added_tokens_decoder()
        self.added_tokens = {token.content: index for index, token in self._added.items()}
        sources = [text.chat_template, *filter(None, [text.tool_template])]
        self._dialects = [
            Dialect(ChatTemplate(source, text.special_tokens), self.added_tokens, for_tools=at > 0)
            for at, source in enumerate(sources)
        ]
        self._special = {index: token for index, token in self._added.items() if token.special}
        self.special_tokens = frozenset(self._special)
        spellings = sorted((token.content for token in self._special.values()), key=len)
        self.spelling = re.compile("|".join(map(re.escape, reversed(spellings))) or "(?!)")
        self._secret = secrets.token_hex(12)
        self.infill = Infill(self.tokenizer)

    def set_context(self, tokens: int) -> None:
        self._max_context = tokens

    def dialect_for(self, request: Request) -> Dialect:
        return self._dialects[-1 if request.functions else 0]

    def fitted(self, request: Request) -> Request:
        """With its turns rearranged, if the template would refuse or drop some of them."""
        messages = fitted(request.messages or [], self.dialect_for(request).template)
        return msgspec.structs.replace(request, messages=messages)

    def end_of_turn(self, dialect: Dialect) -> int | None:
        """The added token with which the template closes an answer. It need not be an EOS."""
        closing = dialect.template.closing.lstrip()
        closing = closing.removeprefix(dialect.thoughts.wrapper[1] if dialect.thoughts else "")
        found = [text for text in self.added_tokens if closing.startswith(text)]
        return self.added_tokens.get(max(found, key=len, default=""))

    def encode_request(
        self, request: Request, add_special_tokens: bool = True, to_fit: bool = True
    ) -> list[int]:
        """`to_fit` says that it is to be answered, and so of no use if it is far too long."""
        if request.suffix:
            encode = functools.partial(self._encode, self.tokenizer, adds=False, to_fit=to_fit)
            start = self._encode(self.tokenizer, "", add_special_tokens, to_fit)
            return start + self.infill.prompt(request.prompt or "", request.suffix, encode)
        if request.prompt is not None:
            # In raw text special tokens count as such, and the tokenizer adds its usual BOS.
            return self._encode(self.tokenizer, request.prompt, add_special_tokens, to_fit)
        if request.messages is None:
            return request.prompt_ids or []
        self._refuse_if_hopeless(request)
        tools = msgspec.to_builtins(request.tools) if request.functions else []
        sent = [_for_template(request), tools, request.chat_template_kwargs or {}]
        render = functools.partial(_render, self.dialect_for(request), request)
        return self._encode_chat(render, sent, to_fit)

    def encode_chat(self, messages: Messages) -> list[int]:
        return self.encode_request(msgspec.convert({"messages": messages}, Request))

    def encode_prediction(self, text: str) -> list[int]:
        """Its start, as far as an answer could reach."""
        if not text:
            return []
        start = text[: _USUAL_CHARACTERS * self._max_context]
        tokens = self._encode(self.tokenizer, start, False, False)[: self._max_context]
        return [token for token in tokens if token < self._vocab]

    def _encode_chat(self, render: Callable[..., str], sent: list[Any], to_fit: bool) -> list[int]:
        """Only the template can make a special token. Its spelling in what is sent stays text."""
        hidden: dict[str, str] = {}

        def hide(found: re.Match[str]) -> str:
            return hidden.setdefault(found[0], f"H{self._secret}x{len(hidden)}x")

        text = render(*_map_texts(sent, functools.partial(self.spelling.sub, hide)))
        if not hidden:
            return self._encode(self.tokenizer, text, False, to_fit)

        self._allow(TOKENIZE_SECONDS)
        tokenizer, aliases, originals = self._aliasing
        text = self.spelling.sub(lambda found: aliases[found[0]], text)
        spellings = {stand_in: spelling for spelling, stand_in in hidden.items()}
        text = re.sub(rf"H{self._secret}x\d+x", lambda found: spellings.get(found[0], ""), text)
        tokens = self._encode(tokenizer, text, False, to_fit)
        return [originals.get(token, token) for token in tokens]

    def _encode(self, tokenizer: Tokenizer, text: str, adds: bool, to_fit: bool) -> list[int]:
        self._allow(TOKENIZE_SECONDS)
        self._refuse_if_too_long(len(text), "characters", self._may_fit(len(text)))
        if to_fit and len(text) > (step := _USUAL_CHARACTERS * self._max_context):
            count = 0
            for at in range(0, len(text), step):  # a cut adds a token or two, so leave room
                count += len(_tokenize(tokenizer, text[at : at + step], False))
                self._refuse_if_too_long(len(text), "characters", count < 1.5 * self._max_context)
        tokens = _tokenize(tokenizer, text, adds)
        self._allow(READ_SECONDS)
        return tokens

    def _refuse_if_hopeless(self, request: Request) -> None:
        """Spares the template what could not fit, even in the longest tokens."""
        messages = request.messages or []
        self._refuse_if_too_long(len(messages), "messages", len(messages) < self._max_context)
        characters = sum(len(message.text) for message in messages)
        self._refuse_if_too_long(characters, "characters", self._may_fit(characters))

    def _may_fit(self, characters: int) -> bool:
        context = self._max_context
        return characters <= context or characters <= context * self._longest_token

    def _refuse_if_too_long(self, count: int, unit: str, may_fit: bool) -> None:
        if not may_fit:
            raise ContextTooLong(count, unit, self._max_context)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(len(self._secret) + 8, *map(len, self.tokenizer.get_vocab()))

    @functools.cached_property
    def _aliasing(self) -> tuple[Tokenizer, dict[str, str], dict[int, int]]:
        """A tokenizer to which special tokens are plain text, and unguessable aliases are not."""
        tokenizer = Tokenizer.from_str(self._source)
        tokenizer.encode_special_tokens = True
        aliases = {t.content: f"<{self._secret}:{index}>" for index, t in self._special.items()}
        tokenizer.add_tokens(
            [
                AddedToken(aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in self._special.values()
            ]
        )
        ids = tokenizer.get_vocab()
        originals = {ids[aliases[token.content]]: index for index, token in self._special.items()}
        return tokenizer, aliases, originals


def _render(
    dialect: Dialect, request: Request, messages: Messages, tools: list[Any], given: dict[str, Any]
) -> str:
    messages, offer = dialect.prepare(messages, tools, request.call_is_fixed)
    if request.reasoning_effort:
        given = dialect.effort_variables(request.reasoning_effort) | given
    if request.continue_final_message:
        return dialect.template.render_open(messages, given | offer)
    prompting = request.add_generation_prompt is not False
    return dialect.template.render(messages, given | offer, prompting)


def _for_template(request: Request) -> Messages:
    messages = [message.for_template() for message in request.messages or []]
    if too_deep([message.get("tool_calls") for message in messages]):
        raise invalid(f"a call's arguments are nested more than {MAX_DEPTH} deep", "messages")
    return messages


def _tokenize(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    try:
        # The batch call is the one that releases the GIL, and this one keeps no offsets.
        [encoded] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a Rust panic is not even an Exception
        raise invalid(f"the tokenizer cannot encode this text: {str(error)[:300]}") from error
    return list(encoded.ids)


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_texts(key, change): _map_texts(one, change) for key, one in value.items()}
    if isinstance(value, list):
        return [_map_texts(one, change) for one in value]
    return change(value) if isinstance(value, str) else value
