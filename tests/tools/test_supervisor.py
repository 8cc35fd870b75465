import sys

from tools.selftest.supervisor import run_steps

WORKER = """
import json, os, sys, time
for name in sys.argv[1:]:
    if name == "crash":
        os._exit(3)
    if name == "hang":
        time.sleep(600)
    status = "failed" if name == "fail" else "passed"
    print(json.dumps({"name": name, "status": status}), flush=True)
"""


def command(names):
    return [sys.executable, "-S", "-c", WORKER, *names]


def test_a_failure_a_crash_and_a_hang_cost_only_their_own_steps():
    names = ["a", "fail", "b", "crash", "c", "hang", "d"]
    outcomes = list(run_steps(names, command, seconds=120, step_seconds=3))
    assert [outcome.name for outcome in outcomes] == names
    assert [outcome.status for outcome in outcomes] == ["passed", "failed"] * 3 + ["passed"]
    assert "died (3)" in outcomes[3].message and "no result" in outcomes[5].message


def test_steps_that_time_did_not_allow_are_failures():
    outcomes = list(run_steps(["hang", "a"], command, seconds=0.2, step_seconds=60))
    assert [outcome.status for outcome in outcomes] == ["failed", "failed"]
    assert "not run" in outcomes[1].message
