"""The first half of a round: its plan is checked against the pages, written and launched."""

import itertools
import struct
from collections import deque
from collections.abc import Callable

import msgspec
import numpy as np
from msgspec.structs import replace

from engine.control.decisions import Action
from engine.control.proposer import LEFT_OUT, Proposal
from engine.core.counters import Counters
from engine.core.scheduler import Scheduler
from engine.request import Request
from graphs.program.buckets import Bucket
from graphs.runner import Cursor, Launched, Piece, Runner, empty_plan
from plugins.records import MAX_K, PLAN, Task

Share = tuple[Action, list[Request]]  # the lanes of a round that one proposer serves

# Writes a lane's slot, depth, hosted and mask, and then so many host drafts.
_PACK = [struct.Struct(f"{4 + drafts}i").pack_into for drafts in range(MAX_K + 1)]
_LANE = PLAN.itemsize
_ENOUGH_ROWS = 2**30
_TURNAROUNDS = 7  # the median of so many passes over those in which the core was idle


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
        self.published_at = 0.0  # of the last launch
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
            self._turnarounds.append(self._clock() - self.published_at)
        return InFlight(bucket, launched, decoding, reading, lanes, lanes + drafts, epoch, started)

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


def _drafted_lanes(slot: int) -> list[bytes]:
    """A slot's record in a plan: at each depth, and last if it is left out."""
    plan = empty_plan(MAX_K + 2)
    plan["slot"], plan["depth"][:-1], plan["hosted"][-1] = slot, range(MAX_K + 1), 1
    return [record.tobytes() for record in plan]


def _is_tree(decoding: list[Lanes]) -> bool:
    """A lent lane has no masks for leaves."""
    return decoding[0].action.tree and not any(lanes.action.lender for lanes in decoding)
