"""What is served is what was built, whatever became of the files or of the build."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest

from graphs import host
from graphs.backends import no_progress
from graphs.build import prepared
from graphs.build.prepared import prepare, retake_profile
from graphs.bundle.priors import read_priors
from graphs.bundle.source import Bundle
from graphs.errors import UserError
from graphs.sampling import Sampling
from tests.checkpoints import build
from tests.driving import ENGINE, engine, eventually, generate, make_core

ASKED = [([5, 6], Sampling(max_tokens=20))]


@pytest.fixture(scope="module")
def original(target, tmp_path_factory):
    return build(target, tmp_path_factory.mktemp("original") / "bundle")


@pytest.fixture
def copy(original, tmp_path):
    return Bundle(shutil.copytree(original.path, tmp_path / "bundle"))


def flip(path):
    """Its size and time stay as they were."""
    data, before = bytearray(path.read_bytes()), path.stat()
    data[len(data) // 2] ^= 0x40
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut(path):
    os.truncate(path, 9)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *itertools.product(["programs.json"], [flip, os.unlink, cut]),
        *itertools.product(["derived.json"], [os.unlink, cut]),
    ],
)
def test_a_damaged_derived_file_is_found_and_made_again(name, damage, original, copy, capsys):
    prepare(copy, 1)
    [path] = copy.path.glob(f"derived/*/{name}")
    whole = path.read_bytes()
    damage(path)
    assert generate(make_core(copy), ASKED) == generate(make_core(original), ASKED)
    assert path.read_bytes() == whole and "deriving it again" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tokenizer.json", "target/layer-001.safetensors"])
def test_a_damaged_source_is_refused(name, copy):
    prepare(copy, 1)
    flip(copy.source_folder / name)
    with pytest.raises(UserError, match=f"{name} has changed"):
        prepare(Bundle(copy.path), 1)


def test_a_damaged_measurement_is_taken_again(copy):
    for path in copy.path.glob("measured/*/*.json"):
        cut(path)
    assert prepare(copy, 1).profile.timings and prepared.is_prepared(copy, 1)


def test_builds_that_are_killed_at_any_moment_leave_a_whole_bundle_and_no_process(target, tmp_path):
    out, rng = tmp_path / "bundle", random.Random(0)
    flags = ["-o", out, "--backend", "cpu", "--batch", 1, "--k", 2, "--threads", 1, "--max-context"]

    def start(context):
        command = [ENGINE, *map(str, ["build", target, *flags, context])]
        before = {*tmp_path.iterdir()}
        process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, process_group=0
        )
        while process.poll() is None and {*tmp_path.iterdir()} <= before:
            time.sleep(0.001)  # until it begins to write
        return process

    first, began = start(200), time.monotonic()
    assert first.communicate() and first.returncode == 0
    seconds, context, kept = time.monotonic() - began, 200, 0
    for turn in range(20):
        process = start(201 + turn)
        # Most of a build is spent timing, so the moments crowd towards its start.
        time.sleep(1.1 * seconds * rng.random() ** 2)
        process.send_signal(
            rng.choice([signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
        )
        assert b"Traceback" not in process.communicate()[1]
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)
        (found := Bundle(out)).verify()
        assert found.spec.max_context in (context, 201 + turn)
        assert prepared.is_prepared(found, 1) and read_priors(found)
        kept, context = kept + (found.spec.max_context == context), found.spec.max_context
    engine("build", target, *flags, 200)
    assert kept and [*tmp_path.iterdir()] == [out]


def test_threads_that_wait_for_a_core_are_noticed():
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    try:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
            try:
                watch = host.watch_waiting(1)
                eventually(lambda: host.waiting_now(1) > 0.25)
                eventually(lambda: sum(range(10**7)) and watch() > 0.1, pause=0)
            finally:
                hog.kill()
    finally:
        os.sched_setaffinity(0, cpus)


def test_a_profile_of_a_busy_machine_says_so_and_is_taken_again(
    target, tmp_path, monkeypatch, capsys
):
    def set_load(waiting):
        monkeypatch.setattr(host, "watch_waiting", lambda threads: lambda: waiting)
        monkeypatch.setattr(host, "waiting_now", lambda threads: waiting)

    monkeypatch.delenv(prepared.KEEP_PROFILE)
    set_load(0.5)
    bundle = build(target, tmp_path / "bundle")
    shutil.rmtree(bundle.path / "measured")
    busy = prepare(bundle, 1, lambda *_: None).profile
    assert "machine was busy" in capsys.readouterr().err
    assert "machine was busy" in engine("inspect", bundle.path).stdout
    assert not retake_profile(bundle, 1, no_progress) and prepare(bundle, 1).profile == busy
    set_load(0.0)
    assert retake_profile(bundle, 1, no_progress)
    quiet = prepare(bundle, 1).profile
    assert not quiet.warning and quiet.surface != busy.surface
    assert not retake_profile(bundle, 1, no_progress)
