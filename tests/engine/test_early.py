"""A server that answers first, and finishes its bundle when it is idle."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from engine.core.messages import Level, Limits, Start
from engine.cores.supervisor import Supervisor
from engine.early import core as early_core
from engine.early import early_start
from engine.early.child import PausableChild
from engine.request import Submit
from engine.server.generation import running
from graphs.build.prepared import is_prepared
from graphs.bundle.priors import read_priors
from graphs.bundle.source import Bundle
from graphs.sampling import Sampling
from tests.checkpoints import build, write_checkpoint
from tests.driving import ENGINE, as_lines, drain, eventually, make_core
from tests.engine import overturned


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def spin(was_paused):
    """Ends once it has been paused in mid-work."""
    was_paused()
    while not was_paused():
        pass
    return 7


def test_a_child_begins_paused_and_knows_when_it_was_paused_again():
    child = PausableChild(spin)
    assert state_of(child.pid) == "T" and child.poll() is None
    child.resume()

    def ended():
        child.pause()
        child.resume()
        return child.poll() is not None

    eventually(ended)
    assert child.poll() == 7


@pytest.fixture
def tended(bundle, monkeypatch):
    """Makes a finisher whose child does other work, and a core for it to tend."""
    monkeypatch.setattr(early_core, "_QUIET_SECONDS", 0.0)
    monkeypatch.setattr(early_core, "early_start", lambda *_: True)
    finisher = early_core.Finisher()

    def make(work):
        finisher._finish = work
        finisher.load(bundle, Start(str(bundle.path), "fixed:3", 1, None))[1].device.close()
        children.append(finisher._child)
        return finisher, make_core(bundle), finisher._child

    children = []
    yield make
    for child in children:
        child.kill()


def test_the_child_works_only_while_the_core_is_idle(tended):
    finisher, core, child = tended(lambda _: time.sleep(600))
    for _ in range(2):
        eventually(lambda: finisher.tend(core) == 0 and state_of(child.pid) != "T")
        core.scheduler.submit(Submit(0, [5, 6], Sampling(max_tokens=2)))
        finisher.tend(core)
        eventually(lambda: state_of(child.pid) == "T")
        drain(core)
    core.move_to(Level.UNLOADED)
    finisher.tend(core)
    assert child.poll() == -signal.SIGKILL and finisher.tend(core) is None


def test_a_new_policy_leaves_speculation_off(tended):
    finisher, core, _ = tended(lambda _: 0)
    core.speculation = False
    eventually(lambda: finisher.tend(core) is None)
    for speculating in (False, True):
        core.speculation = speculating
        core.scheduler.submit(Submit(0, [5, 6], Sampling(max_tokens=8)))
        assert any(event.drafted for event in drain(core)[0]) == speculating


def test_other_bits_in_the_full_check_raise_the_alarm_and_the_next_core_checks_first(
    target, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    bundle, alarms = build(target, tmp_path / "bundle"), []
    shutil.rmtree(bundle.path / "measured")

    async def serve():
        core = Supervisor(Start(str(bundle.path), "off", 1, None, program=(overturned.__name__,)))
        core.on_alarm = lambda alarm: alarms.append((alarm.reason, is_prepared(bundle, 1)))
        async with running(bundle, core, "off"), asyncio.timeout(120):
            while not core.restarts:
                await asyncio.sleep(0.05)

    asyncio.run(serve())
    assert alarms == [("other_bits", False)] and is_prepared(bundle, 1)


def test_a_model_answers_before_it_is_measured_and_alike_afterwards(tmp_path):
    # Its vocabulary makes it just large enough for an early start.
    sizes = {"hidden_size": 64, "num_hidden_layers": 3, "vocab_size": 33_000}
    model, cache = write_checkpoint(tmp_path / "model", **sizes), tmp_path / "cache"
    flags = ["--backend", "cpu", "--batch", "1", "--k", "2", "--max-context", "256"]
    command = [ENGINE, "serve", model, *flags, "--prefill", "16", "--threads", "1"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    options = {"env": os.environ | {"DRAFTGRAPH_CACHE": str(cache)}, "text": True, **pipes}

    def ask(server, **fields):
        server.stdin.write(as_lines({"id": "a", **fields}))
        server.stdin.flush()
        return json.loads(server.stdout.readline())

    with subprocess.Popen(command, **options) as server:
        try:
            first = ask(server, prompt="Hi", max_tokens=8, temperature=0)["token_ids"]
            [bundle] = map(Bundle, cache.glob("bundles/*"))
            before, start = ask(server, op="stats")["stats"], Start("", "off", 1, None)
            assert not read_priors(bundle) and early_start(bundle, start)
            assert not early_start(bundle, replace(start, limits=Limits(max_gap_ms=99)))
            eventually(
                lambda: ask(server, op="stats")["stats"]["max_gap_ms"] != before["max_gap_ms"]
            )
            assert is_prepared(bundle, 1) and not early_start(bundle, start)
            assert ask(server, prompt="Hi", max_tokens=8, temperature=0)["token_ids"] == first
            assert ask(server, op="stats")["stats"]["core_pid"] == before["core_pid"]
            said = server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert "short check" in said and "Comparing" not in said and "warning" not in said
