"""A row's logits depend on its own tokens alone."""

import numpy as np
import pytest
from msgspec.structs import replace

from graphs.build.prepared import open_rig
from graphs.build.selfcheck import relative_error
from graphs.program.buckets import Bucket
from graphs.rig import Lane
from graphs.sampling import Sampling
from plugins.cpu import _native
from tools.selftest.harness import Harness, Subject
from tools.selftest.models import TINY, UNEVEN, make_spec, random_weights, tiny
from tools.selftest.packing import check_packings

TOKENS = np.random.default_rng(0).integers(TINY.vocab, size=261, dtype=np.int32)
START = 252  # the nine rows from here cross a page's edge and a split's


def subject(name, target, draft, *buckets):
    format, bits = ("int8", 8) if name == "w8a8" else (name, 16)
    spec = replace(make_spec(target, draft, format, *buckets), activation_bits=bits)
    return Subject(name, spec, random_weights)


def odd_sized(format):
    shape = tiny(hidden=75, intermediate=133)
    return subject(format, shape, None, (1, 2, 3, 8), tuple(range(9)), (1, 7, 64), 288)


def scored(rig, batch, width, chunk):
    """The logits after each of the last nine tokens, `width` at a time, in the last lane."""
    slot, bucket, rows = batch - 1, Bucket(batch, width - 1, False), []
    rig.fill("target", slot, TOKENS[: START + 1], size=chunk)
    for start in range(START, len(TOKENS), width):
        rig.fill("target", slot, TOKENS[: start + 1], start=START, size=chunk)
        rig.load(slot, TOKENS[: start + 1])
        for other in range(slot):
            rig.start(other, TOKENS[other : 3 * other + 1])
        others = [Lane(other, drafts=[1] * (other % width)) for other in range(slot)]
        rig.round(bucket, [*others, Lane(slot, drafts=TOKENS[start + 1 : start + width])])
        rows += list(rig.logits()[slot])
    return np.stack(rows[:9])


@pytest.mark.parametrize("isa", _native.isas())
@pytest.mark.parametrize("format", ["bf16", "fp16", "fp32", "int8", "w8a8", "int4"])
def test_width_batch_chunking_and_threads_change_no_bit(format, isa, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTGRAPH_ISA", isa)
    harness, model = Harness("cpu", tmp_path, 1), odd_sized(format)
    with harness.with_oracle(model) as (rig, oracle):
        expected = scored(rig, 1, 1, 64)
        # Two round their activations to eight bits; the others only round K and V.
        error = relative_error(expected, scored(oracle, 1, 9, 64))
        assert error < (0.02 if format in ("w8a8", "int4") else 1e-3)
    for threads, chunk in ((1, 1), (2, 7), (5, 64)):
        with open_rig(harness.backend, harness.recipe(model), 288, threads) as rig:
            for batch in (1, 2, 3, 8):
                for width in range(1, 10) if threads == 1 else (2, 9):
                    found = scored(rig, batch, width, chunk if batch == 1 else 64)
                    assert found.tobytes() == expected.tobytes(), (threads, batch, width)


@pytest.mark.skipif("avx512bw" not in _native.isas(), reason="needs AVX-512")
@pytest.mark.parametrize("format", ["bf16", "int8", "w8a8", "int4"])
def test_avx512_without_vnni_gives_the_bits_of_avx2(format, tmp_path, monkeypatch):
    """Such a processor once ran the AVX2 kernels, and its bundles keep their answers."""
    found = set()
    for isa in ("avx2", "avx512bw"):
        monkeypatch.setenv("DRAFTGRAPH_ISA", isa)
        (tmp_path / isa).mkdir()
        with Harness("cpu", tmp_path / isa, 1).rig(odd_sized(format)) as rig:
            rig.start(0, TOKENS, Sampling(max_tokens=20, temperature=2, top_p=0.9, seed=1))
            rig.round(Bucket(1, 8, False), [Lane(0, drafts=TOKENS[:8])])
            found.add(rig.logits()[0].tobytes() + rig.device.read("target.draws", 9).tobytes())
    assert len(found) == 1


@pytest.mark.parametrize(("format", "threads"), [("w8a8", 1), ("int4", 2), ("bf16", 5)])
def test_any_packing_of_pieces_drafts_and_padding_gives_the_same_bits(format, threads, tmp_path):
    model = subject(format, UNEVEN, tiny(layers=1), (1, 3, 8), (0, 1, 4), (5, 40), 300)
    with Harness("cpu", tmp_path, threads).rig(model) as rig:
        met = check_packings(rig, seed=threads, launches=400)
    assert met == {"cache", "score", "last piece", "drafter", "host", "beyond K", "ended", "hole"}
