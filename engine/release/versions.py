"""Which versions a server may run, and which it comes back to at a start."""

import functools
import os
from pathlib import Path

from msgspec.structs import replace

from engine.core.messages import Level
from engine.release import store
from engine.release.journal import Journal
from engine.release.state import Cause, State, Version, VersionState
from graphs.build.prepared import record_paths
from graphs.bundle.derived import origin_here
from graphs.bundle.source import Bundle, Manifest
from graphs.errors import UserError
from graphs.storage import digest
from graphs.textfiles import read_json_object

UNPROVEN = Cause(
    "evidence_not_for_here",
    "the release was evaluated with other code, another processor or other threads",
)


def of_release(release: store.Release, threads: int | None = None) -> Version:
    policy, subject = release.manifest.policy, release.manifest.subject
    path = str(release.path.resolve())
    return Version(path, release.id, True, policy, threads or subject.threads, subject.profile)


def of_bundle(bundle: Bundle, policy: str, threads: int) -> Version:
    path = record_paths(bundle, origin_here(bundle), threads)[2]
    profile = digest(read_json_object(path)) if path.exists() else ""
    return Version(str(bundle.path.resolve()), bundle.manifest.id, False, policy, threads, profile)


@functools.cache
def manifest_of(id: str, path: str) -> Manifest:
    """As it was when the version was first opened. Another may since have been built there."""
    (bundle := Bundle(Path(path))).require_id(id)
    return bundle.manifest


def unproven_setup(version: Version) -> str:
    """Empty if its evidence holds here. Raises if its path no longer holds that version."""
    path = Path(version.path)
    release = store.open_release(path) if version.released else None
    if (release.id if release else Bundle(path).manifest.id) != version.id:
        raise UserError(f"{path} no longer holds {version.id[: store.SHORT]}")
    manifest_of(version.id, version.path)
    return store.unproven_setup(release, version.threads) if release else ""


def store_of(version: Version) -> Path:
    if version.released:
        return Path(version.path).parent
    return Path(os.environ.get(store.STORE_VARIABLE) or store.DEFAULT_STORE)


def to_deploy(name: str, active: Version) -> Version:
    release = store.find(name, store_of(active))
    if release.id == active.id:
        raise UserError(f"{release.id[: store.SHORT]} is already serving")
    store.verify(release)
    version = of_release(release)
    require_same_text(version, active)
    if unproven_setup(version):
        raise UserError(f"{UNPROVEN.detail}; evaluate its bundle here, and create another")
    return version


def before(state: State) -> Version:
    """What this server ran before its active version, or else that release's parent."""
    active = state.active.version
    if state.prior:
        return state.prior[-1]
    parent = active.released and store.open_release(Path(active.path)).manifest.parent
    if not parent:
        raise UserError("there is no prior release: none was replaced here, and none is its parent")
    version = of_release(store.find(parent, store_of(active)))
    require_same_text(version, active)
    return version


def require_same_text(new: Version, old: Version) -> None:
    """One front serves both, so all that it knows of a bundle must be alike."""
    ours, theirs = _text_side(new), _text_side(old)
    for name in ours:
        if ours[name] != theirs[name]:
            raise UserError(f"{new.path} has another {name}, so it needs a server of its own")


def _text_side(version: Version) -> dict[str, object]:
    manifest = manifest_of(version.id, version.path)
    return {
        "tokenizer": (manifest.hashes.tokenizer, manifest.source.spec.vocab),
        "chat template or other sampling defaults": manifest.source.text,
    }


def differences(new: Version, old: Version) -> list[str]:
    """What the journal should say of a deploy, beyond the release's id."""
    ours, theirs = (manifest_of(one.id, one.path).source.spec.max_context for one in (new, old))
    found = [f"the longest context goes from {theirs} to {ours}"] * (ours != theirs)
    ungated = new.released and store.open_release(Path(new.path)).manifest.speed_gate_skipped
    return found + ["its evaluation did not pass the speed gate"] * ungated


def give_same_tokens(one: Version, other: Version) -> bool:
    """If both are also `token-equal`."""
    ours, theirs = (manifest_of(version.id, version.path) for version in (one, other))
    return ours.arithmetic == theirs.arithmetic


def resume(journal: Journal, given: Version) -> tuple[State, Cause]:
    """The journal's state, unless the command line names a version that it does not know."""
    state, cause = State(given.id, VersionState(given)), Cause("started")
    if (last := journal.state) and given.id in (last.origin, last.active.version.id):
        state, cause = _relocated(replace(last, origin=given.id), given), Cause("restarted")
        if given.id == last.active.version.id:
            state = replace(state, active=replace(last.active, version=given))
    elif last:
        state = replace(state, epoch=last.epoch)
    try:
        found = unproven_setup(state.active.version)
    except UserError as error:
        remedy = "put it back, or begin afresh with another --journal"
        raise UserError(f"what the journal left serving is gone ({error}); {remedy}") from error
    if journal.torn:
        # The lost record may have been the one that turned speculation off.
        detail = "the journal's last record is damaged"
        return _speculation_off(replace(state, trial=None)), Cause("journal_torn", detail)
    # An operator who was told of this very setup, and turned it on, is not overruled.
    told, state = state.active.doubt, replace(state, active=replace(state.active, doubt=found))
    return (_speculation_off(state), UNPROVEN) if found not in ("", told) else (state, cause)


def _relocated(state: State, given: Version) -> State:
    """The store may have been moved or copied since, so a release is first looked for in it."""

    def here(version: Version) -> Version:
        found = store.matching(version.id, store_of(given)) if version.released else []
        return replace(version, path=str(found[0].resolve())) if found else version

    def moved(one: VersionState) -> VersionState:
        return replace(one, version=here(one.version))

    trial = state.trial and replace(state.trial, seat=moved(state.trial.seat))
    return replace(state, active=moved(state.active), prior=[*map(here, state.prior)], trial=trial)


def _speculation_off(state: State) -> State:
    level = max(state.active.level, Level.TARGET_ONLY, key=lambda one: one.depth)
    return replace(state, active=replace(state.active, level=level, cooling=False))
