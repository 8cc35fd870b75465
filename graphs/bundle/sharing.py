"""Lets bundles hold their equal files once, by hard links. Each stays whole without the others."""

import contextlib
import secrets
from collections.abc import Iterable
from pathlib import Path

from graphs.bundle.derived import open_derived
from graphs.bundle.integrity import checksums
from graphs.bundle.source import Bundle
from graphs.errors import UserError
from graphs.storage import FileEntry


def link_source(bundle: Bundle, folder: Path) -> None:
    for name in bundle.manifest.source.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).hardlink_to(bundle.source_folder / name)


def share_files(bundle: Bundle, others: Iterable[Bundle]) -> None:
    """It changes no byte of any of them, and does nothing where links cannot be made."""
    theirs = {entry: path for other in others for path, entry in _files(other).items()}
    for path, entry in _files(bundle).items() if theirs else ():
        with contextlib.suppress(OSError):
            if entry in theirs and path.stat().st_nlink == 1:
                _link(theirs[entry], path)


def _files(bundle: Bundle) -> dict[Path, FileEntry]:
    listed = {bundle.source_folder: bundle.manifest.source.files}
    for folder in bundle.path.glob("derived/[!.]*"):
        with contextlib.suppress(UserError):
            listed[folder] = open_derived(folder).files
    return {folder / name: one for folder, files in listed.items() for name, one in files.items()}


def _link(theirs: Path, ours: Path) -> None:
    """Their manifest tells what the file was. It may have been damaged since."""
    if len({checksums(one.parent, [one.name])[one.name] for one in (theirs, ours)}) > 1:
        return
    link = ours.with_name(f".{ours.name}.{secrets.token_hex(4)}")
    try:
        link.hardlink_to(theirs)
        link.replace(ours)
    finally:
        link.unlink(missing_ok=True)
