"""What `make demo` checks before it installs anything. Runs on old Pythons, to say they are old."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

_MODELS_GB = 3.7
_PACKAGES_GB = {"cpu": 0.1, "cuda": 3.0}
_DISK_GB = {"cpu": 8.5, "cuda": 14.0}  # the downloads, the environment and the bundle


def problems(backend: str, built: bool) -> "list[str]":
    found = []
    if tuple(sys.version_info[:2]) < (3, 11):
        found.append(
            "Python 3.11 or later is needed; choose one with `make PYTHON=python3.12 demo`"
        )
    if importlib.util.find_spec("ensurepip") is None:
        found.append("Python's venv module is incomplete; on Debian, install python3-venv")
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        found.append("Python's headers are missing; on Debian, install python3-dev")
    if not any(map(shutil.which, [os.environ.get("CXX", "c++"), "g++", "clang++"])):
        found.append("a C++ compiler is needed; on Debian, install g++")
    free = shutil.disk_usage(".").free / 1e9
    if not built and free < _DISK_GB[backend]:
        found.append(f"{_DISK_GB[backend]} GB of disk are needed, and {free:.1f} GB are free")
    return found


def main() -> None:
    built, backend = Path(sys.argv[1]).exists(), sys.argv[2]
    found = problems(backend, built)
    if found:
        sys.exit("\n".join(f"error: {problem}" for problem in found))
    if not built:
        print(
            f"This downloads about {_MODELS_GB} GB of models and {_PACKAGES_GB[backend]} GB of "
            f"packages, unless they are cached, and uses about {_DISK_GB[backend]} GB of disk."
        )


if __name__ == "__main__":
    main()
