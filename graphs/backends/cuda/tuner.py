"""Picks each site's kernel by timing whole programs on this card.

A kernel timed alone finds its weights in L2 and has no neighbours to overlap with, so the choices
are tried in place, one site at a time. One that changes a bit of the output is never taken, unless
it is cuBLAS, which is offered only where the user gave up equal bits.
"""

import contextlib
import time
import zlib
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from graphs.backends import OTHER_BITS, Progress, Recipe
from graphs.backends.cuda.device import CudaDevice
from graphs.backends.cuda.launches import LIBRARY, OVERLAP, Launches
from graphs.backends.cuda.tiling import TALLEST
from graphs.memory import declare
from graphs.program.buckets import Bucket, Chunk
from graphs.program.buffers import CARRY
from graphs.rig import ENDLESS, Rig, rig_pages
from graphs.runner import Cursor, Piece, Runner, empty_plan
from graphs.spec import Spec
from plugins.records import MAX_K, Task

SAMPLES = 7
_ENOUGH_SECONDS = 0.04  # of samples, once there are two
_CONTEXT = 200
_READ_ROWS = 8  # of logits, spread over a launch's. The check that follows compares them all
_WORTH = 0.998  # a choice must be faster than this share of the best, or noise would decide

# What to time, and how to read each thing that it computed.
_Run = tuple[Callable[[], object], Sequence[Callable[[], np.ndarray]]]


def tune(
    recipe: Recipe, progress: Progress, clock: Callable[[], float] = time.perf_counter
) -> dict[str, str]:
    spec, pages = recipe.spec, pool_pages(recipe.spec)
    with contextlib.closing(CudaDevice(recipe._replace(programs={}), pages, {})) as device:
        sites, tuning = _sites(device.launches), dict[str, str]()
        if not sites:
            return tuning
        # Beside the defaults, which are slow for many rows, a site's own time would not show.
        others = _likely(device.launches)
        device.retune(others, [one.name for one in spec.chunks])
        probe = _Probe(Rig(Runner(spec, device, pages)), clock)
        for done, (site, (program, choices)) in enumerate(sites.items()):
            progress("Tuning kernels", done, len(sites))
            trials = {}
            for choice in choices:
                device.retune(others | {site: choice}, [program])
                trials[choice] = probe.run(program)
            bits = trials[choices[0]][1]
            if other := [c for c, (_, found) in trials.items() if found != bits and c != LIBRARY]:
                tuning[f"{site}{OTHER_BITS}"] = " ".join(other)
            others[site] = _fastest({c: took for c, (took, _) in trials.items() if c not in other})
            if others[site] != choices[0]:
                tuning[site] = others[site]
        progress("Tuning kernels", len(sites), len(sites))
    return tuning


def _likely(launches: Launches) -> dict[str, str]:
    """At each site, the first choice after the default."""
    choices = {site: [c for c in own if c != LIBRARY] for site, own in launches.sites.items()}
    return {site: own[1] for site, own in choices.items() if len(own) > 1}


def pool_pages(spec: Spec) -> int:
    return rig_pages(spec, _CONTEXT + MAX_K + 1)


def _sites(launches: Launches) -> dict[str, tuple[str, list[str]]]:
    """For each site that has a choice, the program to time it in, and its choices."""
    sites, rows = {}, dict[str, int]()
    if launches.overlaps:  # first, since it changes which pipelines are best
        sites[OVERLAP] = (next(iter(launches.programs)), ["off", "on"])
    for name, program in launches.programs.items():
        for launch in program:
            if launch.site and len(choices := launches.sites[launch.site]) > 1:
                # The first; but tall tiles are tried where they have most rows.
                count = max(TALLEST, int(launch.arguments.get("count", 0)))
                if count > rows.get(launch.site, 0):
                    sites[launch.site], rows[launch.site] = (name, list(choices)), count
    return sites


def _fastest(seconds: dict[str, float]) -> str:
    best = next(iter(seconds))
    for choice in seconds:
        if seconds[choice] < _WORTH * seconds[best]:
            best = choice
    return best


class _Probe:
    """Runs a program with every lane in use, from the same state each time."""

    def __init__(self, rig: Rig, clock: Callable[[], float]) -> None:
        spec, self._rig, self._clock = rig.spec, rig, clock
        length = max(1, min(_CONTEXT, spec.max_context - spec.ks[-1] - 1))
        most = max(2048, spec.chunk_sizes[-1])
        self._tokens = np.random.default_rng(0).integers(spec.vocab, size=most, dtype=np.int32)
        rig.start_all(dict.fromkeys(range(spec.slots), self._tokens[:length]))
        changing = {"requests", CARRY} & declare(spec, 0).keys()
        self._saved = {name: rig.device.read(name, spec.slots) for name in changing}
        rig.runner.copy_state(0, spec.snapshots[0])
        buckets = (*spec.buckets, *spec.mixed_buckets)
        self._starts = {one.name: partial(self._catch_up, one) for one in spec.chunks}
        self._starts |= {one.name: partial(self._round, one) for one in buckets}

    def run(self, program: str) -> tuple[float, set[int]]:
        """Its median time, and a checksum of what it computed each time: a race may be rare."""
        times, checksums = list[float](), set[int]()
        while len(times) < SAMPLES and (len(times) < 2 or sum(times) < _ENOUGH_SECONDS):
            replay, outputs = self._starts[program]()
            self._rig.runner.wait()
            start = self._clock()
            replay()
            self._rig.runner.wait()
            times.append(self._clock() - start)
            checksums.add(zlib.crc32(b"".join(read().tobytes() for read in outputs)))
        return float(np.median(times)), checksums

    def _round(self, bucket: Bucket) -> _Run:
        runner, device, plan = self._rig.runner, self._rig.device, empty_plan(bucket.batch)
        plan["slot"], plan["depth"] = np.arange(bucket.batch), bucket.k
        plan["hosted"], plan["drafts"] = not bucket.drafted, self._tokens[:MAX_K]
        for name, saved in self._saved.items():
            device.write(name, saved)
        for slot in range(bucket.batch if runner.spec.states else 0):
            runner.copy_state(runner.spec.snapshots[0], slot)
        device.write("plan", plan)
        replay: Callable[[], object] = partial(device.replay, bucket.name)
        samples = bucket.rows
        if bucket.prompt:
            # The last piece of a prompt, so that every row of it counts towards some logits.
            text = self._tokens[: min(bucket.prompt, runner.spec.max_context - 1)]
            runner.load(0, ENDLESS, Cursor(text, len(text)))
            # Its tiles were chosen for few drafts. The last lane keeps any drafter busy.
            plan["depth"][:-1] = 0
            pieces = {0: Piece(Task.DECODE, 0, text[:-1])}
            replay, samples = partial(runner.launch, bucket, plan, pieces=pieces), bucket.batch
        rows = np.unique(np.linspace(0, samples - 1, _READ_ROWS).astype(int)).tolist()
        outputs = [partial(device.read, "target.logits", 1, row) for row in rows]
        outputs += [partial(device.read, "draft.logits", 1, bucket.batch - 1)] * bucket.drafted
        return replay, outputs

    def _catch_up(self, chunk: Chunk) -> _Run:
        rig, piece = self._rig, Piece(Task.CACHE, 0, self._tokens[: chunk.size])
        caches = rig.spec.caches_of(chunk.role)
        outputs = [partial(rig.device.read, one.branch, 1, len(one.layers) - 1) for one in caches]
        return partial(rig.runner.prefill, chunk, {0: piece}), outputs
