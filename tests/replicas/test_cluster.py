"""Runs the tests of `on_ray.py` where Ray may be started."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.checkpoints import build, write_checkpoint
from tests.replicas.isolation import obstacle, run_isolated


def test_the_application_on_a_real_ray(draft, tmp_path):
    if reason := obstacle():
        pytest.skip(reason)
    # Slow enough that a core can be stopped in the middle of an answer.
    target = write_checkpoint(tmp_path / "target", hidden_size=256, intermediate_size=1024)
    bundle = build(target, tmp_path / "bundle", draft, batch=(2,), max_context=512)
    variables = {"BUNDLE": str(bundle.path), "DRAFTGRAPH_CACHE": os.environ["DRAFTGRAPH_CACHE"]}
    inner = Path(__file__).with_name("on_ray.py")
    command = [sys.executable, "-m", "pytest", "-x", "--durations=9", "-p", "no:cacheprovider", inner]
    with tempfile.TemporaryDirectory() as home:  # short, as Ray's sockets are under it
        assert run_isolated(command, Path(home), variables, timeout=600).returncode == 0
