"""Makes a bundle ready for this machine: derived, checked and timed, each step once."""

import bisect
import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from graphs import host
from graphs.backends import Backend, GpuBackend, Progress, Recipe, Tuning, get_backend, no_progress
from graphs.build import preflight, profiler, selfcheck
from graphs.build.samples import SampleLog
from graphs.build.tuning import check_tuning
from graphs.bundle import priors
from graphs.bundle.derived import (
    Origin,
    ensure_derived,
    locate,
    may_write,
    origin_here,
    read_measured,
)
from graphs.bundle.priors import Evidence
from graphs.bundle.source import Bundle
from graphs.bundle.surface import Surface, Timing
from graphs.errors import UserError, warn
from graphs.memory import all_weights, page_bytes, pool_bytes, working_bytes
from graphs.program.buffers import pages_for
from graphs.rig import Rig, rig_pages
from graphs.runner import Runner
from graphs.spec import Spec
from graphs.storage import digest, write_record

FORMAT_VERSION = 3
OLDEST_VERSION = 2  # earlier records belong to derived sets that no release still uses
POOL_SHARE = 0.25  # of the memory that is free once the weights are loaded, by default
_WHOLE_CARD_SHARE = 0.9  # the same, for a GPU that no second core will need
KEEP_PROFILE = "DRAFTGRAPH_KEEP_PROFILE"
_NOTICED_MS = 5000  # a shorter wait needs no explaining


class Check(msgspec.Struct, frozen=True):
    format_version: int
    derived: str
    machine: str
    tuning: dict[str, str]
    equality: selfcheck.Equality
    reference_error: float | None
    baseline_error: float | None = None  # the worst of any program


class Footprint(msgspec.Struct, frozen=True):
    """In bytes, while the profile was taken."""

    weights: int
    buffers: int  # branches, activations and logits, sized for the largest bucket
    page: int
    used: int  # by all of these and the pages that were touched, as the free memory showed it


class Profile(msgspec.Struct, frozen=True):
    format_version: int
    manifest: str  # its hash
    derived: str
    machine: str
    threads: int
    context: int  # of `timings`
    timings: dict[str, Timing]
    surface: Surface
    memory: Footprint
    baseline_timings: dict[str, Timing] | None = None
    # Version 2 has neither.
    waiting: float = 0.0  # how many threads had no core while it was taken, on average
    effort: profiler.Effort = msgspec.field(default_factory=profiler.Effort)

    @property
    def warning(self) -> str:
        """Empty unless it was taken on a busy machine."""
        if not _is_busy(self.waiting, self.threads):
            return ""
        return (
            "the machine was busy while the profile was taken (its threads waited for a core "
            f"{min(1, self.waiting / self.threads):.0%} of the time), so its times may mislead; "
            "it is taken again at the first start on a quiet machine, or by `engine profile`"
        )


def _is_busy(waiting: float, threads: int) -> bool:
    """A step waits for its slowest thread, so one that is held up matters even among many."""
    return waiting > max(0.25, threads / 32)


class Prepared(NamedTuple):
    backend: Backend
    recipe: Recipe
    check: Check
    profile: Profile
    priors: Sequence[Evidence] = ()

    def load(self, kv_tokens: int | None, reserved_bytes: int = 0, alone: bool = False) -> Runner:
        """`reserved_bytes` is memory that looks free, and that another core may yet touch."""
        spec, spare = self.recipe.spec, preflight.spare_memory(self.backend, self.recipe)
        share = _WHOLE_CARD_SHARE if alone and isinstance(self.backend, GpuBackend) else POOL_SHARE
        pages = pool_pages(spec, spare - reserved_bytes, kv_tokens, share)
        device = self.backend.load(self.recipe, pages, self.profile.threads, self.check.tuning)
        return Runner(spec, device, pages)


class Beside(NamedTuple):
    """For a profile that is taken beside a serving device, whose weights it shares."""

    recipe: Recipe
    log: SampleLog


def _weight_bytes(spec: Spec) -> int:
    return sum(weight.nbytes for weight in all_weights(spec).values())


def pool_pages(
    spec: Spec, free_memory: int, kv_tokens: int | None, share: float = POOL_SHARE
) -> int:
    """At least one full context, and by default no more than all slots could fill."""
    spare = free_memory - working_bytes(spec) - _weight_bytes(spec)
    one = pages_for(spec.max_context)
    if kv_tokens is None:
        sizes = range(one + 1, spec.slots * one + 1)
        pages = one + bisect.bisect_right(sizes, share * spare, key=partial(pool_bytes, spec))
    else:
        pages = max(one, pages_for(kv_tokens))
    if (short := pool_bytes(spec, pages) - spare) > 0:
        remedy = "lower --kv-tokens" if pages > one else "build with a lower --max-context"
        if free_memory < _weight_bytes(spec):
            remedy = "build with smaller --weights, or a smaller model"
        raise UserError(
            f"the weights and a KV pool of {pool_bytes(spec, pages) / 1e9:.1f} GB need "
            f"{short / 1e9:.1f} GB more memory than is free; {remedy}"
        )
    return pages


@contextlib.contextmanager
def open_rig(
    backend: Backend, recipe: Recipe, tokens: int, threads: int, tuning: Tuning | None = None
) -> Iterator[Rig]:
    pages = rig_pages(recipe.spec, tokens)
    device = backend.load(recipe, pages, threads, tuning or {})
    with contextlib.closing(device):
        yield Rig(Runner(recipe.spec, device, pages))


def record_paths(bundle: Bundle, origin: Origin, threads: int) -> tuple[str, Path, Path]:
    """This machine's name, and where its check and its profile are kept."""
    machine = get_backend(origin.backend).machine()
    assert machine is not None  # or there would have been no origin for this machine
    folder, tag = Path("measured", origin.key), digest(machine)[:8]
    names = (f"check-{tag}.json", f"profile-{tag}-{threads}.json")
    check, profile = (locate(bundle, folder / name) for name in names)
    return machine, check, profile


def is_prepared(bundle: Bundle, threads: int) -> bool:
    origin = origin_here(bundle)
    machine, check, profile = record_paths(bundle, origin, threads)
    return (
        locate(bundle, Path("derived", origin.key)).exists()
        and read_measured(bundle, check, Check, FORMAT_VERSION) is not None
        and _valid_profile(bundle, profile, origin, machine, threads) is not None
    )


def prepare(
    bundle: Bundle,
    threads: int,
    progress: Progress = no_progress,
    afresh: profiler.Effort | None = None,
    beside: Beside | None = None,
) -> Prepared:
    """With `afresh`, a new profile replaces any that there is."""
    if afresh and bundle.is_release:
        raise UserError(f"{bundle.path} is a release, whose profile is fixed; profile its bundle")
    origin = origin_here(bundle)
    backend = get_backend(origin.backend)
    machine, check_path, profile_path = record_paths(bundle, origin, threads)
    if read_measured(bundle, check_path, Check, FORMAT_VERSION) is None:
        preflight.require(backend, bundle.spec, origin.target)
    recipe = beside.recipe if beside else ensure_derived(bundle, origin, progress)
    check = ensure_check(bundle, recipe, threads, progress)

    profile = None if afresh else _valid_profile(bundle, profile_path, origin, machine, threads)
    if profile is None:
        effort = afresh or profiler.Effort()
        surface, memory, waiting = _measure(
            backend, recipe, threads, check.tuning, effort, progress, beside
        )
        subject = (bundle.manifest_hash, origin.key, machine, threads, profiler.CONTEXT)
        timings = profiler.short_timings(surface.cells)
        baseline = _time_baseline(backend, recipe, threads, progress)
        profile = Profile(
            FORMAT_VERSION, *subject, timings, surface, memory, baseline, waiting, effort
        )
        write_record(profile_path, profile)
        if profile.warning and progress is not no_progress:
            warn(profile.warning)
    return Prepared(backend, recipe, check, profile, priors.read_priors(bundle))


def ensure_check(bundle: Bundle, recipe: Recipe, threads: int, progress: Progress) -> Check:
    origin = origin_here(bundle)
    backend, (machine, path, _) = get_backend(origin.backend), record_paths(bundle, origin, threads)
    if (check := read_measured(bundle, path, Check, FORMAT_VERSION)) is None:
        tuning, equality, error = check_backend(backend, recipe, threads, progress)
        worst = compare_with_baseline(backend, recipe, threads, progress)
        check = Check(FORMAT_VERSION, origin.key, machine, tuning, equality, error, worst)
        write_record(path, check)
    return check


def stored_profile(bundle: Bundle, threads: int) -> Profile | None:
    origin = origin_here(bundle)
    machine, _, path = record_paths(bundle, origin, threads)
    return _valid_profile(bundle, path, origin, machine, threads)


def profile_to_retake(bundle: Bundle, threads: int) -> Profile | None:
    """One of a busy machine, if it may be replaced."""
    old, path = (
        stored_profile(bundle, threads),
        record_paths(bundle, origin_here(bundle), threads)[2],
    )
    fixed = os.environ.get(KEEP_PROFILE) or bundle.is_release or not may_write(bundle, path)
    return old if old and old.warning and not fixed else None


def retake_profile(
    bundle: Bundle, threads: int, progress: Progress, beside: Beside | None = None
) -> bool:
    """Replaces a profile of a busy machine, if that is now quiet. Says whether it is now sound."""
    if (old := profile_to_retake(bundle, threads)) is None:
        return False
    noticed = sum(sum(cell.samples_ms) for cell in old.surface.cells) > _NOTICED_MS
    working = threads if bundle.manifest.source.backend == "cpu" else 1  # a GPU is driven by one
    if _is_busy(host.waiting_now(working), threads):
        if noticed:
            warn(old.warning)
        return False
    if noticed:
        warn("the profile was taken on a busy machine; taking it again")
    shown = progress if noticed else no_progress
    return not prepare(bundle, threads, shown, old.effort, beside).profile.warning


def _valid_profile(
    bundle: Bundle, path: Path, origin: Origin, machine: str, threads: int
) -> Profile | None:
    """A profile holds only for the manifest, code, processor and threads that it was taken with."""
    if (found := read_measured(bundle, path, Profile, FORMAT_VERSION)) is None:
        return None
    subject = (found.manifest, found.derived, found.machine, found.threads)
    whole = found.surface.costs.keys() == found.timings.keys()
    return (
        found if whole and subject == (bundle.manifest_hash, origin.key, machine, threads) else None
    )


def _measure(
    backend: Backend,
    recipe: Recipe,
    threads: int,
    tuning: Tuning,
    effort: profiler.Effort,
    progress: Progress,
    beside: Beside | None,
) -> tuple[Surface, Footprint, float]:
    spec, log = recipe.spec, beside.log if beside else None
    shared = _weight_bytes(spec) if beside else 0
    free, spare = backend.free_memory() + shared, preflight.spare_memory(backend, recipe) + shared
    short = rig_pages(spec, profiler.PROFILE_TOKENS)
    pages = max(short, pool_pages(spec, spare, effort.reach))
    with contextlib.closing(backend.load(recipe, pages, threads, tuning)) as device:
        watch = log.waiting if log else host.watch_waiting(threads)
        surface = profiler.measure(Runner(spec, device, pages), progress, effort, log)
        waiting, used = round(watch(), 3), max(0, free - backend.free_memory())
    memory = Footprint(_weight_bytes(spec), working_bytes(spec), page_bytes(spec), used)
    return surface, memory, waiting


def _time_baseline(
    backend: Backend, recipe: Recipe, threads: int, progress: Progress
) -> dict[str, Timing] | None:
    if backend.BASELINE is None:
        return None
    baseline, tokens = get_backend(backend.BASELINE), profiler.PROFILE_TOKENS
    with open_rig(baseline, recipe, tokens, threads, baseline.tune(recipe, progress)) as rig:
        return profiler.time_programs(rig, progress)


def compare_with_baseline(
    backend: Backend, recipe: Recipe, threads: int, progress: Progress
) -> float | None:
    """Program by program. The two are loaded in turn, as memory may hold only one."""
    if backend.BASELINE is None or backend.TOLERANCE is None:
        return None
    stage, worst = f"Comparing with the {backend.BASELINE} back end", 0.0
    progress(stage, 0, 1)
    with open_rig(get_backend(backend.BASELINE), recipe, selfcheck.CHECK_TOKENS, threads) as rig:
        expected = [logits for _, logits in selfcheck.program_logits(rig)]
    with open_rig(backend, recipe, selfcheck.CHECK_TOKENS, threads) as rig:
        for (name, ours), truth in zip(selfcheck.program_logits(rig), expected, strict=True):
            worst = max(worst, selfcheck.relative_error(ours, truth))
            if worst > backend.TOLERANCE:
                raise UserError(
                    f"the program {name} is {worst:.0%} off the {backend.BASELINE} back end's, so "
                    f"it cannot be trusted here; use `--backend {backend.BASELINE}`"
                )
    progress(stage, 1, 1)
    return worst


def check_backend(
    backend: Backend, recipe: Recipe, threads: int, progress: Progress
) -> tuple[dict[str, str], selfcheck.Equality, float | None]:
    """The tuning to use, its promise, and its error against the reference if that is asked."""

    def load(one: Backend, tokens: int, tuning: Tuning) -> contextlib.AbstractContextManager[Rig]:
        return open_rig(one, recipe, tokens, threads, tuning)

    tuned, exact = backend.tune(recipe, progress), recipe.spec.numerics == "exact"
    return check_tuning(backend, tuned, exact, load, progress)
