"""What a build accepts, what it refuses, and what it leaves behind."""

import json
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from graphs import storage
from graphs.build.builder import Build
from graphs.build.options import parse_options
from graphs.build.prepared import is_prepared, pool_pages, prepare
from graphs.bundle import derived
from graphs.bundle.source import Bundle, is_bundle
from graphs.errors import UserError
from graphs.memory import page_bytes
from graphs.sampling import Sampling
from tests.checkpoints import CONFIG, SMALL, build, byte_tokenizer, to_bf16, write_checkpoint
from tests.driving import generate, make_core


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "high_freq_factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0}}, "factor"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"model_type": "mistral", "sliding_window": -1}, "wrong value.*window"),
        ({"max_position_embeddings": 100}, "max_position_embeddings"),
        ({"hidden_size": "wide"}, "wrong value"),
        ({"intermediate_size": 50}, "gate_proj.weight has the shape"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
        ({"attention_bias": True}, "no tensor model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(settings, named, target, tmp_path):
    model = shutil.copytree(target, tmp_path / "model")
    (model / "config.json").write_text(json.dumps(CONFIG | settings))
    with pytest.raises(UserError, match=named):
        build(model, tmp_path / "bundle")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_sliding_window_does_not_limit_the_context(tmp_path):
    model = write_checkpoint(tmp_path / "model", model_type="mistral", sliding_window=32)
    assert build(model, tmp_path / "bundle", max_context=None).spec.max_context == 512


def test_an_untied_model_with_no_head_is_refused(tmp_path):
    model = write_checkpoint(tmp_path / "model", edit=lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(UserError, match=r"lm_head\.weight.*tie_word_embeddings"):
        build(model, tmp_path / "bundle")


@pytest.mark.parametrize("weights", [None, "int8", "int4"])
def test_weights_that_are_not_finite_are_refused(weights, tmp_path):
    def spoil(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][3, 3] = np.nan

    with pytest.raises(UserError, match="not finite"):
        build(
            write_checkpoint(tmp_path / "model", edit=spoil), tmp_path / "bundle", weights=weights
        )


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_damaged_checkpoint_is_named(name, damage, target, tmp_path):
    path = shutil.copytree(target, tmp_path / "model") / name
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=name):
        build(tmp_path / "model", tmp_path / "bundle")


def test_draft_auto_takes_the_known_drafter_and_names_those_that_it_knows():
    auto = replace(SMALL, draft="auto")
    assert auto.names("models/qwen3-8b/")["draft"] == "z-lab/Qwen3-8B-DFlash-b16"
    with pytest.raises(UserError, match=r"no drafter for me/Qwen3-8B-tuned, only for .*Qwen3-8B"):
        auto.names("me/Qwen3-8B-tuned")


@pytest.mark.parametrize("sizes", [(256, 320), (320, 256)])
def test_heads_may_be_padded_differently(sizes, tmp_path):
    target, draft = (
        write_checkpoint(tmp_path / str(size), tokenizer=byte_tokenizer(250), vocab_size=size)
        for size in sizes
    )
    bundle = build(target, tmp_path / "bundle", draft)
    requests = [([5, 6], Sampling(max_tokens=200, temperature=t, seed=1)) for t in (0, 5)]
    core = make_core(bundle, "fixed:2")
    tokens = generate(core, requests)
    assert tokens == generate(make_core(bundle), requests)
    assert sizes[0] - 20 < max(tokens[1]) < sizes[0] and core.counters.accepted[0]


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, -np.nan])
def test_bf16_that_is_not_finite_is_refused_whatever_its_sign(value, tmp_path):
    def edit(tensors):
        tensors["lm_head.weight"][3, 5] = value
        to_bf16(tensors)

    with pytest.raises(UserError, match="holds values that are not finite"):
        build(write_checkpoint(tmp_path / "model", edit=edit), tmp_path / "bundle")


def test_threads_store_the_same_source_which_is_hashed_once(target, tmp_path, monkeypatch):
    alone, hashed, hash_file = build(target, tmp_path / "alone"), [], storage.hash_file
    monkeypatch.setattr(storage, "hash_file", lambda path: hashed.append(path) or hash_file(path))
    bundle = Build(str(target), SMALL).write(tmp_path / "together", threads=2)
    assert bundle.manifest.id == alone.manifest.id
    assert [path.name for path in hashed].count("embed.safetensors") == 1
    files = (bundle.source_folder / name for name in bundle.manifest.source.files)
    assert len({file.stat().st_mode for file in files}) == 1


def test_the_id_follows_the_source_alone(target, tmp_path):
    first, again, other = (
        build(target, tmp_path / name, weights=weights).manifest
        for name, weights in (("a", None), ("b", None), ("c", "int8"))
    )
    assert first.id == again.id != other.id
    assert first.hashes.tokenizer == other.hashes.tokenizer


def test_a_model_with_a_manifest_of_its_own_is_no_bundle(target, bundle, tmp_path):
    model = shutil.copytree(target, tmp_path / "model")
    (model / "manifest.json").write_text("{}")
    assert is_bundle(bundle.path) and not is_bundle(model)


def test_a_folder_of_the_users_is_never_replaced(target, tmp_path):
    bundle = build(target, tmp_path / "bundle")
    (bundle.path / "notes.txt").write_text("mine")
    for out in (bundle.path, target, bundle.path / "notes.txt"):
        with pytest.raises(UserError, match=r"no part of a bundle|is a file"):
            build(target, out)
    (bundle.path / "notes.txt").unlink()
    assert build(target, bundle.path, weights="int8").spec.target.format == "int8"


def test_a_disk_with_too_little_room_is_refused_before_any_work(target, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(storage.shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(UserError, match="no space"):
        build(target, tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


def test_a_cpu_bundle_asks_room_for_its_weights_once(target, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("graphs.build.builder.require_space", asked.extend)
    bundle = build(target, tmp_path / "bundle", backend="cpu", weights="int8")
    stored = sum(path.stat().st_size for path in bundle.path.glob("source/*/*.safetensors"))
    assert 0.5 * stored < max(size for _, size in asked) < 1.5 * stored  # it counts rope tables


def test_a_killed_builds_leavings_are_cleared_by_the_next(target, tmp_path):
    (tmp_path / ".bundle.partial-dead" / "new").mkdir(parents=True)
    with storage.staged_folder(tmp_path / "bundle", replace=False) as in_use:
        build(target, tmp_path / "bundle")
        assert in_use.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]
    Bundle(tmp_path / "bundle").verify()


def test_new_code_derives_its_own_set_from_the_source_alone(target, tmp_path, monkeypatch):
    model = shutil.copytree(target, tmp_path / "model")
    bundle, request = build(model, tmp_path / "bundle"), [([5], Sampling(max_tokens=8))]
    expected = generate(make_core(bundle), request)
    shutil.rmtree(model)
    monkeypatch.setattr(derived, "code_hash", lambda backend: "later")
    assert not is_prepared(bundle, 1)
    assert generate(make_core(bundle), request) == expected
    assert len(list((bundle.path / "derived").iterdir())) == 2


def test_a_read_only_bundle_derives_into_the_cache(target, tmp_path, cache, monkeypatch):
    bundle = build(target, tmp_path / "bundle", max_context=99)
    for name in ("derived", "measured"):
        shutil.rmtree(bundle.path / name)
    monkeypatch.setattr(derived.os, "access", lambda path, mode: False)  # root may write anywhere
    assert prepare(bundle, 1).recipe.folder.is_relative_to(cache)
    assert is_prepared(bundle, 1)
    assert sorted(path.name for path in bundle.path.iterdir()) == ["manifest.json", "source"]


def test_a_bundle_from_a_later_release_is_refused(bundle, tmp_path):
    manifest = shutil.copytree(bundle.path, tmp_path / "copy") / "manifest.json"
    manifest.write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        Bundle(tmp_path / "copy")


@pytest.mark.parametrize("tied", [False, True])
def test_an_int4_build_keeps_its_head_in_int8(tied, tmp_path):
    model = write_checkpoint(tmp_path / "model", tie_word_embeddings=tied)
    bundle = build(model, tmp_path / "out", weights="int4")
    types = [bundle.weight(f"target.{name}").values.dtype for name in ("embed", "0.qkv")]
    assert types == [np.int8 if tied else np.uint8, np.uint8]
    assert tied or bundle.weight("target.head").values.dtype == np.int8


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_manifest_that_lacks_a_field_is_called_damaged(version, bundle, tmp_path):
    manifest = shutil.copytree(bundle.path, tmp_path / "copy") / "manifest.json"
    fields = json.loads(manifest.read_text()) | {"format_version": version}
    del fields["source"]["spec"]["target"]["architecture"]["layers"]
    manifest.write_text(json.dumps(fields))
    with pytest.raises(UserError, match="is damaged"):
        Bundle(tmp_path / "copy")


def test_the_pool_holds_one_context_at_least_and_fits_in_memory(bundle):
    spec, context = bundle.spec, 512 // 16
    assert pool_pages(spec, 1 << 30, kv_tokens=1) == context
    assert pool_pages(spec, 1 << 30, kv_tokens=1000) == 63
    assert pool_pages(spec, 1 << 30, kv_tokens=None) == 4 * context
    with pytest.raises(UserError, match="--kv-tokens"):
        pool_pages(spec, 1 << 30, kv_tokens=16 * (1 << 30) // page_bytes(spec))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_a_preset_however_it_was_saved(encoding, tmp_path):
    preset = tmp_path / "preset.toml"
    preset.write_text('weights = "int4"\r\nmax-context = 64\r\nk = [3]', encoding)
    options = parse_options({"weights": "int8", "batch": None}, preset)
    assert (options.weights, options.max_context, options.k) == ("int8", 64, (3,))


def test_a_wrong_option_is_named(tmp_path):
    (tmp_path / "preset.toml").write_text("batches = [1]")
    with pytest.raises(UserError, match=r"preset\.toml.*batches"):
        parse_options({}, tmp_path / "preset.toml")
    with pytest.raises(UserError, match=r"--k: .*15"):
        parse_options({"k": [1, 16]}, None)


def test_a_build_that_is_interrupted_while_it_calibrates_leaves_the_old_bundle(target, tmp_path):
    old = build(target, tmp_path / "bundle")

    def interrupted(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Build(str(target), replace(SMALL, weights="int8")).write(old.path, 1, calibrate=interrupted)
    assert Bundle(old.path).manifest == old.manifest and [*tmp_path.iterdir()] == [old.path]
