"""The controller, with no model: the real loop on made-up timings, and a coin for acceptance."""

import copy
import re
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from engine.control.acceptance import VERDICT, Acceptance, History
from engine.control.costs import Costs
from engine.control.decisions import Observation
from engine.control.hysteresis import SATURATION_ROUNDS, SaturationGate
from engine.control.names import read_policy, split_policies
from graphs.bundle.priors import Evidence
from graphs.bundle.surface import Cost
from graphs.errors import UserError
from graphs.sampling import Sampling
from tests.simulated import SPEC, record_replays, script, scripts, simulation, surface

GREEDY, SAMPLED = Sampling(max_tokens=1), Sampling(max_tokens=1, temperature=1)
NOISE = np.random.default_rng(0).normal(0, 0.05, 50)


def goodput(policy, work, concurrency=1, profile=None):
    return simulation(policy, work, profile).closed_loop(concurrency).goodput


def rounds(programs):
    return [int(name.rpartition("k")[2]) for name in programs if re.search(r"k\d+$", name)]


@pytest.mark.parametrize(("rate", "concurrency"), [(0.5, 1), (0.9, 1), (0.7, 2), (0.6, 8)])
def test_it_comes_close_to_the_best_fixed_k(rate, concurrency):
    work = scripts(16, rate)
    best = max(goodput(f"fixed:{k}", work, concurrency) for k in SPEC.ks)
    assert goodput("adaptive", work, concurrency) > 0.97 * best


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_useless_draft_costs_under_three_percent(concurrency):
    work, profile = scripts(32, 0.0), surface(draft_ms=20)
    ours, plain = (goodput(name, work, concurrency, profile) for name in ("adaptive", "off"))
    assert 0.97 * plain < ours < plain


def test_a_perfect_draft_that_costs_as_much_as_its_target_is_never_run():
    run = simulation("adaptive", scripts(5, 1.0), surface(draft_ms=52))
    programs = record_replays(run.device)
    run.closed_loop(1)
    assert not any("draft" in name for name in programs)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_it_notices_when_drafts_get_better(concurrency):
    run = simulation("adaptive", scripts(20, 0.0) + scripts(16, 0.9))
    programs = record_replays(run.device)
    run.closed_loop(concurrency, 20)
    assert rounds(programs)[-500:].count(0) > 450
    run.closed_loop(concurrency)
    assert rounds(programs)[-100:].count(0) < 15


def test_a_batch_that_keeps_crossing_a_threshold_does_not_make_k_flap():
    costs = {
        b.name: Cost(60 + (4 if b.batch <= 4 else 70) * b.k, 0, 0, 2**20) for b in SPEC.buckets
    }
    profile = replace(surface(), costs=surface().costs | costs)
    work = scripts(4, 0.7, length=4000) + scripts(200, 0.7, length=1, prompt=1)
    run = simulation("adaptive@model", work, profile)
    programs = record_replays(run.device)
    for step in range(600):
        for _ in range(4 if step == 0 else step % 3 == 2):
            run.submit()
        run.step()
    assert np.count_nonzero(np.diff(rounds(programs))) <= 10
    assert not any(name.startswith("draft") and name.endswith("k0") for name in programs)


def test_a_long_catch_up_is_not_paid_for_a_short_answer():
    for prompt, length, drafts in ((3000, 12, False), (40, 200, True)):
        run = simulation("adaptive", [script(0.9, length, prompt)]).closed_loop(1)
        assert bool(run.core.counters.reached[0]) == drafts


def test_priors_decide_the_first_round():
    for accepted, first in ((5, "none"), (95, "model")):
        priors = [Evidence("model", False, [accepted] * 5, [100 - accepted] * 5)]
        run = simulation("adaptive", [script(0.5)], priors=priors).closed_loop(1, 0)
        run.submit()
        run.step()
        assert run.core.policy.decisions[0].proposer == first


def test_each_request_goes_as_deep_as_pays_for_it():
    run = simulation("adaptive", [script(0.95, 3000), script(0.05, 3000)])
    run.submit(), run.submit()
    depths = Counter()
    for _ in range(300):
        depths.update({event.key: event.drafted for event in run.step()})
    assert depths[0] > 3 * 300 and depths[1] < 0.5 * 300


def test_a_decision_for_lookup_shows_lookup_s_price():
    run = simulation("adaptive", scripts(2, 0.0, copied=True))
    run.closed_loop(1)
    decisions = [one for one in run.core.policy.decisions if one.proposer == "lookup"]
    assert decisions
    for decision in decisions:
        assert ("lookup", decision.k) in [(one.proposer, one.k) for one in decision.candidates]


def test_lookup_serves_a_copy_and_the_model_serves_the_rest():
    run = simulation("adaptive", [script(0.8, 200, copied=True), script(0.8, 200)])
    copying = run.closed_loop(1, 1).core.stats().rounds_by_proposer
    assert copying["lookup"] > 4 * copying.get("model", 0)
    after = run.closed_loop(1).core.stats().rounds_by_proposer
    assert after["lookup"] == copying["lookup"] and after["model"] > 50


def test_outside_the_profiles_support_k_is_0_and_the_decision_says_why():
    run = simulation("adaptive", [script(0.9, 300)], surface(reach=200))
    run.submit()
    while run.flying:
        before = 40 + len(run.served[0].tokens)
        [event] = run.step()
        assert bool(event.drafted) == (before <= 200)
    plain, *others = run.core.policy.decisions[-1].candidates
    assert plain.refused is None and len(others) == 4
    assert {one.refused for one in others} == {"outside the profile's support"}
    assert all(one.tokens_low <= one.tokens and one.ms <= one.ms_high for one in others)


def test_drafts_that_memory_cannot_hold_are_not_feasible():
    run = simulation("adaptive", scripts(2, 0.9, length=60), pages=8).closed_loop(2)
    reasons = {c.refused for one in run.core.policy.decisions for c in one.candidates}
    assert "too few pages" in reasons
    assert [one.tokens for one in run.served] == [script(0.9, 60).answer] * 2


def drifted(slowdown):
    run = simulation("adaptive@model", scripts(24, 0.8), surface(residuals=NOISE))
    programs = record_replays(run.device)
    assert run.closed_loop(1, 6).core.stats().drift.verdict == "steady"
    run.device.slowdown = slowdown
    return run.closed_loop(1).core.stats().drift, rounds(programs)[-200:]


def test_a_machine_that_is_slower_all_over_changes_no_choice():
    drift, ks = drifted(lambda program: 2)
    assert drift.verdict == "slower" and drift.time_ratio == pytest.approx(2, rel=0.1)
    assert ks.count(0) < 20


def test_a_profile_that_ranks_wrongly_is_overruled():
    drift, ks = drifted(lambda program: 4 if program.startswith("draft") else 1)
    assert drift.verdict == "misranked" and drift.time_ratio == pytest.approx(1, rel=0.15)
    assert all(name.startswith("draft") for name in drift.misranked) and ks.count(0) > 180


def test_a_program_is_priced_with_caution_until_it_has_run_beside_a_plain_round():
    costs, plain, drafted = (
        Costs(SPEC, surface(residuals=NOISE)),
        *map(SPEC.bucket_for, (8, 8), (0, 1)),
    )
    assert costs.scale(plain) == (1, 1) and costs.scale(drafted)[1] > 1.015
    for bucket in [plain, drafted] * 100:
        costs.observe(Observation(0, bucket, 8, 0, costs.planes[bucket].ms(8, 0), []))
    assert 1 < costs.scale(drafted)[1] < 1.005


def test_saturation_raises_the_bar_until_the_queue_drains():
    """Drafts gain 6% here: enough to start them, and too little to keep them in saturation."""
    costs = {b.name: Cost(50 * (b.k + 1) / 1.07 if b.k else 50, 0, 0, 2**20) for b in SPEC.buckets}
    costs |= {chunk.name: Cost(0.01, 0, 0, 2**20) for chunk in SPEC.chunks}
    work, profile = scripts(400, 1.0, length=200, prompt=1), replace(surface(), costs=costs)
    priors = [Evidence("model", False, [100] * 5, [0] * 5)]
    run = simulation("adaptive@model", work, profile, priors=priors)
    scheduler = run.core.scheduler

    def phase(steps, arrive):
        """Whether it ends saturated, and the share of its last 100 rounds that had drafts."""
        drafted = []
        for _ in range(steps):
            arrive()
            drafted.append(any(event.drafted for event in run.step()))
        return run.core.stats().saturated, np.mean(drafted[-100:]).round(1)

    def keep_busy():
        while len(scheduler.running) + len(scheduler.waiting) < SPEC.slots:
            run.submit()

    assert phase(400, keep_busy) == (False, 1)
    assert phase(250, run.submit) == (True, 0)
    for key in list(scheduler.waiting):
        scheduler.cancel(key)
    assert phase(400, keep_busy) == (False, 1)


def test_requests_that_are_preempted_again_and_again_are_saturation():
    for each_span, saturated in ((1, False), (2, True)):
        gate = SaturationGate()
        for round in range(1, 3 * SATURATION_ROUNDS + 1):
            gate.update(waiting=0, preemptions=round * each_span // SATURATION_ROUNDS)
        assert gate.saturated == saturated


def test_a_round_that_would_pass_the_gap_is_not_feasible():
    costs = {b.name: Cost(100 + 30 * b.k, 0, 0, 2**20) for b in SPEC.buckets}
    costs |= {chunk.name: Cost(1, 0, 0, 2**20) for chunk in SPEC.chunks}
    work, profile = scripts(1, 1.0, length=400), replace(surface(), costs=costs)
    free, held = (simulation("adaptive@model", work, profile, max_gap_ms=ms) for ms in (999, 220))
    assert max(free.closed_loop(1).core.stats().rounds_by_k) == 5
    assert max(held.closed_loop(1).core.stats().rounds_by_k) == 3


def test_a_round_from_an_earlier_epoch_is_published_and_teaches_nothing():
    run = simulation("adaptive@model", [script(0.9)])
    run.device.queues = True
    run.submit()
    for _ in range(6):
        run.step()
    [request], costs = run.core.scheduler.running, run.core.policy.costs

    def known():
        return copy.deepcopy(
            [
                run.core.policy.proposers[0].tracks[request].history.verdicts,
                costs.drift(),
                costs._window,
            ]
        )

    before, run.core.speculation = known(), False
    [event] = run.step()
    assert event.drafted and event.tokens and known() == before


def test_a_schedule_takes_k_from_the_batch():
    run = simulation("schedule:1-2=5,3-4=1", scripts(12, 0.8, prompt=1))
    programs = record_replays(run.device)
    run.closed_loop(6, 6).closed_loop(4, 4).closed_loop(2)
    usual = [name for name, count in Counter(programs).items() if count > 10]
    assert {"round-b8-k0", "draft-b4-k1", "draft-b2-k5"} <= set(usual)
    assert not any(name.startswith("draft-b8") for name in programs)


def rates_after(acceptance, sampling, verdicts, length=100):
    history = History(2)
    history.verdicts += [judged * VERDICT + accepted for judged, accepted in verdicts]
    return acceptance.update(history, sampling, length)


def test_a_depth_is_judged_only_by_the_drafts_that_reached_it():
    rates = rates_after(Acceptance([0.7], 2), GREEDY, [(2, 0), (2, 2)] * 500)
    assert rates.mean == pytest.approx([0.5, 1], abs=0.02) and rates.low[0] < rates.mean[0]


def test_a_segment_has_its_own_rate_and_a_new_one_starts_from_its_parent():
    acceptance = Acceptance([0.7], 2)
    rates_after(acceptance, GREEDY, [(1, 1)] * 270 + [(1, 0)] * 30)
    rates_after(acceptance, SAMPLED, [(1, 1)] * 90 + [(1, 0)] * 210)
    unseen = replace(SAMPLED, rejection=True)
    found = [rates_after(acceptance, one, []).mean[0] for one in (GREEDY, SAMPLED, unseen)]
    assert found == pytest.approx([0.9, 0.3, 0.6], abs=0.02)
    assert rates_after(acceptance, GREEDY, [], 5000).mean[0] == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("fixed:4", "no K=4"),
        *((name, "no policy") for name in ("fixed:", "fixed:-1", "fixed:²", "on", "")),
        ("fixed:" + "9" * 5000, "no policy"),
        ("adaptive@oracle", "no proposer"),
        ("schedule:", "not a range"),
        ("schedule:1-2=4", "no K=4"),
        ("schedule:3-1=1", "upwards"),
        ("schedule:0=1", "upwards"),
        ("schedule:1-4=1,4-8=2", "overlaps"),
    ],
)
def test_a_policy_that_cannot_run_is_refused(name, named):
    with pytest.raises(UserError, match=named):
        read_policy(name, SPEC)


def test_a_list_of_policies_may_hold_a_schedule():
    found = split_policies("off, schedule:1-2=5, 3-8=1@lookup,fixed:3,off")
    assert found == ["off", "schedule:1-2=5,3-8=1@lookup", "fixed:3"]
