"""Queueing ahead, through the real CUDA back end on the stand-in driver."""

import json
import subprocess
import sys
from pathlib import Path


def test_the_next_round_is_launched_before_the_last_is_waited_for(gpu):
    folder, environment = gpu
    command = [sys.executable, "-m", "tests.engine.queueing", folder / "derived"]
    root = Path(__file__).parents[2]
    found = json.loads(subprocess.check_output(command, cwd=root, env=environment))
    assert found["queued"] == found["in_turn"] and len(found["queued"]) == 5
    # Two waits a round, for its results and its logprobs, and never one for the whole stream.
    assert found["order"] == ["launch", *["launch", "wait", "wait"] * 2, "wait", "wait"]
