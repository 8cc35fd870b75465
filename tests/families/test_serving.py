"""Speculation, batching, preemption and the prefix cache change no bit of any family's answer."""

import shutil

import numpy as np
import pytest

from engine.request import Submit
from graphs.build.early import EarlyStart
from graphs.build.prepared import is_prepared, prepare
from graphs.bundle.source import Bundle
from graphs.program.buckets import Bucket
from graphs.rig import Lane
from graphs.sampling import Sampling
from tests.checkpoints import build
from tests.driving import drain, engine, generate, make_core, rig_of, tokens_of
from tests.families.models import FAMILIES, add_mtp, write_family
from tools.selftest import families
from tools.selftest.harness import Harness
from tools.selftest.packing import check_packings
from tools.selftest.steps import all_steps

TEXT = np.random.default_rng(0).integers(2, 258, size=120).tolist()
HOT = {"temperature": 3.0, "max_tokens": 140}
REQUESTS = [
    (TEXT[:1], Sampling(max_tokens=40, repetition_penalty=1.3)),
    (TEXT[:90], Sampling(**HOT, seed=1)),
    (TEXT[:80] + [7, 8] * 9, Sampling(**HOT, seed=2)),
    (TEXT, Sampling(**HOT, seed=3)),
]
SHAPES = {"batch": (1, 4), "k": (1, 3), "prefill": (5, 40), "tree": (6,), "max_context": 288}
FORMATS = dict(zip(FAMILIES, ["int8", "bf16", "int4"] * len(FAMILIES), strict=False))


def check_drafts_beside_prompts(rig):
    """There, the rows that sample are copied before the drafter has given them their tokens."""
    prompt = np.array(TEXT[:20], np.int32)
    rig.start(0, prompt)
    rig.round(rig.spec.mixed(5, drafted=True), [Lane(0)])
    ours, drafts = rig.logits()[0], rig.device.read("target.rows", 4)["token"][1:].tolist()
    rig.start(0, prompt)
    rig.round(Bucket(1, 3, False), [Lane(0, drafts=drafts)])
    assert any(drafts) and ours.tobytes() == rig.logits()[0].tobytes()


@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_and_logit_bits_are_those_of_plain_decoding(name, draft, tmp_path):
    model = write_family(tmp_path / "model", name)
    if name == "qwen3.5-moe":
        model, draft = add_mtp(model), None
    bundle = build(model, tmp_path / "bundle", draft, weights=FORMATS[name], **SHAPES)
    assert prepare(bundle, 1).check.equality.promise == "token-equal"
    shutil.rmtree((fresh := shutil.copytree(bundle.path, tmp_path / "fresh")) / "measured")
    EarlyStart(Bundle(fresh), 1).load(None, 0)[1].device.close()
    assert not is_prepared(Bundle(fresh), 1), "the short check did not pass"
    with rig_of(bundle, threads=2) as rig:
        check_packings(rig, seed=0, launches=100)
        check_drafts_beside_prompts(rig)
    expected = [generate(make_core(bundle, prefix_cache=False), [one])[0] for one in REQUESTS]
    for queues, policy in enumerate(["adaptive", "fixed:3@lookup", "fixed:3", "tree:6"]):
        core = make_core(bundle, policy, kv_tokens=288, prefix_cache=True)
        core.runner.device.queues = bool(queues % 2)
        assert generate(core, REQUESTS) == expected, policy
    assert core.scheduler.preemptions and core.counters.accepted[2] and core.counters.leaves


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory, draft):
    folder = tmp_path_factory.mktemp("hybrid")
    return build(write_family(folder / "model", "qwen3.5"), folder / "bundle", draft, **SHAPES)


def answer(core, prompt):
    core.scheduler.submit(Submit(0, prompt, Sampling(max_tokens=8, temperature=1, seed=1)))
    events = drain(core)[0]
    return tokens_of(events), events[-1].cached_tokens


def test_a_prefix_is_served_from_a_snapshot_near_a_prompts_end_or_where_prompts_part(hybrid):
    cold, warm = (make_core(hybrid, "fixed:3", prefix_cache=cached) for cached in (False, True))
    prompts = [TEXT, TEXT[:115] + TEXT, TEXT[:85] + [3] * 30, TEXT[:85] + [4] * 30]
    for prompt, cached in zip(prompts, [0, 112, 0, 80], strict=True):
        assert answer(warm, prompt) == (answer(cold, prompt)[0], cached)


def test_a_recurrent_state_passes_the_fault_suite(hybrid):
    engine("faults", hybrid.path, "--threads", 1)


def test_a_shape_too_large_to_store_is_timed_with_no_bundle(tmp_path, monkeypatch):
    tiny = families.hybrid()
    monkeypatch.setattr(families, "published", lambda: dict.fromkeys(families.TIMED, tiny))
    figures = all_steps(tiny=False)["timing/hybrid"](Harness("cpu", tmp_path, 1))
    assert {one.name for one in tiny.spec.buckets} <= figures["round_ms"].keys()
    assert not any(tmp_path.glob("*.bundle"))
