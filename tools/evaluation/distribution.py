"""Tests that a verifier's tokens follow the target's distribution, on the real model.

With top-k inside the reported logprobs, the true distribution of every token is known, so each
token is a sample. The test is a likelihood ratio against distributions that are sharper or flatter
than the truth. If the verifier is right the ratio's mean is 1, however the text runs, so its
inverse is a p-value with no approximation.
"""

from collections.abc import Sequence

import msgspec
import numpy as np

from graphs.sampling import Sampling
from plugins.records import MAX_LOGPROBS
from tools.evaluation.replay import Job, Replay

TOP_K = 10
_ANSWER_TOKENS = 64
_TILTS = np.array([-0.8, -0.4, -0.2, -0.1, -0.05, 0.05, 0.1, 0.2, 0.4, 0.8])


class Distribution(msgspec.Struct, frozen=True):
    verifier: str
    tokens: int
    drafts: int  # that were judged
    rejected: int
    impossible: int  # tokens that top-k rules out, and answers that broke
    top_share: float  # of the tokens, those that were the likeliest
    expected_top_share: float
    p_value: float


def sampling_jobs(
    prompts: Sequence[list[int]], tokens: int, rejection: bool, seed: int, context: int
) -> list[Job]:
    jobs: list[Job] = []
    while tokens > 0:
        prompt = prompts[len(jobs) % len(prompts)]
        length = min(tokens, _ANSWER_TOKENS, context - len(prompt))
        sampling = Sampling(
            max_tokens=length,
            temperature=1.0,
            top_k=TOP_K,
            logprobs=MAX_LOGPROBS,
            seed=seed + len(jobs),
            rejection=rejection,
        )
        jobs.append(Job(prompt, sampling))
        tokens -= length
    return jobs


def fit_of(verifier: str, replay: Replay) -> Distribution:
    reports = [report for one in replay.outcomes for report in one.logprobs]
    tokens = np.array([token for one in replay.outcomes for token in one.tokens])
    broken = sum(one.end == "broken" for one in replay.outcomes)
    drafts, rejected = sum(replay.reached), sum(replay.reached) - sum(replay.accepted)
    if not reports:
        return Distribution(verifier, 0, drafts, rejected, broken, 0.0, 0.0, 0.0)
    logs = np.array([report.top_logprobs for report in reports])
    truth = np.exp(logs) * (logs >= logs[:, :TOP_K].min(axis=1, keepdims=True))  # ties are kept
    truth /= truth.sum(axis=1, keepdims=True)
    drawn = np.array([report.top_tokens for report in reports]) == tokens[:, None]
    impossible = broken + int(((drawn * truth).sum(axis=1) == 0).sum())
    p_value = 0.0 if impossible else _p_value(truth, drawn)
    shares = float(drawn[:, 0].mean()), float(truth[:, 0].mean())
    return Distribution(verifier, len(tokens), drafts, rejected, impossible, *shares, p_value)


def _p_value(truth: np.ndarray, drawn: np.ndarray) -> float:
    """Both are [token, rank]. The rivals differ in temperature, or in the top token's share."""
    likeliest = np.broadcast_to(np.arange(truth.shape[1]) == 0, truth.shape)
    ratios = []
    for feature in (np.log(truth.clip(1e-12)), 2.0 * likeliest):
        for tilt in _TILTS:
            weights = np.exp(tilt * feature)
            ratios.append(np.log(weights[drawn] / (weights * truth).sum(axis=1)).sum())
    evidence = np.logaddexp.reduce(ratios) - np.log(len(ratios))
    return float(np.exp(-max(evidence, 0.0)))
