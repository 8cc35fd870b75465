"""The parts of the application that do not import Ray."""

import math
import sys
from types import SimpleNamespace

import msgspec
import pytest

from engine.core.messages import Pages, Stats
from engine.replicas.conversations import conversation_of
from engine.replicas.reports import Report, Totals
from engine.replicas.scaling import ByLoad, load_of
from engine.replicas.settings import open_same, read_settings
from engine.text.jobs import Jobs
from engine.text.request import Request
from graphs.bundle.source import Bundle
from graphs.errors import UserError
from tests.replicas.isolation import start_ray


def test_ray_is_not_started_outside_its_namespace(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # so that a broken guard starts nothing
    with pytest.raises(RuntimeError, match="run_isolated"):
        start_ray()


def test_args_may_be_strings_and_paths_become_absolute(bundle, monkeypatch):
    monkeypatch.chdir(bundle.path.parent)
    args = {"bundle": bundle.path.name, "threads": "3", "prefix_cache": "false"}
    settings, _ = read_settings(args | {"api_key_file": "key"})
    assert (settings.start.bundle, settings.start.threads) == (str(bundle.path), 3)
    assert not settings.start.limits.prefix_cache
    assert settings.api_key_file == str(bundle.path.parent / "key")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"thread": 2}, "unknown field `thread`.*it takes bundle, policy"),
        ({"threads": 0}, "threads"),
        ({"max_gap": "nan"}, "max_gap"),
        ({"policy": "fixed:9"}, "9"),
        ({"proposer": "oracle"}, "proposer"),
        ({"bundle": "nowhere"}, "nowhere"),
    ],
)
def test_wrong_args_are_named(bundle, args, cause):
    with pytest.raises(UserError, match=cause):
        read_settings({"bundle": str(bundle.path)} | args)


@pytest.mark.parametrize(
    ("slots", "requests", "running", "kv_used", "wanted"),
    [
        (256, 100, 100, 0.1, 1),  # short requests, which a GPU takes in its stride
        (256, 256, 256, 0.3, 2),
        (256, 8, 8, 0.9, 2),  # a few long ones fill its KV
        (256, 24, 8, 0.9, 4),  # and others wait for pages
        (4, 8, 4, 0.1, 3),
        (4, 0, 0, 0.0, 0),
    ],
)
def test_replicas_follow_the_share_of_slots_or_kv_that_is_needed(
    slots, requests, running, kv_used, wanted
):
    pages = Pages(1000, free=0, cached=round(1000 * (1 - kv_used)))  # cached pages are no load
    load = load_of(requests, slots, SimpleNamespace(running=running, pages=pages))
    assert math.ceil(replicas_for({"load": {"a": load}, "slots": {"a": slots}})) == wanted


def test_the_routers_queue_counts_and_a_replica_that_has_not_reported_stays():
    metrics = {"load": {"a": 0.7}, "slots": {"a": 10}}
    assert replicas_for(metrics, queued=14) == pytest.approx(3)
    assert replicas_for(metrics, replicas=2) == replicas_for({}, replicas=2) == 2


def replicas_for(metrics, queued=0, replicas=1):
    counts = {"current_num_replicas": replicas, "target_num_replicas": replicas}
    context = SimpleNamespace(aggregated_metrics=metrics, total_queued_requests=queued, **counts)
    return ByLoad(0.7)(context)[0]


def test_a_release_is_refused(bundle, monkeypatch):
    monkeypatch.setattr(Bundle, "is_release", True)
    with pytest.raises(UserError, match="is a release"):
        read_settings({"bundle": str(bundle.path)})


def test_a_node_with_another_bundle_at_the_path_is_refused(bundle):
    settings, _ = read_settings({"bundle": str(bundle.path)})
    assert open_same(settings, bundle.manifest.id).path == bundle.path
    with pytest.raises(UserError, match="not the bundle that was deployed"):
        open_same(settings, "0" * 64)


def test_a_conversation_is_named_by_its_opening(bundle):
    jobs = Jobs(bundle)

    def name(**fields):
        return conversation_of(jobs.make(msgspec.convert(fields, Request)))

    def chat(*texts):
        roles = ["system", "user", "assistant", "user"]
        return name(
            messages=[{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
        )

    assert chat("Be brief", "Hi") == chat("Be brief", "Hi", "Hello", "Go on")
    assert len({chat("Be brief", "Hi"), chat("Be brief", "Ho"), chat("Be kind", "Hi")}) == 3
    assert name(prompt_ids=[5] * 256) == name(prompt_ids=[5] * 256 + [6]) != name(prompt_ids=[6])


def report(replica, restarts, tokens):
    blank = dict.fromkeys(Stats.__struct_fields__, 0)
    counts = {"rounds_by_k": {len(replica): tokens}, "reached_by_depth": [tokens, 1]}
    rest = {"rounds_by_proposer": {}, "accepted_by_depth": [0, 0], "cache_states": {}}
    now = {"tokens": tokens, "running": 1, "pages": Pages(8, 4, 2)}
    return Report(replica, restarts, Stats(**blank | counts | rest | now))


def test_counters_never_fall_and_gauges_are_those_of_the_living():
    totals = Totals()
    assert totals.update([]) is None
    both = totals.update([report("a", 0, 10), report("bb", 0, 20)])
    assert (both.tokens, both.running, both.pages) == (30, 2, Pages(16, 8, 4))
    assert (both.rounds_by_k, both.reached_by_depth) == ({1: 10, 2: 20}, [30, 2])
    restarted = totals.update([report("a", 1, 3)])
    assert (restarted.tokens, restarted.running, restarted.pages) == (33, 1, Pages(8, 4, 2))
    returned = totals.update([report("a", 1, 4), report("bb", 0, 25)])
    assert (returned.tokens, totals.restarts) == (39, 1)
