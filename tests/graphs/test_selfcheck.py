"""The self-check must notice a back end that is wrong."""

import numpy as np
import pytest
from msgspec.structs import replace

from graphs.backends import OTHER_BITS, cpu, no_progress
from graphs.build.prepared import check_backend, open_rig, prepare
from graphs.build.profiler import time_programs
from graphs.build.selfcheck import CHECK_TOKENS, check_equality
from graphs.errors import UserError
from tests.checkpoints import build, write_checkpoint
from tests.driving import rig_of


def spoil(monkeypatch, program, change):
    """Alters the logits that the host sees after `program` and the round that follows it."""
    replay, history = cpu.CpuDevice.replay, []

    def spoilt(device, name):
        replay(device, name)
        history.append(name)
        if name == program or (history[-2:-1] == [program] and program.startswith("prefill")):
            device.arrays["target.logits"][:] = change(device.arrays["target.logits"])

    monkeypatch.setattr(cpu.CpuDevice, "replay", spoilt)


@pytest.mark.parametrize("program", ["round-b4-k3", "draft-b2-k1"])
def test_one_wrong_bit_makes_the_promise_bounded(program, bundle, monkeypatch):
    spoil(monkeypatch, program, lambda logits: np.nextafter(logits, np.inf))
    with rig_of(bundle) as rig:
        found = check_equality(rig, no_progress)
    assert (found.promise, found.unequal) == ("bounded", [program])
    assert 0 < found.largest_difference < 1e-5


def test_a_wrong_prefill_is_refused(bundle, monkeypatch):
    spoil(monkeypatch, "prefill-target-16", np.negative)
    with rig_of(bundle) as rig, pytest.raises(UserError, match="prefill-target-16 disagrees"):
        check_equality(rig, no_progress)


@pytest.fixture(scope="module")
def wide(tmp_path_factory, draft):
    folder = tmp_path_factory.mktemp("wide")
    target = write_checkpoint(folder / "target", max_position_embeddings=1024)
    options = {"batch": (1, 64), "k": (0, 1), "prefill": (16, 1024), "max_context": 1024}
    return prepare(build(target, folder / "bundle", draft, **options), 1).recipe


def test_many_slots_are_checked_in_few_launches_and_timed_in_few_pages(wide, monkeypatch):
    replay, launches = cpu.CpuDevice.replay, []
    monkeypatch.setattr(cpu.CpuDevice, "replay", lambda *given: launches.append(replay(*given)))
    with open_rig(cpu, wide, CHECK_TOKENS, 1) as rig:
        assert check_equality(rig, no_progress).promise == "token-equal"
        assert len(launches) < 32 and rig.runner.pages == 63 * 18 + 64
        assert "prefill-target-1024" in time_programs(rig, no_progress, least_sweeps=1)


@pytest.mark.parametrize(("program", "row"), [("round-b64-k1", 127), ("prefill-target-1024", 2)])
def test_a_fault_far_down_a_wide_program_is_refused(program, row, wide, monkeypatch):
    """Among the other rows it would pass for rounding. The piece's lies past its first 512."""
    spoil(monkeypatch, program, lambda x: np.where(np.arange(len(x))[:, None] == row, 0, x))
    refused = pytest.raises(UserError, match=f"{program} disagrees")
    with open_rig(cpu, wide, CHECK_TOKENS, 1) as rig, refused:
        check_equality(rig, no_progress)


def test_a_back_end_that_disagrees_with_the_reference_is_refused(bundle, monkeypatch):
    recipe = prepare(bundle, 1).recipe
    monkeypatch.setattr(cpu, "TOLERANCE", 0.01)
    assert check_backend(cpu, recipe, 1, no_progress)[2] < 0.01
    spoil(monkeypatch, "draft-b1-k1", lambda logits: 1.05 * logits)
    with pytest.raises(UserError, match="5% off the reference"):
        check_backend(cpu, recipe, 1, no_progress)


def test_a_tuning_is_kept_only_with_equal_bits_or_fast_numerics(bundle, monkeypatch):
    recipe, tuned, load, loaded = prepare(bundle, 1).recipe, {"site": "choice"}, cpu.load, []
    monkeypatch.setattr(cpu, "tune", lambda *_: tuned)
    monkeypatch.setattr(cpu, "load", lambda *given: loaded.append(given[-1]) or load(*given))

    def outcome(numerics):
        spec = replace(recipe.spec, numerics=numerics)
        tuning, equality, _ = check_backend(cpu, recipe._replace(spec=spec), 1, no_progress)
        return tuning, equality.promise

    assert outcome("exact") == (tuned, "token-equal") and outcome("fast") == (tuned, "bounded")
    spoil(monkeypatch, "round-b4-k3", lambda x: np.nextafter(x, np.inf) if loaded[-1] else x)
    assert outcome("exact") == ({"site" + OTHER_BITS: "choice"}, "token-equal")
    assert outcome("fast") == (tuned, "bounded")


def one_bit(logits):
    return np.nextafter(logits, np.inf)


@pytest.mark.parametrize(
    ("faulty", "change", "dropped"),
    [
        (lambda tuning: "c" in tuning, one_bit, "c"),
        (lambda tuning: "c" in tuning, np.negative, "c"),
        (lambda tuning: "a" in tuning or "e" in tuning, one_bit, "ae"),
        (lambda tuning: "b" in tuning and "d" in tuning, one_bit, "d"),
        (lambda tuning: True, one_bit, ""),
    ],
    ids=["one", "far off", "two", "a pair", "the defaults too"],
)
def test_only_the_choices_at_fault_are_dropped(faulty, change, dropped, bundle, monkeypatch):
    recipe, load, loaded = prepare(bundle, 1).recipe, cpu.load, []
    tuned = dict.fromkeys("abcde", "fast") | {"c" + OTHER_BITS: "tall"}
    monkeypatch.setattr(cpu, "tune", lambda *_: tuned)
    monkeypatch.setattr(cpu, "load", lambda *given: loaded.append(given[-1]) or load(*given))
    spoil(monkeypatch, "round-b4-k3", lambda x: change(x) if faulty(loaded[-1]) else x)
    tuning, equality, _ = check_backend(cpu, recipe, 1, no_progress)
    refused = {site + OTHER_BITS: "tall fast" if site == "c" else "fast" for site in dropped}
    assert tuning == {site: one for site, one in tuned.items() if site not in [*dropped]} | refused
    assert equality.promise == ("token-equal" if dropped else "bounded")
