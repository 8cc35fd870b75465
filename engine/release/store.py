"""Releases on disk. Each is a bundle with one derived set and profile, a policy, and evidence."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from engine.release.evidence import FORMAT_VERSION as EVIDENCE_VERSION
from engine.release.evidence import Evidence, Kind, Subject, serving_code, subject_of
from graphs.build.prepared import is_prepared, prepare, record_paths
from graphs.bundle import priors
from graphs.bundle.derived import locate, origin_here
from graphs.bundle.source import MANIFEST, RELEASE, RELEASE_ID, Bundle, engine_version, is_release
from graphs.errors import UserError
from graphs.storage import (
    FileEntry,
    check_files,
    digest,
    hash_file,
    list_files,
    locked_folder,
    read_record,
    staged_folder,
    write_record,
)

FORMAT_VERSION = 1
DEFAULT_STORE, STORE_VARIABLE = Path("releases"), "DRAFTGRAPH_RELEASES"
JOURNAL = "journal.jsonl"  # in the store, unless a server is given another
SHORT = 12  # digits of an id that name its folder
_SMALL = 1 << 20  # files up to this size are hashed whenever a release is opened
_REMEDY = "copy the release again, or create another"
_DIFFERENCES = {
    "bundle": "another bundle",
    "derived": "other code or another kind of hardware",
    "code": "other serving code",
    "check": "another self-check",
    "profile": "another profile",
    "priors": "other acceptance priors",
    "threads": "another number of threads",
}


class EvidenceEntry(msgspec.Struct, frozen=True):
    kind: Kind
    file: str
    summary: str


class ReleaseManifest(msgspec.Struct, frozen=True, omit_defaults=True):
    format_version: int
    built_by: str
    parent: str | None
    policy: str
    subject: Subject
    machine: str
    promise: str
    evidence: list[EvidenceEntry]
    files: dict[str, FileEntry]  # all but this manifest and its hash
    speed_gate_skipped: bool = False  # whether an evaluation that failed on speed backs it


class Release(NamedTuple):
    path: Path
    id: str
    manifest: ReleaseManifest


def open_release(path: Path) -> Release:
    if not is_release(path):
        raise UserError(f"{path} is not a release; `engine release create` makes one of a bundle")
    if not (path / RELEASE).is_file():
        raise UserError(f"{path / RELEASE} is missing; {_REMEDY}")
    manifest = read_record(path / RELEASE, ReleaseManifest, FORMAT_VERSION, _REMEDY)
    found, claimed = hash_file(path / RELEASE), path / RELEASE_ID
    if not claimed.is_file() or claimed.read_bytes() != f"{found}\n".encode():
        raise UserError(f"{path / RELEASE} does not match {RELEASE_ID}; {_REMEDY}")
    for name, entry in manifest.files.items():
        check_files(path, {name: entry}, _REMEDY, hashes=entry.size <= _SMALL)
    return Release(path, found, manifest)


def verify(release: Release) -> None:
    """Finds any byte that was changed, added or taken away."""
    path, files = release.path, release.manifest.files
    present = {one.relative_to(path).as_posix() for one in path.rglob("*") if one.is_file()}
    if extra := sorted(present - {*files, RELEASE, RELEASE_ID}):
        raise UserError(f"{path / extra[0]} is no part of the release; remove it")
    check_files(path, files, _REMEDY, hashes=True)


def unproven_setup(release: Release, threads: int) -> str:
    """Names this code, processor and number of threads, unless the evidence is about them."""
    bundle, subject = Bundle(release.path), release.manifest.subject
    origin = origin_here(bundle)
    here = (origin.key, serving_code(), record_paths(bundle, origin, threads)[0], threads)
    proven = here == (subject.derived, subject.code, release.manifest.machine, subject.threads)
    return "" if proven else digest(here)[:SHORT]


def folders(store: Path) -> list[Path]:
    """The oldest first. One that has lost its manifest is among them, so that it is reported."""
    marks = (path for name in (RELEASE_ID, RELEASE) for path in store.glob(f"[!.]*/{name}"))
    made = {path.parent: path.stat().st_mtime for path in marks}
    return sorted(made, key=made.__getitem__)


def matching(name: str, store: Path) -> list[Path]:
    """A folder for each release whose id begins with `name`, whatever the folder is now called."""
    found: dict[str, Path] = {}
    for path in folders(store):
        claimed = path.name
        with contextlib.suppress(OSError, ValueError):
            claimed = (path / RELEASE_ID).read_text()
        if path.name.startswith(name[:SHORT]) and len(path.name) == SHORT:
            found[path.name] = path
        elif claimed.startswith(name):
            found.setdefault(claimed[:SHORT], path)
    return list(found.values())


def find(name: str, store: Path) -> Release:
    """By its folder, or by the beginning of its id."""
    if name and Path(name).is_dir():
        return open_release(Path(name))
    matches = matching(name, store) if name else []
    if len(matches) > 1:
        raise UserError(
            f"{len(matches)} releases in {store} begin with {name}; give more of the id"
        )
    if not matches or not (release := open_release(matches[0])).id.startswith(name):
        raise UserError(f"there is no release {name[:100]!r}, as a folder or in {store}")
    return release


def read_evidence(bundle: Bundle, path: Path, skip_speed_gate: bool = False) -> Evidence:
    """Refuses what failed, and what was found about anything but this bundle as it now stands."""
    remedy = "give the JSON report of `engine eval` or `engine faults`"
    evidence = read_record(path, Evidence, EVIDENCE_VERSION, remedy)
    if not (evidence.passed or (evidence.only_slow and skip_speed_gate)):
        way = "; if it is not meant to be faster, add --skip-speed-gate" * evidence.only_slow
        raise UserError(
            f"{path} did not pass ({evidence.summary}), so it cannot back a release{way}"
        )
    theirs = evidence.subject
    if theirs.bundle != bundle.manifest.id:
        raise _mismatch(path, "bundle")
    if not is_prepared(bundle, theirs.threads):
        raise _mismatch(path, "derived")
    _require_same(path, theirs, subject_of(bundle, prepare(bundle, theirs.threads)))
    return evidence


def create(
    bundle: Bundle,
    reports: Sequence[Path],
    parent: Release | None,
    store: Path,
    skip_speed_gate: bool = False,
) -> Release:
    found = {path: read_evidence(bundle, path, skip_speed_gate) for path in reports}
    policies = {one.policy for one in found.values() if one.kind == "evaluation"}
    if len(policies) != 1 or not any(one.kind == "faults" for one in found.values()):
        raise UserError("a release needs a fault report, and evaluations that all judge one policy")
    subject = found[reports[0]].subject
    for path, evidence in found.items():
        _require_same(path, evidence.subject, subject)
    bundle.verify()
    check = prepare(bundle, subject.threads).check
    unnamed = store / ".new"  # always this one place, so what a killed maker left is cleared
    with locked_folder(store):
        with staged_folder(unnamed, replace=True) as stage:
            _copy_bundle(bundle, subject, stage)
            findings = {_copy_evidence(path, one, stage) for path, one in found.items()}
            manifest = ReleaseManifest(
                FORMAT_VERSION,
                engine_version(),
                parent.id if parent else None,
                policies.pop(),
                subject,
                check.machine,
                check.equality.promise,
                sorted(findings, key=lambda one: one.file),
                list_files(stage),
                not all(one.passed for one in found.values()),
            )
            write_record(stage / RELEASE, manifest)
            (stage / RELEASE_ID).write_text(hash_file(stage / RELEASE) + "\n")
        return _name(unnamed)


def _name(unnamed: Path) -> Release:
    final = unnamed.with_name(hash_file(unnamed / RELEASE)[:SHORT])
    if not final.exists():
        return open_release(unnamed.rename(final))
    shutil.rmtree(unnamed)  # the same release again
    try:
        verify(release := open_release(final))
    except UserError as error:
        fault = str(error).partition("; ")[0]
        raise UserError(f"{fault}; remove {final}, and create it again") from error
    return release


def _mismatch(path: Path, part: str) -> UserError:
    return UserError(f"{path} is about {_DIFFERENCES[part]}; make it again with this bundle, here")


def _require_same(path: Path, theirs: Subject, ours: Subject) -> None:
    for part in _DIFFERENCES:
        if getattr(theirs, part) != getattr(ours, part):
            raise _mismatch(path, part)


def _copy_bundle(bundle: Bundle, subject: Subject, stage: Path) -> None:
    _, check, profile = record_paths(bundle, origin_here(bundle), subject.threads)
    derived, measured = Path("derived", subject.derived), Path("measured", subject.derived)
    for name in (Path("source"), derived):
        shutil.copytree(locate(bundle, name), stage / name, copy_function=_share)
    (stage / measured).mkdir(parents=True)
    for name in (Path(MANIFEST), measured / check.name, measured / profile.name, priors.FILE):
        if (path := locate(bundle, name)).exists():
            shutil.copyfile(path, stage / name)


def _share(source: str, copy: str) -> None:
    """Weights are linked where they can be. Nothing of ours writes into a file that exists."""
    if Path(source).stat().st_size > _SMALL:
        with contextlib.suppress(OSError):
            os.link(source, copy)
            return
    shutil.copyfile(source, copy)


def _copy_evidence(path: Path, evidence: Evidence, stage: Path) -> EvidenceEntry:
    name = f"evidence/{evidence.kind}-{hash_file(path)[:SHORT]}.json"
    (stage / "evidence").mkdir(exist_ok=True)
    if not (stage / name).exists():
        shutil.copyfile(path, stage / name)
        (stage / name).chmod(0o444)
    return EvidenceEntry(evidence.kind, name, evidence.summary)
