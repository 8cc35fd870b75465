"""The bundles that `engine serve MODEL` keeps, found by the models' names and revisions."""

import contextlib
import glob
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from graphs.backends import Progress, no_progress
from graphs.build.builder import Build
from graphs.build.options import BuildOptions, make_spec
from graphs.bundle.derived import ensure_derived, origin_here
from graphs.bundle.inputs import Input, read_inputs, write_inputs
from graphs.bundle.sharing import link_source, share_files
from graphs.bundle.source import MANIFEST, Bundle, seal
from graphs.checkpoints.checkpoint import full_name
from graphs.checkpoints.hub import LOCAL, HubError, Location, local_adapter_revision, local_revision
from graphs.errors import UserError, warn
from graphs.host import cache_folder
from graphs.models.model import Model
from graphs.models.quantize import GROUPS
from graphs.spec import Spec
from graphs.storage import digest, staged_folder

_SHORT_COMMIT = 7  # digits, as git shows one


def ensure_cached(
    model: str,
    options: BuildOptions,
    write: Callable[[Build, Path], object],
    progress: Progress = no_progress,
) -> Path:
    """Calls `write` unless the cache has the weights up to date, or the best that can be had."""
    shelf = _Shelf(model, options, progress)
    path = _find_or_write(shelf, model, options, write)
    share_files(Bundle(path), (other for other in shelf.bundles() if other.path != path))
    return path


def _find_or_write(
    shelf: "_Shelf", model: str, options: BuildOptions, write: Callable[[Build, Path], object]
) -> Path:
    def stand_in(error: UserError, quiet: bool) -> Path:
        if not (path := shelf.take(lambda one: _may_stand_in(one, model, options))):
            raise error
        if not quiet:
            warn(f"{error}; serving an earlier build of it, {path}")
        return path

    try:
        build = Build(model, options)
    except UserError as error:  # such as for a part of the hub's files, with no way to get the rest
        return stand_in(error, quiet=isinstance(error, HubError))
    tokenizer = hashlib.sha256(build.tokenizer.to_str().encode()).hexdigest()
    if path := shelf.take(lambda one: _is_up_to_date(one, build, tokenizer)):
        return path
    revisions = [location.revision for location in build.locations.values()]
    adapter = build.adapter_revision("target")
    path = shelf.place(
        [build.backend_name, options, revisions, adapter, build.described, build.text, tokenizer]
    )
    with contextlib.suppress(UserError):
        return Bundle(path).path
    try:
        write(build, path)
    except HubError as error:
        return stand_in(error, quiet=False)
    return path


class _Shelf:
    """The cached bundles of one model, from whichever revisions."""

    def __init__(self, model: str, options: BuildOptions, progress: Progress) -> None:
        self._folder, self._stem = cache_folder() / "bundles", Path(model).resolve().name
        self._model, self._options, self._progress = model, options, progress

    def place(self, key: object) -> Path:
        return self._folder / f"{self._stem}-{digest(key)[:12]}"

    def bundles(self) -> Iterator[Bundle]:
        for path in self._folder.glob(f"{glob.escape(self._stem)}-*"):
            with contextlib.suppress(UserError):  # it is damaged
                yield Bundle(path)

    def take(self, suits: Callable[[Bundle], bool]) -> Path | None:
        """The latest that suits and has the options. Failing that, one made from its weights."""
        found = [(bundle, spec) for bundle, spec in self._with_the_weights() if suits(bundle)]
        found.sort(key=lambda one: _built_at(one[0]), reverse=True)
        if exact := [bundle for bundle, spec in found if spec == bundle.spec]:
            return exact[0].path
        for bundle, spec in found:
            # It may be damaged, or on a file system that has no links.
            with contextlib.suppress(UserError, OSError):
                if read_inputs(bundle):
                    return self._resize(bundle, spec)
        return None

    def _with_the_weights(self) -> Iterator[tuple[Bundle, Spec]]:
        """Those that store the models as the options would, each with the spec that they ask."""
        model, options = self._model, self._options
        names = options.names(model) | {"target": full_name(model, options.lora)}
        wanted = (options.backend_name(), names)
        for bundle in self.bundles():
            own = {role: one.name for role, one in bundle.spec.checkpointed.items()}
            with contextlib.suppress(UserError):  # the options do not suit it
                if (bundle.manifest.source.backend, own) == wanted:
                    spec = make_spec(options, *_as_published(bundle))
                    if spec.models == bundle.spec.models:
                        yield bundle, spec

    def _resize(self, bundle: Bundle, spec: Spec) -> Path:
        """It needs no checkpoint, converts nothing, and takes no room for a copy."""
        path, source = self.place([bundle.manifest.id, spec]), bundle.manifest.source
        with staged_folder(path, replace=path.exists()) as stage:
            link_source(bundle, stage / "source")
            write_inputs(stage, read_inputs(bundle))
            resized = seal(stage, source.backend, spec, source.text, source.files)
            # This reads every byte of the source, too.
            ensure_derived(resized, origin_here(resized, self._options.arch), self._progress)
        return path


def _built_at(bundle: Bundle) -> float:
    return (bundle.path / MANIFEST).stat().st_mtime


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


def _is_up_to_date(bundle: Bundle, build: Build, tokenizer: str) -> bool:
    """The same files may be read otherwise by a later release, so the readings are compared."""
    for role, model in bundle.spec.checkpointed.items():
        planned = build.spec.models[role]
        if (model if role in build.checkpoints else _as_far_as_known(model, planned)) != planned:
            return False
    if (bundle.text, bundle.manifest.hashes.tokenizer) != (build.text, tokenizer):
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
