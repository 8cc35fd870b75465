"""The statistics and the clauses of `engine eval`, on records whose truth is known."""

import math

import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats

from engine.core.messages import Logprob
from tools.evaluation import rehearsal
from tools.evaluation.correctness import Agreement
from tools.evaluation.distribution import RANKS, TOP_K, Sample, fit_of
from tools.evaluation.experiment import Gate, Load
from tools.evaluation.gate import judge
from tools.evaluation.rehearsal import BARE, CANDIDATE, Scenario, count_passes, simulate
from tools.evaluation.replay import Replay
from tools.load.generator import Outcome
from tools.stats import Bootstrap, holm

FASTER = Scenario("faster", speed=1.5)


def unmet(experiment, calibration, trials):
    verdict = judge(experiment, False, calibration, trials)
    return [clause.name for clause in verdict.clauses if not clause.met]


def test_with_no_true_effect_the_gate_keeps_its_level_even_without_margins():
    # The lower limit shows that the level is spent, and that the gate is not simply shut.
    assert 30 <= count_passes(Scenario("null", gate=BARE), 1000) <= 67


def test_a_true_gain_of_a_fifth_passes():
    assert count_passes(Scenario("gain", speed=1.2), 100) >= 95


def test_one_wrong_token_fails_whatever_the_speed():
    for seed in range(10):
        found = simulate(Scenario("wrong", speed=10, wrong_token=True), seed)
        assert unmet(*found) == ["answers"]


def test_a_gain_within_the_margin_fails():
    assert unmet(*simulate(FASTER._replace(gate=Gate(min_goodput_gain=0.6)), 0)) == ["goodput"]


def test_only_a_failure_on_speed_alone_may_be_excused():
    def only_slow(scenario, kept=None):
        experiment, calibration, trials = simulate(scenario, 0)
        return judge(experiment, False, calibration, trials[:kept]).only_slow

    slow = Scenario("slow", speed=0.5)
    assert only_slow(slow) and not only_slow(FASTER)
    assert not only_slow(slow._replace(wrong_token=True)) and not only_slow(slow, kept=-1)


def test_a_worse_tail_fails_though_goodput_is_better():
    experiment, calibration, trials = simulate(Scenario("fast", speed=3), 0)
    for trial in trials:
        slowest = trial.replays[CANDIDATE].outcomes[0]
        slowest.times[-1] += 10 * (slowest.times[-1] - slowest.times[0])
    assert unmet(experiment, calibration, trials) == ["p99 TPOT"]


def test_a_timeout_is_counted_and_its_tokens_are_no_goodput():
    experiment, calibration, trials = simulate(FASTER, 0)
    before = judge(experiment, False, calibration, trials).effects[0].blocks[3]
    replay = trials[3].replays[CANDIDATE]
    kept = 1 - len(replay.outcomes[0].tokens) / replay.useful_tokens
    replay.outcomes[0].end = "timeout"
    after = judge(experiment, False, calibration, trials).effects[0].blocks[3]
    assert after == pytest.approx(before * kept)
    assert unmet(experiment, calibration, trials) == ["timeouts"]
    assert not unmet(replace(experiment, gate=Gate(max_extra_timeouts=1)), calibration, trials)


def test_no_gain_is_judged_before_the_horizon():
    experiment, calibration, trials = simulate(Scenario("fast", speed=10), 0)
    assert unmet(experiment, calibration, trials[:-1]) == ["horizon"]


def test_an_exploratory_load_counts_for_its_answers_and_not_for_its_speed():
    experiment, calibration, trials = simulate(FASTER, 0)
    slow = [replace(trial, load=1) for trial in simulate(Scenario("slow", speed=0.1), 1)[2]]
    loads = (*experiment.loads, Load("closed", concurrency=1, primary=False))
    assert not unmet(replace(experiment, loads=loads), calibration, trials + slow)
    slow[0].replays[CANDIDATE].outcomes[0].tokens[0] += 1
    assert unmet(replace(experiment, loads=loads), calibration, trials + slow) == ["answers"]


def test_every_policy_is_in_the_family_and_a_bound_agrees_with_its_p_value():
    shown = set()
    for seed in range(8):
        effects = rehearsal.verdict_of(Scenario("some", speed=1.08, others=2), seed).effects
        assert len(effects) == 6
        for one in effects:
            sign = 1 if one.endpoint == "goodput" else -1
            assert one.shown == (sign * one.bound > sign * one.margin)
            assert one.low < one.ratio < one.high
            shown.add(one.shown)
    assert shown == {True, False}


def test_holm_steps_down_and_stops_at_the_first_that_stands():
    adjusted, levels = zip(*holm([0.04, 0.01, 0.03, 0.005], 0.05), strict=True)
    assert adjusted == pytest.approx([0.06, 0.03, 0.06, 0.02])
    assert levels == pytest.approx([0.05 / 2, 0.05 / 3, 0.05 / 2, 0.05 / 4])


def test_on_normal_blocks_the_interval_is_close_to_students():
    blocks = np.random.default_rng(1).normal(1, 1, 60)
    found, student = Bootstrap(blocks), stats.ttest_1samp(blocks, 0).confidence_interval()
    assert (found.lower_bound(0.025), found.upper_bound(0.025)) == pytest.approx(student, abs=0.03)


def answer(*tokens, top=(-0.6, -0.7, -3.0), end="done"):
    logprobs = [Logprob(top[token], [0, 1, 2], list(top)) for token in tokens]
    return Outcome(0, end, tokens=list(tokens), logprobs=logprobs)


@pytest.mark.parametrize(
    ("standard", "ours", "fault"),
    [
        ("equal", answer(0, 0), None),
        ("equal", answer(0, 1), "token 2 is 1, and the baseline's is 0"),
        ("equal", answer(0), "it has 1 tokens"),
        ("equal", answer(0, 0, 0), "it has 3 tokens"),
        ("equal", answer(0, end="timeout"), None),
        ("equal", answer(1, end="timeout"), "token 1 is 1"),
        ("greedy", answer(0, 0, top=(-0.65, -0.7, -3.0)), None),
        ("greedy", answer(0, 0, top=(-0.6, -0.7, -3.2)), "are 0.2 from"),
        ("greedy", answer(0, 0, top=(-0.6, math.nan, -3.0)), "are nan from"),
        ("greedy", answer(1, 2, top=(-0.66, -0.64, -3.0)), None),  # a near tie
        ("greedy", answer(2, 0), "token 1 is 2"),
        ("near", answer(2, 0), None),
        ("near", answer(2, 0, top=(-0.3, -0.7, -3.0)), "are 0.3 from"),
        ("none", answer(2), None),
        ("none", answer(end="broken"), "not finite"),
    ],
)
def test_answers_are_held_to_their_standard(standard, ours, fault):
    found = Agreement()
    found.compare(
        "here", {"off": Replay(1, [answer(0, 0)]), "on": Replay(1, [ours])}, standard, 0.1
    )
    assert found.failures == bool(fault)
    assert not fault or fault in found.faults[0]


def verified(rule, seed, count=1024):
    """The p-value of tokens that a rule makes from a target and a draft that is near to it."""
    random = np.random.default_rng(seed)
    target = -np.sort(-random.lognormal(0, 2.5, (count, RANKS))) * (np.arange(RANKS) < TOP_K)
    draft = target * random.lognormal(0, 1.5, target.shape)
    target, draft = (one / one.sum(axis=1, keepdims=True) for one in (target, draft))
    chances = rule(target, draft).cumsum(axis=1)
    tokens = (chances < random.random((count, 1)) * chances[:, -1:]).sum(axis=1)
    drawn = np.arange(RANKS) == tokens[:, None]
    return fit_of(
        "rejection", [*map(Sample, target, draft > target, drawn, [None] * count)]
    ).p_value


def test_a_right_verifier_keeps_the_distribution_tests_level():
    assert sum(verified(lambda p, q: p, seed, 128) <= 0.05 for seed in range(200)) <= 10


def redraw_from_target(p, q):
    accepted = np.minimum(p, q)
    return accepted + p * (1 - accepted.sum(axis=1, keepdims=True))


@pytest.mark.parametrize(
    "rule",
    [lambda p, q: q, redraw_from_target, lambda p, q: p**1.25, lambda p, q: p + 1e-3],
    ids=["accepts every draft", "redraws from the target", "too cold", "past top-k"],
)
def test_a_wrong_verifier_fails_the_distribution_test(rule):
    assert verified(rule, 0) < Gate().distribution_level
