"""Times every program as the loop would run it: write, replay, read."""

import time
from collections.abc import Callable
from functools import partial

import msgspec
import numpy as np

from graphs.backends import Progress
from graphs.buffers import declare
from graphs.rig import Lane, Rig
from graphs.spec import Bucket, Chunk
from plugins.records import MAX_K

CONTEXT = 200  # tokens behind each request while it is timed
PROFILE_TOKENS = CONTEXT + MAX_K + 1
_MOST_SWEEPS = 25
_ENOUGH_SECONDS = 1.0


class Timing(msgspec.Struct, frozen=True):
    median_ms: float
    least_ms: float
    most_ms: float
    samples: int


def time_programs(rig: Rig, progress: Progress, least_sweeps: int = 3) -> dict[str, Timing]:
    """Sweeps all programs in random order, so that a change in the machine's speed favours none."""
    spec, random = rig.spec, np.random.default_rng(0)
    length = max(1, min(CONTEXT, spec.max_context - spec.ks[-1] - 1))
    prompt = random.integers(spec.vocab, size=length, dtype=np.int32)
    _touch_pages(rig)
    trials: dict[str, Callable[[], float]] = {
        **{bucket.name: partial(_time_round, rig, bucket, prompt) for bucket in spec.buckets},
        **{chunk.name: partial(_time_prefill, rig, chunk) for chunk in spec.chunks},
    }
    samples: dict[str, list[float]] = {name: [] for name in trials}
    started, total = time.perf_counter(), least_sweeps * len(trials)
    for sweep in range(_MOST_SWEEPS):
        if sweep >= least_sweeps and time.perf_counter() - started > _ENOUGH_SECONDS:
            break
        for done, name in enumerate(random.permutation(list(trials)), sweep * len(trials) + 1):
            samples[name].append(1000 * trials[name]())
            progress("Timing buckets", min(done, total), total)
    return {
        name: Timing(float(np.median(times)), min(times), max(times), len(times))
        for name, times in samples.items()
    }


def rig_tokens(chunk_sizes: tuple[int, ...]) -> int:
    """How many tokens each slot must hold for `time_programs`."""
    return max(PROFILE_TOKENS, chunk_sizes[-1])


def _touch_pages(rig: Rig) -> None:
    """Untouched host memory is all one page, which would stay in cache and flatter attention."""
    buffers = declare(rig.spec, pages=1)
    for role in rig.spec.models:
        name = f"{role}.pool"
        zeros = np.zeros(buffers[name].shape, buffers[name].dtype)
        for page in range(rig.runner.pages):
            rig.device.write(name, zeros, page * zeros.size)


def _time_round(rig: Rig, bucket: Bucket, prompt: np.ndarray) -> float:
    drafts = None if bucket.drafted else np.resize(prompt, bucket.k).tolist()
    lanes = [Lane(slot, drafts=drafts) for slot in range(bucket.batch)]
    for lane in lanes:
        rig.load(lane.slot, prompt)
    rig.runner.wait()
    start = time.perf_counter()
    rig.round(bucket, lanes)
    return time.perf_counter() - start


def _time_prefill(rig: Rig, chunk: Chunk) -> float:
    tokens = np.arange(min(chunk.size, rig.spec.max_context), dtype=np.int32) % rig.spec.vocab
    start = time.perf_counter()
    rig.runner.prefill(chunk, 0, 0, tokens)
    rig.runner.wait()
    return time.perf_counter() - start
