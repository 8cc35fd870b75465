"""The host's half of a program: what to write before a replay, and what to read after it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from graphs.device import Device
from graphs.program.buckets import Bucket, Chunk
from graphs.sampling import LEAST_TEMPERATURE, Sampling
from graphs.spec import Spec
from plugins import records
from plugins.records import Task

_in_record_order = operator.itemgetter(*list(records.word_offsets(records.REQUEST))[:-1])


class Cursor(NamedTuple):
    """Where a request stands."""

    tokens: np.ndarray  # prompt and output
    prompt_length: int
    draft_length: int = 0
    rounds: int = 0
    generation: int = 0
    omitted: int = 0  # tokens before `tokens`. Without penalties, only the last two are needed


class Piece(NamedTuple):
    """A run of a prompt. If it is scored, its last token is only there to be scored."""

    task: Task
    start: int  # the position of its first token
    tokens: Sequence[int] | np.ndarray
    following: int = 0  # the token after one that is only cached, which a head may need

    @property
    def rows(self) -> int:
        return len(self.tokens) - (self.task == Task.SCORE)


class Launched(msgspec.Struct, frozen=True):
    """A launch that is on its way. Each function waits for that launch alone."""

    results: Callable[[], np.ndarray]
    logprobs: Callable[[], np.ndarray] | None  # a lane's begin at its result's `sample`
    checksums: list[int]  # by slot, what the results must say of the page table


def empty_plan(batch: int) -> np.ndarray:
    plan = np.zeros(batch, records.PLAN)
    plan["slot"] = plan["mask"] = -1
    return plan


class Runner:
    def __init__(self, spec: Spec, device: Device, pages: int) -> None:
        self.spec, self.device, self.pages = spec, device, pages
        self.window = spec.window  # which walks the layers, too slowly for every round
        self.window_pages, self._table_width = spec.window_pages(pages), spec.table_width
        self._table = [[0] * self._table_width for _ in range(spec.slots)]  # as it was written
        self._checksums = [0] * spec.slots
        self._bias: tuple[object, np.ndarray] = ((), np.zeros(0))  # the last, in both forms
        device.write("page_table", np.array(self._table, np.int32))  # it may have had another user
        self._budget = -1.0 if spec.halts else 0.0
        self.limit_surprisal(0.0)

    def map_pages(self, slot: int, first: int, pages: list[int]) -> None:
        """Makes `pages` the slot's pages from its `first`. Window pages are used as a ring."""
        self.write_table(slot, first, pages)
        if self.window:
            self.write_table(slot, first, [page % self.window_pages for page in pages], True)

    def write_table(self, slot: int, first: int, pages: list[int], sliding: bool = False) -> None:
        first += sliding * self._table_width // 2
        self.device.write("page_table", np.array(pages, np.int32), slot * self._table_width + first)
        row, checksum = self._table[slot], self._checksums[slot]
        for at, page in enumerate(pages, first):
            checksum += (2 * at + 1) * (page - row[at])  # as `records.page_checksum` weighs it
            row[at] = page
        self._checksums[slot] = checksum & records.CHECKSUM_MASK

    def pages_are_intact(self) -> bool:
        """Waits for the device. Every result has a checksum, so this is only a second look."""
        return bool(self.device.read("page_table", self.spec.slots).tolist() == self._table)

    def load(self, slot: int, sampling: Sampling, cursor: Cursor) -> None:
        """Overwrites all that the device knows of a slot, except its pages."""
        vocab = self.spec.vocab
        self.device.write("requests", self._record(sampling, cursor), slot)
        if sampling.penalised:
            counts = 2 * np.bincount(cursor.tokens[cursor.prompt_length :], minlength=vocab)
            counts[cursor.tokens[: cursor.prompt_length]] |= 1
            self.device.write("counts", counts.astype(np.int32), slot * vocab)
        if sampling.logit_bias:
            self.device.write("bias", self._dense(sampling.logit_bias), slot * vocab)

    def copy_state(self, source: int, to: int) -> None:
        """Copies the recurrent state of a slot or a snapshot over another's."""
        for group in self.spec.states:
            self.device.copy(group.state, source, to)
            self.device.copy(group.tail, source, to)

    def mask(self, allowed: np.ndarray) -> None:
        """Sets the next launch's masks, from [rows, words] of bits."""
        self.device.write("masks", allowed)

    def limit_surprisal(self, budget: float) -> None:
        """For later launches of a drafter that halts. 0 is no limit."""
        if budget != self._budget:
            self.device.write("draft.budget", np.array([budget], np.float32))
            self._budget = budget

    def launch(
        self,
        bucket: Bucket,
        plan: np.ndarray,
        logprobs: bool = False,
        pieces: Mapping[int, Piece] | None = None,
    ) -> Launched:
        """`pieces` are by lane. Another launch may follow before this one's results are taken."""
        device = self.device
        device.write("plan", plan)
        if bucket.prompt:
            self._write_pieces(pieces or {})
        device.replay(bucket.name)
        reported = device.fetch("logprobs", bucket.samples) if logprobs else None
        return Launched(device.fetch("results", bucket.batch), reported, self._checksums.copy())

    def round(self, bucket: Bucket, plan: np.ndarray) -> np.ndarray:
        return self.launch(bucket, plan).results()

    def prefill(self, chunk: Chunk, pieces: Mapping[int, Piece]) -> None:
        """Caches a piece for each of some slots in one model. It has no result to wait for."""
        plan = empty_plan(self.spec.slots)
        plan["slot"][: len(pieces)] = list(pieces)
        self.device.write("plan", plan)
        self._write_pieces(dict(enumerate(pieces.values())))
        self.device.replay(chunk.name)

    def wait(self) -> None:
        self.device.read("results", 1)

    def _dense(self, bias: tuple[tuple[int, float], ...]) -> np.ndarray:
        """All the choices of a request have the same one, which may name every token."""
        if bias is not self._bias[0]:
            tokens, values = zip(*bias, strict=True)
            self._bias = (bias, np.zeros(self.spec.vocab, np.float32))
            self._bias[1][list(tokens)] = values
        return self._bias[1]

    def _write_pieces(self, pieces: Mapping[int, Piece]) -> None:
        table, prompt = np.zeros(self.spec.slots, records.PIECE), list[int]()
        for lane, piece in pieces.items():
            table[lane] = (piece.task, piece.start, piece.rows, len(prompt))
            prompt.extend(piece.tokens)
            if piece.task == Task.CACHE:
                prompt.append(piece.following)
        self.device.write("pieces", table)
        if prompt:
            self.device.write("prompt", np.array(prompt, np.int32))

    def _record(self, sampling: Sampling, cursor: Cursor) -> np.ndarray:
        tokens, seed = cursor.tokens, sampling.seed % 2**64
        sampled = sampling.temperature >= LEAST_TEMPERATURE
        fields: dict[str, float] = {
            "length": cursor.omitted + len(tokens),
            "draft_length": cursor.draft_length,
            "previous": tokens[max(len(tokens) - 2, 0)],
            "last": tokens[-1],
            "status": 0,
            "rounds": cursor.rounds,
            "generation": cursor.generation,
            "limit": min(cursor.prompt_length + sampling.max_tokens, self.spec.max_context),
            "min_length": min(cursor.prompt_length + sampling.min_tokens, self.spec.max_context),
            "seed_low": seed % 2**32,
            "seed_high": seed >> 32,
            "choice": sampling.choice,
            "rejection": sampling.rejection,
            "temperature": sampling.temperature if sampled else 0,
            "top_k": sampling.top_k if 0 < sampling.top_k < self.spec.vocab else 0,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition": sampling.repetition_penalty,
            "frequency": sampling.frequency_penalty,
            "presence": sampling.presence_penalty,
            "penalised": sampling.penalised,
            "biased": bool(sampling.logit_bias),
            "logprobs": -1
            if sampling.logprobs is None
            else min(sampling.logprobs, self.spec.vocab),
            "stop_count": len(sampling.stop_tokens),
        }
        stops = [*sampling.stop_tokens, *[0] * (records.MAX_STOPS - len(sampling.stop_tokens))]
        return np.array([(*_in_record_order(fields), stops)], records.REQUEST)
