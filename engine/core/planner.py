"""Plans the next launch: the pieces of prompts, who decodes, and who proposes for whom."""

import math

import msgspec

from engine.control.decisions import PLAIN, Action, Load
from engine.control.policy import Policy
from engine.control.proposer import UNLIMITED, Proposer
from engine.core.messages import CacheState, DraftPrefill
from engine.core.prefill import Prefiller
from engine.core.rounds import InFlight, Rounds, Share
from engine.core.scheduler import Scheduler
from engine.request import Request
from graphs.program.buffers import pages_for
from graphs.runner import Piece
from graphs.spec import Spec
from plugins.records import Task

_PAGES_A_LANE = 2  # the most that one request can take for a round and the round behind it
# A claimed request needs its last round's tokens. While there are at least this many lanes for each
# of them, it costs less that they skip every other round than that the device waits for the host.
_LANES_A_CLAIM = 4
_LANES_A_CATCH_UP = 32  # likewise for one whose drafter must catch up


class Plan(msgspec.Struct, frozen=True, gc=False):
    ready: list[Request]
    pieces: dict[Request, Piece]
    behind: list[Request]  # whose drafter is to catch up first
    short_of_pages: bool
    needs_published: bool  # if so, no other round may be in flight beside it


class Planner:
    def __init__(
        self,
        spec: Spec,
        scheduler: Scheduler,
        policy: Policy,
        rounds: Rounds,
        draft_prefill: DraftPrefill,
        max_gap_ms: float,
    ) -> None:
        self._spec, self._scheduler, self._policy, self._rounds = spec, scheduler, policy, rounds
        self._draft_prefill, self._max_gap_ms = draft_prefill, max_gap_ms
        self._prefiller = Prefiller(spec, scheduler.pages, rounds, policy.costs)
        self._action = PLAIN  # the last that was chosen
        self._speculating, self._recurrent = True, bool(spec.states)

    def allow_drafts(self, allowed: bool) -> None:
        self._speculating, self._action = allowed, PLAIN
        self._prefiller.pending = dict.fromkeys(self._prefiller.pending, False)
        self._policy.new_epoch()

    def admit(self, request: Request) -> None:
        mode, policy = self._draft_prefill, self._policy
        policy.admit(request, self._speculating)
        early = policy.may_draft if mode == "always" else mode == "eligible" and policy.drafting
        early = early or (request.followed and policy.insists)
        self._prefiller.pending[request] = early and self._drafts_for(request)

    def release(self, request: Request) -> None:
        """It has lost its slot, or has ended."""
        self._prefiller.pending.pop(request, None)
        self._rounds.unload(request)
        if request.constraint:
            request.constraint.close()
        if request.finished:
            self._policy.forget(request)

    def plan(self, in_flight: bool) -> Plan:
        scheduler, reading = self._scheduler, bool(self._prefiller.pending)
        pieces = self._read_prompts() if reading else {}
        ready = self._ready(pieces, in_flight)
        pages = scheduler.pages.available
        if ready and self._speculating:
            left_ms = self._max_gap_ms - (self._prefiller.spent_ms if reading else 0.0)
            prefilling, waiting = len(scheduler.running) - len(ready), len(scheduler.waiting)
            idle_ms = self._rounds.turnaround_ms
            load = Load(prefilling, waiting, scheduler.preemptions, pages, left_ms, idle_ms)
            self._action = self._policy.choose(ready, load)
        behind = self._behind(ready)
        short = pages < _PAGES_A_LANE * len(ready) and pages < self._pages_needed(ready)
        if behind and not reading:
            self._prefiller.begin_step(self._prefill_budget())
        # A claimed request is in no round in flight when it takes part, so it needs no wait.
        busy = [one for one in behind if one.ahead and one not in self._policy.claimed]
        waits = short or _LANES_A_CATCH_UP * len(busy) > len(ready)
        needs_published = waits or (self._action.needs_published and bool(ready))
        if busy and not needs_published:
            ready, behind = ([one for one in own if one not in busy] for own in (ready, behind))
        if self._policy.claimed and not needs_published:
            ready, needs_published = self._skip_or_wait(ready)
        return Plan(ready, pieces, behind, short, needs_published)

    def launch(self, plan: Plan) -> InFlight | None:
        ready, pieces, prefiller = plan.ready, plan.pieces, self._prefiller
        behind = plan.behind
        if claimed := self._policy.claimed:
            ready, pieces = self._without_stragglers(ready, pieces)
            behind = [r for r in behind if r not in claimed or (r in ready and self._is_lent(r))]
        if behind:
            prefiller.catch_up(behind)
        if plan.short_of_pages:
            ready = self._scheduler.reserve(ready)
            pieces = {request: piece for request, piece in pieces.items() if request.slot >= 0}
        if not (ready or pieces):
            return None
        launched = self._rounds.launch(self._shares(ready), pieces, self._policy.epoch)
        if pieces:
            prefiller.launched(pieces)
        return launched

    def state_of(self, request: Request) -> CacheState:
        if request.finished:
            return CacheState.FINISHED
        if request.slot < 0:
            return CacheState.PREEMPTED if request.preempted else CacheState.QUEUED
        if request in self._prefiller.pending:
            return CacheState.PREFILLING
        missing = request.target_length - request.draft_length
        if not (request.drafting or self._wants_drafter(request)):
            synced = missing <= 1
            return CacheState.SPEC_DISABLED_SYNCED if synced else CacheState.SPEC_DISABLED_UNSYNCED
        if missing > 1:
            return CacheState.DRAFT_BEHIND
        return CacheState.TARGET_FRONTIER if missing else CacheState.ALIGNED

    def _read_prompts(self) -> dict[Request, Piece]:
        prefiller = self._prefiller
        prefiller.begin_step(self._prefill_budget())
        decoding = len(self._scheduler.running) - len(prefiller.pending)
        return prefiller.next_pieces(decoding * (self._action.k + 1))

    def _ready(self, pieces: dict[Request, Piece], in_flight: bool) -> list[Request]:
        """Who can decode. Those that are sure to end in the round in flight take no part."""
        ready = self._scheduler.running
        if pending := self._prefiller.pending:
            ending = (request for request, piece in pieces.items() if piece.task == Task.DECODE)
            if unread := pending.keys() - ending:
                ready = [one for one in ready if one not in unread]
        if in_flight:
            return [one for one in ready if one.limit - one.length > 1 or not one.ahead]
        return ready.copy()

    def _pages_needed(self, ready: list[Request]) -> int:
        """At most, by the coming round."""
        deepest = self._spec.ks[-1]
        ends = ((min(one.length + one.ahead + deepest, one.limit), one) for one in ready)
        return sum(max(0, pages_for(end) - len(one.pages)) for end, one in ends if end > one.room)

    def _prefill_budget(self) -> float:
        """What the bound on a stream's gap leaves beside the coming round."""
        costs, running = self._policy.costs, self._scheduler.running
        decoding = (request for request in running if request not in self._prefiller.pending)
        if costs is None or not any(request.rounds or request.ahead for request in decoding):
            return math.inf
        tokens = sum([request.length for request in running])
        return self._max_gap_ms - costs.longest_round_ms(self._action, len(running), tokens)

    def _drafts_for(self, request: Request) -> bool:
        return self._speculating and self._policy.drafts_for(request)

    def _wants_drafter(self, request: Request) -> bool:
        action = self._action
        deep = action.on_device and action.limits.get(request, UNLIMITED)[1] > 0
        return deep and self._drafts_for(request)

    def _is_lent(self, request: Request) -> bool:
        """Its claimant may take back tokens of such a round, and a recurrent state cannot."""
        return not self._recurrent and self._policy.claimed[request].lends(request)

    def _behind(self, ready: list[Request]) -> list[Request]:
        if self._action.on_device:
            return [r for r in ready if not r.drafting and self._wants_drafter(r) and r.backlog]
        if self._draft_prefill == "always" and self._policy.may_draft:
            chunk = self._spec.chunk_sizes[0]
            return [one for one in ready if one.backlog >= chunk and self._drafts_for(one)]
        return []

    def _skip_or_wait(self, ready: list[Request]) -> tuple[list[Request], bool]:
        """Who decodes, and whether the round needs published tokens for its claimed requests."""
        claimed = self._policy.claimed
        needy = {one for one in ready if one in claimed and claimed[one].needs_published}
        if _LANES_A_CLAIM * len(needy) > len(ready):
            return ready, True
        return [one for one in ready if not (one.ahead and one in needy)], False

    def _without_stragglers(
        self, ready: list[Request], pieces: dict[Request, Piece]
    ) -> tuple[list[Request], dict[Request, Piece]]:
        """The end of a straggler's prompt is read all the same."""
        late: set[Request] = set()
        for claimant, own in self._claims(ready).items():
            alone = len(own) == len(ready) and not pieces
            late.update(claimant.stragglers(own, self._claimed_k(), alone))
        read = {one: pieces[one]._replace(task=Task.CACHE) for one in late if one in pieces}
        return [request for request in ready if request not in late], pieces | read

    def _shares(self, ready: list[Request]) -> list[Share]:
        """The chosen proposer's lanes first, then those lent to it, then each claimant's."""
        action, claimed = self._action, self._policy.claimed
        if not claimed:
            return [(action, ready)]
        shares, hosted = [(action, [request for request in ready if request not in claimed])], []
        for claimant, own in self._claims(ready).items():
            lent = [r for r in own if self._wants_drafter(r) and self._is_lent(r)]
            if lent:
                borrowed = Action(action.proposer, action.k, action.limits, lender=claimant)
                shares.append((borrowed, lent))
            hosted.append((Action(claimant, self._claimed_k()), [r for r in own if r not in lent]))
        return shares + hosted

    def _claims(self, ready: list[Request]) -> dict[Proposer, list[Request]]:
        claims: dict[Proposer, list[Request]] = {}
        for request in ready:
            if claimant := self._policy.claimed.get(request):
                claims.setdefault(claimant, []).append(request)
        return claims

    def _claimed_k(self) -> int:
        return self._policy.claimed_k(self._action) if self._speculating else 0
