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
from graphs.program.buckets import MOST_SCORED, Bucket, Chunk
from graphs.rig import Rig, rig_pages
from graphs.runner import Piece, Runner, empty_plan
from graphs.spec import Spec
from plugins.records import MAX_K, Task

SAMPLES = 7
_CONTEXT = 200
_READ_ROWS = 128  # of a launch that reads a prompt, the logits that are compared: the tallest tile
_WORTH = 0.998  # a choice must be faster than this share of the best, or noise would decide

# What to time, and how to read each thing that it computed.
_Run = tuple[Callable[[], object], Sequence[Callable[[], np.ndarray]]]


def tune(
    recipe: Recipe, progress: Progress, clock: Callable[[], float] = time.perf_counter
) -> dict[str, str]:
    spec, pages = recipe.spec, pool_pages(recipe.spec)
    with contextlib.closing(CudaDevice(recipe, pages, {})) as device:
        sites, tuning = _sites(device.launches), dict[str, str]()
        if not sites:
            return tuning
        probe = _Probe(Rig(Runner(spec, device, pages)), clock)
        for done, (site, (program, choices)) in enumerate(sites.items()):
            progress("Tuning kernels", done, len(sites))
            trials = {}
            for choice in choices:
                device.retune(tuning | {site: choice}, [program])
                trials[choice] = probe.run(program)
            bits = trials[choices[0]][1]
            if other := [c for c, (_, found) in trials.items() if found != bits and c != LIBRARY]:
                tuning[f"{site}{OTHER_BITS}"] = " ".join(other)
            best = _fastest({c: seconds for c, (seconds, _) in trials.items() if c not in other})
            if best != choices[0]:
                tuning[site] = best
        progress("Tuning kernels", len(sites), len(sites))
    return tuning


def pool_pages(spec: Spec) -> int:
    return rig_pages(spec, _CONTEXT + MAX_K + 1)


def _sites(launches: Launches) -> dict[str, tuple[str, list[str]]]:
    """For each site that has a choice, the first program that it appears in, and its choices."""
    sites = {}
    if launches.overlaps:  # first, since it changes which pipelines are best
        sites[OVERLAP] = (next(iter(launches.programs)), ["off", "on"])
    for name, program in launches.programs.items():
        for launch in program:
            if launch.site and len(choices := launches.sites[launch.site]) > 1:
                sites.setdefault(launch.site, (name, list(choices)))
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
        self._prompt = self._tokens[:length]
        rig.start_all(dict.fromkeys(range(spec.slots), self._prompt))
        buckets = (*spec.buckets, *spec.mixed_buckets)
        self._starts = {one.name: partial(self._catch_up, one) for one in spec.chunks}
        self._starts |= {one.name: partial(self._round, one) for one in buckets}

    def run(self, program: str) -> tuple[float, int]:
        """Its median time, and a checksum of what it computed every time: a race may be rare."""
        times, checksum = [], 0
        for _ in range(SAMPLES):
            replay, outputs = self._starts[program]()
            self._rig.runner.wait()
            start = self._clock()
            replay()
            self._rig.runner.wait()
            times.append(self._clock() - start)
            for read in outputs:
                checksum = zlib.crc32(read().data, checksum)
        return float(np.median(times)), checksum

    def _round(self, bucket: Bucket) -> _Run:
        device, plan = self._rig.device, empty_plan(bucket.batch)
        plan["slot"], plan["depth"] = np.arange(bucket.batch), bucket.k
        plan["hosted"], plan["drafts"] = not bucket.drafted, self._tokens[:MAX_K]
        for slot in range(bucket.batch):
            self._rig.load(slot, self._prompt)
        device.write("plan", plan)
        replay: Callable[[], object] = partial(device.replay, bucket.name)
        samples = bucket.rows
        if scored := min(bucket.prompt, MOST_SCORED):
            # A scored piece passes through every product, the head too.
            pieces = {0: Piece(Task.SCORE, 0, self._tokens[: scored + 1])}
            replay = partial(self._rig.runner.launch, bucket, plan, pieces=pieces)
            samples = min(scored, _READ_ROWS)
        outputs = [partial(device.read, "target.logits", samples)]
        outputs += [partial(device.read, "draft.logits", bucket.batch)] * bucket.drafted
        return replay, outputs

    def _catch_up(self, chunk: Chunk) -> _Run:
        rig, piece = self._rig, Piece(Task.CACHE, 0, self._tokens[: chunk.size])
        caches = rig.spec.models[chunk.role].caches(chunk.role)
        outputs = [partial(rig.device.read, one.branch, 1, len(one.layers) - 1) for one in caches]
        return partial(rig.runner.prefill, chunk, {0: piece}), outputs
