"""Tests that a verifier's tokens follow the target's distribution, on the real model.

The logits behind each token give its true distribution, so every token is a sample. The test is a
likelihood ratio against distributions that are sharper or flatter than the truth, or that lean
towards the draft's or away from it. If the verifier is right the ratio's mean is 1, however the
text runs, so its inverse is a p-value with no approximation.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from graphs.build.prepared import Prepared, open_rig
from graphs.program.buckets import Bucket
from graphs.rig import Lane, Rig, emitted
from graphs.sampling import Sampling
from plugins.records import Status

TOP_K = 10
RANKS = 2 * TOP_K  # room for ties, which top-k keeps
_PROMPT_TOKENS, _ANSWER_TOKENS = 256, 64
_BUDGETS = (0.0, 3.0)  # of surprisal: none, and one at which some lanes halt
_TESTED_K = 3  # or the nearest that was built: deep enough for drafts, redraws and bonus tokens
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


class Sample(NamedTuple):
    """One token. The arrays run over the target's likeliest tokens, by rank."""

    truth: np.ndarray
    favoured: np.ndarray  # whether the draft gave it more chance than the target does
    drawn: np.ndarray
    accepted: bool | None  # None if there was no draft in its place


_BROKEN = Sample(np.eye(RANKS)[0], np.zeros(RANKS, bool), np.zeros(RANKS, bool), None)


def check_verifier(
    prepared: Prepared, verifier: str, prompts: Sequence[list[int]], tokens: int, seed: int
) -> Distribution:
    """Loads the bundle for itself, as it reads both models' logits after every round."""
    kept = min(_PROMPT_TOKENS, prepared.recipe.spec.max_context // 2)
    requests = (
        (np.array(prompt[-kept:], np.int32), _sampling(verifier, seed + number))
        for number, prompt in enumerate(itertools.cycle(prompts))
    )
    backend, recipe, check, profile, _ = prepared
    with open_rig(backend, recipe, kept + _ANSWER_TOKENS, profile.threads, check.tuning) as rig:
        return fit_of(verifier, [*itertools.islice(_samples(rig, requests), tokens)])


def _sampling(verifier: str, seed: int) -> Sampling:
    rejection = verifier == "rejection"
    return Sampling(
        max_tokens=_ANSWER_TOKENS, temperature=1.0, top_k=TOP_K, seed=seed, rejection=rejection
    )


def _samples(rig: Rig, requests: Iterator[tuple[np.ndarray, Sampling]]) -> Iterator[Sample]:
    """Without end. A bundle with no draft model is offered its last token again."""
    spec, frontiers = rig.spec, dict[int, int]()
    k = min(spec.ks[1:], key=lambda k: abs(k - _TESTED_K))
    buckets = [Bucket(spec.slots, k, bool(spec.draft)), *spec.tree_buckets[-1:]]
    for budget, bucket in itertools.cycle(itertools.product(_BUDGETS[: 1 + spec.halts], buckets)):
        rig.runner.limit_surprisal(budget)
        slots = range(bucket.batch)
        for slot in (slot for slot in slots if slot not in frontiers):
            prompt, sampling = next(requests)
            rig.start(slot, prompt, sampling, bucket.drafted)
            frontiers[slot] = int(prompt[-1])
        lanes = [Lane(one, drafts=None if spec.draft else [frontiers[one]] * k) for one in slots]
        results, logits = rig.round(bucket, lanes), rig.logits()
        if spec.draft:
            guesses = rig.by_lane("draft.scores")
        for slot, result in enumerate(results):
            for place, token in enumerate(tokens := emitted(result)):
                if result["leaf"] and place > result["accepted"]:
                    yield _sample(token, logits[slot][place + result["depth"]], None, None)
                elif place >= result["depth"]:
                    yield _sample(token, logits[slot][place], None, None)
                else:
                    guess = guesses[slot][place] if spec.draft else frontiers[slot]
                    yield _sample(token, logits[slot][place], guess, place < result["accepted"])
            if result["status"] == Status.BROKEN:
                yield _BROKEN
            if result["status"]:
                del frontiers[slot]
            else:
                frontiers[slot] = tokens[-1]


def _sample(
    token: int, logits: np.ndarray, guess: np.ndarray | int | None, accepted: bool | None
) -> Sample:
    """`guess` is the draft model's scores, or the one token that the host offered."""
    truth = _probabilities(logits)
    ranked = np.resize(np.argsort(-truth, kind="stable"), RANKS)
    real = np.arange(RANKS) < len(logits)  # a vocabulary may be smaller
    favoured = (
        (_probabilities(guess) > truth)[ranked]
        if isinstance(guess, np.ndarray)
        else ranked == guess
    )
    return Sample(truth[ranked] * real, favoured, (ranked == token) & real, accepted)


def _probabilities(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max())
    weights *= logits >= np.sort(logits)[-TOP_K:][0]
    return np.asarray(weights / weights.sum())


def fit_of(verifier: str, samples: Sequence[Sample]) -> Distribution:
    truth, favoured, drawn = (np.array([one[field] for one in samples]) for field in range(3))
    judged = [bool(one.accepted) for one in samples if one.accepted is not None]
    impossible = int(((drawn * truth).sum(axis=1) == 0).sum())
    p_value = 0.0 if impossible else _p_value(truth, favoured, drawn)
    counts = len(samples), len(judged), judged.count(False), impossible
    shares = float(drawn[:, 0].mean()), float(truth[:, 0].mean())
    return Distribution(verifier, *counts, *shares, p_value)


def _p_value(truth: np.ndarray, favoured: np.ndarray, drawn: np.ndarray) -> float:
    """All are [token, rank]."""
    likeliest = np.broadcast_to(np.arange(RANKS) == 0, truth.shape)
    ratios = []
    for feature in (np.log(truth.clip(1e-12)), 2.0 * likeliest, 2.0 * favoured):
        for tilt in _TILTS:
            weights = np.exp(tilt * feature)
            ratios.append(np.log(weights[drawn] / (weights * truth).sum(axis=1)).sum())
    evidence = np.logaddexp.reduce(ratios) - np.log(len(ratios))
    return float(np.exp(-max(evidence, 0.0)))
