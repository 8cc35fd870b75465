"""Every kernel compiles for real GPUs at a real model's shapes."""

import itertools

import pytest
from msgspec.structs import replace

from graphs.backends import no_progress
from graphs.backends.cuda import tiling
from graphs.backends.cuda.compiler import compile_all
from graphs.backends.cuda.cubins import AbiError, check_abi
from graphs.backends.cuda.launches import Kernel
from graphs.backends.cuda.lowering import lower
from graphs.build.fit import LARGEST
from graphs.errors import UserError
from graphs.memory import declare
from graphs.programs import all_programs
from plugins.cuda import levels, sample, shares
from plugins.records import MAX_K
from tests.standin.cubin import Cubin
from tools.selftest.models import LLAMA_8B, TINY, first_layers, make_spec

BUCKETS = LARGEST.batches, (0, 3), LARGEST.chunk_sizes, LARGEST.context
TWO_LAYERS = first_layers(LLAMA_8B, 2)  # no kernel but two depends on how many there are
SPEC = replace(make_spec(TWO_LAYERS, TWO_LAYERS, "bf16", *BUCKETS), trees=(3,))
SHARED_KB = {"sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}


def products(format, matrices, arch, programs=None):
    """Every choice for some of a layer's matrices, and the embedding."""
    spec = replace(make_spec(TWO_LAYERS, None, format, *BUCKETS), numerics="fast")
    launches, kernels = lower(spec, all_programs(spec), arch)
    wanted, weights = (
        {launches.programs["round-b1-k0"][1].kernel},
        {f"target.0.{m}" for m in matrices},
    )
    for name in programs or launches.programs:
        sites = (
            one.site for one in launches.programs[name] if one.arguments.get("weight") in weights
        )
        wanted |= {choice.kernel for site in sites for choice in launches.sites[site].values()}
    return {key: kernels[key] for key in wanted}


def assert_sound(kernels, arch, folder):
    compiled = compile_all(kernels, arch, folder, no_progress)
    assert compiled and [one for one in compiled.values() if one.spilled_bytes] == []
    for key, one in compiled.items():
        assert one.shared_bytes <= SHARED_KB[arch] << 10 and one.registers * one.threads <= 1 << 16
        cubin = Cubin((folder / f"{key}.cubin").read_bytes())
        passed = [8 if "*" in one.kernel.types[name] else 4 for name in one.parameters]
        assert cubin.parameter_sizes == passed + [8] * one.null_pointers
        assert (cubin.entry, cubin.block) == (one.entry, (one.threads, 1, 1))


@pytest.mark.parametrize("arch", SHARED_KB)
def test_llama_8b_compiles_with_no_spills_and_the_abi_that_we_launch(arch, tmp_path):
    """Every default for an H100, and for others those nearest to spilling. See `matrix.py`."""
    launches, kernels = lower(SPEC, all_programs(SPEC), arch)
    defaults = {launch.kernel for program in launches.programs.values() for launch in program}
    assert len({kernels[key].function for key in defaults}) == 14
    wanted = {key: kernels[key] for key in defaults if arch == "sm_90" or "attention" in key}
    wanted |= products("bf16", ["down"], arch, ["prefill-target-4096"])
    assert_sound(wanted | products("int4", ["down"], arch, ["round-b1-k0"]), arch, tmp_path)


def test_a_matrix_has_one_cubin_for_all_buckets_and_a_layer_six_kernels():
    launches, _ = lower(SPEC, all_programs(SPEC), "sm_90")
    by_weight = {}
    for bucket in (*SPEC.buckets, *SPEC.mixed_buckets):
        for launch in launches.programs[bucket.name]:
            if "weight" in launch.arguments:
                assert (
                    by_weight.setdefault(launch.arguments["weight"], launch.kernel) == launch.kernel
                )
    assert len(by_weight) == 2 * (4 * 2 + 1)
    assert len(launches.programs["round-b1-k0"]) == 6 * 2 + 10
    everything = [launch for program in launches.programs.values() for launch in program]
    assert len({one.kernel for one in everything if "attention" in one.kernel}) == 1


def layer_kernels(spec, index):
    """The kernel and the tuning site of each of a layer's six launches."""
    program = lower(spec, all_programs(spec), "sm_90")[0].programs["round-b1-k0"]
    own = [(one.kernel, one.site) for one in program if not one.kernel.startswith("share_out")]
    return own[2 + 6 * index :][:6]


LAYER = TINY.layers[0]


@pytest.mark.parametrize(
    ("change", "formats", "own"),
    [
        ({}, {}, ""),
        ({"eps": 0.5}, {}, "qkv rope gate_up"),
        ({"feed_forward": replace(LAYER.feed_forward, bias=False)}, {}, "gate_up down"),
        ({"feed_forward": replace(LAYER.feed_forward, intermediate=44)}, {}, "gate_up down"),
        ({"mixer": replace(LAYER.mixer, heads=4)}, {}, "qkv rope attention output"),
        ({}, {"1.down": "int8"}, "down"),
        # Its input is wider too, so the kernel that writes that changes with it.
        ({}, {"1.output": "fp32"}, "attention output"),
        ({}, {"1.gate_up": "fp16"}, "output gate_up"),
        ({}, {"1.down": "fp32"}, "gate_up down"),
    ],
)
def test_a_layer_shares_the_kernels_whose_settings_it_shares_and_no_others(change, formats, own):
    shape = replace(TINY, layers=(LAYER, replace(LAYER, **change)))
    spec = make_spec(shape, None, "bf16", (1,), (0,), (8,))
    spec = replace(spec, target=replace(spec.target, formats=formats))
    names = ("qkv", "rope", "attention", "output", "gate_up", "down")
    for name, first, second in zip(names, *(layer_kernels(spec, i) for i in (0, 1)), strict=True):
        assert (first[0] != second[0]) == (name in own.split()), name
        assert first[1] is None or (first[1] != second[1]) == (name in own.split()), name


@pytest.mark.parametrize("height", [1, 2, 4, 5, 16])
def test_attention_launches_just_the_tiles_that_the_most_uneven_lanes_need(height):
    for rows, lanes in itertools.product(range(1, 13), range(1, 5)):
        cuts = (c for n in range(lanes) for c in itertools.combinations(range(1, rows), n))
        runs = ([b - a for a, b in itertools.pairwise((0, *cut, rows))] for cut in cuts)
        most = max(sum(tiling.ceil_div(size, height) for size in run) for run in runs)
        assert tiling.query_tiles(rows, lanes, height) == most


def test_the_widest_bundle_keeps_within_a_grid_and_its_scratch_within_its_logits():
    shape = first_layers(LLAMA_8B, 2)
    spec = make_spec(shape, shape, "bf16", (1, 256), (0, MAX_K), (16, 2048), 131072)
    launches, _ = lower(spec, all_programs(spec), "sm_90")
    for launch in itertools.chain(*launches.programs.values()):
        assert min(launch.grid) > 0 and max(launch.grid[1:]) < 1 << 16
    assert sum(launches.scratch.values()) < 1.1 * declare(spec, 0)["target.logits"].nbytes
    spec = replace(spec, target=replace(spec.target, architecture=replace(shape, vocab=1 << 19)))
    with pytest.raises(UserError, match="lower --batch"):
        lower(spec, all_programs(spec), "sm_90")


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
    assert (shares.SHARE.words, levels.TILE.value) == (tiling.SHARE_WORDS, tiling.TILE)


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
