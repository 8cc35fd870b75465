"""Writes that are whole or absent, and the sizes and hashes that prove it afterwards."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from graphs.errors import UserError
from graphs.textfiles import read_json_object

Record = TypeVar("Record")
_STAGE = ".partial-"
_HERE, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE


class LaterVersionError(UserError):
    """The file is not damaged: a later release wrote it."""


class FileEntry(msgspec.Struct, frozen=True):
    size: int
    sha256: str


def digest(value: object) -> str:
    """Of the value's JSON with sorted keys, so a record and its decoded JSON hash alike."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_code(paths: Iterable[Path]) -> str:
    """Of the source files among them, whatever their names."""
    return digest(sorted(hash_file(path) for path in paths if path.suffix in (".py", ".cpp", ".h")))


def stamp(paths: Iterable[Path]) -> str:
    """Changes when a file is written to, without reading it. No program can set a ctime back."""
    found = [(path.name, path.stat()) for path in paths]
    return digest([(name, at.st_size, at.st_mtime_ns, at.st_ctime_ns) for name, at in found])[:16]


def describe_file(path: Path) -> FileEntry:
    return FileEntry(path.stat().st_size, hash_file(path))


def _describe_files(
    folder: Path, names: Iterable[str], known: Mapping[str, FileEntry] = {}
) -> dict[str, FileEntry]:
    def describe(name: str) -> tuple[str, FileEntry]:
        return name, known.get(name) or describe_file(folder / name)

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(describe, names))


def list_files(folder: Path, known: Mapping[str, FileEntry] = {}) -> dict[str, FileEntry]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return _describe_files(folder, [path.relative_to(folder).as_posix() for path in files], known)


def check_files(folder: Path, files: dict[str, FileEntry], remedy: str, *, hashes: bool) -> None:
    for name, entry in files.items():
        path = folder / name
        if not path.is_file():
            raise UserError(f"{path} is missing; {remedy}")
        if (size := path.stat().st_size) != entry.size:
            fault = "truncated" if size < entry.size else "too long"
            raise UserError(f"{path} is {fault}: {size} bytes instead of {entry.size}; {remedy}")
    for name, found in _describe_files(folder, files if hashes else ()).items():
        if found != files[name]:
            raise UserError(f"{folder / name} has changed since it was written; {remedy}")


def read_record(path: Path, kind: type[Record], version: int, remedy: str) -> Record:
    with reading_record(path, version, remedy) as fields:
        return msgspec.convert(fields, kind, str_keys=True)


@contextlib.contextmanager
def reading_record(path: Path, version: int, remedy: str) -> Iterator[dict[str, Any]]:
    """Yields a record's JSON. Its version is looked at first, as a later one may have any shape."""
    try:
        fields = read_json_object(path)
        if isinstance(found := fields.get("format_version"), int) and found > version:
            raise LaterVersionError(
                f"{path} has format version {found}, and this release reads {version}"
            )
        yield fields
    except msgspec.ValidationError as error:
        raise UserError(f"{path} is damaged: {error}; {remedy}") from error
    except UserError as error:
        raise type(error)(f"{error}; {remedy}") from error


def write_record(path: Path, record: msgspec.Struct | dict[str, Any]) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def write_whole(path: Path, data: bytes) -> None:
    if path.is_symlink() or (path.exists() and not path.is_file()):
        path.write_bytes(data)  # such as /dev/stdout, which a rename would destroy
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        partial.write_bytes(data)
        _sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    """For a file that is written after long work: better to find out before it."""
    nearest = next(parent for parent in path.resolve().parents if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"cannot write {path}: {nearest} is not a folder that you may write to")


def require_space(sizes: Iterable[tuple[Path, int]]) -> None:
    """What is to be written into folders on one disk adds up."""
    needed: Counter[int] = Counter()
    for folder, size in sizes:
        needed[disk := folder.stat().st_dev] += size
        if (free := shutil.disk_usage(folder).free) < needed[disk]:
            raise UserError(
                f"no space on the disk of {folder}: {needed[disk] / 1e6:,.0f} MB are needed and "
                f"{free / 1e6:,.0f} MB are free"
            )


@contextlib.contextmanager
def locked_folder(folder: Path, if_busy: str | None = None) -> Iterator[None]:
    """Makes the folder and locks it. It waits for another holder, or else raises `if_busy`."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (fcntl.LOCK_NB if if_busy else 0))
        except BlockingIOError:
            raise UserError(if_busy) from None
        yield
    finally:
        os.close(lock)


@contextlib.contextmanager
def staged_folder(final: Path, *, replace: bool) -> Iterator[Path]:
    """Yields an empty folder that becomes `final` if the block ends well, and is removed if not.

    Without `replace`, a `final` that another process finished meanwhile is kept.
    """
    final.parent.mkdir(parents=True, exist_ok=True)
    _clear_abandoned(final)
    stage = final.with_name(f".{final.name}{_STAGE}{secrets.token_hex(4)}")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked_folder(stage))
            (stage / "new").mkdir()
            yield stage / "new"
            for path in stage.rglob("*"):
                _sync(path)
            if replace or not final.exists():
                _swap(stage, final)
                _sync(final.parent)
        finally:
            try:
                _remove_stage(stage)
            except KeyboardInterrupt:
                _remove_stage(stage)
                raise


def _swap(stage: Path, final: Path) -> None:
    if final.exists():
        if _exchange(stage / "new", final):
            return
        final.rename(stage / "old")  # whoever removes the stage puts it back if need be
    (stage / "new").rename(final)


def _exchange(one: Path, other: Path) -> bool:
    """In one step, if the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_HERE, bytes(one), _HERE, bytes(other), _EXCHANGE) == 0


def _remove_stage(stage: Path) -> None:
    final = stage.with_name(stage.name[1:].rpartition(_STAGE)[0])
    # With both there, it was stopped between the two renames of a swap.
    if (stage / "old").exists() and (stage / "new").exists() and not final.exists():
        (stage / "old").rename(final)
    shutil.rmtree(stage, ignore_errors=True)


def _clear_abandoned(final: Path) -> None:
    """Removes the stages that killed processes left beside `final`. One in use is locked."""
    for stage in final.parent.glob(f".*{_STAGE}*"):
        with contextlib.suppress(OSError):
            lock = os.open(stage, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                names = {path.name for path in stage.iterdir()}
                # Another folder's empty stage may be about to be locked.
                if names <= {"new", "old"} and (names or stage.name.startswith(f".{final.name}.")):
                    _remove_stage(stage)
            finally:
                os.close(lock)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
