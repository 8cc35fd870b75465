"""Turns tokens into text one at a time, never splitting a character."""

import re
from collections.abc import Sequence

from tokenizers import Tokenizer, decoders

_UNFINISHED = "\ufffd"
_CONTEXT = 8  # tokens kept when the window is cut; more than any character needs
_LONGEST_WINDOW = 64
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def drops_space(tokenizer: Tokenizer) -> bool:
    """Whether decoding drops a text's first space, which SentencePiece puts before each."""
    return bool(tokenizer.decoder) and tokenizer.decoder.decode(["▁a"]) == "a"


class Detokenizer:
    """A token's text depends on its neighbours, so a short window is decoded each time."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        special: frozenset[int],
        before: Sequence[int] = (),
        stops: Sequence[str] = (),
        known: dict[int, str] | None = None,
    ) -> None:
        """Those of one tokenizer may share `known`, in which they keep tokens' texts."""
        self._tokenizer, self._special = tokenizer, special
        self._falls_back = bool(tokenizer.decoder) and tokenizer.decoder.decode(["<0x41>"]) == "A"
        # Only there is a token's text sure to be the same after any whole character.
        self._learns = isinstance(tokenizer.decoder, decoders.ByteLevel)
        self._known = {} if known is None else known
        self._last_bytes = {stop[-1].encode(errors="replace")[-1] for stop in stops}
        self._window = [token for token in before[-_CONTEXT:] if self._has_text(token)]
        if self._decode().endswith(_UNFINISHED):
            self._window = []
        self._sent = len(self._decode())  # characters of the window's text
        self._settled = len(self._window)  # tokens whose text is all sent

    def push(self, token: int) -> str:
        settled = self._settled == len(self._window)
        if settled and (fresh := self._known.get(token)) and token not in self._special:
            self._window, self._sent, self._settled = [token], len(fresh), 1
            return fresh
        if not self._has_text(token):
            return ""
        self._window.append(token)
        if self._falls_back and self._must_wait(token):
            return ""
        text = self._decode()
        if text.endswith(_UNFINISHED):
            return self._push_unfinished(text)
        fresh = text[self._sent :]
        if settled and self._learns:
            self._known[token] = fresh
        # The tokens just sent begin at a character's edge, so they can be the next window's start.
        del self._window[: self._settled]
        self._sent, self._settled = len(self._decode()), len(self._window)
        return fresh

    def finish(self) -> str:
        """Bytes that never became a character, as U+FFFD."""
        text = self._decode()
        fresh, self._sent = text[self._sent :], len(text)
        return fresh

    def _must_wait(self, token: int) -> bool:
        """A run of byte tokens decodes as one, and a wrong byte at its end spoils all of it.

        A stop string is not kept waiting, since the answer would end with it.
        """
        byte = _BYTE.fullmatch(self._tokenizer.id_to_token(token) or "")
        return byte is not None and int(byte[1], 16) not in self._last_bytes

    def _push_unfinished(self, text: str) -> str:
        ready = len(text.rstrip(_UNFINISHED))
        # In a long run of invalid bytes only the last few can still become a character.
        overlong = len(self._window) > _LONGEST_WINDOW
        ready = max(ready, self._sent, len(text) - 3 if overlong else 0)
        fresh, self._sent = text[self._sent : ready], ready
        if overlong:
            del self._window[: -2 * _CONTEXT]
            self._sent, self._settled = max(0, len(self._decode()) - (len(text) - ready)), 0
        return fresh

    def _has_text(self, token: int) -> bool:
        # A head may be padded beyond the vocabulary.
        return token not in self._special and self._tokenizer.id_to_token(token) is not None

    def _decode(self) -> str:
        return str(self._tokenizer.decode(self._window, skip_special_tokens=False))
