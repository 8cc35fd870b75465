"""What the front and a core say to each other."""

from enum import StrEnum
from typing import Literal

import msgspec

from engine.control.decisions import Decision, Drift
from engine.control.remote_records import RemoteDraft, RemoteStats
from engine.request import Submit

DraftPrefill = Literal["always", "eligible", "lazy"]


class Level(StrEnum):
    """How far a core has withdrawn from speculation. Each level includes those before it."""

    ENABLED = "ENABLED"
    DRAINING = "DRAINING"  # no speculative round is begun
    TARGET_ONLY = "TARGET_ONLY"  # none is in flight
    PROPOSER_QUIESCED = "PROPOSER_QUIESCED"  # no proposer works, or holds a request's state
    UNLOADED = "UNLOADED"  # the draft's memory is freed, so only a new core can speculate again

    @property
    def depth(self) -> int:
        return list(Level).index(self)


class CacheState(StrEnum):
    QUEUED = "queued"
    PREFILLING = "prefilling"
    ALIGNED = "aligned"  # both caches hold all but the frontier
    TARGET_FRONTIER = "target_frontier"  # the draft lacks one more, which its first step repairs
    DRAFT_BEHIND = "draft_behind"  # drafts are wanted, and the draft's prefill must run first
    SPEC_DISABLED_SYNCED = "spec_disabled_synced"  # no drafts are wanted, but they could start
    SPEC_DISABLED_UNSYNCED = "spec_disabled_unsynced"
    PREEMPTED = "preempted"
    FINISHED = "finished"


class _Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    pass


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """What the scheduler is told, whatever the policy."""

    max_queue: int = 4096
    max_gap_ms: float | None = None  # None takes it from the profile
    draft_prefill: DraftPrefill = "lazy"
    prefix_cache: bool = False  # only for a core that has its device to itself


class Start(_Message, frozen=True):
    """The first message to a core process."""

    bundle: str
    policy: str
    threads: int
    kv_tokens: int | None
    proposer: str = "auto"
    limits: Limits = Limits()
    reserved_bytes: int = 0  # bytes that look free, and that another core may yet touch
    program: tuple[str, ...] = ("engine.core.process",)  # a module and its arguments
    remote: RemoteDraft | None = None
    bundle_id: str | None = None  # or the release's. The core refuses to serve any other


class Cancel(_Message, frozen=True):
    key: int


class SetLevel(_Message, frozen=True):
    level: Level


class AskStats(_Message, frozen=True):
    """Answered in order, so the answer shows that all commands before it were obeyed."""


class AskDecisions(_Message, frozen=True):
    """Answered in order, among the questions of both kinds."""


class Ready(_Message, frozen=True):
    kv_tokens: int
    promise: str
    max_gap_ms: float
    longest_launch_ms: float = 0.0  # in the profile


class Failed(_Message, frozen=True):
    """A request was not taken."""

    key: int
    code: str
    message: str


class Refused(_Message, frozen=True):
    """The core could not start, for a reason that the user can mend."""

    message: str


class Alarm(_Message, frozen=True):
    """The core found a fault in itself, and has stopped speculating."""

    reason: str
    detail: str
    observed: float  # where none is allowed
    round: int


class Logprob(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A request may hold millions, and the collector passes over tuples of numbers."""

    logprob: float
    top_tokens: tuple[int, ...]
    top_logprobs: tuple[float, ...]


class Emitted(_Message, frozen=True, gc=False):
    """One request's share of one round."""

    key: int
    tokens: list[int]
    drafted: int
    accepted: int
    status: int
    logprobs: list[Logprob] | None
    cached_tokens: int = 0
    leaves: int = 0  # among the drafted
    fault: str | None = None  # of its grammar, if that is what broke it


class Published(_Message, frozen=True, gc=False):
    """A step's shares cross the link as one message, which costs far less than one each."""

    shares: list[Emitted]


class Pages(msgspec.Struct, frozen=True):
    total: int
    free: int
    cached: int

    @property
    def used(self) -> int:
        return self.total - self.free - self.cached


class Stats(msgspec.Struct, frozen=True):
    rounds_by_k: dict[int, int]
    rounds_by_proposer: dict[str, int]
    reached_by_depth: list[int]  # drafts whose turn came
    accepted_by_depth: list[int]
    tokens: int
    preemptions: int
    refusals: int
    dropped_results: int
    running: int
    waiting: int
    cache_states: dict[str, int]  # of the running requests
    speculation: bool
    level: Level
    timed_ms: float  # of the rounds whose time could be told from other work
    plain_ms: float  # what their tokens would have taken at K=0, by the corrected profile
    saturated: bool
    drift: Drift | None
    max_gap_ms: float | None
    pages: Pages
    core_pid: int
    remote: RemoteStats | None = None


class Counted(_Message, frozen=True):
    stats: Stats  # no message itself, as clients get it with its fields' names


class Decisions(_Message, frozen=True):
    decisions: list[Decision]  # the latest last


Command = Submit | Cancel | SetLevel | AskStats | AskDecisions
Event = Ready | Refused | Alarm | Published | Failed | Counted | Decisions
