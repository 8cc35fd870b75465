"""A round as a transaction: a plan that is checked and launched, then published lane by lane."""

import itertools
import math
import struct
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from engine.control.acceptance import VERDICT
from engine.control.decisions import Action, Observation, Verdicts
from engine.control.proposer import LEFT_OUT, Proposal
from engine.core.counters import Counters
from engine.core.messages import Emitted, Logprob
from engine.core.scheduler import Scheduler
from engine.request import Request
from graphs.program.buckets import Bucket
from graphs.runner import Cursor, Launched, Piece, Runner, empty_plan
from plugins.records import MAX_K, PLAN, RESULT, Status, Task, word_offsets

Share = tuple[Action, list[Request]]  # the lanes of a round that one proposer serves

# Writes a lane's slot, depth, hosted and mask, and then so many host drafts.
_PACK = [struct.Struct(f"{4 + drafts}i").pack_into for drafts in range(MAX_K + 1)]
_LANE = PLAN.itemsize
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
_ENOUGH_ROWS = 2**30
_TURNAROUNDS = 7  # the median of so many passes over those in which the core was idle


class PageTableCorrupt(Exception):
    """A launch went by another page table than the one that was written."""


class Lanes(msgspec.Struct, frozen=True, gc=False):
    """A share as it was launched."""

    action: Action
    requests: list[Request]
    generations: list[int]
    depths: list[int]
    deepest: int
    tokens: int  # behind all of them

    def only(self, places: list[int]) -> "Lanes":
        return replace(
            self,
            requests=[self.requests[at] for at in places],
            generations=[self.generations[at] for at in places],
            depths=[self.depths[at] for at in places],
        )


class InFlight(msgspec.Struct, frozen=True, gc=False):
    """A launch. Nothing in it changes, whatever happens to its requests."""

    bucket: Bucket
    launched: Launched
    decoding: list[Lanes]
    reading: list[tuple[Request, int, Piece]]  # the lanes after those, each with its generation
    lanes: int  # that decode
    rows: int  # of those
    epoch: int
    started: float | None  # None if its time cannot be told from other work


class Rounds:
    def __init__(
        self, runner: Runner, scheduler: Scheduler, counters: Counters, clock: Callable[[], float]
    ) -> None:
        self._runner, self._scheduler, self._counters = runner, scheduler, counters
        self._clock, self._spec, self._pages = clock, runner.spec, scheduler.pages
        self._fit, plan = self._spec.fitter(), empty_plan(self._spec.slots)
        self._plans = {batch: plan[:batch] for batch in self._spec.batches}
        self._bytes, self._padding = plan.view(np.uint8).data, plan.tobytes()
        self._records = [_drafted_lanes(slot) for slot in range(self._spec.slots)]
        self._left_out = [own[LEFT_OUT] for own in self._records]
        self._trees = {tree._replace(tree=False): tree for tree in self._spec.tree_buckets}
        self._generations = itertools.count()
        self._reporting: set[Request] = set()  # those on the device that want logprobs
        self._published = 0.0  # when the last launch was
        self._turnarounds = deque([0.0] * _TURNAROUNDS, _TURNAROUNDS)
        self.disturbed = False  # whether work that nobody will wait for may still be running

    @property
    def turnaround_ms(self) -> float:
        """The host's usual time from a result to the next launch, on a device that queues."""
        return 1000 * sorted(self._turnarounds)[_TURNAROUNDS // 2]

    def unload(self, request: Request) -> None:
        """Disowns the device's copy. Results from it are no longer published."""
        request.generation = request.ahead = 0
        request.drafting = False
        self._reporting.discard(request)

    def restart(self, request: Request) -> None:
        """The device may have gone beyond what was published. No length takes a state back."""
        if self._spec.target.architecture.recurrent:
            self._scheduler.preempt(request)
        self.unload(request)

    def catch_up(self, pieces: dict[Request, Piece]) -> None:
        """A launch of the drafter alone."""
        for request in pieces:
            self._pages.map(request)
        chunk = self._spec.chunk_for("draft", sum(len(piece.tokens) for piece in pieces.values()))
        self._runner.prefill(chunk, {request.slot: piece for request, piece in pieces.items()})
        self._counters.prefills += 1
        self.disturbed = self._runner.device.queues
        for request, (_, start, tokens, _) in pieces.items():
            self._pages.advance(request, request.target_length, start + len(tokens))
            self.unload(request)  # so that the device learns the new length

    def launch(self, shares: list[Share], pieces: dict[Request, Piece], epoch: int) -> InFlight:
        """Every request must have a page for its next token, or be able to take one."""
        decoding: list[Lanes] = []
        masks: list[np.ndarray] = []
        lanes = drafts = steps = 0
        for action, requests in shares:
            if action.proposer is None:
                own = self._write_plain(action, requests, lanes * _LANE)
            elif (proposal := action.propose(requests)).drafts is None:
                own = self._write_drafted(action, requests, proposal.depths, lanes * _LANE)
                steps = own.deepest if own.deepest > steps else steps
                if proposal.masks:
                    self._write_masks(lanes, own.depths, proposal.masks, masks)
            else:
                # Beside the drafter, host drafts take the rows that it leaves, and add no step.
                spare = self._spare_rows(shares, drafts, steps) if steps else _ENOUGH_ROWS
                own = self._write_hosted(action, requests, proposal, lanes * _LANE, spare, masks)
            decoding.append(own)
            lanes += len(requests)
            drafts += sum(own.depths)
        if pieces:
            bucket, reading, by_lane = self._write_pieces(decoding, pieces, steps)
        else:
            bucket, reading, by_lane = self._fit(lanes, drafts, steps), [], None
            if steps and _is_tree(decoding) and bucket in self._trees:
                bucket, drafts = self._trees[bucket], drafts + sum(decoding[0].depths)
        if (first := (lanes + len(reading)) * _LANE) < (end := bucket.batch * _LANE):
            self._bytes[first:end] = self._padding[first:end]
        if masks:
            self._runner.mask(np.stack(masks))
        if steps:
            self._runner.limit_surprisal(shares[0][0].budget)
        started, self.disturbed = None if self.disturbed or pieces else self._clock(), False
        plan, reports = self._plans[bucket.batch], bool(self._reporting)
        launched = self._runner.launch(bucket, plan, reports, by_lane)
        if self._runner.device.queues:
            self._turnarounds.append(self._clock() - self._published)
        return InFlight(bucket, launched, decoding, reading, lanes, lanes + drafts, epoch, started)

    def publish(self, flight: InFlight, events: list[Emitted]) -> Observation:
        """Waits for the launch. Each request takes all of its result, or none of it."""
        launched, counters, earlier = flight.launched, self._counters, len(events)
        data, decoding = (records := launched.results()).tobytes(), flight.decoding
        drafts = _drafts(decoding, records["depth"].tolist()) if decoding[0].action.budget else ()
        logprobs = launched.logprobs() if launched.logprobs else None
        before, self._published = self._published, self._clock()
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
            ms = 1000 * (self._published - (started if started > before else before))
        for lane in flight.reading:
            self._take_piece(*lane, next(results), launched.checksums, logprobs, events)
        if drafts and len(verdicts) == 1:  # no host's drafts, so only the drafter's depths count
            deepest = max(made for _, _, made in drafts)
        if flight.lanes:
            counters.shapes[flight.lanes, deepest, flight.bucket.drafted] += 1
        outcome = (tokens, ms, verdicts, counters.leaves - leaves, drafts)
        return Observation(flight.epoch, flight.bucket, flight.rows, *outcome)

    # These loops run for every lane of every round, so each does all of its lane's work.

    def _write_plain(self, action: Action, requests: list[Request], at: int) -> Lanes:
        """Lanes that nobody drafts for, as most are on a full device."""
        left_out, generations, tokens, planned = self._left_out, [], 0, []
        for request in requests:
            generations.append(request.generation or self._load(request))
            tokens += (length := request.length)
            if length + (ahead := request.ahead) >= request.room:
                self._pages.make_room(request, ahead, 0)
            planned.append(left_out[request.slot])
            request.ahead, request.drafting = ahead + 1, False
        self._bytes[at : at + len(planned) * _LANE] = b"".join(planned)
        return Lanes(action, requests, generations, [0] * len(requests), 0, tokens)

    def _write_drafted(
        self, action: Action, requests: list[Request], wanted: list[int], at: int
    ) -> Lanes:
        """Lanes that the drafter serves, or leaves out. Each goes as deep as its pages allow."""
        records, generations, tokens, depths, planned = self._records, [], 0, [], []
        for request, depth in zip(requests, wanted, strict=False):
            generations.append(request.generation or self._load(request))
            tokens += (length := request.length)
            request.drafting = drafting = depth >= 0
            if not drafting:
                depth = 0
            if length + (ahead := request.ahead) + depth >= request.room:
                depth = self._pages.make_room(request, ahead, depth)
            planned.append(records[request.slot][depth if drafting else LEFT_OUT])
            request.ahead = ahead + depth + 1
            depths.append(depth)
        self._bytes[at : at + len(planned) * _LANE] = b"".join(planned)
        deepest = max(depths) if depths else 0
        if action.on_device and not deepest:
            for request in requests:
                request.drafting = False  # with no drafts to make, the drafter does not run
        return Lanes(action, requests, generations, depths, deepest, tokens)

    def _write_hosted(
        self,
        action: Action,
        requests: list[Request],
        proposal: Proposal,
        at: int,
        spare: int,
        masks: list[np.ndarray],
    ) -> Lanes:
        """Lanes that bring their drafts, as far as their pages and the `spare` rows allow."""
        plan, depths, generations, tokens, mask = self._bytes, proposal.depths, [], 0, -1
        for lane, drafts in enumerate(proposal.drafts or ()):
            request, depth = requests[lane], depths[lane]
            generations.append(request.generation or self._load(request))
            tokens += (length := request.length)
            if depth > spare or length + depth >= request.room - request.ahead:
                depth = self._pages.make_room(request, request.ahead, min(depth, spare))
                depths[lane], drafts = depth, drafts[:depth]
            if proposal.masks:
                mask = len(masks)
                masks += list(proposal.masks[lane][: depth + 1])
            if depth:
                _PACK[depth](plan, at, request.slot, depth, 1, mask, *drafts)
                spare -= depth
            else:
                _PACK[0](plan, at, request.slot, 0, 1, mask)
            request.drafting = False
            request.ahead += depth + 1
            at += _LANE
        return Lanes(action, requests, generations, depths, max(depths) if depths else 0, tokens)

    def _write_masks(
        self, first: int, depths: list[int], own: list[np.ndarray], masks: list[np.ndarray]
    ) -> None:
        """For lanes that the drafter serves, from the lane `first`."""
        for lane, (depth, rows) in enumerate(zip(depths, own, strict=True), first):
            self._plans[self._spec.slots]["mask"][lane] = len(masks)
            masks += list(rows[: depth + 1])

    def _spare_rows(self, shares: list[Share], drafts: int, steps: int) -> int:
        lanes = sum(len(requests) for _, requests in shares)
        return self._fit(lanes, drafts, steps).rows - lanes - drafts

    def _write_pieces(
        self, decoding: list[Lanes], pieces: dict[Request, Piece], steps: int
    ) -> tuple[Bucket, list[tuple[Request, int, Piece]], dict[int, Piece]]:
        """Adds a lane for each that does not decode. Returns those, and all pieces by lane."""
        order, reading = [request for own in decoding for request in own.requests], []
        for request, piece in pieces.items():
            if piece.task == Task.SCORE:
                if not request.generation:
                    self._load(request)
                request.ahead = piece.rows
            if piece.task != Task.DECODE:
                self._pages.map(request)
                _PACK[0](self._bytes, len(order) * _LANE, request.slot, 0, 1, -1)
                order.append(request)
                reading.append((request, request.generation, piece))
        self._counters.prefills += 1
        bucket = self._spec.mixed(sum(piece.rows for piece in pieces.values()), steps > 0)
        return bucket, reading, {at: pieces[one] for at, one in enumerate(order) if one in pieces}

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
            self.unload(request)  # the device's copy has gone further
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
            self.restart(request)
        # The lane wrote to pages all the same. An old result has an old checksum, so look twice.
        if slot >= 0 and wrong_pages and not self._runner.pages_are_intact():
            raise PageTableCorrupt

    def _finish(self, request: Request, events: list[Emitted]) -> None:
        if request.constraint and request.constraint.error:
            events[-1] = replace(events[-1], fault=request.constraint.error)
        self._scheduler.finish(request, corrupt=events[-1].status == Status.BROKEN)

    def _load(self, request: Request) -> int:
        """Returns its new generation."""
        self._pages.map(request)
        request.generation = next(self._generations) % (2**31 - 1) + 1
        # Only penalties need more than the last two tokens, so a reload is as quick at any length.
        needed = request.tokens if request.sampling.penalised else request.tokens[-2:]
        state = (request.prompt_length, request.draft_length, request.rounds, request.generation)
        cursor = Cursor(np.array(needed, np.int32), *state, omitted=request.length - len(needed))
        self._runner.load(request.slot, request.sampling, cursor)
        if request.reports:
            self._reporting.add(request)
        return request.generation

    def _report(
        self, request: Request, records: np.ndarray | None, first: int, count: int
    ) -> list[Logprob]:
        assert records is not None
        top = min(request.sampling.logprobs or 0, self._spec.vocab)
        return [
            Logprob(logprob, tuple(tokens[:top].tolist()), tuple(values[:top].tolist()))
            for logprob, tokens, values in records[first : first + count].tolist()
        ]


def _drafted_lanes(slot: int) -> list[bytes]:
    """A slot's record in a plan: at each depth, and last if it is left out."""
    plan = empty_plan(MAX_K + 2)
    plan["slot"], plan["depth"][:-1], plan["hosted"][-1] = slot, range(MAX_K + 1), 1
    return [record.tobytes() for record in plan]


def _is_tree(decoding: list[Lanes]) -> bool:
    """A lent lane has no masks for leaves."""
    return decoding[0].action.tree and not any(lanes.action.lender for lanes in decoding)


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
