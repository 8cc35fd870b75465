"""The two measurements that are made beside llama.cpp's own tools: steps, and divergence."""

import json
import shlex
import sys

import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import entropy

from graphs.errors import UserError
from tests.checkpoints import build
from tests.driving import rig_of
from tools.bench.divergence import divergence, kl_divergence, read_saved_logits, window_logprobs
from tools.bench.steps import steps

# Takes `--ms` for each row.
RIVAL = """
import json, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
assert (flags["-t"], flags.get("-d")) == ("1", flags.get("--expect"))
counts, ns = map(int, flags["-p"].split(",")), 1e6 * int(flags.get("--ms", 1))
print(json.dumps([{"n_prompt": n, "samples_ns": [n * ns]} for n in counts]))
"""
WINDOWS = np.random.default_rng(0).integers(200, size=(2, 30), dtype=np.int32)


def call(command, *words):
    command.main([*map(str, words), "--threads", "1"], standalone_mode=False)


def test_each_step_is_paired_with_the_rivals_of_as_many_rows(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("graphs.backends.cpu.CpuDevice.bandwidth", lambda _: 1e9)
    flags = ["--rows", "1,16", "--prefill", 70, "--prefill", 9, "--context", 20, "--turns", 2]
    rival = shlex.join([sys.executable, "-c", RIVAL])
    call(steps, bundle.path, "--context", 0, "--turns", 2, "--llama-bench", rival)
    quick, slow = f"{rival} --expect 20", f"{rival} --expect 20 --ms 3"
    flags += ["--llama-bench", quick, "--llama-bench", slow]
    call(steps, bundle.path, *flags, "--json", tmp_path / "r")
    work = json.loads((tmp_path / "r").read_text())["work"]
    for one, rows in zip(work, (1, 16, 70, 9), strict=True):
        for command, ms in ((quick, rows), (slow, 3 * rows)):
            timed = one["rivals"][command]
            assert timed["ms"] == [ms, ms]
            assert timed["ratio"]["value"] == pytest.approx(2 * ms / sum(one["ms"]))
    for bad, named in (
        (["--rows", 17], "1 to 16"),
        (["--context", 512], "needs a context"),
        (["--llama-bench", "false"], "it failed"),
        (["--llama-bench", tmp_path / "none"], "No such file"),
    ):
        with pytest.raises(UserError, match=named):
            call(steps, bundle.path, *bad)


def test_divergence_is_the_relative_entropy_but_for_the_far_tail():
    exact, other = log_softmax(np.random.default_rng(0).standard_normal((2, 3, 50)), axis=-1)
    exact[:, 0] = -40
    exact = log_softmax(exact, axis=-1)
    assert kl_divergence(exact, other) == pytest.approx(
        entropy(np.exp(exact), np.exp(other), axis=1)
    )


def test_a_window_is_scored_on_the_text_and_not_on_the_models_own_tokens(bundle):
    tokens = WINDOWS[0]
    with rig_of(bundle) as rig:
        found = window_logprobs(rig, tokens)
        assert len(found) == 14
        for position in (15, 22, 28):
            rig.start(0, tokens[: position + 1], drafting=False)
            expected = log_softmax(rig.plain(0, 1)[1][0])
            likely = expected > expected.max() - 16
            assert found[position - 15][likely] == pytest.approx(expected[likely], abs=1e-5)


def save_logits(path, logprobs):
    """As llama-perplexity does."""
    vocab = logprobs.shape[-1]
    data = b"_logits_" + np.int32([WINDOWS.shape[1], vocab, len(WINDOWS)]).tobytes()
    data += WINDOWS.tobytes()
    for row in logprobs.reshape(-1, vocab):
        step = np.ptp(row) / 65535
        levels = np.pad(np.rint((row - row.min()) / step), (0, vocab % 2)).astype(np.uint16)
        data += np.float32([step, row.min()]).tobytes() + levels.tobytes()
    path.write_bytes(data)


def test_saved_logits_and_bundles_are_held_to_the_same_measure(bundle, target, tmp_path):
    rough, saved = build(target, tmp_path / "int4", weights="int4"), tmp_path / "saved"
    with rig_of(rough) as rig:
        save_logits(saved, np.stack([window_logprobs(rig, window) for window in WINDOWS]))
    call(divergence, bundle.path, bundle.path, rough.path, saved, "--json", tmp_path / "r")
    same, ours, theirs = json.loads((tmp_path / "r").read_text())["models"]
    assert (same["mean"], same["same_top_token"]) == (0, 1)
    assert ours["mean"] > 1e-3 and theirs["mean"] == pytest.approx(ours["mean"], abs=1e-4)

    with pytest.raises(UserError, match="is quantised"):
        call(divergence, rough.path, saved)
    (tmp_path / "text").write_text("short")
    with pytest.raises(UserError, match="too few"):
        call(divergence, bundle.path, rough.path, "--text", tmp_path / "text")
    for damaged in (saved.read_bytes()[:-1], b"_logits_", b"x" * 99):
        saved.write_bytes(damaged)
        with pytest.raises(UserError, match="nor a whole file"):
            read_saved_logits(saved)
