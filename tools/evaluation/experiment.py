"""What an operator decides before a run, as an experiment's file gives it."""

import tomllib
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from graphs.errors import UserError
from graphs.textfiles import read_text

FORMAT_VERSION = 1
BASELINE = "off"
LEAST_BLOCKS = 6  # fewer have too few resamples to bound anything
MOST_REQUESTS = 200_000  # for each policy

_Count = Annotated[int, Meta(ge=1, le=4096)]
_Margin = Annotated[float, Meta(gt=-1, le=1e12)]
_Level = Annotated[float, Meta(ge=1e-6, le=0.25)]


class _Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Load(_Settings, frozen=True):
    arrivals: Literal["closed", "poisson", "bursty", "trace"]
    requests: _Count = 8  # in each block
    concurrency: _Count | None = None
    rate: Annotated[float, Meta(ge=1e-3, le=1e6)] | None = None  # requests a second
    utilisation: Annotated[float, Meta(ge=0.01, le=100)] | None = None  # of the baseline's capacity
    trace: str | None = None
    primary: bool = True  # whether the gate's effects include it

    def __post_init__(self) -> None:
        paced = (self.rate is not None) + (self.utilisation is not None)
        if (self.arrivals == "trace") != bool(self.trace):
            raise ValueError('`trace = "FILE.csv"` and `arrivals = "trace"` go together')
        if self.arrivals == "closed":
            if paced or not self.concurrency:
                raise ValueError("closed arrivals take `concurrency`, and no rate or utilisation")
            if self.requests < self.concurrency:
                raise ValueError("`requests` must be at least `concurrency`")
        elif self.concurrency:
            raise ValueError("`concurrency` is for closed arrivals")
        elif paced > 1 or not (paced or self.trace):
            raise ValueError("give one of `rate` and `utilisation`")

    @property
    def name(self) -> str:
        if self.concurrency:
            return f"closed, {self.concurrency} at once"
        if self.utilisation:
            return f"{self.arrivals} at {self.utilisation:.0%} of capacity"
        return f"{self.arrivals} at {self.rate:g}/s" if self.rate else "trace at its own rate"


class Gate(_Settings, frozen=True):
    level: Annotated[float, Meta(ge=0.005, le=0.25)] = 0.05
    min_goodput_gain: _Margin = 0.03
    max_p99_tpot_rise: _Margin = 0.10
    max_extra_timeouts: Annotated[int, Meta(ge=0)] = 0
    max_logprob_difference: Annotated[float, Meta(ge=0, le=100)] = 0.1  # of a bounded bundle
    distribution_tokens: Annotated[int, Meta(ge=32, le=1_000_000)] = 2048
    distribution_level: _Level = 0.001


class Experiment(_Settings, frozen=True):
    loads: Annotated[tuple[Load, ...], Meta(min_length=1, max_length=32)] = msgspec.field(
        name="load"
    )
    format_version: Annotated[int, Meta(ge=1)] = FORMAT_VERSION
    bundle: str | None = None
    prompts: str | None = None
    policies: Annotated[tuple[str, ...], Meta(max_length=32)] = ("fixed", "schedule")
    candidate: str = "adaptive"
    blocks: Annotated[int, Meta(ge=LEAST_BLOCKS, le=1000)] = 12
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    calibration_share: Annotated[float, Meta(gt=0, lt=1)] = 0.25
    max_prompt_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_tokens: Annotated[int, Meta(ge=2, le=2**20)] = 96
    temperature: Annotated[float, Meta(ge=0, le=1000)] = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    verifier: Literal["coupled", "rejection"] = "coupled"
    timeout_s: Annotated[float, Meta(gt=0, le=86_400)] = 120.0
    kv_tokens: Annotated[int, Meta(ge=1)] | None = None
    gate: Gate = Gate()

    def __post_init__(self) -> None:
        if not any(load.primary for load in self.loads):
            raise ValueError("one load at least must be primary, for the gate to judge")
        if self.blocks * sum(load.requests for load in self.loads) > MOST_REQUESTS:
            raise ValueError(f"blocks times requests may be {MOST_REQUESTS:,} at most")
        if self.verifier == "rejection" and not self.temperature:
            raise ValueError("the rejection verifier needs a `temperature` above 0")


QUICK = Experiment(
    loads=(Load("closed", requests=2, concurrency=1), Load("closed", requests=2, concurrency=2)),
    policies=(),
    blocks=8,
    max_tokens=48,
    gate=Gate(distribution_tokens=256),
)


def read_experiment(path: Path) -> Experiment:
    try:
        written = tomllib.loads(read_text(path))
        if isinstance(found := written.get("format_version"), int) and found > FORMAT_VERSION:
            raise UserError(f"{path} has format version {found}, and we read {FORMAT_VERSION}")
        if "load" not in written:
            raise UserError(f"{path} has no [[load]] table; docs/evaluation.md has an example")
        return msgspec.convert(written, Experiment)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not TOML, nor a bundle: {error}") from error
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: {error}; docs/evaluation.md lists the settings") from error
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be an experiment") from None
