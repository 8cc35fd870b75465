"""Drives a device by hand, with fixed pages and no scheduler: for checks and for timing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphs.program.buckets import Bucket, Chunk, Role
from graphs.program.buffers import pages_for
from graphs.rewinder import Rewinder
from graphs.runner import Cursor, Piece, Runner, empty_plan
from graphs.sampling import Sampling
from graphs.spec import Spec
from plugins.records import PAGE, RESULT, Task

ENDLESS = Sampling(max_tokens=2**30)


class Lane(NamedTuple):
    slot: int
    depth: int | None = None  # None goes as deep as the bucket, or as the drafts
    drafts: Sequence[int] | None = None
    masks: np.ndarray | None = None  # [rows, vocab] of bool
    piece: Piece | None = None


def rig_pages(spec: Spec, tokens: int) -> int:
    """The pool that gives every slot room for `tokens`, and the first for the largest piece."""
    each = pages_for(min(tokens, spec.max_context))
    return (spec.slots - 1) * each + max(each, pages_for(spec.chunk_sizes[-1]))


class Rig:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.spec, self.device = runner, runner.spec, runner.device
        slots, each = self.spec.slots, runner.pages // self.spec.slots
        while each and rig_pages(self.spec, each * PAGE) > runner.pages:
            each -= 1
        # Dealt in turn, so that no slot's pages are neighbours. The first also gets the rest.
        self.pages = np.arange(slots * each, dtype=np.int32).reshape(-1, slots).T.copy()
        self.map_own_pages()
        self._results = np.zeros(0, RESULT)  # of the last round
        self.states = Rewinder(
            runner, lambda slot, text, at: self._prefill("target", {slot: text}, at)
        )

    def map_own_pages(self) -> None:
        rest = range(self.pages.size, self.runner.pages)
        for slot, pages in enumerate(self.pages.tolist()):
            self.runner.map_pages(slot, 0, pages if slot else [*pages, *rest])

    def fill(
        self, role: Role, slot: int, tokens: np.ndarray, start: int = 0, size: int | None = None
    ) -> None:
        """Prefills all but the last of `tokens`, from `start`, in chunks of `size` or the best."""
        self.fill_all(role, {slot: tokens}, start, size)

    def fill_all(
        self, role: Role, texts: Mapping[int, np.ndarray], start: int = 0, size: int | None = None
    ) -> None:
        """Like `fill` for each slot's text, with as many in one launch as its rows hold."""
        if role == "draft":
            if not self.spec.followed:
                self._prefill(role, texts, start, size)
            return
        for slot, text in texts.items():
            self.states.rewind(slot, text[: start + 1])
        self._prefill(role, texts, start, size)
        for slot, text in texts.items():
            self.states.reached(slot, text)

    def _prefill(
        self, role: Role, texts: Mapping[int, np.ndarray], start: int, size: int | None = None
    ) -> None:
        unread = [
            (slot, start) for slot, text in reversed([*texts.items()]) if len(text) > start + 1
        ]
        while left := sum(len(texts[slot]) - 1 - first for slot, first in unread):
            chunk = Chunk(role, size) if size else self.spec.chunk_for(role, left)
            pieces, room = {}, chunk.size
            while room and unread:
                slot, first = unread.pop()
                text = texts[slot]
                end = min(len(text) - 1, first + room)
                pieces[slot] = Piece(Task.CACHE, first, text[first:end], text[end])
                room -= end - first
                if end < len(text) - 1:
                    unread.append((slot, end))
            self.runner.prefill(chunk, pieces)

    def load(
        self, slot: int, prompt: np.ndarray, sampling: Sampling = ENDLESS, drafting: bool = True
    ) -> None:
        """Starts a request, or starts it again, on pages that already hold its prompt."""
        draft_length = len(prompt) - 1 if drafting else 0
        self.states.rewind(slot, prompt)
        self.runner.load(slot, sampling, Cursor(prompt, len(prompt), draft_length))

    def start(
        self, slot: int, prompt: np.ndarray, sampling: Sampling = ENDLESS, drafting: bool = True
    ) -> None:
        self.start_all({slot: prompt}, sampling, drafting)

    def start_all(
        self, prompts: Mapping[int, np.ndarray], sampling: Sampling = ENDLESS, drafting: bool = True
    ) -> None:
        for role in self.spec.models:
            if role == "target" or drafting:
                self.fill_all(role, prompts)
        for slot, prompt in prompts.items():
            self.load(slot, prompt, sampling, drafting)

    def round(self, bucket: Bucket, lanes: Sequence[Lane]) -> np.ndarray:
        plan, masked = empty_plan(bucket.batch), list[np.ndarray]()
        for index, (slot, depth, drafts, masks, _) in enumerate(lanes):
            self.states.forget(slot)
            deepest = bucket.k if drafts is None else len(drafts)
            depth = deepest if depth is None else depth
            plan[index] = (slot, depth, drafts is not None, -1 if masks is None else len(masked), 0)
            if drafts is not None:
                plan["drafts"][index, : len(drafts)] = drafts
            if masks is not None:
                masked += list(np.pad(masks, ((0, 0), (0, -masks.shape[1] % 32))))
        if masked:
            self.runner.mask(np.packbits(masked, axis=1, bitorder="little").view(np.int32))
        pieces = {index: lane.piece for index, lane in enumerate(lanes) if lane.piece}
        self._results = self.runner.launch(bucket, plan, pieces=pieces).results()
        return self._results

    def logits(self) -> list[np.ndarray]:
        """The target's, of the last round: [samples, vocab] for each lane."""
        return self.by_lane("target.logits")

    def lane_logits(self, lane: int, count: int, first: int = 0) -> np.ndarray:
        """Some of one lane's. All of a wide round's may be a gigabyte."""
        return self.device.read("target.logits", count, int(self._results["sample"][lane]) + first)

    def by_lane(self, buffer: str) -> list[np.ndarray]:
        """Each lane's part of a buffer that has a row for each of the last round's samples."""
        found = self._results[["slot", "sample", "depth", "leaves"]].tolist()
        runs = [
            (first, first + depth + 1 + leaves) if slot >= 0 and first >= 0 else (0, 0)
            for slot, first, depth, leaves in found
        ]
        rows = self.device.read(buffer, max(1, *(end for _, end in runs)))
        return [rows[first:end] for first, end in runs]

    def plain(self, slot: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to `count` tokens of a loaded request, one a round, and the logits behind them."""
        bucket = self.spec.bucket_for(1, 0)
        tokens, logits = [], []
        for _ in range(count):
            result = self.round(bucket, [Lane(slot)])[0]
            tokens += emitted(result)
            logits.append(self.lane_logits(0, 1)[0])
            if result["status"]:
                break
        return np.array(tokens, np.int32), np.stack(logits)


def emitted(result: np.void) -> list[int]:
    return [int(token) for token in result["tokens"][: result["emitted"]]]
