"""An installed copy does the main job, outside the checkout and with no extras."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from tests.driving import engine

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make_wheel(folder):
    """From the files that git would have, by way of the source package. Either could lack one."""
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run(sys.executable, "-m", "build", cwd=folder)
    return next(folder.glob("dist/*.whl"))


def test_an_installed_copy_builds_serves_and_benchmarks(target, draft, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python"]
    run(*pip, "install", "--no-compile", make_wheel(tmp_path / "package"))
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
