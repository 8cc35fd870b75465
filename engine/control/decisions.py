"""The records that pass between the loop and a policy, and those that explain a choice."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from engine.control.proposer import Limits, Proposal, Proposer
from engine.request import Request
from graphs.program.buckets import Bucket

Verdicts = tuple[Proposer, list[Request], list[int]]  # those that had its drafts; theirs, packed


class Action:
    """Who drafts, and how deep at most. It never changes, though its `limits` may."""

    def __init__(
        self,
        proposer: Proposer | None,
        k: int,
        limits: Limits | None = None,
        wait_ms: float = 0.0,
        tree: bool = False,
        lender: Proposer | None = None,
        budget: float = 0.0,
    ) -> None:
        self.budget = budget  # the surprisal at which the drafter halts, or 0
        self.lender = lender  # who has claimed the requests, if that is not the proposer
        self.tree = tree  # wherever the bundle has one for the round
        self.proposer, self.k, self.limits = proposer, k, {} if limits is None else limits
        self.wait_ms = wait_ms  # that such a round is expected to wait for its drafts
        self.name = proposer.name if proposer else "none"
        self.on_device = bool(proposer and proposer.on_device)
        self.needs_published = bool(proposer and proposer.needs_published)

    def propose(self, requests: list[Request]) -> Proposal:
        assert self.proposer
        proposal = self.proposer.propose(requests, self.k, self.limits)
        return self.lender.restrict(requests, proposal) if self.lender else proposal


PLAIN = Action(None, 0)


class Load(msgspec.Struct, frozen=True):
    """What a policy is told besides the requests that the next round would serve."""

    prefilling: int  # requests that will join soon
    waiting: int
    preemptions: int  # since the start
    pages: int  # that drafts could take
    time_ms: float  # that the round may take, within the bound on a stream's gap
    idle_ms: float = 0.0  # that the device waits, if the round cannot be queued behind the last


class Observation(msgspec.Struct, frozen=True):
    """What became of a round."""

    epoch: int  # the policy's, at the launch
    bucket: Bucket
    rows: int
    tokens: int
    ms: float | None  # None if it cannot be told from other work
    verdicts: list[Verdicts]
    leaves: int = 0  # that were right
    # If the drafter could halt: each of its lanes, with the depth that was planned and that it had.
    drafts: Sequence[tuple[Request, int, int]] = ()


class Candidate(msgspec.Struct, frozen=True, gc=False):
    proposer: str
    k: int
    tokens: float  # expected from the round
    tokens_low: float
    ms: float  # with its share of the draft's catch-up
    ms_high: float
    refused: str | None = None  # why it is not feasible
    tree: bool = False

    @property
    def rate(self) -> float:
        """Tokens a millisecond, at the lower bound."""
        return self.tokens_low / self.ms_high


class Decision(msgspec.Struct, frozen=True, gc=False):
    round: int
    epoch: int
    requests: int
    proposer: str
    k: int
    reason: str
    candidates: list[Candidate]


class Drift(msgspec.Struct, frozen=True):
    """How rounds compare with the profile."""

    verdict: Literal["steady", "slower", "faster", "misranked"]
    time_ratio: float  # that all programs share
    misranked: dict[str, float]  # a program's own ratio, over that of K=0 at its batch size
