"""A start on a short check and estimated costs, and what finishes it."""

import contextlib
import re
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from engine.control.names import make_policy
from graphs.backends import cpu, cpu_packing
from graphs.build import estimate, profiler
from graphs.build.early import EarlyStart, shortened
from graphs.build.prepared import is_prepared, prepare
from graphs.errors import UserError
from graphs.memory import all_weights
from graphs.models.model import Model
from graphs.program.ops import op_name, operands
from graphs.programs import all_programs
from tests.checkpoints import CONFIG, build, write_checkpoint
from tests.simulated import SPEC, scripts, simulation, surface


def kernels(spec):
    """For each program, its ops with all that they are given but a layer's number."""
    weights = all_weights(spec)

    def general(value):
        if value in weights:
            return re.sub(r"\.\d+\.", ".", value), weights[value].shape, weights[value].format
        return value

    def described(op):
        given = operands(op).items()
        return op_name(op), *((name, general(one)) for name, one in given if name != "layer")

    return {name: {*map(described, ops)} for name, ops in all_programs(spec).items()}


@pytest.mark.parametrize(
    ("windows", "formats", "kept"),
    [
        ([None] * 12, {}, 2),
        ([None, None, 8] * 4, {}, 6),
        ([None] * 12, {"6.down": "int4"}, 8),
        ([None] * 11 + [8], {}, 12),
    ],
    ids=["alike", "a window in three", "one other format", "the last differs"],
)
def test_the_short_programs_run_every_kernel_of_the_whole(windows, formats, kept):
    model = Model.from_config("", CONFIG)
    first = model.architecture.layers[0]
    layers = tuple(replace(first, mixer=replace(first.mixer, window=one)) for one in windows)
    model = Model("", replace(model.architecture, layers=layers), "int8", formats)
    spec = replace(SPEC, target=model, draft=None)
    short, whole = kernels(shortened(spec)), kernels(spec)
    assert len(shortened(spec).target.architecture.layers) == kept
    assert all(whole[name] <= short[name] for name in whole)


@pytest.fixture(scope="module")
def deep(tmp_path_factory, draft):
    folder = tmp_path_factory.mktemp("deep")
    return build(write_checkpoint(folder / "model", num_hidden_layers=5), folder / "bundle", draft)


@pytest.fixture
def fresh(deep, tmp_path, monkeypatch):
    monkeypatch.setattr(profiler, "_MOST_BLOCKS", profiler.LEAST_BLOCKS)
    copy = shutil.copytree(deep.path, tmp_path / "bundle", ignore=lambda *_: ["measured"])
    return type(deep)(copy)


def start(bundle):
    early = EarlyStart(bundle, 1)
    ready, runner = early.load(None, 0)
    runner.device.close()
    return early, ready


def spoil(monkeypatch, change, layer):
    """Alters what one program gives, if it runs this layer."""
    load = cpu.load

    def spoilt(recipe, *given):
        device = load(recipe, *given)
        replay, runs = device.replay, f"target.{layer}." in str(recipe.programs.get("round-b1-k2"))

        def altered(name):
            replay(name)
            if runs and name == "round-b1-k2":
                device.arrays["target.logits"][:] = change(device.arrays["target.logits"])

        device.replay = altered
        return device

    monkeypatch.setattr(cpu, "load", spoilt)


def one_bit(logits):
    return np.nextafter(logits, np.inf)


def test_an_early_start_stores_no_check_or_profile_until_it_is_finished(fresh, deep, monkeypatch):
    early, ready = start(fresh)
    assert ready.check == prepare(deep, 1).check
    assert [path.name[:5] for path in fresh.path.glob("measured/*/*")] == ["early"]
    with monkeypatch.context() as patch:
        patch.delattr(cpu.CpuDevice, "replay")
        assert start(fresh)[1].profile == ready.profile
    assert early.finish(lambda: False).profile == prepare(fresh, 1).profile != ready.profile
    assert sorted(path.name[:5] for path in fresh.path.glob("measured/*/*")) == ["check", "profi"]


def test_the_checks_and_timings_of_an_early_start_share_the_serving_weights(fresh, monkeypatch):
    packs, pack_all = [], cpu_packing.pack_all
    monkeypatch.setattr(cpu_packing, "pack_all", lambda *given: packs.append(1) or pack_all(*given))
    early = EarlyStart(fresh, 1)
    with contextlib.closing(early.load(None, 0)[1].device):
        assert early.finish(lambda: False)
    assert len(packs) == 2  # the target's and the draft's
    early.load(None, 0)[1].device.close()
    assert len(packs) == 4  # as nothing outlived the last device


def test_other_bits_in_the_short_check_leave_the_verdict_to_the_full_one(fresh, monkeypatch):
    spoil(monkeypatch, one_bit, layer=0)
    assert start(fresh)[1].check.equality.unequal == ["round-b1-k2"] and is_prepared(fresh, 1)


def test_a_program_that_is_wrong_never_serves(fresh, monkeypatch):
    spoil(monkeypatch, np.negative, layer=0)
    with pytest.raises(UserError, match="round-b1-k2 disagrees"):
        start(fresh)


@pytest.mark.parametrize("change", [one_bit, np.negative])
def test_what_only_the_full_check_finds_holds_for_every_later_start(change, fresh, monkeypatch):
    spoil(monkeypatch, change, layer=4)
    early, ready = start(fresh)
    assert ready.check.equality.promise == "token-equal" and early.finish(lambda: False) is None
    refusal = pytest.raises(UserError, match="disagrees")
    with contextlib.nullcontext() if change is one_bit else refusal:
        assert start(fresh)[1].check.equality.promise == "bounded"


def test_a_profile_goes_on_where_it_was_ended_and_keeps_no_sample_that_was_paused(
    fresh, monkeypatch
):
    runs, asked = [], []

    def run(bench, trial):
        if len(runs) == 20:
            runs.append(None)
            raise KeyboardInterrupt
        runs.append(trial)
        return (1e6, 1e6) if len(runs) == 7 else (1.0, 1.0)

    def was_paused():
        asked.append(len(runs))
        return asked[-2:] == [6, 7]

    start(fresh)
    monkeypatch.setattr(profiler.Bench, "_run", run)
    with pytest.raises(KeyboardInterrupt):
        start(fresh)[0].finish(was_paused)
    found = start(fresh)[0].finish(was_paused).profile.surface
    samples = [ms for cell in found.cells for ms in cell.samples_ms]
    # Only the paused run and the interrupted one were repeated.
    assert set(samples) == {1.0} and len(runs) == len(samples) + len(found.residuals) + 2


def estimated(truth, errors):
    trials = estimate.trials(SPEC)
    exact = [truth.costs[name].ms(rows, tokens) for name, rows, tokens in (t.shape for t in trials)]
    # So small that its bytes say nothing of its cost, which only the timings can then tell.
    small = replace(SPEC.draft.architecture, hidden=2, vocab=2)
    spec = replace(SPEC, draft=replace(SPEC.draft, architecture=small))
    return estimate.extrapolate(spec, dict(zip(trials, exact * errors(len(trials)), strict=True)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("rate", "concurrency"), [(0.0, 1), (0.0, 8), (0.8, 1)])
def test_on_costs_from_noisy_timings_drafts_are_safe_and_still_used(rate, concurrency, seed):
    """`off` has the true costs, as has the device."""
    truth, work = surface(draft_ms=20 if not rate else 5), scripts(16, rate)
    guess = estimated(truth, lambda count: np.random.default_rng(seed).lognormal(0, 0.15, count))
    run = simulation("adaptive", work, truth)
    run.core.use(make_policy("adaptive", SPEC, guess))
    ours = run.closed_loop(concurrency).goodput
    plain = simulation("off", work, truth).closed_loop(concurrency).goodput
    assert ours > (1.3 if rate else 0.97) * plain
