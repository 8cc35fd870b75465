"""A family, a drafter and a proposer are one file each, with no edit elsewhere."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import astuple, replace
from safetensors.numpy import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from tests.checkpoints import CONFIG, random_tensors, write_checkpoint
from tests.driving import Client, engine, make_up_profile, running_server, serve_lines
from tests.extending.drafters.tapping import Tapping
from tools.selftest.harness import Harness, Subject
from tools.selftest.models import TINY, make_spec, random_weights

# Heads, KV heads, their size, rope's theta and the MLP's width. The first and last share a cache.
STEPS = [(4, 2, 8, 1e4, 48), (2, 1, 16, 50.0, 20), (8, 2, 8, 300.0, 70)]
PROMPT = list(range(40, 75))


def llama_config(heads, kv_heads, head_dim, theta, width):
    own = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return CONFIG | own | {"rope_theta": theta, "intermediate_size": width, "num_hidden_layers": 1}


def with_toys():
    return {"env": os.environ | {"PYTHONPATH": str(Path(__file__).parent)}}


@pytest.fixture(scope="module")
def layers():
    """Each is a one-layer Llama of its own. The first lends its embedding, last norm and head."""
    return [
        (llama_config(*step), random_tensors(llama_config(*step), seed))
        for seed, step in enumerate(STEPS)
    ]


@pytest.fixture(scope="module")
def toy_bundle(layers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    target, draft = write_checkpoint(folder / "target"), write_checkpoint(folder / "draft", taps=1)
    tensors = {name: one for name, one in layers[0][1].items() if ".layers." not in name}
    for index, (_, own) in enumerate(layers):
        at = "model.layers.0."
        tensors |= {n.replace(at, f"steps.{index}."): t for n, t in own.items() if at in n}
    save_file(tensors, target / "model.safetensors")
    config = CONFIG | {"model_type": "staircase", "num_hidden_layers": len(STEPS), "steps": STEPS}
    (target / "config.json").write_text(json.dumps(config))
    flags = ["--draft", draft, "--backend", "cpu", "--batch", "1,2", "--k", "0,3", "--threads", 1]
    assert (
        "'staircase' is not supported"
        in engine("build", target, "-o", folder / "b", status=1).stderr
    )
    engine("build", target, "-o", folder / "b", *flags, **with_toys())
    return folder / "b"


@torch.no_grad()
def true_logprobs(layers, tokens):
    """Through transformers' own layers, one after another."""
    models = [LlamaForCausalLM(LlamaConfig(**config)) for config, _ in layers]
    for model, (_, tensors) in zip(models, layers, strict=True):
        model.load_state_dict({name: torch.from_numpy(one) for name, one in tensors.items()})
    hidden, last_norm = models[0].model.embed_tokens(torch.tensor([tokens])), models[0].model.norm
    for model in models:
        model.model.norm = torch.nn.Identity()
        hidden = model.model(inputs_embeds=hidden).last_hidden_state
    return models[0].lm_head(last_norm(hidden))[0].log_softmax(-1).numpy()


def ask(bundle, policy, **request):
    request = {"id": "a", "prompt_ids": PROMPT, "max_tokens": 24, "temperature": 0} | request
    lines = [request | {"ignore_eos": True}]
    return serve_lines(bundle, lines, "--policy", policy, **with_toys())["a"][-1]


def test_a_family_whose_layers_differ_is_served_as_transformers_computes_it(toy_bundle, layers):
    plain, drafted = (ask(toy_bundle, policy, logprobs=0) for policy in ("off", "fixed:3"))
    assert drafted["token_ids"] == plain["token_ids"] and drafted["speculation"]["drafted"]
    tokens = plain["token_ids"]
    truth = true_logprobs(layers, PROMPT + tokens)[len(PROMPT) - 1 : -1]
    found = [one["logprob"] for one in drafted["logprobs"]]
    assert found == pytest.approx(truth[range(len(tokens)), tokens], abs=0.01)
    assert truth.argmax(1).tolist() == tokens


def test_a_new_kind_of_drafter_is_told_by_its_config(toy_bundle):
    spec = json.loads((toy_bundle / "manifest.json").read_text())["source"]["spec"]
    assert spec["draft"]["kind"] == "tapping"
    [programs] = toy_bundle.glob("derived/*/programs.json")
    assert "target.tap.1" in programs.read_text()


@pytest.mark.parametrize("policy", ["fixed:3@stutter", "adaptive@stutter"])
def test_a_new_proposer_is_served_priced_and_counted_under_its_name(policy, toy_bundle):
    make_up_profile(toy_bundle)
    flags = ["--socket", "127.0.0.1:0", "--policy", policy]
    request = {"prompt_ids": PROMPT, "max_tokens": 200, "logit_bias": {"7": 100}, "stream": False}
    server = running_server(toy_bundle, *flags, **with_toys())
    with server as (_, address), contextlib.closing(Client(address)) as client:
        answer, stats = client.ask(request), client.ask({"op": "stats"})
    assert answer["token_ids"] == [7] * 200 and answer["speculation"]["accepted"] > 50
    assert set(stats["stats"]["rounds_by_proposer"]) - {"none"} == {"stutter"}


def test_a_tap_is_the_residual_after_so_many_layers(tmp_path):
    spec, prompt = make_spec(TINY, TINY, "fp32"), np.arange(7, dtype=np.int32)
    tapped = replace(spec, draft=Tapping(*astuple(spec.draft)))
    # A pass that only caches leaves the residual as it stands before the last layer.
    with Harness("cpu", tmp_path, 1).rig(Subject("tapped", tapped, random_weights)) as rig:
        rig.start(0, prompt)
        tap, truth = (rig.device.read(name, 6) for name in ("target.tap.1", "draft.residual"))
    assert truth.any() and tap.tobytes() == truth.tobytes()
