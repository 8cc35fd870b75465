"""A wheel and a git install each do the main job, outside the checkout and with no extras."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.driving import engine

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_git(folder):
    """A repository of the working tree, so that what is tested is what is about to be committed."""
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "-A"], ["commit", "-m", "Snapshot"]):
        run("git", *who, *step, cwd=folder)
    return f"git+file://{folder}"


def from_wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the source package
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("package", [from_wheel, from_git])
def test_an_installed_copy_builds_serves_and_benchmarks(package, target, draft, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python"]
    run(*pip, "install", "--no-compile", package(tmp_path / "package"))
    outside = {"command": tmp_path / "env/bin/engine", "cwd": tmp_path}

    flags = ["--draft", draft, "--backend", "cpu", "--weights", "int8", "--batch", "1"]
    engine("build", target, "-o", "b", *flags, **outside)
    line = json.dumps({"prompt": "a", "max_tokens": 20, "ignore_eos": True})
    reply = json.loads(engine("serve", "b", "--policy", "fixed:2", input=line, **outside).stdout)
    assert len(reply["token_ids"]) == 20 and reply["speculation"]["accepted"]
    assert "adaptive" in engine("bench", "b", "--limit", 1, "--max-tokens", 8, **outside).stdout
    assert "the same tokens" in engine("demo", "b", **outside).stdout
    for backend in ("reference", "cuda", "tensorrt"):
        refused = engine("build", target, "-o", "c", "--backend", backend, status=1, **outside)
        assert f".[{backend}]" in refused.stderr
