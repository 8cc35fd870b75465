"""Quantised safetensors, against their own libraries' packing and unpacking."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from graphs.build.builder import Build
from graphs.build.cache import ensure_cached
from graphs.build.options import make_spec
from graphs.checkpoints import tensors as reading
from graphs.checkpoints.checkpoint import Checkpoint
from graphs.checkpoints.schemes.mxfp4 import Mxfp4
from graphs.errors import UserError
from graphs.models.quantize import quantize
from graphs.sampling import Sampling
from tests.checkpoints import SMALL, build, byte_tokenizer, to_bf16, write_checkpoint
from tests.driving import generate, make_core
from tests.published.reading import configure, error, logits_of, stored

DOWN = "model.layers.0.mlp.down_proj"
RECORDED = Path(__file__).with_name("recorded.safetensors")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that tiny matrices are read in pieces, which end inside words and blocks."""
    monkeypatch.setattr(reading, "_BLOCK", 13 * 128)


def publish(folder, settings, pack, only="_proj", **shape):
    """`pack` gives a matrix's tensors, with its `truth`. Returns all tensors as they unpack."""
    write_checkpoint(folder, edit=to_bf16, **{"intermediate_size": 128} | shape)
    configure(folder, quantization_config=settings)
    tensors = load_file(folder / "model.safetensors")
    truths = {name: tensor.float().numpy() for name, tensor in tensors.items()}
    for name in [name for name in tensors if name.endswith(f"{only}.weight")]:
        packed = dict(pack(tensors.pop(name)))
        truths[name] = packed.pop("truth").float().numpy()
        tensors |= {name.removesuffix("weight") + end: one.clone() for end, one in packed.items()}
    save_file(tensors, folder / "model.safetensors")
    return truths


def recorded(folder, case, **changed):
    with safe_open(RECORDED, "pt") as file:
        settings = json.loads(file.metadata()["settings"])[case]
    own = {n.partition("/")[2]: t for n, t in load_file(RECORDED).items() if f"{case}/" in n}
    own = {name: one for name, one in (own | changed).items() if one is not None}
    return publish(folder, settings, lambda _: own, only=DOWN)


def assert_held(folder, truths, format, exact):
    """Also that the build's account of it is true."""
    checkpoint = Checkpoint(str(folder))
    tensors, formats = stored(checkpoint)
    assert (formats[f"{DOWN}.weight"], formats["lm_head.weight"]) == (format, "bf16")
    errors = [found for name in truths if (found := error(tensors[name], truths[name]))]
    told = [
        float(one) / 100 for one in re.findall(r"([\d.]+)%", str(checkpoint.conversions.lines()))
    ]
    if exact:
        assert errors == told == [] and checkpoint.conversions.lines()[0].endswith("exact")
    else:
        assert 0.9 * min(errors) < min(told) <= max(told) < 1.1 * max(errors) < 0.01
    unpacked, _ = stored(folder, replace(SMALL, weights="fp32"))
    for name, truth in truths.items():
        np.testing.assert_allclose(unpacked[name], truth, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("case", "format", "exact"),
    [
        ("gptq", "int4", True),
        ("gptq-zeros", "int8", True),
        ("gptq-reordered", "int8", False),
        ("gptq-3", "int4", True),
        ("gptq-8", "int8", True),
        ("awq", "int8", True),
        ("awq-32", "int8", False),
        ("modelopt-nvfp4", "int8", False),
        ("modelopt-fp8", "int8", False),
    ],
)
def test_what_a_library_packed_is_read_as_it_unpacks(case, format, exact, tmp_path):
    assert_held(tmp_path / "model", recorded(tmp_path / "model", case), format, exact)


def test_the_second_version_of_gptq_stores_its_zeros_as_they_are(tmp_path):
    zeros = load_file(RECORDED)["gptq-zeros/qzeros"] + 0x11111111
    truths = recorded(folder := tmp_path / "model", "gptq-zeros", qzeros=zeros)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 64, "checkpoint_format": "gptq_v2"}
    configure(folder, quantization_config=settings)
    assert_held(folder, truths, "int8", exact=True)


def test_older_checkpoints_keep_their_settings_in_a_file_of_their_own(tmp_path):
    truths = recorded(folder := tmp_path / "model", "modelopt-nvfp4")
    configure(folder, quantization_config=None)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert_held(folder, truths, "int8", exact=False)


def compressed(folder, layout, shape=None, **weights):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = quantization.QuantizationArgs(**weights)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(layout)

    def pack(weight):
        weight, state = weight.float(), {}
        whole = (
            weight.shape if args.strategy == "tensor" else (1, args.group_size or weight.shape[1])
        )
        height, width = args.block_structure or whole
        bands = [band.split(width, 1) for band in weight.split(height)]
        low, high = (
            torch.tensor([[*map(end, row)] for row in bands]) for end in (torch.min, torch.max)
        )
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
        scale *= 0.99 if args.type == "int" else 1  # so that the lowest level is reached
        state |= {"weight": weight, "weight_scale": scale.bfloat16().float()}
        packed = compressor.compress(state | {"weight_zero_point": zero}, scheme)
        if layout == "nvfp4-pack-quantized":  # its `decompress` rounds to bf16
            from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

            values = unpack_fp4_from_uint8(packed["weight_packed"], *weight.shape).float()
            scales = {
                "scale": packed["weight_scale"].float(),
                "global_scale": packed["weight_global_scale"],
            }
            return packed | {"truth": quantization.dequantize(values, args=args, **scales)}
        return packed | {"truth": compressor.decompress(packed, scheme)["weight"]}

    config = quantization.QuantizationConfig(config_groups={"all": scheme}, format=layout)
    shape = {"hidden_size": 64, "num_hidden_layers": 1} | (shape or {})
    return publish(folder, config.model_dump(mode="json"), pack, **shape)


W4 = {"num_bits": 4, "group_size": 64}
FP4, FP8 = {"type": "float", "num_bits": 4}, {"type": "float", "num_bits": 8}
MX = {"group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}


@pytest.mark.parametrize(
    ("layout", "weights", "format", "exact"),
    [
        ("pack", W4, "int4", True),
        ("pack", W4 | {"symmetric": False}, "int8", True),
        ("pack", W4 | {"group_size": 16}, "int8", False),
        ("pack", W4 | {"num_bits": 6}, "int8", True),
        ("pack", {"strategy": "channel"}, "int8", True),
        ("int", {"strategy": "channel"}, "int8", True),
        ("int", {"strategy": "tensor"}, "int8", True),
        ("int", {"strategy": "channel", "symmetric": False}, "int8", False),
        ("float", FP8 | {"strategy": "channel"}, "int8", False),
        ("float", FP8 | {"strategy": "block", "block_structure": [24, 48]}, "int8", False),
        ("nvfp4-pack", FP4 | NV, "int8", False),
        ("mxfp4-pack", FP4 | MX, "int8", True),
    ],
)
def test_compressed_tensors_are_read_as_they_decompress(layout, weights, format, exact, tmp_path):
    truths = compressed(tmp_path / "model", f"{layout}-quantized", **weights)
    assert_held(tmp_path / "model", truths, format, exact)


@pytest.mark.parametrize(
    ("block", "scales"), [((16, 32), "float"), (None, "float"), ((16, 32), "ue8m0")]
)
def test_fp8_is_read_as_transformers_dequantises_it(block, scales, tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scales)
    owner = SimpleNamespace(quantization_config=config)

    def pack(weight):
        packed = Fp8Quantize(owner).convert({"weight": weight})
        return packed | {
            "truth": Fp8Dequantize(owner)._dequantize_one(*packed.values(), torch.float32)
        }

    truths = publish(tmp_path / "model", config.to_dict(), pack)
    assert_held(tmp_path / "model", truths, "int8", exact=False)


@pytest.mark.parametrize(
    "weights", [{"strategy": "channel"}, {"strategy": "block", "block_structure": [24, 64]}]
)
def test_a_back_end_that_has_fp8_keeps_its_bytes(weights, tmp_path):
    truths = compressed(model := tmp_path / "model", "float-quantized", **FP8, **weights)
    bundle = build(model, tmp_path / "bundle", backend="reference")
    published = load_file(model / "model.safetensors")[f"{DOWN}.weight"].view(torch.uint8)
    np.testing.assert_array_equal(bundle.weight("target.0.down").values, published.numpy())
    tensors, formats = stored(model, replace(SMALL, backend="reference"))
    assert formats[f"{DOWN}.weight"] == "fp8"
    assert max(error(tensors[name], truths[name]) for name in truths) < 5e-4  # a scale's rounding


def test_mxfp4_experts_are_runs_of_rows_as_transformers_unpacks_them(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    seeded = {"generator": torch.Generator().manual_seed(0), "dtype": torch.uint8}
    blocks = torch.randint(256, (3, 8, 3, 16), **seeded)
    scales = torch.randint(118, 122, (3, 8, 3), **seeded)
    save_file({"up_blocks": blocks, "up_scales": scales}, tmp_path / "file")
    truth = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[1].T.numpy()
    [(name, tensor)] = Mxfp4().tensors(tmp_path, ["file"]).items()
    assert (name, tensor.shape) == ("up.weight", (3, 8, 96))
    np.testing.assert_array_equal(tensor.floats(slice(8, 16)), truth)
    values, steps, group, *_ = tensor.levels(slice(8, 16))
    np.testing.assert_array_equal(values * steps.repeat(group, 1)[:, :96], truth)


@pytest.mark.parametrize("weights", [W4, {"strategy": "channel"}])
def test_a_bundle_of_copied_levels_answers_as_its_unpacked_weights_do(weights, tmp_path):
    model = tmp_path / "model"
    compressed(model, "pack-quantized", **weights)
    copied, unpacked = (build(model, tmp_path / str(one), weights=one) for one in (None, "fp32"))
    assert copied.spec.target.formats == {"embed": "bf16", "head": "bf16"}
    if weights != W4:  # a level that we never make ourselves
        assert copied.weight("target.0.qkv").values.min() == -128
    (tokens, ours), (expected, truth) = logits_of(copied), logits_of(unpacked)
    assert tokens.tolist() == expected.tolist() and error(ours, truth) < 0.03


def test_a_stack_takes_the_widest_of_its_parts_formats(tmp_path):
    def pack(weight):
        narrow = weight.to(torch.float8_e4m3fn)
        return {"weight": narrow, "weight_scale": torch.ones(1), "truth": narrow}

    truths = publish(tmp_path / "model", {"quant_method": "fp8"}, pack, only="k_proj")
    tensors, formats = stored(tmp_path / "model")
    assert set(formats.values()) == {"bf16", "fp32"}  # the second is the norms'
    assert all(np.array_equal(tensors[name], truths[name]) for name in truths)


def test_scales_that_fp16_would_lose_keep_the_matrix_in_floats(tmp_path):
    scales = load_file(RECORDED)["gptq/scales"].float() * 2**-20
    truths = recorded(tmp_path / "model", "gptq", scales=scales)
    tensors, formats = stored(tmp_path / "model")
    name = f"{DOWN}.weight"
    assert formats[name] == "bf16" and error(tensors[name], truths[name] * 2**-20) < 0.003


def test_a_back_end_with_no_integers_gets_floats(tmp_path):
    compressed(tmp_path / "model", "pack-quantized", **W4)
    spec = make_spec(replace(SMALL, backend="tensorrt"), Checkpoint(str(tmp_path / "model")).model)
    assert (spec.target.format, spec.target.formats) == ("bf16", {})


@pytest.mark.parametrize("bridged", [False, True])
def test_a_quantised_draft_keeps_its_levels_and_is_found_in_the_cache(bridged, target, tmp_path):
    tokenizer = byte_tokenizer()
    if bridged:
        tokenizer = type(tokenizer).from_str(tokenizer.to_str().replace("<|start|>", "<|go|>"))
    shape = {"tokenizer": tokenizer, "tie_word_embeddings": True}
    compressed(tmp_path / "draft", "pack-quantized", shape, **W4)
    options, built = replace(SMALL, draft=str(tmp_path / "draft")), []
    for _ in range(2):
        ensure_cached(str(target), options, lambda one, out: built.append(one.write(out, 1)))
    [bundle] = built
    kept = ["embed", "head"] if bridged else ["embed"]
    assert (bundle.spec.draft.format, bundle.spec.draft.formats) == (
        "int4",
        dict.fromkeys(kept, "bf16"),
    )
    requests = [([5, 6], Sampling(max_tokens=9))]
    assert generate(make_core(bundle, "fixed:2"), requests) == generate(make_core(bundle), requests)


def test_floats_that_are_read_in_pieces_are_stored_as_if_whole(target):
    checkpoint = Checkpoint(str(target))
    weight = checkpoint.model.tensors()["embed"]._replace(format="int4")
    whole = quantize(
        load_file(target / "model.safetensors")["model.embed_tokens.weight"].numpy(), "int4"
    )
    assert all(map(np.array_equal, checkpoint.fetch(weight), whole))
    assert checkpoint.conversions.lines() == []


CT = {"quant_method": "compressed-tensors"}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("awq", "quant_method"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "gemv"),
        ({"quant_method": "gptq", "bits": 5}, "bits 5"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (CT | {"format": "marlin-24"}, "marlin-24"),
        (CT | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (CT | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (CT | {"config_groups": {"a": {"weights": FP4 | {"num_bits": 6}}}}, "num_bits 6"),
    ],
)
def test_what_we_cannot_read_is_refused_by_name_from_the_config(settings, named, tmp_path):
    configure(model := write_checkpoint(tmp_path / "model"), quantization_config=settings)
    (model / "model.safetensors").unlink()
    with pytest.raises(UserError, match=named):
        Build(str(model), SMALL)


@pytest.mark.parametrize(
    ("case", "changed", "named"),
    [
        ("gptq", {"scales": None}, "no tensor .*scales"),
        ("gptq", {"g_idx": torch.full((128,), 2, dtype=torch.int32)}, "group index"),
        ("gptq", {"bias": torch.ones(32)}, "has the tensor .*bias"),
        ("gptq", {"scales": torch.full((2, 32), torch.nan)}, "not finite"),
        ("awq", {"scales": torch.ones(3, 32)}, "scales has the shape"),
        ("awq", {"qweight": torch.ones(128, 4)}, "F32 instead of I32"),
        ("modelopt-fp8", {"weight_scale": None}, "F8_E4M3, with no scale"),
        ("modelopt-fp8", {"pre_quant_scale": torch.ones(128)}, "pre_quant_scale"),
        ("modelopt-nvfp4", {"weight_scale": torch.ones(32, 5)}, "5 scales"),
        ("modelopt-nvfp4", {"weight_scale_2": torch.zeros(1)}, "weight_scale_2 is 0"),
    ],
)
def test_tensors_that_do_not_fit_together_are_named(case, changed, named, tmp_path):
    recorded(tmp_path / "model", case, **changed)
    with pytest.raises(UserError, match=named):
        stored(tmp_path / "model")
