"""The `engine` command, as a person runs it."""

import json
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from graphs.bundle.source import Bundle
from tests.checkpoints import build
from tests.driving import ENGINE, engine, serve_lines

SMALL = ("--backend", "cpu", "--batch", "1", "--k", "2", "--max-context", "64", "--threads", "1")


def test_build_then_inspect(target, draft, tmp_path):
    run = engine(
        "build", target, "--draft", draft, "-o", tmp_path / "b", "--weights", "int4", *SMALL
    )
    assert "token-equal" in run.stdout and "Timing buckets" in run.stderr
    shown = engine("inspect", tmp_path / "b", "--verify").stdout
    assert all(word in shown for word in ("int4", "int8", "token-equal", "K=2", "bytes a token"))
    found = json.loads(engine("inspect", tmp_path / "b", "--json").stdout)
    assert found["manifest"]["source"]["spec"]["ks"] == [0, 2]
    assert found["profiles"][0]["timings"]["draft-b1-k2"]["median_ms"] > 0
    assert found["memory"]["kv_per_token"] == (2 + 1) * 2 * 2 * 8 * 2


def test_serve_builds_a_model_once_whatever_is_in_the_working_folder(target, tmp_path):
    for name in ("tools.py", "plugins.py", "engine.py", "graphs.py"):
        (tmp_path / name).write_text("raise SystemExit('shadowed')")
    line = json.dumps({"prompt": "a", "max_tokens": 3})
    first, second = (engine("serve", target, *SMALL, input=line, cwd=tmp_path) for _ in range(2))
    assert "Storing" in first.stderr and second.stderr.startswith("ready")
    assert json.loads(first.stdout)["token_ids"] == json.loads(second.stdout)["token_ids"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["serve", "./nowhere"], "neither a folder"),
        (["inspect", "nowhere"], "does not exist"),
        (["serve", "BUNDLE", "--policy", "fixed:9"], "no K=9"),
        (["serve", "BUNDLE", "--weights", "int8"], "--weights is a build option"),
        (["serve", "BUNDLE", "--threads", "1", "--kv-tokens", 10**13], "lower --kv-tokens"),
        (["build", "MODEL", "-o", "b", "--backend", "tpu"], "no back end 'tpu'"),
        (["build", "MODEL", "-o", "b", "--arch", "sm_75"], "sm_80 or later"),
        (["build", "MODEL", "-o", "b", "--backend", "cpu", "--numerics", "fast"], "cuBLAS"),
        (["build", "MODEL", "-o", "b", "--batch", "0"], "--batch"),
        (["build", "MODEL", "-o", "b", "--k", "5", "--max-context", "6"], "context of 7 tokens"),
        (["serve", "BUNDLE", "--threads", "1", "--max-gap", "1e-6"], "--max-gap cannot be under"),
        (["bench", "BUNDLE", "--prompts", "nowhere"], "cannot read nowhere"),
    ],
)
def test_a_mistake_gets_one_message(arguments, named, bundle, target, tmp_path):
    arguments = [{"BUNDLE": bundle.path, "MODEL": target}.get(word, word) for word in arguments]
    run = engine(*arguments, status=1, cwd=tmp_path)
    assert named in run.stderr and run.stderr.count("\n") == 1 and not run.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("pattern", "status"),
    [
        ("manifest.json", 1),
        ("source/target/layer-001.*", 1),
        ("derived/*/programs.json", 0),  # these two are made again
        ("measured/*/pro*", 0),
    ],
)
def test_a_truncated_or_missing_file_of_a_bundle_is_named(pattern, status, bundle, tmp_path):
    path = next(shutil.copytree(bundle.path, tmp_path / "copy").glob(pattern))
    path.write_bytes(path.read_bytes()[:-9])
    assert path.name in engine("serve", tmp_path / "copy", "--threads", 1, status=status).stderr
    path.unlink()
    if status:
        assert path.name in engine("serve", tmp_path / "copy", "--threads", 1, status=1).stderr
    else:
        assert serve_lines(tmp_path / "copy", [{"prompt": "a", "max_tokens": 1}])[None][0]["done"]


@pytest.mark.parametrize(
    "pattern", ["manifest.json", "source/draft/embed.*", "derived/*/programs.json"]
)
def test_verify_finds_one_changed_byte(pattern, bundle, tmp_path):
    path = next(shutil.copytree(bundle.path, tmp_path / "copy").glob(pattern))
    data = bytearray(path.read_bytes())
    data[data.index(b'"heads": 4') + 9 if pattern == "manifest.json" else -1] ^= 1
    path.write_bytes(data)
    run = engine("inspect", tmp_path / "copy", "--verify", status=1)
    assert f"{path.name} has changed" in run.stderr


def assert_unharmed(earlier):
    assert [path.name for path in earlier.path.parent.iterdir()] == [earlier.path.name]
    assert Bundle(earlier.path).manifest == earlier.manifest
    engine("inspect", earlier.path, "--verify")


@pytest.mark.parametrize(
    ("room", "flags"),
    [(20_000, ()), (100_000, ("--k", "0,1,2,3,4,5,6,7", "--batch", "1,2,3,4,5,6,7,8"))],
    ids=["in the source", "in the derived set"],
)
def test_a_disk_that_fills_during_a_build_harms_no_earlier_bundle(room, flags, target, tmp_path):
    earlier = build(target, tmp_path / "b", weights="int8")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    run = engine("build", target, "-o", earlier.path, *SMALL, *flags, status=1, preexec_fn=limit)
    assert "free some disk space" in run.stderr
    assert_unharmed(earlier)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_build_harms_no_earlier_bundle(number, target, tmp_path):
    earlier = build(target, tmp_path / "b", weights="int8")
    command = [ENGINE, "build", target, "-o", earlier.path, "--backend", "reference"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as builder:
        assert any("Comparing" in line for line in builder.stderr)
        builder.send_signal(number)
        assert builder.stderr.read().strip().startswith("error: interrupted")
    assert builder.returncode == 130
    assert_unharmed(earlier)


def test_serving_imports_nothing_slow():
    ours = "tools.commands.serve, engine.core.process, graphs.backends.cuda"
    code = f"import sys, {ours}; print(*sys.modules)"
    loaded = engine("-c", code, command=sys.executable).stdout.split()
    assert not {"torch", "triton", "scipy", "huggingface_hub", "cupy"} & set(loaded)


def test_selftest_passes_on_the_cpu(tmp_path):
    engine("selftest", "--backend", "cpu", "--threads", 1, cwd=tmp_path)
    report = json.loads((tmp_path / "selftest.json").read_text())
    assert report["passed"] and sum(step["status"] == "passed" for step in report["steps"]) > 15
