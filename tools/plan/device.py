"""A device that computes nothing: it plays scripts back, and moves a clock by the profile."""

import math
import random
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from graphs.backends.host_memory import HostBuffers
from graphs.bundle.surface import Surface
from graphs.memory import declare
from graphs.program.buckets import Bucket, Chunk
from graphs.spec import Spec
from plugins.records import MAX_K, RESULT, Status, Task, page_checksum
from tools.plan.recording import Script

_EXCHANGED = ("plan", "pieces", "prompt", "page_table", "requests", "results")
_RESULT = struct.Struct(f"{RESULT.itemsize // 4}i")
_PADDING = _RESULT.pack(-1, *[0] * (RESULT.itemsize // 4 - 1))


class Clock:
    def __init__(self) -> None:
        self.seconds = 0.0

    def __call__(self) -> float:
        return self.seconds


@dataclass(slots=True)
class _Slot:
    script: Script
    length: int
    draft_length: int
    limit: int
    generation: int
    status: int = 0


class VirtualDevice(HostBuffers):
    """A request's seed is the index of its script. Times scatter as the profile's residuals do."""

    def __init__(
        self, spec: Spec, surface: Surface, scripts: Sequence[Script], clock: Clock, seed: int = 0
    ) -> None:
        buffers = declare(spec, pages=1)
        super().__init__({n: b for n, b in buffers.items() if n in _EXCHANGED})
        self._costs, self._scripts, self._clock = surface.costs, scripts, clock
        self._buckets = {bucket.name: bucket for bucket in (*spec.buckets, *spec.mixed_buckets)}
        self._spec, self._fit = spec, spec.fitter()
        self._checksums: dict[int, int] = {}
        self._slots: dict[int, _Slot] = {}
        factors = [math.exp(residual) for residual in surface.residuals] or [1.0]
        self._factors = [factor * len(factors) / sum(factors) for factor in factors]
        self._random = random.Random(seed)
        self.slowdown: Callable[[str], float] = lambda program: 1.0
        self.replays = self.unsupported = 0  # the second are past the profile's reach

    def write(self, buffer: str, data: np.ndarray, at: int = 0) -> None:
        super().write(buffer, data, at)
        if buffer == "requests":
            self._slots.pop(at, None)
        elif buffer == "page_table":
            self._checksums.pop(at // self.arrays[buffer].shape[1], None)

    def replay(self, program: str) -> None:
        bucket = self._buckets.get(program)
        lanes, drafts, steps, tokens = self._round(bucket) if bucket else (0, 0, 0, 0)
        if bucket and not bucket.prompt:
            ms = self._ms(program, lanes + drafts, tokens)
        else:
            pieces = [piece for piece in self.arrays["pieces"].tolist() if piece[2]]
            rows, start = sum(one[2] for one in pieces), max(one[1] for one in pieces)
            name = Chunk("target", bucket.prompt).name if bucket else program
            ms = self._ms(name, rows + lanes + drafts, start)
            if lanes:  # what their context, the drafter and the head add to so many rows
                ms += self._ms(self._fit(lanes, drafts, steps).name, lanes + drafts, tokens)
                ms -= self._headless_ms(lanes, drafts)
        self.replays += 1
        self._clock.seconds += (
            ms * self._random.choice(self._factors) * self.slowdown(program) / 1000
        )

    def bandwidth(self) -> float:
        return math.nan

    def _ms(self, program: str, rows: int, tokens: int) -> float:
        self.unsupported += tokens > self._costs[program].reach
        return self._costs[program].ms(rows, tokens)

    def _headless_ms(self, lanes: int, drafts: int) -> float:
        """Of so many rows with no context. A chunk is profiled with none that reaches the head."""
        rows, sizes = lanes + drafts, self._spec.chunk_sizes
        ms = self._costs[self._fit(lanes, drafts, 0).name].ms(rows, 0)
        chunk = self._spec.chunk_for("target", min(rows, sizes[-1]))
        return min(ms, self._costs[chunk.name].ms(rows, 0))

    def _round(self, bucket: Bucket) -> tuple[int, int, int, int]:
        """What `begin` and `verify` do. Returns the lanes, drafts, steps and tokens that decode."""
        lanes = drafts = steps = tokens = 0
        results = [_PADDING] * bucket.batch
        tasks = self.arrays["pieces"]["task"].tolist() if bucket.prompt else [0] * bucket.batch
        plan = self.arrays["plan"][: bucket.batch]
        heads = plan.view(np.int32).reshape(bucket.batch, -1)[:, :3].tolist()
        for lane, (index, depth, hosted) in enumerate(heads):
            if index < 0 or tasks[lane] != Task.DECODE or (slot := self._slot(index)).status:
                continue
            drafting = bucket.drafted and not hosted and slot.draft_length >= slot.length - 2
            depth = min(depth, slot.limit - slot.length) if hosted or drafting else 0
            lanes, drafts, tokens = lanes + 1, drafts + depth, tokens + slot.length
            steps = max(steps, depth * drafting)
            if index not in self._checksums:
                self._checksums[index] = page_checksum(self.arrays["page_table"][index])
            given = None if drafting else plan["drafts"][lane].tolist() if depth else []
            fields, emitted = _verify(slot, depth, given)
            audit = (0, self._checksums[index], 0, 0, 0)
            results[lane] = _RESULT.pack(index, *fields, *audit, *emitted)
        self._bytes["results"][: bucket.batch * _RESULT.size] = b"".join(results)
        return lanes, drafts, steps, tokens

    def _slot(self, index: int) -> _Slot:
        requests, slot = self.arrays["requests"], self._slots.get(index)
        if slot is None:
            names = ("seed_low", "length", "draft_length", "limit", "generation")
            script, *state = (int(requests[name][index]) for name in names)
            slot = self._slots[index] = _Slot(self._scripts[script], *state)
        return slot


def _verify(slot: _Slot, depth: int, drafts: list[int] | None) -> tuple[Sequence[int], list[int]]:
    script, before = slot.script, slot.length
    at = before - len(script.prompt)
    coming = script.answer[at : at + min(depth + 1, slot.limit - before)]
    accepted = 0
    while accepted < min(depth, len(coming)) and (
        script.agreed[at + accepted] == "1"
        if drafts is None
        else drafts[accepted] == coming[accepted]
    ):
        accepted += 1
    tokens = coming[: accepted + 1]
    slot.length += len(tokens)
    if drafts is None:
        slot.draft_length = before + min(accepted, max(depth, 1) - 1)
    if slot.length >= slot.limit:
        slot.status = Status.LENGTH
    elif at + len(tokens) == len(script.answer):
        slot.status = Status.STOPPED
    lengths = (slot.length, before + accepted, slot.draft_length)
    padded = tokens + [0] * (MAX_K + 1 - len(tokens))
    return (slot.generation, slot.status, depth, accepted, len(tokens), *lengths), padded
