"""Turns an arm's traces into figures."""

from collections.abc import Sequence

import msgspec
import numpy as np

from tools.bench.arms import Arm, Block, Contender, Trace

FORMAT_VERSION = 2


class Percentiles(msgspec.Struct):
    p50: float
    p95: float
    p99: float


class Ratio(msgspec.Struct):
    """Of two speeds, with a 95% bootstrap interval over paired blocks."""

    value: float
    low: float | None
    high: float | None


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


def _over(amount: float, base: float) -> float | None:
    return amount / base if base else None


def percentiles_ms(seconds: Sequence[float]) -> Percentiles | None:
    if not seconds:
        return None
    return Percentiles(*(1000 * np.percentile(seconds, [50, 95, 99])).round(3).tolist())


def decode_speed(traces: Sequence[Trace]) -> float | None:
    return _over(sum(t.decoded for t in traces), sum(t.decode_seconds for t in traces))


def _decode_totals(block: Block) -> tuple[int, float]:
    return sum(t.decoded for t in block.traces), sum(t.decode_seconds for t in block.traces)


def _goodput_totals(block: Block) -> tuple[int, float]:
    return sum(sum(trace.sizes) for trace in block.traces), block.seconds


def paired_ratio(ours: list[tuple[int, float]], theirs: list[tuple[int, float]]) -> Ratio | None:
    """Of two speeds, from each block's tokens and seconds."""
    totals = np.hstack([ours, theirs])
    totals = totals[(totals > 0).all(axis=1)]
    if not len(totals):
        return None

    def ratio(sums: np.ndarray) -> np.ndarray:
        return np.asarray(sums[..., 0] / sums[..., 1] / (sums[..., 2] / sums[..., 3]))

    value = float(ratio(totals.sum(axis=0)))
    if len(totals) < 2:
        return Ratio(value, None, None)
    random = np.random.default_rng(0)
    draws = [random.choice(totals, len(totals)).sum(axis=0) for _ in range(2000)]
    return Ratio(value, *np.percentile(ratio(np.array(draws)), [2.5, 97.5]).tolist())


def _ratios(ours: Contender, theirs: Contender) -> Ratios:
    return Ratios(
        *(
            paired_ratio([*map(totals, ours.blocks)], [*map(totals, theirs.blocks)])
            for totals in (_decode_totals, _goodput_totals)
        )
    )


def _traces(arm: Contender) -> list[Trace]:
    return [trace for block in arm.blocks for trace in block.traces]


def figures_of(arm: Contender) -> Figures:
    traces = _traces(arm)
    tokens = sum(sum(trace.sizes) for trace in traces)
    return Figures(
        policy=arm.name,
        concurrency=arm.concurrency,
        requests=len(traces),
        tokens=tokens,
        ttft_ms=percentiles_ms([trace.times[0] - trace.submitted for trace in traces]),
        time_per_token_ms=percentiles_ms(
            [t.decode_seconds / t.decoded for t in traces if t.decoded]
        ),
        gap_ms=percentiles_ms([gap for trace in traces for gap in np.diff(trace.times)]),
        decode_tokens_per_s=decode_speed(traces),
        decode_tokens_per_s_by_category={
            category: decode_speed([t for t in traces if t.prompt.category == category])
            for category in dict.fromkeys(trace.prompt.category for trace in traces)
        },
        goodput_tokens_per_s=tokens / sum(block.seconds for block in arm.blocks),
    )


def summarise(
    arm: Arm, baseline: Arm, bandwidths: list[float], rivals: Sequence[Contender] = ()
) -> ArmReport:
    counters, ratios = arm.core.counters, _ratios(arm, baseline)
    bandwidth = float(np.median(bandwidths)) / 1e9
    streamed = _over(
        sum(block.streamed_bytes for block in arm.blocks) / 1e9,
        sum(block.streamed_seconds for block in arm.blocks),
    )
    return ArmReport(
        **msgspec.structs.asdict(figures_of(arm)),
        baseline=baseline.name,
        decode_ratio=ratios.decode,
        goodput_ratio=ratios.goodput,
        against={rival.name: _ratios(arm, rival) for rival in rivals},
        same_tokens=[t.tokens for t in _traces(arm)] == [t.tokens for t in _traces(baseline)],
        acceptance_by_depth=[*map(_over, counters.accepted, counters.reached)],
        rounds_by_k={str(k): rounds for k, rounds in sorted(counters.rounds_by_k.items())},
        gb_per_s=streamed,
        bandwidth_gb_per_s=bandwidth,
        bandwidth_share=streamed and streamed / bandwidth,
    )
