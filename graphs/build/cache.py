"""The bundles that `engine serve MODEL` keeps, found by the models' names and revisions."""

import contextlib
import glob
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from graphs.build.builder import Build
from graphs.build.options import BuildOptions, make_spec
from graphs.bundle.inputs import Input, read_inputs
from graphs.bundle.sharing import share_files
from graphs.bundle.source import MANIFEST, Bundle
from graphs.checkpoints.checkpoint import full_name
from graphs.checkpoints.hub import LOCAL, HubError, Location, local_adapter_revision, local_revision
from graphs.errors import UserError, warn
from graphs.host import cache_folder
from graphs.models.model import Model
from graphs.models.quantize import GROUPS
from graphs.storage import digest

_SHORT_COMMIT = 7  # digits, as git shows one


def ensure_cached(
    model: str, options: BuildOptions, write: Callable[[Build, Path], object]
) -> Path:
    """Calls `write` unless a cached bundle is up to date, or is the best that can be had."""
    stem = cache_folder() / "bundles" / Path(model).resolve().name
    path = _find_or_write(stem, model, options, write)
    share_files(Bundle(path), (other for other in _namesakes(stem) if other.path != path))
    return path


def _find_or_write(
    stem: Path, model: str, options: BuildOptions, write: Callable[[Build, Path], object]
) -> Path:
    kept = sorted(_alike(stem, model, options), key=_built_at, reverse=True)
    try:
        build = Build(model, options)
    except HubError:
        if usable := [one for one in kept if _may_stand_in(one, model, options)]:
            return usable[0].path
        raise
    tokenizer = hashlib.sha256(build.tokenizer.to_str().encode()).hexdigest()
    for bundle in kept:
        if bundle.manifest.hashes.tokenizer == tokenizer and _is_up_to_date(bundle, build):
            return bundle.path
    revisions = [location.revision for location in build.locations.values()]
    adapter = build.adapter_revision("target")
    key = digest(
        [build.backend_name, options, revisions, adapter, build.described, build.text, tokenizer]
    )
    path = stem.with_name(f"{stem.name}-{key[:12]}")
    with contextlib.suppress(UserError):
        return Bundle(path).path
    try:
        write(build, path)
    except HubError as error:
        if not (usable := [one for one in kept if _may_stand_in(one, model, options)]):
            raise
        warn(f"{error}; serving an earlier build of it, {usable[0].path}")
        return usable[0].path
    return path


def _built_at(bundle: Bundle) -> float:
    return (bundle.path / MANIFEST).stat().st_mtime


def _namesakes(stem: Path) -> Iterator[Bundle]:
    for path in stem.parent.glob(f"{glob.escape(stem.name)}-*"):
        with contextlib.suppress(UserError):  # it is damaged
            yield Bundle(path)


def _alike(stem: Path, model: str, options: BuildOptions) -> Iterator[Bundle]:
    """Those that these names and options would have made, from whichever revisions."""
    wanted = (
        options.backend_name(),
        options.names(model) | {"target": full_name(model, options.lora)},
    )
    for bundle in _namesakes(stem):
        with contextlib.suppress(UserError):  # the options do not suit it
            names = {role: one.name for role, one in bundle.spec.checkpointed.items()}
            named = (bundle.manifest.source.backend, names) == wanted
            if named and make_spec(options, *_as_published(bundle)) == bundle.spec:
                yield bundle


def _as_published(bundle: Bundle) -> Iterator[Model]:
    """Where they were not recorded, a float format is taken to have been the checkpoint's."""
    inputs = read_inputs(bundle)
    for role, model in bundle.spec.checkpointed.items():
        own = inputs.get(role) or Input("", "bf16" if model.format in GROUPS else model.format)
        yield replace(model, format=own.format, formats=own.formats)


def _may_stand_in(bundle: Bundle, model: str, options: BuildOptions) -> bool:
    """For one that the hub cannot be asked about."""
    built, asked = read_inputs(bundle).get("target"), options.revision
    ref, commit = (built.ref, built.revision) if built else (None, "")
    pinned = asked and len(asked) >= _SHORT_COMMIT and commit.startswith(asked)
    template = bundle.text.chat_template if built and built.own_template else None
    return (
        bool(pinned or (asked or "main") == (ref or "main"))
        and template == options.own_template()
        and _has_local_files_as_they_are(bundle, model, options)
    )


def _has_local_files_as_they_are(bundle: Bundle, model: str, options: BuildOptions) -> bool:
    def local(revision: str | None) -> str | None:
        return revision if revision and revision.startswith(LOCAL) else None

    inputs = read_inputs(bundle)
    then = {role: local(one.revision) for role, one in inputs.items()}
    adapter = local(inputs["target"].adapter) if inputs else None
    if options.lora and local_adapter_revision(options.lora) != adapter:
        return False
    return all(
        local_revision(name) == then.get(role) for role, name in options.names(model).items()
    )


def _is_up_to_date(bundle: Bundle, build: Build) -> bool:
    """The same files may be read otherwise by a later release, so the readings are compared."""
    for role, model in bundle.spec.checkpointed.items():
        planned = build.spec.models[role]
        if (model if role in build.checkpoints else _as_far_as_known(model, planned)) != planned:
            return False
    if bundle.text != build.text:
        return False
    if inputs := read_inputs(bundle):
        return all(
            (one.revision, one.adapter)
            == (build.locations[role].revision, build.adapter_revision(role))
            for role, one in inputs.items()
        )
    if build.adapter:
        return False
    # Earlier releases recorded no revisions.
    locations = list(build.locations.values())
    unchanged = all(_predates(location, _built_at(bundle)) for location in locations)
    return unchanged or bundle.path.name.endswith(_earlier_key(bundle, locations))


def _as_far_as_known(model: Model, planned: Model) -> Model:
    """Only the weights tell their precision, a tied head, and whether an MTP layer was kept."""
    told = planned.architecture
    shape = replace(model.architecture, tied=told.tied, predictor=told.predictor)
    return replace(model, architecture=shape, format=planned.format, formats=planned.formats)


def _predates(location: Location, moment: float) -> bool:
    """Whether the hub's present weights are known to have been there by then."""
    if location.revision.startswith(LOCAL):
        return False
    times = [] if location.changed is None else [location.changed]
    if location.is_whole:
        times.append(max((location.folder / name).stat().st_mtime for name in location.weights))
    return any(time <= moment for time in times)


def _earlier_key(bundle: Bundle, locations: list[Location]) -> str:
    files = [
        (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)
        for location in locations
        for path in sorted(location.folder.iterdir())
        if path.is_file()
    ]
    source = bundle.written["source"]
    return digest([source["backend"], source["spec"], files])[:12]
