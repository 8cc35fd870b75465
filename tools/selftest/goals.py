"""What we aim for on an H100. A miss is reported, and is no failure."""

from collections.abc import Iterator
from typing import Any

from tools.selftest.families import TIMED
from tools.selftest.report import Goal, Outcome

_TOKENS_PER_S = {"llama-3.2-1b": 800, "llama-3.1-8b": 175}
_QUANTISED_GAINS = {"int4": 2, "int8": 1.5, "fp8": 1.5}
# For each head: its bucket, the plain rounds that it may take, and the tokens a round that its
# users have reported on other engines.
_HEADS = {"dflash": ("draft-b1-k15", 1.3, 6.4), "eagle3": ("draft-b1-k5", 1.4, 2.5)}


def goals(steps: list[Outcome]) -> Iterator[Goal]:
    figures = {step.name: step.figures for step in steps if step.figures}
    for model, speed in _TOKENS_PER_S.items():
        if served := figures.get(f"serving/{model}"):
            ours = 1000 / served["k0"]["served_round_ms"]
            rival = figures.get(f"transformers/{model}", {}).get("tokens_per_s")
            yield Goal(f"{model}: tokens/s, K=0", ours, speed, ours >= speed, rival)
            for depth in (name for name in served if name.startswith("k")):
                name = f"{model}: share of time idle, K={depth[1:]}"
                yield _at_most(name, served[depth]["idle_share"], 0.03)
            yield _at_most(f"{model}: seconds until ready", served["ready_s"], 10)
        if timed := figures.get(f"timing/{model}"):
            plain, deep = (timed["round_ms"][f"round-b1-k{k}"] for k in (0, 4))
            yield _at_most(f"{model}: verifying K=4 over K=0", deep / plain, 1.1)
    yield from _at_scale(figures)
    for head, (bucket, rounds, tokens) in _HEADS.items():
        if timed := figures.get(f"timing/{(model := f'qwen3-8b-{head}')}"):
            plain, drafted = (timed["round_ms"][name] for name in ("round-b1-k0", bucket))
            yield _at_most(f"{model}: a round over a plain one", drafted / plain, rounds)
            name = f"{model}: tokens/s, projected at {tokens} tokens a round"
            yield _at_least(name, 1000 * tokens / drafted, 1000)


def _at_scale(figures: dict[str, dict[str, Any]]) -> Iterator[Goal]:
    small, large = _TOKENS_PER_S
    if load := figures.get(f"load/{large}"):
        yield _at_least(f"{large}: tokens/s, 256 requests", load["tokens_per_s"], 9000)
        yield _at_least(f"{large}: prefill tokens/s", load["prefill_tokens_per_s"], 40000)
        yield _at_most(f"{large}: seconds for a prompt of 32,000", load["long_prompt_s"], 1.6)
        if load["idle_share"] is not None:
            yield _at_most(f"{large}: share of time idle, 256 requests", load["idle_share"], 0.03)
    for format, gain in _QUANTISED_GAINS.items():
        timed = [figures.get(f"timing/{large}{suffix}") for suffix in (f"-{format}", "")]
        if timed[0] and timed[1]:
            ratio = timed[0]["plain_tokens_per_s"] / timed[1]["plain_tokens_per_s"]
            yield _at_least(f"{large}: one request in {format}, over bf16", ratio, gain)
    for model, goal in {small: 0.75, **dict.fromkeys(TIMED, 0.6)}.items():
        if one := figures.get(f"timing/{model}"):
            share = one["plain_gb_per_s"] / one["bandwidth_gb_per_s"]
            yield _at_least(f"{model}: share of bandwidth, active weights", share, goal)


def _at_least(name: str, measured: float, goal: float) -> Goal:
    return Goal(name, measured, goal, measured >= goal)


def _at_most(name: str, measured: float, goal: float) -> Goal:
    return Goal(name, measured, goal, measured <= goal)
