"""What a server must remember to come back as it was, and the events that change it."""

from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta

from engine.core.messages import Level

PRIOR_RELEASE = "PRIOR_RELEASE"  # the last step of a rollback, which is no level of one core
RollbackTo = Literal["DRAINING", "TARGET_ONLY", "PROPOSER_QUIESCED", "UNLOADED", "PRIOR_RELEASE"]
ROLLBACKS: tuple[str, ...] = get_args(RollbackTo)
Stage = Literal["shadow", "canary", "full"]
_Count = Annotated[int, Meta(ge=0, le=10**6)]


class Version(msgspec.Struct, frozen=True):
    """What a core runs: a release, or a bare bundle with a policy."""

    path: str
    id: str
    released: bool
    policy: str
    threads: int
    profile: str  # its hash
    kv_tokens: int | None = None  # None takes the server's


class VersionState(msgspec.Struct, frozen=True):
    """A version, and how far it speculates. Journals and statuses call it a `seat`."""

    version: Version
    level: Level = Level.ENABLED
    cooling: bool = False  # whether speculation will be tried again with no one's order
    doubt: str = ""  # names the code, processor and threads here, if the evidence is about others


class Plan(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How many requests each stage of a deploy sees, and how it is judged."""

    shadow: _Count = 20
    canary: _Count = 50
    share: Annotated[float, Meta(gt=0, le=0.5)] = 0.1
    margin: Annotated[float, Meta(ge=0, le=100)] = 0.1  # by which the canary may be slower
    full: _Count = 200
    auto: bool = False  # whether a canary that passes goes on with no `promote`
    skip_speed_gate: bool = False  # whether only its faults count against it


class Trial(msgspec.Struct, frozen=True):
    seat: VersionState
    plan: Plan
    stage: Stage
    verdict: Literal["passed", "inconclusive"] | None = None  # of a canary that has ended


class State(msgspec.Struct, frozen=True):
    origin: str  # the id on the command line
    active: VersionState
    prior: list[Version] = []  # the latest last
    trial: Trial | None = None
    epoch: int = 0  # rises with every event that changes anything


class Cause(msgspec.Struct, frozen=True):
    reason: str
    detail: str = ""
    observed: float | None = None
    threshold: float | None = None
    decision: int | None = None  # the core's round, if the cause knows it
    scope: Literal["server", "round"] = "server"


class Event(msgspec.Struct, frozen=True):
    time: float  # seconds since 1970
    epoch: int
    release: str
    profile: str
    before: str
    after: str
    cause: Cause
