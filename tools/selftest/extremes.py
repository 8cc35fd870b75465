"""Compares tuned kernels with the reference at the largest batch, and far into a context.

The reference would take an hour to read these prompts. It is given the KV that the device wrote,
and both go on from there. Every choice of the tuner must keep the bits, so it does not matter which
it takes.
"""

from collections.abc import Sequence

import numpy as np
from numpy.testing import assert_array_equal

from graphs.backends import OTHER_BITS, no_progress
from graphs.build.selfcheck import relative_error
from graphs.program.buckets import Bucket
from graphs.program.buffers import pages_for
from graphs.rig import Lane, Rig
from graphs.runner import Piece
from plugins.records import PAGE, Task
from tools.selftest.harness import Harness, Subject
from tools.selftest.report import Skipped
from tools.selftest.suite import CLOSE

_SCORED = 24  # rows: more than one tile of queries
_COMPARED = 29  # lanes, spread so that each is at another place in its tile


def compare_at_extremes(subject: Subject, harness: Harness) -> dict[str, float]:
    spec, random = subject.spec, np.random.default_rng(0)
    if spec.target.format not in harness.backend.FORMATS:
        raise Skipped(f"the {harness.name} back end has no {spec.target.format} weights")
    tuning = harness.backend.tune(harness.recipe(subject), no_progress)
    assert not any(site.endswith(OTHER_BITS) for site in tuning), tuning
    tuned = Harness(harness.name, harness.folder, harness.threads, tuning)
    long = random.integers(spec.vocab, size=spec.max_context - 1, dtype=np.int32)
    lengths = random.integers(min(PAGE, len(long) // 2), min(600, len(long)), size=spec.slots)
    prompts = {slot: long[slot:][:length] for slot, length in enumerate(lengths)}
    room = max(int(lengths.max()) + 1, -(-spec.max_context // spec.slots))
    scored = min(_SCORED, len(long) - 1)

    with tuned.with_oracle(subject, room) as (rig, oracle):
        rig.start_all(prompts)
        for slot, prompt in prompts.items():
            oracle.load(slot, prompt)
        lanes, each = [Lane(slot) for slot in prompts], -(-spec.slots // _COMPARED)
        wide = _worst_error(rig, oracle, spec.bucket_for(spec.slots, 0), lanes, each)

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


def _worst_error(
    rig: Rig, oracle: Rig, bucket: Bucket, lanes: Sequence[Lane], each: int = 1
) -> float:
    """Of one lane in `each`, counted from the last."""
    for cache in rig.spec.caches:
        oracle.device.write(cache.pool, rig.device.read(cache.pool, rig.runner.pages))
    rig.round(bucket, lanes)
    oracle.round(bucket, lanes[::-each])
    ours, truth = (
        np.concatenate(rig.logits()[: len(lanes)][::-each]),
        np.concatenate(oracle.logits()),
    )
    assert len(ours) == len(truth) > 0
    return max(map(relative_error, ours, truth))
