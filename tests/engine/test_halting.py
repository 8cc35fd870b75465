"""A drafter that stops when it is unsure changes no answer, and saves the steps that it skips."""

import math
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from engine.control.names import make_policy
from engine.core.loop import Core
from engine.core.messages import Limits
from engine.request import Submit
from graphs.build.options import BuildOptions, make_spec
from graphs.program.buckets import Bucket
from graphs.rig import Lane
from graphs.sampling import Sampling
from tests.checkpoints import build
from tests.driving import drain, make_core
from tests.heads.test_trees import answer, said
from tests.simulated import surface
from tools.plan.device import Clock
from tools.selftest import models
from tools.selftest.harness import Harness, Subject

COUNTING = np.roll(np.eye(models.STATES), 1, axis=1)
UNSURE = [2, 3, 4, 5, 6, 12]  # after these the draft has no idea
KNOWING = 9 * COUNTING * ~np.isin(np.arange(models.STATES), UNSURE)[:, None]


def pair(draft, halts=True):
    """The target counts upwards."""
    shape = models.table_architecture(models.STATES)
    spec = models.make_spec(shape, shape, "bf16", (1, 2), (0, 1, 2, 3, 5, 7), (16,), 1024)
    spec = replace(spec, draft=replace(spec.draft, halts=halts), trees=(7,))
    weights = partial(models.table_weights, target=4 * COUNTING, draft=draft)
    return Subject(f"halts-{halts}", spec, weights)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("tree", [False, True])
def test_a_lane_keeps_the_draft_that_passes_the_budget_and_no_more(backend, tree, tmp_path):
    found = []
    with Harness(backend, tmp_path, 2).rig(pair(KNOWING)) as rig:
        for budget in (1.0, 3.0, 0.0):  # a blind guess takes 2.8 nats
            rig.runner.limit_surprisal(budget)
            rig.start_all({0: np.array([7, 8], np.int32), 1: np.array([1, 2], np.int32)})
            results = rig.round(Bucket(2, 7, True, tree=tree), [Lane(0), Lane(1)])
            assert results["accepted"].tolist() == [4, 0]
            assert (results["leaves"] == tree * results["depth"]).all()
            found.append(results["depth"].tolist())
            live = rig.device.read("target.rows", 16 + 14 * tree)["slot"] >= 0
            assert live.sum() == 2 + (1 + tree) * sum(found[-1])
    assert found == [[5, 1], [7, 4], [7, 7]]


@pytest.fixture(scope="module")
def halting(tmp_path_factory, target, draft):
    options = {"batch": (1, 2), "k": (4,), "tree": (8,), "prefill": (16,)}
    return build(target, tmp_path_factory.mktemp("halting") / "bundle", draft, **options)


@pytest.mark.parametrize(("policy", "threads"), [("fixed:4", 1), ("tree:8", 3)])
def test_tokens_and_logprobs_are_those_of_plain_decoding(policy, threads, halting):
    core = make_core(halting, policy, kv_tokens=256, threads=threads, prefix_cache=True)
    for action in core.policy._actions:
        action.budget = 8.0
    core.policy._learn = lambda seen: depths.update(made for _, _, made in seen.drafts)
    depths = set()
    assert said(answer(core)) == said(answer(make_core(halting)))
    assert len(depths) > 2 and core.scheduler.preemptions and not core.counters.dropped


def serve(subject, folder):
    """Tokens a second under `adaptive`, on a device that takes time only for the steps it runs."""
    with Harness("cpu", folder, 1).rig(subject) as rig:
        clock, device, replay = Clock(), rig.device, rig.device.replay

        def timed(program):
            replay(program)
            steps = device.read("results", 1)["depth"][0] * program.startswith("draft-")
            clock.seconds += (45 + 5 * steps) / 1000

        device.replay = timed
        policy = make_policy("adaptive@model", subject.spec, surface(subject.spec, row_ms=0))
        core = Core(rig.runner, policy, clock, Limits(max_gap_ms=math.inf))
        core.scheduler.submit(Submit(0, [7, 8], Sampling(max_tokens=1000)))
        events = drain(core)[0]
    return 1000 / clock(), events, core


def test_a_drafter_that_knows_when_it_is_wrong_is_faster_for_halting(tmp_path):
    (ours, events, core), (plain, *_) = (serve(pair(KNOWING, on), tmp_path) for on in (True, False))
    assert ours > 1.12 * plain
    assert core.stats().drift.verdict == "steady", "short rounds were taken for a wrong profile"
    [promise], late = core.policy.promises(), events[len(events) // 2 :]
    tokens = np.mean([len(one.tokens) for one in late])
    ms = np.mean([45 + 5 * (one.drafted - one.leaves) for one in late])
    assert (promise.tokens, promise.ms) == pytest.approx((tokens, ms), rel=0.1)


def test_a_drafter_that_is_unsure_and_right_is_soon_left_to_go_on(tmp_path):
    _, events, _ = serve(pair(0.01 * COUNTING), tmp_path)
    assert events[1].drafted < 3
    assert np.mean([one.accepted for one in events[-40:-1]]) > 6


def test_only_a_cpus_draft_model_halts(bundle):
    """Nothing is saved on a GPU, whose graphs run every step."""
    spec = bundle.spec
    assert spec.halts
    assert not make_spec(BuildOptions(backend="reference"), spec.target, spec.draft).halts
