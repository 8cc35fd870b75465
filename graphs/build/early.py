"""Lets a CPU serve before the full check and the profile, which take minutes there.

Which bits a row gets is decided by the kernels, their shapes, the rows beside it and the threads,
and layers that are alike differ in none of these. So every program is first checked with only
as many layers as hold one of each kind, and the costs are estimated.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from graphs.backends import Recipe, get_backend, no_progress
from graphs.build import estimate, prepared, profiler, selfcheck
from graphs.build.prepared import Beside, Check, Footprint, Prepared, Profile, open_rig
from graphs.build.samples import SampleLog
from graphs.bundle.derived import ensure_derived, locate, origin_here, read_measured
from graphs.bundle.priors import read_priors
from graphs.bundle.source import Bundle
from graphs.bundle.surface import Surface
from graphs.drafters.draft_model import DraftModel
from graphs.drafters.self_draft import SelfDraft
from graphs.memory import weight_bytes
from graphs.models.model import Model
from graphs.programs import all_programs
from graphs.rig import Rig
from graphs.runner import Runner
from graphs.spec import Spec
from graphs.storage import write_record
from plugins.records import MAX_K

FORMAT_VERSION = 1
LEAST_BYTES = 16 << 20  # of weights. For a smaller model the whole takes seconds
AnyModel = TypeVar("AnyModel", bound=Model)


class Findings(msgspec.Struct, frozen=True):
    format_version: int
    surface: Surface | None  # None once a check has found other bits: only the full one will do


def is_worth_it(backend: str, spec: Spec) -> bool:
    """A GPU's check is quick, and its kernels must be tuned before any of them serves."""
    return backend == "cpu" and weight_bytes("target", spec.target) >= LEAST_BYTES


def has_work_for_later(bundle: Bundle, threads: int) -> bool:
    if bundle.is_release or not is_worth_it(bundle.manifest.source.backend, bundle.spec):
        return False
    finished = prepared.is_prepared(bundle, threads) and read_priors(bundle)
    return not finished or prepared.profile_to_retake(bundle, threads) is not None


def shortened(spec: Spec) -> Spec:
    """Its programs run on the whole spec's weights and buffers."""
    draft = spec.draft
    if isinstance(draft, DraftModel | SelfDraft):  # a head has few layers as it is
        draft = _first_layers(draft)
    return replace(spec, target=_first_layers(spec.target), draft=draft)


def _first_layers(model: AnyModel) -> AnyModel:
    """The fewest that have each kind of layer, and after those one like the model's last.

    A last layer skips most rows, and has buffers of its own.
    """
    layers = model.architecture.layers
    formats = [(*name.partition("."), format) for name, format in model.formats.items()]
    kinds = [
        (layer, {(part, format) for at, _, part, format in formats if at == str(index)})
        for index, layer in enumerate(layers)
    ]
    seen = max(map(kinds.index, kinds)) + 1
    count = seen if seen == len(kinds) else kinds.index(kinds[-1], seen) + 1
    return replace(model, architecture=replace(model.architecture, layers=layers[:count]))


class EarlyStart:
    """What a bundle lacks on this machine, in two parts: before it serves, and beside it."""

    def __init__(self, bundle: Bundle, threads: int) -> None:
        self._bundle, self._threads, self._origin = bundle, threads, origin_here(bundle)
        self._backend = get_backend(self._origin.backend)
        self._unchecked = False  # whether it serves on the short check alone
        self._recipe = ensure_derived(bundle, self._origin, no_progress)
        self._machine, self._check, profile = prepared.record_paths(bundle, self._origin, threads)
        self._findings, self._samples = (
            locate(bundle, Path("measured", self._origin.key, profile.name.replace("profile", own)))
            for own in ("early", "samples")
        )

    def load(self, kv_tokens: int | None, reserved_bytes: int) -> tuple[Prepared, Runner]:
        spec, free = self._recipe.spec, self._backend.free_memory()
        pages = prepared.pool_pages(spec, free - reserved_bytes, kv_tokens)
        # While one device is open, the next finds its weights in memory.
        with contextlib.ExitStack() as devices:
            ready = self._stored() or self._provisional(devices) or self._prepare()
            device = self._backend.load(self._recipe, pages, self._threads, ready.check.tuning)
        return ready, Runner(spec, device, pages)

    def finish(self, was_paused: Callable[[], bool]) -> Prepared | None:
        """Beside a loaded device. None, at once, if the full check overturns the short one."""
        log = SampleLog(self._bundle, self._samples, self._threads, was_paused)
        if self._unchecked and not self._passes_in_full():
            write_record(self._findings, Findings(FORMAT_VERSION, None))
            return None
        beside = Beside(self._recipe, log)
        prepared.retake_profile(self._bundle, self._threads, no_progress, beside)
        ready = prepared.prepare(self._bundle, self._threads, beside=beside)
        for path in (self._findings, self._samples):
            path.unlink(missing_ok=True)
        return ready

    def _prepare(self) -> Prepared:
        return prepared.prepare(self._bundle, self._threads)

    def _stored(self) -> Prepared | None:
        return self._prepare() if prepared.is_prepared(self._bundle, self._threads) else None

    def _provisional(self, devices: contextlib.ExitStack) -> Prepared | None:
        """None unless all is known to be equal, so that any other verdict is the full check's."""
        bundle, subject = self._bundle, (self._origin.key, self._machine)
        check = read_measured(bundle, self._check, Check, prepared.FORMAT_VERSION)
        if (found := read_measured(bundle, self._findings, Findings, FORMAT_VERSION)) is None:
            surface = self._estimate(devices) if check or self._passes_in_short(devices) else None
            write_record(self._findings, found := Findings(FORMAT_VERSION, surface))
        if found.surface is None:
            return None
        self._unchecked = check is None
        equal = selfcheck.Equality("token-equal", 0.0, [])
        profile = Profile(
            prepared.FORMAT_VERSION,
            bundle.manifest_hash,
            *subject,
            self._threads,
            profiler.CONTEXT,
            profiler.short_timings(found.surface.cells),
            found.surface,
            Footprint(0, 0, 0, 0),
        )
        check = check or Check(prepared.FORMAT_VERSION, *subject, {}, equal, None)
        return Prepared(self._backend, self._recipe, check, profile, read_priors(bundle))

    def _passes_in_short(self, devices: contextlib.ExitStack) -> bool:
        recipe = self._recipe._replace(programs=all_programs(shortened(self._recipe.spec)))
        rig = devices.enter_context(self._rig(recipe, selfcheck.CHECK_TOKENS))
        try:
            return not selfcheck.check_equality(rig, no_progress).unequal
        except selfcheck.Disagreement:
            return False

    def _passes_in_full(self) -> bool:
        try:
            check = prepared.ensure_check(self._bundle, self._recipe, self._threads, no_progress)
        except selfcheck.Disagreement:
            return False
        return not check.equality.unequal

    def _estimate(self, devices: contextlib.ExitStack) -> Surface:
        names = [trial.program.name for trial in estimate.trials(self._recipe.spec)]
        recipe = self._recipe._replace(programs={one: self._recipe.programs[one] for one in names})
        rig = devices.enter_context(self._rig(recipe, estimate.CONTEXT + MAX_K + 1))
        return estimate.estimate(rig.runner)

    def _rig(self, recipe: Recipe, tokens: int) -> contextlib.AbstractContextManager[Rig]:
        return open_rig(self._backend, recipe, tokens, self._threads)
