"""The second half of a round: each request takes all of its result, or none of it."""

import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from engine.control.acceptance import VERDICT
from engine.control.decisions import Observation, Verdicts
from engine.core.counters import Counters
from engine.core.messages import Emitted, Logprob
from engine.core.rounds import InFlight, Lanes, Rounds
from engine.core.scheduler import Scheduler
from engine.request import Request
from graphs.runner import Piece, Runner
from plugins.records import MAX_K, RESULT, Status, Task, word_offsets

_FIELDS = word_offsets(RESULT)
# Reads results: each one's fields, and its tokens as bytes for `_TOKENS`.
_RESULTS = struct.Struct(f"{_FIELDS['tokens']}i{RESULT['tokens'].itemsize}s").iter_unpack
_TOKENS = [struct.Struct(f"{count}i").unpack_from for count in range(MAX_K + 2)]
# Reads only what a lane with no drafts has to tell, which ends with its one token.
_PLAIN = ("slot", "generation", "status", "length", "target_length", "draft_length", "checksum")
_PLAIN_RESULTS = struct.Struct(
    "".join("i" if name in _PLAIN else "4x" for name in _FIELDS if name != "tokens")
    + f"i{RESULT['tokens'].itemsize - 4}x"
).iter_unpack


class PageTableCorrupt(Exception):
    """A launch went by another page table than the one that was written."""


class Publisher:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        rounds: Rounds,
        counters: Counters,
        clock: Callable[[], float],
    ) -> None:
        self._runner, self._scheduler, self._rounds = runner, scheduler, rounds
        self._counters, self._clock, self._pages = counters, clock, scheduler.pages

    def publish(self, flight: InFlight, events: list[Emitted]) -> Observation:
        """Waits for the launch."""
        launched, counters, earlier = flight.launched, self._counters, len(events)
        data, decoding = (records := launched.results()).tobytes(), flight.decoding
        drafts = _drafts(decoding, records["depth"].tolist()) if decoding[0].action.budget else ()
        logprobs = launched.logprobs() if launched.logprobs else None
        before, now = self._rounds.published_at, self._clock()
        self._rounds.published_at = now
        verdicts: list[Verdicts] = []
        deepest, tokens, leaves = 0, 0, counters.leaves
        if decoding[0].action.proposer is None:
            plain, *decoding = decoding
            data = self._take_plain(plain, data, launched.checksums, logprobs, events)
            tokens += plain.tokens
        results = _RESULTS(data)
        for lanes in decoding:
            take = self._take_lent if lanes.action.lender else self._take_lanes
            judged, packed = take(lanes, results, launched.checksums, logprobs, events)
            tokens += lanes.tokens
            if lanes.deepest and (proposer := lanes.action.proposer):
                if not (verdicts and verdicts[-1][0] is proposer):  # as when it has lent lanes too
                    counters.proposals[proposer.name] += 1
                verdicts.append((proposer, judged, packed))
                deepest = lanes.deepest if lanes.deepest > deepest else deepest
        ms = None
        # One with a dead lane did less work. A queued one began when the one before it ended.
        if (started := flight.started) is not None and len(events) - earlier == flight.lanes:
            ms = 1000 * (now - (started if started > before else before))
        for lane in flight.reading:
            self._take_piece(*lane, next(results), launched.checksums, logprobs, events)
        if drafts and len(verdicts) == 1:  # no host's drafts, so only the drafter's depths count
            deepest = max(made for _, _, made in drafts)
        if flight.lanes:
            counters.shapes[flight.lanes, deepest, flight.bucket.drafted] += 1
        outcome = (tokens, ms, verdicts, counters.leaves - leaves, drafts)
        return Observation(flight.epoch, flight.bucket, flight.rows, *outcome)

    # These loops run for every lane of every round, so each does all of its lane's work.

    def _take_plain(
        self,
        lanes: Lanes,
        data: bytes,
        checksums: list[int],
        logprobs: np.ndarray | None,
        events: list[Emitted],
    ) -> bytes:
        """Takes those that just gain a token, and hands on the others. Returns later results."""
        advance, others, size = self._pages.advance, list[int](), RESULT.itemsize
        planned = zip(lanes.requests, lanes.generations, _PLAIN_RESULTS(data), strict=False)
        before = len(events)
        for request, launched_as, result in planned:
            slot, generation, status, length, target, draft, checksum, token = result
            if (
                status
                or request.reports
                or not request.generation == generation == launched_as
                or length != request.length + 1
                or checksum != checksums[slot]
            ):
                others.append(len(events) - before + len(others))  # its place
                continue
            request.tokens.append(token)
            request.length = length
            request.rounds += 1
            request.ahead -= 1
            advance(request, target, draft)
            events.append(Emitted(request.key, [token], 0, 0, 0, None, request.cached_tokens))
        self._scheduler.served += len(events) - before
        if others:
            results = _RESULTS(b"".join([data[at * size : (at + 1) * size] for at in others]))
            self._take_lanes(lanes.only(others), results, checksums, logprobs, events)
        return data[len(lanes.requests) * size :]

    def _take_lanes(
        self,
        lanes: Lanes,
        results: Iterator[tuple[Any, ...]],
        checksums: list[int],
        logprobs: np.ndarray | None,
        events: list[Emitted],
    ) -> tuple[list[Request], list[int]]:
        """Returns those that had drafts, and their verdicts."""
        counters, advance = self._counters, self._pages.advance
        counts, served, judged, verdicts = counters.verdicts, 0, [], []
        planned = zip(lanes.requests, lanes.generations, lanes.depths, results, strict=False)
        for request, launched_as, planned_depth, result in planned:
            (slot, generation, status, depth, accepted, count, length, target, draft, sample,
             checksum, broken_drafts, leaves, leaf, packed) = result  # fmt: skip
            if (
                not request.generation == generation == launched_as
                or length != request.length + count
            ):
                live = request.generation == launched_as  # or it ended or was unloaded since
                self._drop(request, live, slot, checksum != checksums[slot])
                continue
            if checksum != checksums[slot]:
                raise PageTableCorrupt
            tokens = [*_TOKENS[count](packed)]
            request.tokens += tokens
            request.length = length
            request.rounds += 1
            request.ahead -= planned_depth + 1
            advance(request, target, draft)
            served += count
            if depth and count:
                # Each emitted token of the chain is one draft's verdict. Later drafts had none.
                verdict = (depth if depth < count else count - leaf) * VERDICT + accepted
                counts[verdict] += 1
                judged.append(request)
                verdicts.append(verdict)
            if leaves:
                depth, accepted = depth + leaves, accepted + leaf
                counters.leaves += leaf
            if broken_drafts:
                counters.broken_drafts += broken_drafts
            reported = self._report(request, logprobs, sample, count) if request.reports else None
            key, cached = request.key, request.cached_tokens
            events.append(Emitted(key, tokens, depth, accepted, status, reported, cached, leaves))
            if status:
                self._finish(request, events)
        self._scheduler.served += served
        return judged, verdicts

    def _take_lent(
        self,
        lanes: Lanes,
        results: Iterator[tuple[Any, ...]],
        checksums: list[int],
        logprobs: np.ndarray | None,
        events: list[Emitted],
    ) -> tuple[list[Request], list[int]]:
        """Each keeps the tokens that its claimant confirms."""
        assert lanes.action.lender
        found = dict(zip(lanes.requests, results, strict=False))
        emitted = {
            request: [*_TOKENS[count](result[-1])]
            for (request, result), launched_as in zip(found.items(), lanes.generations, strict=True)
            if (count := result[_FIELDS["emitted"]]) > 1 and request.generation == launched_as
        }
        standing = lanes.action.lender.confirm(emitted)
        cut = [request for request in emitted if standing[request] < len(emitted[request])]
        found |= {one: _cut_short(found[one], standing[one], one.followed) for one in cut}
        verdicts = self._take_lanes(lanes, iter(found.values()), checksums, logprobs, events)
        for request in cut:
            self._rounds.unload(request)  # the device's copy has gone further
        return verdicts

    def _take_piece(
        self,
        request: Request,
        launched_as: int,
        piece: Piece,
        result: tuple[Any, ...],
        checksums: list[int],
        logprobs: np.ndarray | None,
        events: list[Emitted],
    ) -> None:
        """Only one that was scored has anything to publish."""
        live = piece.task == Task.SCORE and request.generation == launched_as
        end, found = piece.start + piece.rows, dict(zip(_FIELDS, result, strict=False))
        wrong_pages = found["checksum"] != checksums[found["slot"]]
        if not (live and (found["generation"], found["target_length"]) == (launched_as, end)):
            self._drop(request, live, found["slot"], wrong_pages)
            return
        if wrong_pages:
            raise PageTableCorrupt
        tokens, status = list(piece.tokens[1:]), Status.RUNNING
        reported = self._report(request, logprobs, found["sample"], piece.rows)
        if any(math.isnan(one.logprob) for one in reported):
            tokens, reported, status = [], [], Status.BROKEN
        else:
            request.tokens += tokens
            request.length, request.rounds, request.ahead = end + 1, request.rounds + 1, 0
            self._pages.advance(request, end, request.draft_length)
            self._scheduler.served += len(tokens)
            status = Status.LENGTH if request.length >= request.limit else status
        events.append(Emitted(request.key, tokens, 0, 0, status, reported, request.cached_tokens))
        if status:
            self._finish(request, events)

    def _drop(self, request: Request, live: bool, slot: int, wrong_pages: bool) -> None:
        """A live request's result was late, repeated or lost. It starts again as published."""
        if live:
            self._counters.dropped += 1
            self._rounds.restart(request)
        # The lane wrote to pages all the same. An old result has an old checksum, so look twice.
        if slot >= 0 and wrong_pages and not self._runner.pages_are_intact():
            raise PageTableCorrupt

    def _finish(self, request: Request, events: list[Emitted]) -> None:
        if request.constraint and request.constraint.error:
            events[-1] = replace(events[-1], fault=request.constraint.error)
        self._scheduler.finish(request, corrupt=events[-1].status == Status.BROKEN)

    def _report(
        self, request: Request, records: np.ndarray | None, first: int, count: int
    ) -> list[Logprob]:
        assert records is not None
        top = min(request.sampling.logprobs or 0, self._runner.spec.vocab)
        return [
            Logprob(logprob, tuple(tokens[:top].tolist()), tuple(values[:top].tolist()))
            for logprob, tokens, values in records[first : first + count].tolist()
        ]


def _drafts(decoding: list[Lanes], made: list[int]) -> list[tuple[Request, int, int]]:
    """The drafter's lanes come first."""
    drafted = (lanes for lanes in decoding if lanes.action.on_device)
    planned = (lane for lanes in drafted for lane in zip(lanes.requests, lanes.depths, strict=True))
    return [(*lane, depth) for lane, depth in zip(planned, made, strict=False) if depth]


def _cut_short(result: tuple[Any, ...], count: int, followed: bool) -> tuple[Any, ...]:
    """As if the last of `count` tokens had replaced a refused draft."""
    fields = dict(zip(_FIELDS, result, strict=True))
    length = fields["length"] - fields["emitted"] + count
    # A head's state is that of the last row which the device kept, so it has none to draft from.
    drafted = 0 if followed else min(fields["draft_length"], length - 1)
    fields |= {"status": Status.RUNNING, "accepted": count - 1, "emitted": count}
    fields |= {"length": length, "target_length": length - 1, "draft_length": drafted}
    return tuple(fields.values())
