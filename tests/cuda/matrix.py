"""Every kernel and every choice of the tuner, for every GPU. `make test-compile` runs this."""

import itertools

import pytest
from msgspec.structs import replace

from graphs.backends import no_progress
from graphs.backends.cuda.compiler import compile_all
from graphs.backends.cuda.lowering import lower
from graphs.programs import all_programs
from tests.cuda.test_compile import SHARED_KB, SPEC, assert_sound, products
from tools.selftest.families import published
from tools.selftest.heads import published_heads
from tools.selftest.subjects import QUANTISED

USUAL = ("linear", "sample", "begin", "verify", "report", "embed", "commit")


@pytest.mark.parametrize("arch", SHARED_KB)
def test_llama_8b_with_a_draft(arch, tmp_path):
    assert_sound(lower(SPEC, all_programs(SPEC), arch)[1], arch, tmp_path)


@pytest.mark.parametrize("arch", SHARED_KB)
@pytest.mark.parametrize("format", [*QUANTISED, "fp16"])
def test_other_formats(arch, format, tmp_path):
    assert_sound(products(format, ["gate_up", "down"], arch), arch, tmp_path)


@pytest.mark.parametrize("arch", [*SHARED_KB][1:])
def test_fp8_kv(arch, tmp_path):
    spec = replace(SPEC, kv="fp8", draft=None, trees=())
    kernels = lower(spec, all_programs(spec), arch)[1]
    assert_sound({k: v for k, v in kernels.items() if "branch" in v.types}, arch, tmp_path)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_heads_of_published_shapes_compile_with_no_spills(arch, tmp_path):
    """Their kernels but for the ordinary products and samplers, which the tests above have."""
    wanted = {}
    for _, spec, _ in published_heads():
        programs = all_programs(spec)
        launches, kernels = lower(
            spec, {name: programs[name] for name in [spec.buckets[-1].name]}, arch
        )
        for launch in itertools.chain(*launches.programs.values()):
            names = {*launch.arguments.values()}
            if names & {"draft.kept", "draft.pool", "draft.columns", "draft.sampled"} and not (
                "weight" in launch.arguments and "draft.kept" not in names
            ):
                wanted[launch.kernel] = kernels[launch.kernel]
    compiled = compile_all(wanted, arch, tmp_path, no_progress)
    assert {"anchor.anchor", "follow.follow", "norm.norm"} < {k.function for k in wanted.values()}
    assert [key for key, one in compiled.items() if one.spilled_bytes] == []


@pytest.mark.parametrize(("arch", "format"), [("sm_90", "bf16"), ("sm_89", "int8")])
def test_experts_deltanet_and_wide_heads_of_published_shapes_compile_with_no_spills(
    arch, format, tmp_path
):
    """The tests above have products and samplers, so only a router's is kept here."""
    wanted = {}
    for _, spec, _ in published(format).values():
        spec = replace(spec, batches=(64,), ks=(0,))
        launches, kernels = lower(spec, all_programs(spec), arch)
        for launch in launches.programs["round-b64-k0"]:
            usual = kernels[launch.kernel].function.startswith(USUAL)
            if not usual or launch.arguments.get("weight", "").endswith("router"):
                wanted[launch.kernel] = kernels[launch.kernel]
    compiled = compile_all(wanted, arch, tmp_path, no_progress)
    assert {"experts.experts", "recur.recur", "add.add"} < {k.function for k in wanted.values()}
    assert [key for key, one in compiled.items() if one.spilled_bytes] == []
    assert max(one.shared_bytes for one in compiled.values()) <= SHARED_KB[arch] << 10
