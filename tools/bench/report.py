"""Turns an arm's outcomes into figures."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from graphs.storage import read_record
from tools.bench.arms import Arm, MeteredCore
from tools.load.generator import Outcome
from tools.stats import Bootstrap, Percentiles, Ratio, Totals, paired_ratio, percentiles_ms

FORMAT_VERSION = 2
_LEAST_BLOCKS = 4  # from which anything is said of the noise


class Ratios(msgspec.Struct):
    decode: Ratio | None
    goodput: Ratio | None


class Figures(msgspec.Struct):
    """What a client sees, and so all that is known of a rival."""

    policy: str  # or a rival's name
    concurrency: int
    requests: int
    tokens: int
    ttft_ms: Percentiles | None
    time_per_token_ms: Percentiles | None  # over requests
    gap_ms: Percentiles | None  # between a request's chunks
    decode_tokens_per_s: float | None  # as one request sees it
    decode_tokens_per_s_by_category: dict[str, float | None]
    goodput_tokens_per_s: float  # all requests, prefill included


class ArmReport(Figures):
    baseline: str
    decode_ratio: Ratio | None
    goodput_ratio: Ratio | None
    against: dict[str, Ratios]  # over each rival
    same_tokens: bool
    acceptance_by_depth: list[float | None]
    rounds_by_k: dict[str, int]
    gb_per_s: float | None
    bandwidth_gb_per_s: float
    bandwidth_share: float | None
    prompt_tokens: int | None = None  # earlier reports lack it


class Lead(msgspec.Struct):
    over: str
    ratio: Ratio
    blocks: int
    beyond_noise: bool


class Verdict(msgspec.Struct):
    """The fastest arm at one concurrency: by decode for one request, and else by goodput."""

    concurrency: int
    fastest: str
    tokens_per_s: float | None
    leads: list[Lead]  # over the runner-up, and then over the baseline


class Report(msgspec.Struct):
    format_version: int
    bundle: str
    models: dict[str, str]
    derived: str
    machine: str
    threads: int
    prompts: str
    max_tokens: int
    temperature: float
    arms: list[ArmReport]
    rivals: list[Figures]
    verdicts: list[Verdict] = []


def read_report(path: Path) -> Report:
    return read_record(path, Report, FORMAT_VERSION, "run `engine bench --json` again")


def _over(amount: float, base: float) -> float | None:
    return amount / base if base else None


def _decode_totals(outcomes: Sequence[Outcome]) -> Totals:
    return sum(one.decoded for one in outcomes), sum(one.decode_seconds for one in outcomes)


def decode_speed(outcomes: Sequence[Outcome]) -> float | None:
    return _over(*_decode_totals(outcomes))


def times_per_token(outcomes: Sequence[Outcome]) -> list[float]:
    """An answer of a single chunk has none."""
    return [one.decode_seconds / one.decoded for one in outcomes if one.decoded]


def _decode_blocks(arm: Arm) -> list[Totals]:
    return [_decode_totals(one.outcomes) for one in arm.blocks]


def _goodput_blocks(arm: Arm) -> list[Totals]:
    return [(one.useful_tokens, one.seconds) for one in arm.blocks]


def compare(ours: Arm, theirs: Arm) -> Ratios:
    kinds = (_decode_blocks, _goodput_blocks)
    return Ratios(*(paired_ratio(blocks(ours), blocks(theirs)) for blocks in kinds))


def judge(arms: Sequence[Arm], baseline: Arm) -> Verdict:
    concurrency = baseline.concurrency
    blocks_of = _decode_blocks if concurrency == 1 else _goodput_blocks
    blocks = {arm.name: blocks_of(arm) for arm in arms}
    speeds = {name: _over(*np.sum(totals, axis=0).tolist()) for name, totals in blocks.items()}
    fastest, *rest = sorted(speeds, key=lambda name: -(speeds[name] or 0))
    others = dict.fromkeys(name for name in (*rest[:1], baseline.name) if name != fastest)
    leads = (lead_over(name, blocks[fastest], blocks[name]) for name in others)
    return Verdict(concurrency, fastest, speeds[fastest], [*filter(None, leads)])


def lead_over(name: str, ours: Sequence[Totals], theirs: Sequence[Totals]) -> Lead | None:
    """With few blocks the ratio's own interval is too narrow, so a studentised one must agree."""
    if (ratio := paired_ratio(ours, theirs)) is None:
        return None
    pairs = [(*one, *other) for one, other in zip(ours, theirs, strict=True) if all(one + other)]
    logs = np.log(pairs) @ [1, -1, -1, 1]  # of each block's ratio
    clear = ratio.low is not None and ratio.low > 1 and Bootstrap(logs).lower_bound(0.025) > 0
    return Lead(name, ratio, len(pairs), clear and len(pairs) >= _LEAST_BLOCKS)


def figures_of(arm: Arm) -> Figures:
    served, tokens = arm.target.served, sum(block.useful_tokens for block in arm.blocks)
    categories: dict[str, list[Outcome]] = {}
    for job, outcome in zip(arm.target.requests, served, strict=True):
        categories.setdefault(job.category, []).append(outcome)
    return Figures(
        policy=arm.name,
        concurrency=arm.concurrency,
        requests=len(served),
        tokens=tokens,
        ttft_ms=percentiles_ms([one.ttft for one in served]),
        time_per_token_ms=percentiles_ms(times_per_token(served)),
        gap_ms=percentiles_ms([gap for one in served for gap in np.diff(one.times)]),
        decode_tokens_per_s=decode_speed(served),
        decode_tokens_per_s_by_category={k: decode_speed(v) for k, v in categories.items()},
        goodput_tokens_per_s=tokens / sum(block.seconds for block in arm.blocks),
    )


def summarise(
    arm: Arm, baseline: Arm, bandwidths: list[float], rivals: Sequence[Arm] = ()
) -> ArmReport:
    target, ratios = arm.target, compare(arm, baseline)
    assert isinstance(target, MeteredCore)
    counters, bandwidth = target.core.counters, float(np.median(bandwidths)) / 1e9
    streamed = _over(target.streamed_bytes / 1e9, target.streamed_seconds)
    return ArmReport(
        **msgspec.structs.asdict(figures_of(arm)),
        baseline=baseline.name,
        decode_ratio=ratios.decode,
        goodput_ratio=ratios.goodput,
        against={rival.name: compare(arm, rival) for rival in rivals},
        same_tokens=[x.tokens for x in target.served] == [x.tokens for x in baseline.target.served],
        acceptance_by_depth=[*map(_over, counters.accepted, counters.reached)],
        rounds_by_k={str(k): rounds for k, rounds in sorted(counters.rounds_by_k.items())},
        gb_per_s=streamed,
        bandwidth_gb_per_s=bandwidth,
        bandwidth_share=streamed and streamed / bandwidth,
        prompt_tokens=sum(len(job.prompt) for job in target.requests),
    )
