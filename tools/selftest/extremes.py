"""Compares tuned kernels with the reference at the largest batch, and far into a context.

The reference would take an hour to read these prompts. It is given the KV that the device wrote,
and both go on from there.
"""

from collections.abc import Sequence

import numpy as np
from numpy.testing import assert_array_equal

from graphs.backends import no_progress
from graphs.build.selfcheck import relative_error
from graphs.program.buckets import Bucket
from graphs.program.buffers import pages_for
from graphs.rig import Lane, Rig
from graphs.runner import Piece
from plugins.records import Task
from tools.selftest.harness import Harness, Subject
from tools.selftest.suite import CLOSE

_SCORED = 24  # rows: more than one tile of queries


def compare_at_extremes(subject: Subject, harness: Harness) -> dict[str, float]:
    spec, random = subject.spec, np.random.default_rng(0)
    tuning = harness.backend.tune(harness.recipe(subject), no_progress)
    tuned = Harness(harness.name, harness.folder, harness.threads, tuning)
    long = random.integers(spec.vocab, size=spec.max_context - 1, dtype=np.int32)
    lengths = random.integers(1, min(600, spec.max_context), size=spec.slots)
    prompts = {slot: long[slot:][:length] for slot, length in enumerate(lengths)}
    room = max(int(lengths.max()) + 1, -(-spec.max_context // spec.slots))
    scored = min(_SCORED, len(long) - 1)

    with tuned.with_oracle(subject, room) as (rig, oracle):
        rig.start_all(prompts)
        for slot, prompt in prompts.items():
            oracle.load(slot, prompt)
        lanes = [Lane(slot) for slot in prompts]
        wide = _worst_error(rig, oracle, spec.bucket_for(spec.slots, 0), lanes)

        for one in (rig, oracle):  # the first slot takes the others' pages
            one.runner.map_pages(0, 0, list(range(pages_for(spec.max_context))))
        rig.start(0, long)
        plain = rig.plain(0, 1)[1][0]
        for one in (rig, oracle):
            one.load(0, long[:1])
        text = np.append(long[-scored:], 0)
        lanes = [Lane(0, piece=Piece(Task.SCORE, len(long) - scored, text))]
        far = _worst_error(rig, oracle, spec.mixed(spec.chunk_sizes[-1]), lanes)
        assert_array_equal(rig.logits()[0][-1], plain)

    figures = {"batch": spec.slots, "wide_error": wide, "context": len(long), "far_error": far}
    assert max(wide, far) <= CLOSE, figures
    return figures


def _worst_error(rig: Rig, oracle: Rig, bucket: Bucket, lanes: Sequence[Lane]) -> float:
    for cache in rig.spec.caches:
        oracle.device.write(cache.pool, rig.device.read(cache.pool, rig.runner.pages))
    for one in (rig, oracle):
        one.round(bucket, lanes)
    ours, truth = (np.concatenate(one.logits()) for one in (rig, oracle))
    assert len(ours) == len(truth) >= len(lanes)
    return max(map(relative_error, ours, truth))
