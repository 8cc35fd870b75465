"""The host's published state of a request: the authority, from which the device is loaded.

Each field is written by the one module that its comment names. What a policy or a proposer knows
of a request, it keeps itself.
"""

from typing import Protocol

import msgspec
import numpy as np

from graphs.sampling import Sampling


class Submit(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """A request as it comes to a core."""

    key: int  # never used twice
    prompt: list[int]
    sampling: Sampling
    speculate: bool = True
    priority: int = 0  # lower goes first
    grammar: str | None = None  # in llguidance's Lark syntax
    script: list[int] | None = None  # tokens that are scored as its output, in place of an answer
    output: list[int] = []  # what an earlier core made of it, in so many rounds
    rounds: int = 0
    # On a link: it has the grammar and logit bias of the last that had any, which may be large.
    repeats: bool = False
    prediction: list[int] = []  # what the client expects of the answer. It is only drafted from


class Constraint(Protocol):
    """What limits a request's tokens. Its masks are made elsewhere, and may take their time."""

    error: str | None  # once it is set, the masks allow nothing
    asked: bool  # whether an answer is on its way, or waits to be taken

    def ask(self, tokens: list[int], output: int, guesses: list[int], depth: int) -> None:
        """For masks after `tokens`, whose output begins at `output`. It may not be ready to ask."""

    def answered(self, seconds: float) -> bool:
        """Waits for so long at most."""

    def answer(self) -> tuple[list[int], np.ndarray]:
        """What is forced, or else allowed guesses; and masks for the next token and after each."""

    def dismiss(self) -> None:
        """Is done with the answer, whether or not it has come."""

    def close(self) -> None:
        """Frees what it holds. It can still be asked."""


class Sequence:
    """Tokens, and the pages that hold their KV."""

    # A round reads every request, and fields in the object itself are fewer misses of the cache.
    __slots__ = (
        *("length", "limit", "tokens", "slot", "room", "target_length", "draft_length"),
        *("cached_tokens", "pages", "digests", "mapped"),
    )

    def __init__(self, tokens: list[int], limit: int) -> None:
        self.limit = limit  # the greatest length

        # rounds
        self.tokens, self.length = tokens, len(tokens)

        # scheduler
        self.slot = -1

        # pages
        self.pages: list[int] = []
        self.digests: list[bytes] = []  # of the prefixes that end with each full page
        self.mapped = 0  # how many of `pages` the device knows
        self.room = 0  # positions in those, up to the limit
        self.target_length = self.draft_length = 0  # positions in each model's caches
        self.cached_tokens = 0  # of the prompt, found in the prefix cache


class Request(Sequence):
    """One object from arrival to end. Preemption takes its slot and pages, and leaves the rest."""

    __slots__ = (
        *("key", "generation", "ahead", "drafting", "rounds", "reports", "speculate", "followed"),
        *("prompt_length", "sampling", "priority", "rank", "script", "constraint", "prediction"),
        *("preempted", "finished"),
    )

    def __init__(
        self,
        submit: Submit,
        max_context: int,
        rank: tuple[int, int],
        constraint: Constraint | None = None,
        followed: bool = False,
    ) -> None:
        self.prompt_length = len(submit.prompt)
        limit = min(self.prompt_length + submit.sampling.max_tokens, max_context)
        super().__init__(submit.prompt + submit.output, limit)
        self.key, self.sampling, self.priority = submit.key, submit.sampling, submit.priority
        self.rank = rank  # lower is more urgent
        self.script, self.constraint = submit.script, constraint
        self.speculate = submit.speculate and not submit.script
        self.prediction = submit.prediction
        self.followed = followed  # by a head, which never has to catch up
        self.reports = submit.sampling.logprobs is not None

        # scheduler
        self.preempted, self.finished = submit.rounds > 0, False

        # rounds
        self.rounds = submit.rounds
        self.generation = 0  # of the device's copy; 0 if it must be loaded before the next round
        self.ahead = 0  # the most tokens that rounds in flight may add
        self.drafting = False  # whether the drafter ran for it in the last round launched

    @property
    def backlog(self) -> int:
        """What the drafter must read before it can draft, once the round in flight is done."""
        if self.drafting or self.followed:
            return 0
        missing = self.length + (self.ahead > 0) - 1 - self.draft_length
        return missing if missing > 1 else 0
