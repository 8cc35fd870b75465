"""Every kernel compiles for real GPUs at a real model's shapes."""

import re

import pytest
from msgspec.structs import replace

from graphs.backends import no_progress
from graphs.backends.cuda import tiling
from graphs.backends.cuda.compiler import compile_all
from graphs.backends.cuda.cubins import AbiError, check_abi
from graphs.backends.cuda.launches import Kernel
from graphs.backends.cuda.lowering import lower
from graphs.errors import UserError
from graphs.programs import all_programs
from plugins.cuda import sample
from tests.standin.cubin import Cubin
from tools.selftest.models import LLAMA_8B, make_spec

SPEC = make_spec(LLAMA_8B, LLAMA_8B, "bf16", (1, 2, 4, 8), (0, 1, 2, 3, 5), (16, 64, 256), 8192)
SHARED_KB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_120": 99}


def kernels_to_compile(arch):
    """Every default, and each other choice and format for one matrix of each ending."""
    launches, kernels = lower(SPEC, all_programs(SPEC), arch)
    wanted = {launch.kernel for program in launches.programs.values() for launch in program}
    for format, site in [("bf16", "gate_up|attention"), ("int8", "down/16"), ("int4", "down")]:
        spec = replace(SPEC, target=replace(SPEC.target, format=format), numerics="fast")
        others, more = lower(spec, all_programs(spec), arch)
        kernels |= more
        wanted.add(others.programs["round-b1-k0"][1].kernel)  # the embedding
        for name, choices in others.sites.items():
            if re.match(rf"target\.({site})", name):
                wanted |= {choice.kernel for choice in choices.values()}
    return {key: kernels[key] for key in wanted}


@pytest.mark.parametrize("arch", SHARED_KB)
def test_llama_8b_compiles_with_no_spills_and_the_abi_that_we_launch(arch, tmp_path):
    compiled = compile_all(kernels_to_compile(arch), arch, tmp_path, no_progress)
    assert len({one.kernel.function for one in compiled.values()}) == 11
    for key, one in compiled.items():
        assert one.spilled_bytes == 0, key
        assert one.shared_bytes <= SHARED_KB[arch] << 10 and one.registers * one.threads <= 1 << 16
        cubin = Cubin((tmp_path / f"{key}.cubin").read_bytes())
        passed = [8 if "*" in one.kernel.types[name] else 4 for name in one.parameters]
        assert cubin.parameter_sizes == passed + [8] * one.null_pointers
        assert (cubin.entry, cubin.block) == (one.entry, (one.threads, 1, 1))


def test_a_matrix_has_one_cubin_for_all_buckets_and_a_layer_six_kernels():
    launches, _ = lower(SPEC, all_programs(SPEC), "sm_90")
    by_weight = {}
    for bucket in SPEC.buckets:
        for launch in launches.programs[bucket.name]:
            if "weight" in launch.arguments:
                assert (
                    by_weight.setdefault(launch.arguments["weight"], launch.kernel) == launch.kernel
                )
    assert len(by_weight) == 2 * (4 * 32 + 1)
    assert len(launches.programs["round-b1-k0"]) == 6 * 32 + 9
    everything = [launch for program in launches.programs.values() for launch in program]
    assert len({one.kernel for one in everything if one.site == "target.attention"}) == 1


def test_converted_weights_never_feed_a_warpgroup_product(tmp_path):
    spec = make_spec(LLAMA_8B, None, "fp16")
    kernels = lower(spec, all_programs(spec), "sm_90")[1]
    products = {key: one for key, one in kernels.items() if one.function == "linear.linear"}
    assert products and not any(one.warpgroups for one in products.values())
    # The compiler refuses a kernel whose PTX has them all the same.
    [compiled] = compile_all(dict([products.popitem()]), "sm_90", tmp_path, no_progress).values()
    assert compiled.spilled_bytes == 0


def test_scratch_is_sized_for_what_the_kernels_write():
    assert sample.FINDINGS.value == tiling.FINDINGS


@pytest.mark.parametrize(
    ("parameters", "threads"),
    [("u32 u64", 128), ("u64", 128), ("u64 u32 u32", 128), ("u64 u32 f32", 128), ("u64 u32", 256)],
)
def test_an_abi_that_differs_from_ours_is_caught(parameters, threads):
    def ptx(types, threads):
        declared = ", ".join(f".param .{type} p" for type in types.split())
        return f".visible .entry f({declared})\n.reqntid {threads}"

    assert check_abi(ptx("u64 u32 u64 u64", 128), ["*fp32", "i32"], 128) == 2
    with pytest.raises(AbiError):
        check_abi(ptx(parameters, threads), ["*fp32", "i32"], 128)


def test_a_kernel_that_does_not_compile_is_named(tmp_path):
    with pytest.raises(UserError, match=r"could not compile begin\.begin for sm_90"):
        compile_all({"x": Kernel("begin.begin", {}, {}, 1, 1)}, "sm_90", tmp_path, no_progress)
