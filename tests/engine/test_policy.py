"""The controller, with no model: made-up timings and a coin for acceptance."""

from collections import Counter

import numpy as np
import pytest

from engine.control.acceptance import Acceptance
from engine.control.policy import Adaptive, Load, fixed_k
from graphs.errors import UserError
from graphs.profiler import Timing
from tools.selftest.models import TINY, make_spec

SPEC = make_spec(TINY, TINY, batches=(1, 4, 8), ks=(0, 1, 2, 3, 5), chunk_sizes=(64,))


def round_ms(batch, k, draft_ms):
    """Four rows cost what one does, and then each costs."""
    return max(60, 15 * batch * (k + 1)) + draft_ms * k


def adaptive(draft_ms=5):
    times = {b.name: round_ms(b.batch, b.k, draft_ms) for b in SPEC.buckets}
    times["prefill-draft-64"] = 64
    return Adaptive(SPEC, {name: Timing(ms, ms, ms, 1) for name, ms in times.items()})


def simulate(policy, rounds, rate, requests=lambda round: 1):
    random, chosen = np.random.default_rng(0), []
    for round in range(rounds):
        count = requests(round)
        chosen.append(policy.choose(Load(count, count, backlog=0, horizon=100 * count)))
        for _ in range(count if chosen[-1] else 0):
            policy.observe(chosen[-1], int(np.cumprod(random.random(chosen[-1]) < rate).sum()))
    return chosen


@pytest.mark.parametrize(("rate", "batch", "best"), [(0.8, 1, 3), (0.8, 8, 0), (0.0, 1, 0)])
def test_it_settles_on_the_k_that_pays_best(rate, batch, best):
    chosen = simulate(adaptive(), 600, rate, lambda round: batch)
    assert Counter(chosen[100:])[best] > 350


def test_a_useless_draft_costs_under_three_percent():
    chosen = simulate(adaptive(draft_ms=20), 3000, rate=0.0)
    assert sum(round_ms(1, k, 20) for k in chosen) < 1.03 * 60 * 3000


def test_a_perfect_draft_that_costs_as_much_as_its_target_is_never_run():
    assert set(simulate(adaptive(draft_ms=60), 500, rate=1.0)) == {0}


def test_it_notices_when_drafts_get_better():
    policy = adaptive()
    assert simulate(policy, 300, rate=0.0).count(0) > 200
    assert simulate(policy, 300, rate=0.9)[-100:].count(0) == 0


def test_a_batch_that_keeps_crossing_a_threshold_does_not_make_k_flap():
    times = {b.name: 60 + (4 if b.batch <= 4 else 70) * b.k for b in SPEC.buckets}
    times["prefill-draft-64"] = 64
    policy = Adaptive(SPEC, {name: Timing(ms, ms, ms, 1) for name, ms in times.items()})
    chosen = simulate(policy, 600, 0.7, lambda round: 5 if round % 3 == 2 else 4)
    assert np.count_nonzero(np.diff(chosen)) <= 10


def test_a_long_catch_up_is_not_paid_for_a_short_answer():
    assert adaptive().choose(Load(1, 1, backlog=4000, horizon=5)) == 0
    assert adaptive().choose(Load(1, 1, backlog=40, horizon=200)) > 0


def test_a_depth_is_judged_only_by_the_drafts_that_reached_it():
    acceptance = Acceptance()
    for round in range(1000):
        acceptance.observe(2, 2 * (round % 2))  # half pass the first, and all of those the second
    assert acceptance.expected_tokens(2) == pytest.approx([1, 1.5, 2], abs=0.06)


@pytest.mark.parametrize("name", ["fixed:4", "fixed:", "fixed:-1", "fixed:²", "on", ""])
def test_a_policy_that_cannot_run_is_refused(name):
    with pytest.raises(UserError, match=r"no K=4|no policy"):
        fixed_k(name, SPEC)
