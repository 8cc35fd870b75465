"""Cuts prompts into pieces, as long as a running stream's gap has time for."""

import bisect
import math
from functools import partial
from operator import attrgetter

from engine.control.costs import Costs
from engine.core.pages import PageTable
from engine.core.rounds import Rounds
from engine.request import Request
from graphs.program.buckets import MOST_SCORED, Role
from graphs.runner import Piece
from graphs.spec import Spec
from plugins.records import Task


class Prefiller:
    """With no stream to delay, or no profile to go by, a step gets one whole chunk a model."""

    def __init__(self, spec: Spec, pages: PageTable, rounds: Rounds, costs: Costs | None) -> None:
        self._spec, self._pages, self._rounds, self._costs = spec, pages, rounds, costs
        # Those that cannot decode yet, each with whether the drafter must read its prompt first.
        self.pending: dict[Request, bool] = {}
        self._budget_ms = math.inf
        self.spent_ms = 0.0  # of a stream's gap in this step, at the upper bound
        self._ran: set[Role] = set()

    def begin_step(self, budget_ms: float) -> None:
        self._budget_ms, self.spent_ms, self._ran = budget_ms, 0.0, set()

    def next_pieces(self, decoding_rows: int) -> dict[Request, Piece]:
        """For the next launch, the most urgent first. A prompt that it ends decodes in it too."""
        pending = sorted(self.pending, key=attrgetter("rank"))
        for request in pending:
            # An earlier request may have cached its prefix meanwhile.
            self._pages.reuse(request, counted=not request.preempted)
        waiting = [request for request in pending if not request.ahead]
        start = max((request.target_length for request in waiting), default=0)
        unread = sum(map(_unread, waiting))
        if early := [request for request in pending if self.pending[request]]:
            # The target's smallest piece runs whatever is left, so the drafter must leave its time.
            costs, least = self._costs, min(unread, self._spec.chunk_sizes[0])
            kept = costs.prefill_ms("target", start, decoding_rows, least) if costs and least else 0
            self.spent_ms += kept
            self.catch_up(early)
            self.spent_ms -= kept
        left = self._afford("target", unread, start, decoding_rows)
        pieces, scorable = dict[Request, Piece](), MOST_SCORED
        for request in waiting:
            if not _unread(request) and self._may_decode(request):
                self._complete(request)
            elif left and not self._pages.will_share(request, pieces):
                piece = self._piece(request, left, scorable)
                if rows := piece.rows:
                    pieces[request], left = piece, left - rows
                    scorable -= rows * (piece.task == Task.SCORE)
        return pieces

    def launched(self, pieces: dict[Request, Piece]) -> None:
        """Launches take effect in order, so what they cache counts as cached from now on."""
        for request, (task, start, tokens, _) in pieces.items():
            if task == Task.CACHE:
                self._pages.read_to(request, start + len(tokens))
            if task != Task.SCORE:
                end = start + len(tokens)
                followed = request.followed and task == Task.CACHE and end == request.length - 1
                self._pages.advance(request, end, end if followed else request.draft_length)
            if task == Task.DECODE:
                self._complete(request)

    def catch_up(self, requests: list[Request]) -> None:
        """Has the drafter read their tokens. None of them may decode in a round in flight."""
        while behind := [request for request in requests if request.backlog]:
            start = max(request.draft_length for request in behind)
            if not (left := self._afford("draft", sum(one.backlog for one in behind), start)):
                return
            pieces = {}
            for request in behind:
                start, rows = request.draft_length, min(left, request.backlog)
                if rows:
                    pieces[request] = Piece(Task.CACHE, start, request.tokens[start : start + rows])
                    left -= rows
            self._rounds.catch_up(pieces)

    def _may_decode(self, request: Request) -> bool:
        return not request.script and not (self.pending[request] and request.backlog)

    def _complete(self, request: Request) -> None:
        del self.pending[request]
        self._pages.share(request)

    def _piece(self, request: Request, rows: int, scorable: int) -> Piece:
        start, frontier = request.target_length, request.length - 1
        if request.script and start == frontier:
            scored, rows = request.length - request.prompt_length, min(rows, _unread(request))
            script = request.script[scored : scored + min(rows, scorable)]
            return Piece(Task.SCORE, start, [request.tokens[-1], *script])
        end = min(start + rows, frontier, self._pages.next_stop(request))
        # A head that is to draft in the first round needs the prompt's states from a launch before.
        waits = request.followed and self.pending[request]
        decodes = end == frontier and self._may_decode(request) and not waits
        task = Task.DECODE if decodes else Task.CACHE
        return Piece(task, start, request.tokens[start:end], request.tokens[end])

    def _afford(self, role: Role, wanted: int, start: int, beside: int = 0) -> int:
        """How many of the rows that are wanted one launch takes. Their time is then spent."""
        sizes, costs = self._spec.chunk_sizes, self._costs
        rows, idle = min(wanted, sizes[-1]), not self._ran
        if not rows or costs is None or self._budget_ms == math.inf:
            rows *= role not in self._ran
        else:
            ms = partial(costs.prefill_ms, role, start, beside)
            least = min(rows, sizes[0])
            if ms(rows) > (left_ms := self._budget_ms - self.spent_ms):
                rows = bisect.bisect_right(range(1, rows), left_ms, key=ms)
            if rows < least:  # however tight the bound, a prompt must get on
                rows = least if idle or role == "target" else 0
            self.spent_ms += ms(rows) if rows else 0.0
        if rows:
            self._ran.add(role)
        return rows


def _unread(request: Request) -> int:
    """The rows that the target has yet to run before it decodes, or has scored everything."""
    return (request.limit if request.script else request.length) - 1 - request.target_length
