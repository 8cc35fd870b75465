"""Finds out, on the hardware, whether every program gives a row the same logit bits."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
import numpy as np

from graphs.backends import Progress
from graphs.errors import UserError
from graphs.program.buckets import Bucket
from graphs.rig import Lane, Rig
from graphs.runner import Piece
from graphs.spec import Spec
from plugins.records import MAX_K, PAGE, SPLIT, Task

CHECK_TOKENS = SPLIT + MAX_K + 2  # the longest request that a check makes
REFERENCE_TOKENS = 8
# Reordered sums differ by a small share of the logits' spread. More than this is a fault.
_LARGEST_ROUNDING = 0.1

Promise = Literal["token-equal", "bounded"]
_Pairs = Iterator[tuple[np.ndarray, np.ndarray]]  # a lane's logits, and plain decoding's


class Equality(msgspec.Struct, frozen=True):
    promise: Promise
    largest_difference: float  # of a logit from plain decoding's
    unequal: list[str]  # the programs that gave other bits


class Disagreement(UserError):
    """Logits are too far off to be rounding."""


def relative_error(ours: np.ndarray, truth: np.ndarray) -> float:
    """The spread of the error over the spread of the logits. A common shift changes nothing."""
    error = float((ours - truth).std() / max(float(truth.std()), 1e-30))
    return error if np.isfinite(error) else np.inf


def check_equality(rig: Rig, progress: Progress) -> Equality:
    buckets = (*rig.spec.buckets, *rig.spec.mixed_buckets)
    progress("Comparing buckets", 0, len(buckets))
    texts, differences = _Texts(rig), dict[str, float]()
    for done, bucket in enumerate(buckets, start=1):
        for ours, plain in (_mixed if bucket.prompt else _decoded)(rig, bucket, texts):
            if not np.array_equal(ours.view(np.uint32), plain.view(np.uint32)):
                largest = differences.get(bucket.name, 0.0)
                differences[bucket.name] = max(largest, _rounding(bucket.name, ours, plain))
        progress("Comparing buckets", done, len(buckets))
    promise: Promise = "bounded" if differences else "token-equal"
    return Equality(promise, max(differences.values(), default=0.0), [*differences])


def _rounding(program: str, ours: np.ndarray, plain: np.ndarray) -> float:
    if (error := relative_error(ours, plain)) > _LARGEST_ROUNDING:
        raise Disagreement(
            f"the program {program} disagrees with plain decoding by {error:.0%}, so this "
            "back end cannot be trusted here; please report it with `engine selftest`"
        )
    return float(np.abs(ours - plain).max())


class _Texts:
    """Gives even and odd slots two prompts whose rounds cross a page's edge and a split's."""

    def __init__(self, rig: Rig) -> None:
        spec, random = rig.spec, np.random.default_rng(0)
        length = max(1, min(SPLIT - 1, spec.max_context - spec.ks[-1] - 1))
        shared = (length - 1) // PAGE * PAGE
        self.prompts = random.integers(spec.vocab, size=(2, length), dtype=np.int32)
        self.prompts[1, :shared] = self.prompts[0, :shared]
        rig.start(0, self.prompts[0])
        others = {slot: self.prompts[slot % 2] for slot in range(1, spec.slots)}
        for slot in others if shared else ():
            rig.runner.map_pages(slot, 0, rig.pages[0, : shared // PAGE].tolist())
        for role in spec.models:
            rig.fill_all(role, others, start=shared)
        self.tokens, self.logits = list[np.ndarray](), list[np.ndarray]()  # of plain decoding
        for slot in range(min(2, spec.slots)):
            rig.load(slot, self.prompts[slot])
            tokens, logits = rig.plain(slot, spec.ks[-1] + 1)
            self.tokens.append(tokens)
            self.logits.append(logits)
        if not all(np.isfinite(logits).all() for logits in self.logits):
            raise Disagreement(
                "the model gives logits that are not finite; its weights may be damaged"
            )


def _decoded(rig: Rig, bucket: Bucket, texts: _Texts) -> _Pairs:
    lanes = []
    for slot in range(bucket.batch):
        rig.load(slot, texts.prompts[slot % 2])
        drafts = None if bucket.drafted else texts.tokens[slot % 2][: bucket.k].tolist()
        lanes.append(Lane(slot, drafts=drafts))
    results = rig.round(bucket, lanes)
    # Past a draft that was refused, a row no longer continues plain decoding's text.
    chained = np.maximum(results["emitted"] - results["leaf"], 1)
    for lane, rows in enumerate((chained if bucket.drafted else results["depth"] + 1).tolist()):
        yield rig.lane_logits(lane, rows), texts.logits[lane % 2][:rows]
    if depth := int(results[0]["leaves"]):
        leaves = rig.lane_logits(0, depth, first=depth + 1)
        yield leaves, _leaves_as_chains(rig, texts.prompts[0], depth)


def _mixed(rig: Rig, bucket: Bucket, texts: _Texts) -> _Pairs:
    """Even slots read their text again, or its end, as far as the rows last. Slot 1 decodes."""
    longer = np.concatenate([texts.prompts[0], texts.tokens[0][:-1]])
    start = max(0, len(longer) - 1 - bucket.prompt)
    readers = range(0, rig.spec.slots, 2)[: max(1, bucket.prompt // len(longer))]
    for slot in readers:
        rig.load(slot, longer, drafting=False)
        rig.states.rewind(slot, longer[: start + 1])
    lanes = [Lane(slot, piece=Piece(Task.DECODE, start, longer[start:-1])) for slot in readers]
    expected = [texts.logits[0][-1:]] * len(readers)
    if rig.spec.slots > 1:
        rig.load(1, texts.prompts[1])
        lanes.append(Lane(1))
        expected.append(texts.logits[1][:1])
    rig.round(bucket, lanes)
    for lane, plain in enumerate(expected):
        yield rig.lane_logits(lane, 1), plain


def _leaves_as_chains(rig: Rig, prompt: np.ndarray, depth: int) -> np.ndarray:
    """The logits that each leaf of the last round's first lane has at the end of a chain."""
    tokens, logits = rig.device.read("target.rows", 2 * depth + 1)["token"][1:].tolist(), []
    for place, leaf in enumerate(tokens[depth:]):
        rig.load(0, prompt)
        rig.round(rig.spec.fitter()(1, depth, 0), [Lane(0, drafts=[*tokens[:place], leaf])])
        logits.append(rig.logits()[0][-1])
    return np.stack(logits)


def first_logits(rig: Rig) -> list[np.ndarray]:
    """Each model's logits after a short fixed prompt, for comparing two back ends."""
    spec = rig.spec
    length = min(REFERENCE_TOKENS, spec.max_context) - 1
    rig.start(0, np.random.default_rng(1).integers(spec.vocab, size=length, dtype=np.int32))
    bucket = _shallowest(spec)
    rig.round(bucket, [Lane(0, depth=int(bucket.drafted))])
    roles = ["target", "draft"] if bucket.drafted else ["target"]
    return [rig.device.read(f"{role}.logits", 1)[0] for role in roles]


def program_logits(rig: Rig) -> Iterator[tuple[str, np.ndarray]]:
    """Logits from every program's first and last lanes, on inputs that none of them decides."""
    spec = rig.spec
    length = max(1, min(PAGE + 1, spec.max_context - spec.ks[-1] - 1))
    tokens = np.random.default_rng(2).integers(spec.vocab, size=length + MAX_K, dtype=np.int32)
    prompt, slots = tokens[:length], range(spec.slots)
    rig.start_all(dict.fromkeys(slots, prompt))

    def run(bucket: Bucket, **lane: Any) -> np.ndarray:
        for slot in slots[: bucket.batch]:
            rig.load(slot, prompt)
        results = rig.round(bucket, [Lane(slot, **lane) for slot in slots[: bucket.batch]])
        ends = sorted({0, bucket.batch - 1})
        if lane.get("depth"):
            return np.concatenate([rig.device.read("draft.logits", 1, at) for at in ends])
        return np.stack([rig.lane_logits(at, int(results[at]["depth"]) + 1) for at in ends])

    for bucket in (*spec.buckets, *spec.mixed_buckets):
        yield bucket.name, run(bucket, drafts=tokens[length : length + bucket.k])
        if bucket.drafted:
            yield bucket.name, run(bucket, depth=1)
    for chunk in spec.chunks:
        rig.fill(chunk.role, 0, prompt, size=chunk.size)
        bucket = _shallowest(spec)
        yield chunk.name, run(bucket, depth=int(chunk.role == "draft" and bucket.drafted))


def _shallowest(spec: Spec) -> Bucket:
    return next((bucket for bucket in spec.buckets if bucket.drafted), spec.buckets[0])
