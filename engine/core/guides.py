"""What limits a request's tokens: a grammar, or a script. Each gives host drafts and masks."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

MOST_MASK_SECONDS = 0.5  # of CPU time for a round's masks, during which every stream waits


class Guide(Protocol):
    error: str | None  # once it is set, the masks allow nothing
    certain: bool  # whether it knows every token, so that its drafts are no speculation

    def forced(self, output: int, tokens: list[int]) -> list[int]:
        """Reads what is new of `tokens`, whose output begins at `output`. Returns what is due."""

    def masks(self, drafts: list[int]) -> np.ndarray:
        """A row for the next token and one after each draft, as far as the drafts are allowed."""


class Script:
    """Makes a request emit given tokens. Its logprobs then score them, K + 1 a round."""

    error: str | None = None
    certain = True

    def __init__(self, script: list[int], vocab: int) -> None:
        self._script, self._words, self._at = script, -(-vocab // 32), 0

    def forced(self, output: int, tokens: list[int]) -> list[int]:
        self._at = len(tokens) - output
        return self._script[self._at : self._at + 32]

    def masks(self, drafts: list[int]) -> np.ndarray:
        tokens = np.array(self._script[self._at : self._at + len(drafts) + 1], np.uint32)
        masks = np.zeros((len(tokens), self._words), np.uint32)
        masks[np.arange(len(tokens)), tokens // 32] = 1 << tokens % 32
        return masks.view(np.int32)


class Grammar:
    certain = False

    def __init__(self, matcher: Any, vocab: int) -> None:
        self._matcher, self._words = matcher, -(-vocab // 32)
        self._read, self._began = 0, 0.0
        self.error: str | None = None

    def forced(self, output: int, tokens: list[int]) -> list[int]:
        self._began = time.thread_time()
        self._matcher.consume_tokens(tokens[output + self._read :])
        self._read = len(tokens) - output
        return list(self._matcher.compute_ff_tokens())

    def masks(self, drafts: list[int]) -> np.ndarray:
        matcher, rows = self._matcher, [self._mask()]
        for token in drafts:
            # An illegal token cannot be taken back, and nothing follows the end.
            if not rows[-1][token // 32] >> token % 32 & 1 or matcher.is_stopped():
                break
            matcher.consume_token(token)
            rows.append(self._mask())
        matcher.rollback(len(rows) - 1)
        if matcher.is_error():
            reason = matcher.get_error().replace("NoExtensionBias", "no text can satisfy it")
            self.error = reason.removesuffix("<non-verbose/>").strip()[:1000]
        elif time.thread_time() - self._began > MOST_MASK_SECONDS:
            self.error = f"its masks took more than {MOST_MASK_SECONDS} s; simplify it"
        return np.zeros((1, self._words), np.int32) if self.error else np.stack(rows)

    def _mask(self) -> np.ndarray:
        return np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: self._words]


class Grammars:
    """Compiles grammars. That can take a second, so a server does it beside its loop."""

    def __init__(self, tokenizer: Path, vocab: int, eos_tokens: Sequence[int]) -> None:
        self._path, self._vocab, self._eos = tokenizer, vocab, list(eos_tokens)
        self._tokenizer: Any = None

    def compile(self, source: str) -> Grammar:
        """The result has an `error` if the grammar is unusable."""
        import llguidance  # most servers never need it

        if self._tokenizer is None:
            text = self._path.read_text("utf-8")
            whole = llguidance.LLTokenizer(text, eos_token=self._eos, slices=[]).vocab_size
            self._tokenizer = llguidance.LLTokenizer(text, max(whole, self._vocab), self._eos)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        grammar = Grammar(matcher, self._vocab)
        grammar.forced(0, [])
        grammar.masks([])  # most faults show here, where they delay nobody
        return grammar
