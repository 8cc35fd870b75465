"""GGUF files: their weights, settings and text. `make test-gguf` tries llama.cpp's own."""

import json
import random
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from msgspec.structs import replace
from tokenizers import Tokenizer

from graphs.build.builder import Build
from graphs.build.cache import ensure_cached
from graphs.checkpoints.checkpoint import Checkpoint
from graphs.checkpoints.gguf.text import text_files
from graphs.errors import UserError
from tests.checkpoints import SMALL, TEMPLATE, build
from tests.driving import serve_lines
from tests.families.models import write_family
from tests.families.test_logits import assert_like_transformers
from tests.published.making import SHAPE, convert_family, write_gguf
from tests.published.reading import error, logits_of, stored


@pytest.mark.parametrize(
    ("kind", "format", "exact"),
    [
        ("F16", "fp16", True),
        ("BF16", "bf16", True),
        ("Q4_0", "int4", True),
        ("MXFP4", "int8", True),
        ("Q8_0", "int8", False),
        ("Q4_1", "int8", False),
    ],
)
def test_tensors_are_read_as_the_package_dequantises_them(kind, format, exact, tmp_path):
    truths = write_gguf(path := tmp_path / "a.gguf", kind, shape={"attention_bias": True})
    tensors, formats = stored(path)
    assert {formats[name] for name in truths if truths[name].ndim == 2} == {format}
    worst = max(error(tensors[name], truths[name]) for name in truths)
    assert worst == 0 if exact else 0 < worst < 0.01
    unpacked, _ = stored(path, replace(SMALL, weights="fp32"))
    assert all(np.array_equal(unpacked[name], truths[name]) for name in truths)


def llama3_factors(writer):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = transformers.LlamaConfig(**SHAPE, rope_parameters=ROPES["llama"][1])
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    factors = 5e5 ** (-np.arange(0, 16, 2) / 16) / scaled.numpy()
    writer.add_tensor("rope_freqs.weight", factors.astype(np.float32))


def yarn(writer):
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(4)
    writer.add_rope_scaling_orig_ctx_len(128)


LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
ROPES = {
    "llama": (
        llama3_factors,
        LLAMA3 | {"original_max_position_embeddings": 8192, "rope_theta": 5e5},
    ),
    "qwen2": (yarn, YARN | {"rope_theta": 5e5}),
    "qwen3": (None, {"rope_type": "default", "rope_theta": 5e5}),
}


@pytest.mark.parametrize("architecture", ROPES)
def test_each_architecture_gives_the_logits_of_transformers(architecture, tmp_path):
    (edit, rope), tied = ROPES[architecture], {"tie_word_embeddings": architecture == "qwen3"}
    truths = write_gguf(tmp_path / "a.gguf", "F32", architecture, edit, tied)
    settings = SHAPE | tied | {"model_type": architecture, "rms_norm_eps": 1e-5}
    config = transformers.AutoConfig.for_model(**settings, rope_parameters=rope)
    oracle = transformers.AutoModelForCausalLM.from_config(config)
    oracle.load_state_dict({n: torch.tensor(one) for n, one in truths.items()}, strict=False)
    bundle = build(tmp_path / "a.gguf", tmp_path / "bundle")
    assert bundle.spec.target.architecture.layers[0].mixer.rope.kind == rope["rope_type"]
    truth = oracle(torch.arange(3, 200)[None]).logits[0, -1].detach().numpy()
    np.testing.assert_allclose(logits_of(bundle, range(3, 200), 1)[1][0], truth, atol=0.02)


@pytest.mark.parametrize("name", ["smollm3", "granite", "granite-moe", "mixtral", "qwen3-moe"])
def test_later_families_give_the_logprobs_of_transformers(name, tmp_path):
    model, architecture = write_family(tmp_path / "model", name), name.replace("-", "")
    path = convert_family(model, tmp_path / "a.gguf", architecture.replace("mixtral", "llama"))
    assert_like_transformers(model, build(path, tmp_path / "bundle", max_context=288))


def test_a_file_is_served_with_its_own_template_and_built_again_only_when_it_changes(tmp_path):
    write_gguf(
        path := tmp_path / "served.gguf", "Q4_0", edit=lambda one: one.add_sampling_temp(0.6)
    )
    asked = {"id": 1, "messages": [{"role": "user", "content": "é"}], "max_tokens": 2}
    flags = ("--backend", "cpu", "--batch", 1, "--k", "0,2", "--max-context", 256)
    [reply] = serve_lines(path, [asked], *flags)[1]
    assert reply["usage"]["prompt_tokens"] == len("<user\n..><assistant\n")
    built = []
    ensure_cached(str(path), SMALL, lambda one, out: built.append(one))
    assert not built
    assert Build(str(path), SMALL).text.defaults.temperature == 0.6
    write_gguf(path, "Q8_0")
    ensure_cached(str(path), SMALL, lambda one, out: (built.append(one), one.write(out, 1)))
    assert (built[0].spec.target.format, built[0].text.chat_template) == ("int8", TEMPLATE)


def test_a_split_model_is_read_from_all_its_files(tmp_path):
    truths = write_gguf(tmp_path / "a.gguf", "Q4_0", split_max_tensors=8)
    tensors, _ = stored(first := tmp_path / "a-00001-of-00003.gguf")
    assert all(np.array_equal(tensors[name], truths[name]) for name in truths)
    (tmp_path / "a-00003-of-00003.gguf").unlink()
    with pytest.raises(UserError, match=r"00003-of-00003\.gguf is missing"):
        Checkpoint(str(first))


def test_a_byte_level_tokenizer_gives_the_ids_of_the_one_that_it_was_made_from():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    original = Tokenizer.from_file(path)
    special, ids = original.get_added_tokens_decoder(), range(original.get_vocab_size())
    merges = json.loads(original.to_str())["model"]["merges"]
    own = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": [*map(original.id_to_token, ids), "[PAD49152]"],
        "token_type": [3 if at in special else 1 for at in ids] + [5],
        "merges": [*map(" ".join, merges)],
    }
    ours = text_files({f"tokenizer.ggml.{key}": one for key, one in own.items()})["tokenizer.json"]
    text = "<|im_start|>user\nIt's  12345 cafés,   99 日本語 🙂\n\n\tx<|im_end|> "
    assert ours.encode(text).ids == original.encode(text).ids
    assert ours.get_vocab() == original.get_vocab()


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes():
    tokens = ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    own = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 6, 6, *[1] * 7]}
    own |= {"scores": [0] * 8 + [-3, -1, -2], "bos_token_id": 1, "unknown_token_id": 0}
    ours = text_files({f"tokenizer.ggml.{key}": one for key, one in own.items()})["tokenizer.json"]
    encoded = ours.encode("abcé")
    assert encoded.tokens == ["<s>", "▁a", "bc", "<0xC3>", "<0xA9>"]
    assert ours.decode(encoded.ids) == "abcé"


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda one: one.add_string("general.architecture", "rwkv7"), "architecture 'rwkv7'"),
        (lambda one: one.add_type("adapter"), "general.type is 'adapter'"),
        (lambda one: one.add_max_alibi_bias(8), "max_alibi_bias"),
        (lambda one: one.add_rope_dimension_count(8), "rope.dimension_count"),
        (lambda one: one.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE), "longrope"),
        (lambda one: one.add_head_count([4, 2]), "wrong value"),
        (lambda one: one.add_tokenizer_pre("viking"), "pre 'viking'"),
        (lambda one: one.add_tokenizer_model("bert"), "tokenizer 'bert'"),
        (lambda one: one.add_token_merges(["not there"]), "tokenizer is damaged"),
        (lambda one: one.add_tensor("blk.0.ssm_a", np.ones(4, "f4")), r"blk\.0\.ssm_a"),
        (lambda one: one.add_tensor("blk.0.ids", np.ones(4, "i4")), "is I32"),
        (lambda one: one.add_tensor("rope_freqs.weight", np.full(8, 2, "f4")), "rope_freqs"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(edit, named, tmp_path):
    write_gguf(tmp_path / "a.gguf", "F16", edit=edit)
    with pytest.raises(UserError, match=named):
        Build(str(tmp_path / "a.gguf"), SMALL)


def test_a_damaged_header_is_refused_or_read_and_never_crashes(tmp_path):
    write_gguf(whole := tmp_path / "whole.gguf", "Q4_0", shape={"num_hidden_layers": 1})
    data, header = whole.read_bytes(), gguf.GGUFReader(whole).data_offset
    for size in (0, 20, header // 2, len(data) - 40):
        (path := tmp_path / f"cut-{size}.gguf").write_bytes(data[:size])
        with pytest.raises(UserError, match="truncated"):
            Checkpoint(str(path))
    seeded, refused = random.Random(0), 0
    for place in seeded.sample([*range(600), *range(header - 700, header)], 60):
        with shutil.copy(whole, path := tmp_path / f"{place}.gguf").open("r+b") as file:
            file.seek(place)
            file.write(bytes([data[place] ^ 1 << seeded.randrange(8)]))
        try:
            stored(path)
        except UserError:
            refused += 1
    assert refused > 40
