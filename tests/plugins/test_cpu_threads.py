"""Threads stay within what the system grants, and take nothing while there is no work."""

import os
import time
from pathlib import Path

import pytest

from graphs import host
from plugins.cpu import _native

V2, V1 = "0::/pod/box\n", "5:memory:/box\n3:cpu,cpuacct:/box\n0::/\n"


def pretend(monkeypatch, groups, files):
    """Eight cores of two hardware threads, and 1 GB of free memory."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    system = {topology.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    system |= {"/proc/self/cgroup": groups, "/proc/meminfo": "MemAvailable: 1000000 kB"}
    system |= {f"/sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    monkeypatch.setattr(host, "_system_file", lambda path: system.get(path, ""))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))


@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        (V2, {"pod/box/cpu.max": "max 100000"}, 8),
        (V2, {"pod/box/cpu.max": "250000 100000"}, 2),
        (V2, {"pod/box/cpu.max": "600000 100000", "pod/cpu.max": "300000 100000"}, 3),
        ("", {"cpu.max": "50000 100000"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        (V1, {"cpu/box/cpu.cfs_quota_us": -1, "cpu/box/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_threads_fit_the_least_quota_of_any_group_above_us(groups, files, threads, monkeypatch):
    pretend(monkeypatch, groups, files)
    assert host.default_threads() == threads


@pytest.mark.parametrize(
    ("groups", "files", "free"),
    [
        (V2, {"pod/memory.max": "max", "pod/memory.stat": "anon 5"}, 1024_000_000),
        (V2, {"pod/memory.max": 900, "pod/memory.stat": "file 7\nanon 100"}, 800),
        (V1, {"memory/memory.limit_in_bytes": 900, "memory/memory.stat": "total_rss 300"}, 600),
    ],
)
def test_memory_fits_the_least_limit_of_any_group_above_us(groups, files, free, monkeypatch):
    pretend(monkeypatch, groups, files)
    assert host.free_memory() == free


def test_idle_threads_go_to_sleep_and_wake_for_the_next_replay():
    tasks = Path("/proc/self/task")
    before, workers = set(tasks.iterdir()), _native.Workers(3)
    threads = set(tasks.iterdir()) - before
    assert len(threads) == 2

    def states():
        return {(thread / "stat").read_text().rpartition(")")[2].split()[0] for thread in threads}

    for _ in range(2):
        workers.replay(_native.Tape("portable", 3))  # returns only once each has taken part
        deadline = time.monotonic() + 30
        while states() != {"S"}:
            assert time.monotonic() < deadline, "a thread is still spinning"
            time.sleep(0.01)
