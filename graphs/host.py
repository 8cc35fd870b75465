"""Facts about this machine: its processor, cores, memory and cache folder."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def _system_file(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def processor() -> str:
    found = re.search(r"model name\s*:\s*(.+)", _system_file("/proc/cpuinfo"))
    return found[1].strip() if found else platform.machine()


def _control_groups(controller: str) -> list[str]:
    """The folders of this process's cgroup and of all above it, since each one's limit applies."""
    folders = []
    for line in _system_file("/proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2, or version 1
            own = PurePosixPath(path)
            mount = f"/sys/fs/cgroup/{controller}" if controllers else "/sys/fs/cgroup"
            folders += [f"{mount}{group}".rstrip("/") for group in (own, *own.parents)]
    return folders


def _cpu_quotas() -> Iterator[float]:
    for group in _control_groups("cpu"):
        old = (_system_file(f"{group}/cpu.cfs_{part}_us").strip() for part in ("quota", "period"))
        if found := re.match(r"(\d+) (\d+)", _system_file(f"{group}/cpu.max") or " ".join(old)):
            yield int(found[1]) / int(found[2])


def default_threads() -> int:
    """One for each physical core that this process may use, within its container's quota.

    A part of a core gets no thread: past the quota all are stopped, in the middle of a round.
    """
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    cores = {
        _system_file(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in cpus or range(os.cpu_count() or 1)
    }
    return max(1, int(min([len(cores), *_cpu_quotas()])))


def _memory_left() -> Iterator[int]:
    for group in _control_groups("memory"):
        limit = _system_file(f"{group}/memory.max") or _system_file(
            f"{group}/memory.limit_in_bytes"
        )
        used = re.search(r"^(?:anon|total_rss) (\d+)", _system_file(f"{group}/memory.stat"), re.M)
        if limit.strip().isdigit() and used:
            yield int(limit) - int(used[1])


def free_memory() -> int:
    """Bytes that could be used without swapping, within the container's limit."""
    found = re.search(r"MemAvailable:\s*(\d+)", _system_file("/proc/meminfo"))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([int(found[1]) * 1024 if found else installed // 2, *_memory_left()])


def cache_folder() -> Path:
    if chosen := os.environ.get("DRAFTGRAPH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draftgraph"
