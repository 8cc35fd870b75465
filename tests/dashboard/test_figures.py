"""The figures of the last minute, and the words for them."""

import pytest
from msgspec.structs import replace

from engine.core.messages import Level
from engine.release.history import Point
from engine.release.state import Cause, Event, Version, VersionState
from engine.server.http.dashboard import figures, verdicts
from engine.server.http.dashboard.events import entry
from engine.server.http.dashboard.figures import Drafting
from engine.server.http.dashboard.verdicts import Vitals
from engine.server.recent import Latency, Minute, Recent, Timing

IDLE = Point(0, "r", 0, 0, 0, 0, None, None, None, None, None, 0, 0, 0, 0, None, seconds=1)
VERSION = Version("", "r", False, "adaptive", 1, "")
SLOWER = Cause("goodput_below_plain", "speculation is slower than K=0", 0.8, 0.9)


def event(cause, before=Level.DRAINING, after=Level.TARGET_ONLY):
    return Event(0, 1, "r", "", before, after, cause)


def test_requests_count_for_a_minute_and_no_longer():
    now = 0
    recent = Recent(lambda: now)
    recent.ended(Timing(9000, 900), cancelled=False)
    recent.failed("queue_full")
    now = 30
    for ms in range(1, 101):
        recent.ended(Timing(ms, None), cancelled=ms > 90)
    assert recent.minute().errors == {"queue_full": 1} and recent.minute().answered == 91
    now = 61
    assert recent.minute([Timing(None, 7)]) == Minute(90, {}, Latency(50.5, 95), Latency(7, 7))
    now = 91
    assert recent.minute() == Minute(0, {}, None, None) and recent.all_errors == {"queue_full": 1}


def test_a_flood_is_counted_in_full_and_timed_in_part():
    recent = Recent(lambda: 0)
    for count in range(5000):
        recent.ended(Timing(count, None), cancelled=False)
    assert recent.minute().answered == 5000 and recent.minute().ttft_ms.p95 < 200


def test_windows_are_summed_over_the_last_minute_and_idle_ones_are_not_slow():
    def busy(time, **fields):
        return replace(IDLE, time=time, rounds=10, mean_k=0, plain_share=1, **fields)

    drafted = {"reached_by_depth": [30, 20], "accepted_by_depth": [20, 5]}
    history = [
        busy(39, tokens_per_s=999, timed_ms=1, plain_ms=999, **drafted),
        busy(50, tokens_per_s=10, timed_ms=1000, plain_ms=1000),
        replace(IDLE, time=60),
        busy(99, tokens_per_s=40, seconds=2, timed_ms=2000, plain_ms=5000, **drafted),
    ]
    history[-1] = replace(history[-1], rounds=30, mean_k=2, plain_share=0)
    points = figures.last_minute(history, now=100)
    assert figures.throughput(points) == figures.Throughput(30, 3)
    assert figures.drafting(points) == Drafting(2, 1.5, 0.75, [30, 20], [20, 5])
    assert (figures.throughput([IDLE]), figures.drafting([IDLE])) == (None, None)


@pytest.mark.parametrize(
    ("vitals", "title", "live"),
    [
        (Vitals(errors={"invalid_request": 9}, silent_seconds=2), "Healthy", True),
        (Vitals(draining=True, core_stalled=True), "Draining", False),
        (Vitals(core_up=False, core_stalled=True), "Restarting", False),
        (Vitals(core_stalled=True, silent_seconds=9), "Hung", False),
        (Vitals(silent_seconds=2.5), "Stalled", False),  # however long its longest launch is
        (Vitals(errors={"non_finite": 1, "queue_full": 1}), "Failing requests", True),
        (Vitals(errors={"queue_full": 1}), "Overloaded", True),
        (Vitals(saturated=True), "Overloaded", True),
        (Vitals(crashes=1), "Recovered", True),
        (Vitals(journal_error="the disk is full"), "Journal failing", True),
    ],
)
def test_health_is_the_worst_that_holds(vitals, title, live):
    found = verdicts.health(vitals)
    assert (found.title, found.live, found.tone == "good") == (title, live, title == "Healthy")


@pytest.mark.parametrize(
    ("gain", "share", "title", "tone"),
    [
        (1.5, 1, "Paying 1.50", "good"),
        (1.2, 0.05, "Paying 1.20", "good"),
        (1.02, 1, "Even 1.02", "neutral"),
        (0.9, 1, "Not paying 0.90", "warn"),
        (0.99, 0.02, "Standing by", "neutral"),
        (None, 1, "On", "neutral"),
    ],
)
def test_speculation_pays_only_by_more_than_three_percent(gain, share, title, tone):
    found = verdicts.speculation_on(Drafting(gain, 1, share, [], []), adaptive=True)
    assert found.title.startswith(title) and found.tone == tone


def test_speculation_is_off_for_the_cause_that_turned_it_off():
    kept = [event(Cause(why), Level.TARGET_ONLY) for why in ("core_crashed", "restarted")]
    events = [event(Cause("operator")), event(SLOWER), *kept]
    found = verdicts.speculation_off(VersionState(VERSION, Level.TARGET_ONLY, True), True, events)
    assert (found.tone, found.detail) == (
        "warn",
        "Speculation is slower than K=0 (0.8, against a limit of 0.9). It will be tried again.",
    )
    assert verdicts.speculation_off(VersionState(VERSION), True, events) is None
    assert "no K above 0" in verdicts.speculation_off(VersionState(VERSION), False, []).detail


def test_an_event_with_no_words_of_ours_keeps_the_journals():
    found = entry(event(Cause("new_reason", decision=7), "canary", "new_stage"))
    assert (found.what, found.why) == ("new_stage", "new_reason") and "round 7" in found.where
