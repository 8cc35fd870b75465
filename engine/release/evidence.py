"""What every report that can back a release begins with."""

import functools
from pathlib import Path
from typing import Literal

import msgspec

from graphs.build.prepared import Prepared
from graphs.bundle.source import Bundle
from graphs.storage import digest, hash_file

FORMAT_VERSION = 1
Kind = Literal["evaluation", "faults"]


class Subject(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that was measured. Evidence holds for nothing else."""

    bundle: str  # its id
    derived: str  # the derived set's key
    check: str  # this and the next two are hashes
    profile: str
    priors: str
    threads: int
    code: str = ""  # the hash of what serves; older evidence has none, and so proves no code


class Evidence(msgspec.Struct, frozen=True, kw_only=True):
    """A report subclasses this, and a release reads no more of it."""

    format_version: int = FORMAT_VERSION
    kind: Kind
    subject: Subject
    policy: str  # the one that was put to the test, as `--policy` takes it
    passed: bool
    summary: str  # one line
    only_slow: bool = False  # whether it failed on speed, and on nothing else


@functools.cache
def serving_code(root: Path = Path(__file__).parents[2]) -> str:
    """The hash of every source file that a server may run, wherever they are installed."""
    paths = (path for name in ("engine", "graphs", "plugins") for path in (root / name).rglob("*"))
    sources = [path for path in paths if path.suffix in (".py", ".cpp", ".h") and path.is_file()]
    return digest({path.relative_to(root).as_posix(): hash_file(path) for path in sources})


def subject_of(bundle: Bundle, prepared: Prepared) -> Subject:
    profile = prepared.profile
    check, timed, priors = map(digest, (prepared.check, profile, prepared.priors))
    id, code = bundle.manifest.id, serving_code()
    return Subject(id, profile.derived, check, timed, priors, profile.threads, code)
