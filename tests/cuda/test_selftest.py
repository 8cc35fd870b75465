"""`make gpu-check` at tiny size: the back-end suite and all else, on the stand-in driver."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tools.selftest.steps import all_steps


@pytest.fixture(scope="module")
def report(gpu):
    folder, environment = gpu
    settings = [f"PYTHON={sys.executable}", f"REPORT={folder / 'report.json'}"]
    command = [
        "make",
        "gpu-check",
        *settings,
        "SELFTEST=--tiny --skip tensorrt --threads 1 --seconds 1500",
    ]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=False)
    return run.returncode, json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize("name", all_steps(tiny=True))
def test_step(name, report):
    [step] = [step for step in report[1]["steps"] if step["name"] == name]
    expected = "skipped" if name in ("memory/compute-sanitizer", "overlap/suite") else "passed"
    assert step["status"] == expected, step.get("message")


def test_the_report_says_what_ran_and_times_every_program(report):
    status, found = report
    assert (status, found["passed"], found["machine"]) == (0, True, "Stand-in (no GPU)")
    figures = {step["name"]: step.get("figures") for step in found["steps"]}
    assert len(figures["timing/tiny"]["round_ms"]) == 5
    assert 0 < figures["build/tiny"]["reference_error"] < 0.03
    assert "triton" in found["versions"]
