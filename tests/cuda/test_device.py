"""The CUDA back end's use of the driver, and its kernels' edges, on the stand-in."""

import os
from functools import partial

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from graphs.backends import OTHER_BITS, Recipe, get_backend, no_progress
from graphs.backends.cuda import cublas, driver, pipelines, tiling, transfers, tuner
from graphs.backends.cuda.launches import LAUNCHES_FILE, Choice, Launches
from graphs.backends.cuda.lowering import lower
from graphs.backends.cuda.memory import Memory
from graphs.backends.cuda.pipelines import Pipeline
from graphs.build.prepared import open_rig
from graphs.build.selfcheck import first_logits, relative_error
from graphs.errors import UserError
from graphs.memory import all_weights, declare
from graphs.program.buckets import Bucket
from graphs.program.ops import Attention, Begin, Rope
from graphs.programs import all_programs
from graphs.rig import ENDLESS, Lane
from graphs.runner import Cursor, Piece, empty_plan
from plugins.records import MAX_K, Task
from tests.standin import driver as standin
from tests.standin import interpreter, memory
from tests.standin.cublas import Library
from tests.standin.process import on_standin
from tools.selftest.harness import Subject
from tools.selftest.models import TINY, made_up, make_spec, random_weights, tiny

ONE_LAYER = tiny(layers=1)
SPLIT_AND_TIED = tiny(layers=1, intermediate=1030, tied=True)
ROUND_SIZED = tiny(layers=1, hidden=64, intermediate=64, heads=2, kv_heads=1, head_dim=16)


def subject(name="small", format="bf16", shape=ONE_LAYER):
    return Subject(name, make_spec(shape, None, format, (1,), (0, 3), (8,), 800), random_weights)


@on_standin
def test_a_round_is_one_launch_between_two_copies(harness):
    with harness.rig(subject()) as rig:
        rig.start(0, np.arange(3, dtype=np.int32))
        before, allocations = standin.calls.copy(), dict(memory.device.sizes)
        rig.round(Bucket(1, 3, False), [Lane(0, drafts=[1, 2])])
        assert memory.device.sizes == allocations
        work = ["cuMemcpyHtoDAsync", "cuGraphLaunch", "cuMemcpyDtoHAsync"]
        waiting = ["cuEventRecord", "cuEventSynchronize"]
        assert standin.calls - before == dict.fromkeys(work + waiting, 1)
    assert not memory.device.sizes
    assert not any(isinstance(one, standin.Executable) for one in standin.objects.values())


@on_standin
def test_copies_larger_than_the_staging_memory_arrive_whole(harness):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfers, "STAGING_BYTES", 256)
        with harness.rig(subject()) as rig:
            values = np.arange(4 * TINY.vocab, dtype=np.float32)
            for start in range(0, 100, 10):
                rig.device.write("target.logits", values[start : start + 10], start)
            rig.device.write("target.logits", values[100:], 100)
            np.testing.assert_array_equal(rig.device.read("target.logits", 4).ravel(), values)


@on_standin
def test_splits_give_the_same_bits_however_programs_share_them(harness):
    """Four splits, of which only the later rows of the tile reach the last."""
    found, prompt = [], np.arange(767, dtype=np.int32) % 50
    for sharers in (1, 2, 4):
        model = subject(f"shared by {sharers}")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tiling, "shares", partial(lambda n, *_: n, sharers))
            harness.recipe(model)
        with harness.with_oracle(model) as rigs:
            shape, dtype = declare(model.spec, rigs[0].runner.pages)["target.pool"]
            pool = np.random.default_rng(0).standard_normal(shape).astype(dtype)
            logits = []
            for rig in rigs:
                rig.device.write("target.pool", pool)
                rig.load(0, prompt)
                rig.round(Bucket(1, 3, False), [Lane(0, drafts=[1, 2, 3])])
                logits.append(rig.logits()[0])
        assert relative_error(*logits) < 0.01
        found.append(logits[0].tobytes())
    assert len(set(found)) == 1


@on_standin
def test_uneven_lanes_attend_across_tiles_however_many_heads_share_their_keys(harness):
    """With 5 heads a tile has twelve rows; with 66, a row has two programs."""
    text, sizes = np.arange(30, dtype=np.int32), (27, 9, 1)
    lanes = [Lane(i, piece=Piece(Task.SCORE, 0, text[i : i + n + 1])) for i, n in enumerate(sizes)]
    for heads in (5, 66):
        shape = tiny(layers=1, vocab=32, hidden=64, heads=heads, kv_heads=1, head_dim=16)
        model = made_up(f"{heads} heads", shape, None, "fp32", (3,), (0,), (34,), 34)
        with harness.with_oracle(model) as rigs:
            for rig in rigs:
                for slot in range(3):
                    rig.load(slot, text[:1])
                rig.round(model.spec.mixed(34), lanes)
            ours, truth = (np.concatenate(rig.logits()) for rig in rigs)
        assert len(ours) == sum(sizes) and max(map(relative_error, ours, truth)) < 0.005


@on_standin
def test_begin_lays_out_many_lanes_and_long_pieces_as_the_reference_does(harness):
    spec = make_spec(ROUND_SIZED, ROUND_SIZED, "bf16", (40,), (0, 3), (2048,), 2048)
    bucket, random = spec.mixed(2048, drafted=True), np.random.default_rng(0)
    begin = all_programs(spec)[bucket.name][0]
    folder = harness.folder / "begin"
    folder.mkdir(parents=True)
    recipe = Recipe(spec, {bucket.name: [begin]}, random_weights(spec), "sm_89", folder)
    harness.backend.derive(recipe, no_progress)

    text, plan = random.integers(100, size=2048, dtype=np.int32), empty_plan(40)
    plan["slot"], plan["depth"] = random.permutation(40), random.integers(5, size=40)
    plan["hosted"], plan["drafts"] = random.integers(2, size=40), text[:MAX_K]
    plan["slot"][[0, 17]] = -1
    pieces = {
        3: Piece(Task.CACHE, 5, text[:900]),
        20: Piece(Task.SCORE, 7, text[:201]),
        39: Piece(Task.DECODE, 0, text[:300]),
    }
    used = {"lanes": 40, "target.sampled": bucket.samples, "draft.sampled": 40, "draft.rows": 80}
    used |= {"target.rows": bucket.rows, "target.moves": bucket.rows, "draft.moves": 160}
    found = []
    for backend in (harness.backend, get_backend("reference")):
        with open_rig(backend, recipe, 16, 1) as rig:
            for slot in range(40):
                cursor = Cursor(text[: 301 + slot], 1, draft_length=300 + slot - slot % 3)
                rig.runner.load(slot, ENDLESS, cursor)
            rig.runner.launch(bucket, plan, pieces=pieces).results()
            found.append({name: rig.device.read(name, rows) for name, rows in used.items()})
    for name in used:
        ours, truth = (one[name] for one in found)
        live = truth["slot"] >= 0
        assert not live.all() and live.any() == (name != "draft.moves"), name  # verify marks those
        np.testing.assert_array_equal(ours["slot"], truth["slot"], name)
        np.testing.assert_array_equal(ours[live], truth[live], name)


@on_standin
def test_a_mixed_launch_reads_no_matrix_for_rows_that_are_all_padding(harness):
    spec, read = make_spec(ROUND_SIZED, ROUND_SIZED, "bf16", (2,), (0, 1), (2,), 4), set()
    interpreter.overlap.load = read.update
    with harness.rig(Subject("probed", spec, random_weights)) as rig:
        rig.round(spec.mixed(2, drafted=True), [Lane(0, piece=Piece(Task.CACHE, 0, [1, 2]))])
        matrices = (name for name, weight in all_weights(spec).items() if weight.matrix)
        touched = [name for name in matrices if rig.device._addresses[name] in read]
    # Nothing samples, so the one layer is wanted only for its keys and values.
    assert touched == ["target.embed", "target.0.qkv"]


@on_standin
def test_every_weight_format_agrees_with_the_reference(harness):
    for format, bound in {
        "fp16": 0.002,
        "fp32": 0.002,
        "int8": 0.02,
        "int4": 0.02,
        "fp8": 0.02,
    }.items():
        with harness.with_oracle(subject(format, format, SPLIT_AND_TIED)) as (rig, oracle):
            assert relative_error(first_logits(rig)[0], first_logits(oracle)[0]) < bound


@on_standin
@pytest.mark.parametrize("format", ["bf16", "int4"])
def test_wide_tiles_that_share_their_splits_or_sum_them_alone_keep_the_bits(harness, format):
    """Its outputs end inside a program, and its inputs inside a split."""
    ways = [Pipeline(64, 128, 128, 2, 8), Pipeline(64, 128, 128, 2, 8, alone=True)]
    pipelines.offered = lambda weight, *_: (64, [pipelines.usual(weight), *ways])
    shape = tiny(layers=1, hidden=136, intermediate=1030, vocab=32)
    model = made_up(f"wide {format}", shape, None, format, (1,), (0,), (8,), 9)
    sites = lower(model.spec, all_programs(model.spec), "sm_89")[0].sites
    found, piece = set(), Piece(Task.SCORE, 0, range(8))
    for tuning in [{}, *({s: one.name for s in sites if "linear" in s} for one in ways)]:
        with open_rig(harness.backend, harness.recipe(model), 9, 1, tuning) as rig:
            rig.load(0, np.zeros(1, np.int32))
            rig.round(model.spec.mixed(8), [Lane(0, piece=piece)])
            logits = rig.logits()[0]
            assert np.isfinite(logits).all() and logits.any()
            found.add(logits.tobytes())
    assert len(found) == 1


@on_standin
def test_one_long_request_among_short_ones_is_shared_out_and_they_are_not(harness):
    spec = make_spec(ROUND_SIZED, None, "bf16", (300,), (0, 1), (2,), 4096)
    name, lengths = "round-b300-k1", [4000, *[200] * 299]
    program = [op for op in all_programs(spec)[name] if isinstance(op, Begin | Rope | Attention)]
    folder = harness.folder / "shares"
    folder.mkdir(parents=True)
    recipe = Recipe(spec, {name: program}, random_weights(spec), "sm_89", folder)
    harness.backend.derive(recipe, no_progress)
    with open_rig(harness.backend, recipe, 16, 1) as rig:
        launches = rig.device.launches.programs[name]
        launches[:] = [one for one in launches if not one.kernel.startswith(("rope", "attention"))]
        rig.device.retune({}, [name])
        for slot, length in enumerate(lengths):
            rig.runner.load(slot, ENDLESS, Cursor(np.zeros(length, np.int32), 1))
        # A lane of one row first, so that another straddles the kernel's blocks of rows.
        rig.round(Bucket(300, 1, False), [Lane(s, drafts=[1] * (s > 0)) for s in range(300)])
        size = rig.device.launches.scratch["scratch.shares.0"]
        words = rig.device._transfers.download(rig.device._addresses["scratch.shares.0"], size)
    records = words.view(np.int32).reshape(-1, tiling.SHARE_WORDS)
    slot, *_, row, height, split, size, _ = records[1 : 1 + records[0, 0]].T.tolist()
    assert slot == [0, 0, 0, *range(300)] and row[3:] == list(range(0, 599, 2))
    assert height == [1] * 4 + [2] * 299
    assert (split[:5], size[0]) == ([0, 5, 10, 15, 0], 5)  # 315 splits, for 64 shares


@on_standin
def test_overlapped_launches_keep_the_rules_and_the_bits(harness):
    os.environ["STANDIN_SM"] = "90"
    for format in ("bf16", "int4"):
        spec = make_spec(ROUND_SIZED, ROUND_SIZED, format, (2,), (0, 1), (16,), 24)
        recipe, found = harness.recipe(Subject(f"sm_90 {format}", spec, random_weights)), []
        for tuning in ({}, {"overlap": "on"}):
            with open_rig(harness.backend, recipe, 24, 1, tuning) as rig:
                rig.start(0, np.arange(17, dtype=np.int32))
                rig.round(Bucket(2, 1, True), [])
                rig.round(Bucket(2, 1, True), [Lane(0)])
                logits = rig.logits()[:1]
                rig.load(1, np.zeros(1, np.int32), replace(ENDLESS, logprobs=1))
                scored = Lane(1, piece=Piece(Task.SCORE, 0, [1, 2, 3]))
                rig.round(spec.mixed(16, drafted=True), [scored, Lane(0)])
                found.append(np.concatenate(logits + rig.logits()).tobytes())
        assert found[0] == found[1]


@on_standin
def test_the_tuner_takes_what_is_fastest_unless_it_changes_bits(harness):
    """On a clock that runs as the test says, with one choice that computes something else."""
    tiling.LEAST_TUNED, tuner.SAMPLES = 128 * 64, 1
    pipelines._BF16 = {16: [Pipeline(16, 64, 128, 3), Pipeline(16, 64, 64, 3)]}
    spec = make_spec(ROUND_SIZED, None, "bf16", (1,), (0,), (2,), 4)
    recipe = harness.recipe(Subject("tuned", spec, random_weights))
    path = recipe.folder / LAUNCHES_FILE
    launches = msgspec.json.decode(path.read_bytes(), type=Launches)
    by_weight = {one.arguments.get("weight"): one.site for one in launches.programs["round-b1-k0"]}
    tuned = by_weight["target.0.gate_up"]
    usual, slow, fast = launches.sites[tuned].items()
    assert len(launches.sites[by_weight["target.0.output"]]) == 1
    launches.sites[tuned] = dict([usual, slow, fast, ("wrong", replace(usual[1], rows=-1))])
    for site in launches.sites.keys() - {tuned}:
        launches.sites[site] = dict([next(iter(launches.sites[site].items()))])
    applied = Choice.applied_to
    Choice.applied_to = lambda one, launch: (
        replace(launch, arguments=launch.arguments | {"x": "target.attended"})
        if one.rows == -1
        else applied(one, launch)
    )
    path.write_bytes(msgspec.json.encode(launches))
    clock = iter([0, 10, 0, 11, 0, 9, 0, 1]).__next__
    assert tuner.tune(recipe, no_progress, clock) == {
        tuned: fast[0],
        tuned + OTHER_BITS: "wrong",
    }


@on_standin
def test_the_tuner_can_time_every_program_and_sees_the_same_bits_each_time(harness):
    tuner.SAMPLES = 1
    spec = make_spec(ROUND_SIZED, ROUND_SIZED, "bf16", (2,), (0, 1), (2,), 5)
    with harness.rig(Subject("timed", spec, random_weights)) as rig:
        probe = tuner._Probe(rig, lambda: 0)
        sums = [[probe.run(name)[1] for name in all_programs(spec)] for _ in range(2)]
    assert sums[0] == sums[1] and len(set().union(*sums[0])) == len(sums[0])


@on_standin
def test_cublas_is_offered_only_with_fast_numerics_and_agrees_with_the_reference(harness):
    cublas.open_library = Library
    spec = make_spec(SPLIT_AND_TIED, ONE_LAYER, "bf16", (1,), (0, 1), (8,), 16)
    exact = lower(spec, all_programs(spec), "sm_89")[0].sites
    assert not any("cublas" in choices for choices in exact.values())
    model = Subject("fast", replace(spec, numerics="fast"), random_weights)
    tuning = {site: "cublas" for site in exact if site.startswith("linear")}
    assert len(tuning) >= 5
    with open_rig(harness.backend, harness.recipe(model), 16, 1, tuning) as rig:
        ours = first_logits(rig)
    with harness.with_oracle(model) as (_, oracle):
        assert max(map(relative_error, ours, first_logits(oracle))) < 0.02


@on_standin
def test_unloading_the_draft_frees_its_memory_and_leaves_the_target_whole(harness):
    spec = make_spec(ROUND_SIZED, ROUND_SIZED, "bf16", (1,), (0, 1), (16,), 24)
    with harness.rig(Subject("unloaded", spec, random_weights)) as rig:
        found, before = [], memory.device.used
        for _ in range(2):
            rig.start(0, np.arange(1, dtype=np.int32))
            rig.round(Bucket(1, 0, False), [Lane(0)])
            found.append(rig.logits()[0].tobytes())
            rig.device.unload_draft()
        parts = declare(spec, rig.runner.pages) | all_weights(spec)
        drafts = sum(part.nbytes for name, part in parts.items() if name.startswith("draft."))
        assert found[0] == found[1] and before - memory.device.used >= 0.9 * drafts


@on_standin
def test_running_out_of_device_memory_is_a_clear_error(harness):
    recipe = harness.recipe(subject())
    with pytest.raises(UserError, match="lower --kv-tokens"):
        harness.backend.load(recipe, 10**7, 1, {})
    assert not memory.device.sizes


@on_standin
def test_the_stand_in_refuses_what_a_driver_would_get_wrong(harness):
    driver.use_gpu()
    held, stream, refused = Memory(), driver.call("cuStreamCreate", 1), driver.CudaError
    address, pinned, pageable = held.on_device(64), held.pinned(64), np.zeros(64, np.uint8)
    for source, size in ((pageable, 64), (pinned, 65)):
        with pytest.raises(refused):
            driver.call("cuMemcpyHtoDAsync", address, source.ctypes.data, size, stream)
    driver.call("cuMemsetD8Async", address, 7, 64, stream)
    driver.call("cuMemcpyDtoHAsync", pinned.ctypes.data, address, 64, stream)
    assert pinned[0] != 7, "work must wait until the host does"

    driver.call("cuStreamBeginCapture", stream, driver.cu.CUstreamCaptureMode(1))
    with pytest.raises(refused, match="CAPTURE"):
        driver.call("cuStreamSynchronize", stream)
    with pytest.raises(UserError, match="Capture"):
        held.on_device(64)
    driver.call("cuStreamEndCapture", stream)
    driver.call("cuStreamSynchronize", stream)
    assert pinned[0] == 7

    with harness.rig(subject()) as rig, pytest.raises(refused):
        rig.start(0, np.array([10**6, 1], np.int32))  # a token far past the embedding
        rig.runner.wait()
