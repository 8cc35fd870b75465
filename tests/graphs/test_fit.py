"""A GPU build with no flags is sized by its card."""

import pytest

from graphs.backends import cuda
from graphs.build.options import BuildOptions, make_spec
from graphs.build.prepared import pool_pages
from graphs.errors import UserError
from graphs.memory import page_bytes
from graphs.models.model import Model
from graphs.programs import all_programs
from tools.selftest.models import LLAMA_1B, LLAMA_8B, TINY


def sized(monkeypatch, gigabytes, shape=LLAMA_8B, **options):
    monkeypatch.setattr(cuda, "card_bytes", lambda _: gigabytes * 10**9)
    options = {"backend": "cuda", "arch": "sm_90"} | options
    return make_spec(BuildOptions(**options), Model("target", shape, "bf16"))


@pytest.mark.parametrize(
    ("gigabytes", "shape", "options", "expected"),
    [
        (85, LLAMA_8B, {}, (256, 4096, 32768)),
        (25, LLAMA_8B, {}, (32, 2048, 32768)),
        (21, LLAMA_8B, {}, (16, 1024, 8192)),
        (25, LLAMA_8B, {"weights": "int4", "kv": "fp8"}, (256, 4096, 32768)),
        (8, LLAMA_1B, {}, (64, 2048, 32768)),
        (85, LLAMA_8B, {"batch": (3,), "max_context": 500}, (3, 500, 500)),
        (85, TINY, {"prefill": (32,)}, (256, 32, 4096)),
    ],
)
def test_what_was_not_asked_for_fills_the_card(gigabytes, shape, options, expected, monkeypatch):
    spec = sized(monkeypatch, gigabytes, shape, **options)
    assert (spec.slots, spec.chunk_sizes[-1], spec.max_context) == expected
    assert pool_pages(spec, int(0.9e9 * gigabytes), None) * 16 >= spec.max_context


def test_the_largest_has_few_programs(monkeypatch):
    assert len(all_programs(sized(monkeypatch, 85, TINY))) == 9 * 5 + 3


def test_a_card_in_another_machine_is_taken_to_be_the_least_of_its_kind():
    assert [cuda.card_bytes(arch) // 10**9 for arch in ("sm_89", "sm_90")] == [24, 80]


def test_fp8_halves_a_page_and_is_refused_where_it_cannot_run(monkeypatch):
    usual, narrow = (sized(monkeypatch, 85, kv=kv) for kv in ("fp16", "fp8"))
    assert page_bytes(usual) == 2 * page_bytes(narrow)
    with pytest.raises(UserError, match="needs sm_89 or later"):
        sized(monkeypatch, 85, kv="fp8", arch="sm_80")
    with pytest.raises(UserError, match="--kv fp8 is for the cuda back end"):
        sized(monkeypatch, 85, kv="fp8", backend="cpu", arch=None)
