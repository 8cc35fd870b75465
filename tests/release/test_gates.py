"""The guards, the canary's gate and the shadow, with no model."""

import random
from types import SimpleNamespace

import pytest

from engine.control.decisions import Candidate, Decision, Drift
from engine.control.pricing import NO_PAGES, UNSUPPORTED
from engine.core.messages import Emitted
from engine.cores.routing import Outcome
from engine.release.guards import Guard, Guards, transient_causes
from engine.release.rollout import Rollout
from engine.release.shadow import Shadow
from engine.release.state import Plan
from engine.request import Submit
from graphs.sampling import Sampling
from plugins.records import Status

START = SimpleNamespace(timed_ms=0.0, plain_ms=0.0)


def findings(guard, gains, tpots=(), saturated=False, skew=1.0):
    drift = Drift("misranked", 1.0, {"round": skew})
    readings = (
        SimpleNamespace(timed_ms=100.0, plain_ms=100 * gain, saturated=saturated, drift=drift)
        for gain in gains
    )
    return [cause and cause.reason for cause in (guard.look(START, r, tpots) for r in readings)]


@pytest.mark.parametrize(
    ("gain", "settings", "reason"),
    [
        (0.7, {}, "goodput_below_plain"),
        (0.95, {"saturated": True}, "stability_margin"),
        (1.0, {"skew": 3}, "profile_residual"),
        (1.0, {"tpots": [60, 61]}, "tpot_above_slo"),
        (0.95, {"tpots": [40, 41]}, None),
        (1.5, {"tpots": [60, 61], "skew": 3, "saturated": True}, None),
    ],
)
def test_a_trigger_needs_a_whole_dwell_and_speculation_that_does_not_pay(gain, settings, reason):
    assert findings(Guard(Guards(slo_tpot_ms=50)), [gain] * 10, **settings) == [None] * 9 + [reason]


def test_one_bad_window_triggers_nothing():
    assert not any(findings(Guard(Guards()), [1.4] * 12 + [0.1] + [1.4] * 12))


def test_what_keeps_drafts_out_of_some_rounds_is_reported_with_that_scope():
    refused = [Candidate("model", 2, 0, 0, 0, 0, refusal) for refusal in (UNSUPPORTED, NO_PAGES)]
    stats = SimpleNamespace(
        cache_states={"draft_behind": 1}, drift=None, remote=SimpleNamespace(trouble="overloaded")
    )
    found = transient_causes(stats, Decision(7, 0, 1, "none", 0, "held", refused))
    reasons = ("draft_not_ready", "remote_overloaded", "profile_unsupported", "reserve_breach")
    assert {cause.reason: cause.scope for cause in found} == dict.fromkeys(reasons, "round")


def test_each_rest_is_twice_the_last():
    guard, rests = Guard(Guards()), []
    for _ in range(3):
        assert findings(guard, [0.5] * 10)[-1]
        rests.append(1 + len(list(iter(guard.rested, True))))
    assert rests == [30, 60, 120]


def canary(slowdown, seed, **plan):
    chance, rollout, routed = random.Random(seed), Rollout(Plan(**plan), "canary"), []
    while not (rollout.verdict or rollout.failure):
        routed.append(new := rollout.takes())
        tpot = chance.lognormvariate(3, 0.25) * (slowdown if new else 1)
        rollout.finished(new, Outcome(1.0, tpot, None))
    assert sum(routed) <= min(Plan().canary, Plan().share * len(routed) + 1e-6)
    return rollout.verdict or rollout.failure.reason, sum(routed)


def test_the_canary_passes_an_equal_release_and_stops_a_slow_one_early():
    assert sum(canary(1.0, seed)[0] == "passed" for seed in range(200)) >= 190
    assert {canary(1.3, seed)[0] for seed in range(200)} == {"canary_slower"}
    assert max(canary(2.0, seed)[1] for seed in range(200)) < 20


def test_with_no_speed_gate_a_slow_canary_still_takes_its_requests_and_passes():
    assert canary(3.0, 0, skip_speed_gate=True) == ("passed", Plan().canary)


@pytest.mark.parametrize("skip", [False, True])
def test_the_canary_fails_for_the_server_s_errors_and_not_the_client_s(skip):
    rollout = Rollout(Plan(skip_speed_gate=skip), "canary")
    rollout.finished(True, Outcome(None, None, "invalid_grammar"))
    rollout.finished(False, Outcome(None, None, "non_finite"))
    assert not rollout.failure
    rollout.finished(True, Outcome(None, None, "non_finite"))
    assert rollout.failure.reason == "candidate_error"


def test_only_answers_count_at_full_traffic():
    rollout = Rollout(Plan(full=1), "full")
    rollout.finished(True, Outcome(None, None, "queue_full"))
    rollout.finished(True, Outcome(None, None, None))  # its client left
    assert not rollout.verdict
    rollout.finished(True, Outcome(1.0, None, None))
    assert rollout.verdict == "passed"


@pytest.mark.parametrize(
    ("copied", "status", "same_tokens", "context", "reason"),
    [
        ([1, 2, 3, 4], Status.RUNNING, True, 99, None),  # the real one met a stop string
        ([1, 9, 3], Status.RUNNING, True, 99, "shadow_mismatch"),
        ([1, 2], Status.LENGTH, True, 3, None),  # all that its context holds
        ([1, 2], Status.STOPPED, True, 4, "shadow_mismatch"),
        ([1, 9, 3], Status.RUNNING, False, 99, None),
        ([1], Status.BROKEN, False, 99, "shadow_error"),
    ],
)
def test_a_shadow_is_judged_and_never_heard(copied, status, same_tokens, context, reason):
    real_listeners, copy_listeners, heard, judged, cancelled = [], [], [], [], []

    def route(name, listeners):
        def submit(_, listener):
            listeners.append(listener)
            return lambda: cancelled.append(name)

        return SimpleNamespace(submit=submit)

    routes = route("real", real_listeners), route("copy", copy_listeners)
    cancel = Shadow(*routes, same_tokens, judged.append, context).submit(
        Submit(0, [5], Sampling(max_tokens=9)), heard.append
    )
    real_listeners[0](real := Emitted(0, [1, 2, 3], 0, 0, Status.RUNNING, None, 0))
    cancel()
    assert not judged and cancelled == ["real"]
    copy_listeners[0](Emitted(0, copied, 0, 0, status, None, 0))
    assert [cause and cause.reason for cause in judged] == [reason] and heard == [real]
    assert cancelled == ["real", "copy"]
