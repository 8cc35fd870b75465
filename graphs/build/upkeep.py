"""What the cache folder holds, and the removal of what is no longer used."""

import contextlib
import fcntl
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from graphs.bundle.derived import code_hash, open_derived
from graphs.bundle.source import Bundle
from graphs.errors import UserError
from graphs.host import cache_folder
from graphs.storage import LaterVersionError

# What we put in each folder, since the user may have chosen a cache that holds their own files too.
# All but the bundles is made again when it is needed.
_OUR_NAMES = {
    "bundles": r".+-[0-9a-f]{12}",
    "beside": r"[0-9a-f]{16}",
    "gguf": r".+-[0-9a-f]{12}",
    "tensorrt": r"(engines|timings)-[0-9a-f]{16}",
    "triton": r"[0-9a-f]{16}",
    "verified": r"[0-9a-f]{16}-[0-9a-f]{16}",
}
_UNFINISHED = r"\.{name}\.(partial-[0-9a-f]{{8}}|removed)"  # being written, or being removed


class Entry(NamedTuple):
    path: Path
    used: float  # when it last was, in seconds since the epoch
    bundle: Bundle | None = None
    broken: bool = False  # a damaged bundle, or the stage of a build

    @property
    def kind(self) -> str:
        return self.path.parent.name


def hold(bundle: Path) -> contextlib.ExitStack:
    """Notes that a cached bundle is used, and keeps it from removal until the result is closed."""
    held = contextlib.ExitStack()
    if bundle.resolve().parent == (cache_folder() / "bundles").resolve():
        with contextlib.suppress(OSError):  # what cannot be written to cannot be removed either
            held.callback(os.close, lock := os.open(bundle, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_SH)
            os.utime(bundle)
    return held


def entries() -> list[Entry]:
    """The most recently used first."""
    found = [
        _bundle_entry(path) if folder == "bundles" else Entry(path, _last_read(path))
        for folder, name in _OUR_NAMES.items()
        for path in cache_folder().glob(f"{folder}/*")
        if re.fullmatch(f"{name}|{_UNFINISHED.format(name=name)}", path.name)
    ]
    return sorted(found, key=lambda entry: -entry.used)


def _bundle_entry(path: Path) -> Entry:
    used = path.lstat().st_mtime
    try:
        return Entry(path, used, Bundle(path))
    except UserError as error:
        return Entry(path, used, broken=not isinstance(error, LaterVersionError))


def _last_read(path: Path) -> float:
    times = (max(file.st_atime, file.st_mtime) for file in _files([path]))
    return max(times, default=path.lstat().st_mtime)


def outdated_sets(bundle: Bundle) -> list[Path]:
    """What other versions of the code derived and measured, which this one never reads."""
    keys = []
    for folder in bundle.path.glob("derived/[!.]*"):
        with contextlib.suppress(UserError):  # also if its back end is not installed
            origin = open_derived(folder).origin
            keys += [folder.name] * (origin.code != code_hash(origin.backend))
    paths = (bundle.path / part / key for key in keys for part in ("derived", "measured"))
    return [path for path in paths if path.exists()]


def _files(paths: Iterable[Path]) -> Iterator[os.stat_result]:
    for path in paths:
        for one in (path, *(() if path.is_symlink() else path.rglob("*"))):
            with contextlib.suppress(FileNotFoundError):  # a server or a build may be at work
                if not one.is_dir():
                    yield one.lstat()


def size(paths: Iterable[Path]) -> int:
    """In bytes, with a shared file counted once."""
    return sum({(file.st_dev, file.st_ino): file.st_size for file in _files(paths)}.values())


def own_size(paths: Iterable[Path]) -> int:
    """What removing them all would free."""
    links = Counter((one.st_dev, one.st_ino, one.st_nlink, one.st_size) for one in _files(paths))
    return sum(size for (*_, every, size), found in links.items() if found >= every)


@contextlib.contextmanager
def unless_in_use(entry: Entry) -> Iterator[bool]:
    """Yields whether it is free. If so, no server takes it up before the block ends."""
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(os.close, lock := os.open(entry.path, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError):
            free = False
        else:
            free = True
        yield free


def remove(path: Path) -> None:
    """It loses its name first, so that no half of it is ever taken for the whole."""
    if path.is_symlink() or not path.is_dir():
        path.unlink()
    elif path.name.startswith("."):
        shutil.rmtree(path)
    else:
        shutil.rmtree(hidden := path.with_name(f".{path.name}.removed"), ignore_errors=True)
        shutil.rmtree(path.rename(hidden))
