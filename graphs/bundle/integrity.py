"""Finds changed bytes at every start, several times faster than SHA-256 could."""

import contextlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from graphs import host
from graphs.bundle.source import Bundle
from graphs.storage import digest, stamp

Checksums = dict[str, str]  # by file
_PIECE = 64 << 20  # what one thread takes. Stored checksums depend on it
_BLOCK = 512 << 10  # is hashed while it is still in the processor's cache


def checksums(folder: Path, names: Iterable[str]) -> Checksums:
    """For each file, the XXH3 of its pieces' XXH3s."""
    sums = {name: xxhash.xxh3_64() for name in names}
    pieces = [
        (name, at) for name in sums for at in range(0, (folder / name).stat().st_size, _PIECE)
    ]
    with ThreadPoolExecutor(host.default_threads()) as pool:
        found = pool.map(lambda piece: _hash_piece(folder / piece[0], piece[1]), pieces)
        for (name, _), one in zip(pieces, found, strict=True):
            sums[name].update(one)
    return {name: one.hexdigest() for name, one in sums.items()}


def _hash_piece(path: Path, start: int) -> bytes:
    found, block = xxhash.xxh3_64(), memoryview(bytearray(_BLOCK))
    with path.open("rb") as file:
        file.seek(start)
        while file.tell() < start + _PIECE and (size := file.readinto(block)):
            found.update(block[:size])
    return found.digest()


def check_source(bundle: Bundle, expected: Checksums | None = None) -> Checksums:
    """Reads all of it. The manifest's hashes decide, unless its checksums are known ones."""
    marker = _marker(bundle)
    found = checksums(bundle.source_folder, bundle.manifest.source.files)
    if found != expected and not _holds(marker, found):
        bundle.verify()
    _mark(marker, found)
    return found


def trust_source(bundle: Bundle) -> None:
    """For one that was sealed a moment ago, so that its SHA-256s are not taken twice."""
    _mark(_marker(bundle), checksums(bundle.source_folder, bundle.manifest.source.files))


def check_source_if_touched(bundle: Bundle, expected: Checksums) -> None:
    """For a start that may never read the source's weights, and would read twice as much."""
    if not _marker(bundle).exists():
        check_source(bundle, expected)


def _mark(marker: Path, found: Checksums) -> None:
    with contextlib.suppress(OSError):  # with no cache to write to, every start reads it
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.write_text(digest(found))


def _holds(marker: Path, found: Checksums) -> bool:
    try:
        return marker.read_bytes() == digest(found).encode()
    except OSError:
        return False


def _marker(bundle: Bundle) -> Path:
    """It exists if these very files were found whole, and have not been written to since."""
    files = (bundle.source_folder / name for name in bundle.manifest.source.files)
    return host.cache_folder() / "verified" / f"{bundle.manifest.id[:16]}-{stamp(files)}"
