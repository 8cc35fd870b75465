"""Experts as they are published: gpt-oss in MXFP4, and Qwen3-MoE in FP8."""

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoints import build
from tests.families.models import write_family
from tests.families.test_logits import PROMPT, assert_like_transformers
from tests.graphs.test_transformers import oracle_logprobs, our_logprobs
from tests.published.reading import configure


def assert_like_its_unpacked_twin(folder, name, settings, pack):
    """`pack` gives what stands for a tensor of experts, and the floats that this unpacks to."""
    packed, plain = write_family(folder / "packed", name), write_family(folder / "plain", name)
    tensors = load_file(plain / "model.safetensors")
    stored = dict(tensors)
    for key in [key for key in tensors if ".experts." in key and not key.endswith("bias")]:
        parts, tensors[key] = pack(key, stored.pop(key))
        stored |= parts
    for model, own in ((packed, stored), (plain, tensors)):
        save_file(own, model / "model.safetensors", metadata={"format": "pt"})
    configure(packed, quantization_config=settings)
    weights = None if name == "gpt-oss" else "fp32"  # int8 holds MXFP4 exactly, and not FP8
    options = {"weights": weights, "activation_bits": 16}  # so that only weights can differ
    bundle = build(packed, folder / "bundle", k=(0,), max_context=288, **options)
    assert_like_transformers(plain, bundle)
    return bundle.spec.target.weights("target")["target.0.experts_up"].format


def test_gpt_oss_keeps_its_mxfp4_levels(tmp_path):
    def pack(key, tensor):
        experts, inputs, outputs = tensor.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}, floats

    assert (
        assert_like_its_unpacked_twin(tmp_path, "gpt-oss", {"quant_method": "mxfp4"}, pack)
        == "int8"
    )


def test_each_expert_of_qwen3_has_its_own_fp8_scales(tmp_path):
    def pack(key, tensor):
        scale = tensor.abs().max().reshape(1, 1) / 448
        values = (tensor / scale).to(torch.float8_e4m3fn)
        return {key: values, f"{key}_scale_inv": scale}, values.float() * scale

    settings = transformers.FineGrainedFP8Config().to_dict()
    assert assert_like_its_unpacked_twin(tmp_path, "qwen3-moe", settings, pack) == "fp32"


def test_experts_take_8_bit_activations(tmp_path):
    """By the median, since rounding may send a row to another expert."""
    model = write_family(tmp_path / "model", "qwen3-moe")
    options = {"weights": "int8", "activation_bits": 8, "k": (0,), "max_context": 288}
    tokens, ours = our_logprobs(build(model, tmp_path / "bundle", **options), PROMPT, 16)
    truth = oracle_logprobs(model, [*PROMPT, *tokens[:-1]])[-16:]
    assert np.median((ours - truth).std(axis=1) / truth.std(axis=1)) < 0.08
