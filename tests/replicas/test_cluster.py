"""Runs the tests that import Ray, in a process of their own, where Ray may be started."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.checkpoints import build, write_checkpoint
from tests.replicas.isolation import obstacle, run_isolated

HERE = Path(__file__).parent
CONFIG = HERE.parents[1] / "profiles/ray/serve.yaml"
BUNDLE = Path("bundles/smollm2-1.7b")  # where that config looks


def test_the_application_on_a_real_ray(draft, tmp_path):
    if reason := obstacle():
        pytest.skip(reason)
    # Slow enough that a core can be stopped in the middle of an answer.
    target = write_checkpoint(tmp_path / "target", hidden_size=256, intermediate_size=1024)
    build(target, tmp_path / BUNDLE, draft, batch=(2,), max_context=512)
    variables = {name: os.environ[name] for name in ("DRAFTGRAPH_CACHE", "OMP_NUM_THREADS")}
    command = [sys.executable, "-m", "pytest", "-xv", "-p", "no:cacheprovider"]
    command += ["--disable-warnings", "--durations=9", HERE / "with_ray.py", HERE / "on_ray.py"]
    with tempfile.TemporaryDirectory() as home:  # short, as Ray's sockets are under it
        ran = run_isolated(command, Path(home), variables, cwd=tmp_path, timeout=600)
    assert ran.returncode == 0
