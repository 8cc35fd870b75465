"""Facts about this machine: its processor, cores, memory and cache folder."""

import math
import os
import platform
import re
from pathlib import Path


def _system_file(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def processor() -> str:
    found = re.search(r"model name\s*:\s*(.+)", _system_file("/proc/cpuinfo"))
    return found[1].strip() if found else platform.machine()


def default_threads() -> int:
    """One for each physical core that this process may use, within its container's quota."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    cores = {
        _system_file(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in cpus or range(os.cpu_count() or 1)
    }
    quota = re.match(r"(\d+) (\d+)", _system_file("/sys/fs/cgroup/cpu.max"))
    return min(len(cores), math.ceil(int(quota[1]) / int(quota[2]))) if quota else len(cores)


def free_memory() -> int:
    """Bytes that could be used without swapping, within the container's limit."""
    found = re.search(r"MemAvailable:\s*(\d+)", _system_file("/proc/meminfo"))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = int(found[1]) * 1024 if found else installed // 2
    limit = _system_file("/sys/fs/cgroup/memory.max").strip()
    used = re.search(r"^anon (\d+)", _system_file("/sys/fs/cgroup/memory.stat"), re.MULTILINE)
    return min(free, int(limit) - int(used[1])) if limit.isdigit() and used else free


def cache_folder() -> Path:
    if chosen := os.environ.get("DRAFTGRAPH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draftgraph"
