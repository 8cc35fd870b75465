"""Prices a round of one proposer's host drafts, against the action that stands.

Such drafts need no cache and no warning, so they can take any single round. A few requests are
priced as they are, every round. Many are priced by what some of them offered in the last rounds,
and each goes as deep as a table says for its cue.
"""

from collections import deque
from collections.abc import Sequence

from engine.control.acceptance import Rates
from engine.control.costs import Costs
from engine.control.decisions import Action, Candidate, Load
from engine.control.pricing import Batch, Forecast, forecast, price
from engine.control.proposer import AT_DEPTH, MOST_CUE, Proposer
from engine.request import Request

FEW = 8
LOOKS = 32  # that stand for many requests. Fewer, and one lucky match would pass for the rule
_NOTHING = Rates([0.0], [0.0])

Priced = tuple[Candidate | None, list[Candidate]]  # what beats the standing action; all that is new


class HostDrafts:
    def __init__(self, proposer: Proposer, costs: Costs) -> None:
        spec, self.proposer, self._costs = proposer.spec, proposer, costs
        self._depths, self._chunk = spec.ks[1:], spec.chunk_sizes[0]
        self.limits: dict[Request, Sequence[int]] = {}
        self.actions = {k: Action(proposer, k, self.limits) for k in self._depths}
        # By the requests' cues and the time allowed: the best candidate, and each request's depth.
        self._known: dict[tuple[float, ...], tuple[Candidate | None, list[int]]] = {}
        self._looks: deque[Forecast] = deque(maxlen=LOOKS)
        self._rates = _NOTHING  # of the last request that was looked at
        self._usual = [*AT_DEPTH[0]]  # the table of all that have none of their own yet
        self._row_worth: float | None = None  # in tokens, while many are priced

    def admit(self, request: Request) -> None:
        self.limits[request] = self._usual

    def reprice(self) -> None:
        """The requests or the costs have changed."""
        self._known.clear()

    def refresh(self, request: Request) -> None:
        if (track := self.proposer.tracks.get(request)) and track.history.has_news:
            rates = self.proposer.expect(request, afresh=True)
            if self._row_worth is not None:
                self.limits[request] = _depths_by_cue(rates, self._depths[-1], self._row_worth)

    def look_at(self, request: Request, served: bool, standing: Candidate) -> None:
        """One of many, whose drafts the policy chooses if it is `served`."""
        if served and (cue := self.proposer.track(request).cue()):
            self._rates = self.proposer.expect(request)
            self._looks += self._forecasts([request], [cue], standing)
        else:
            self._looks.append(forecast(request, _NOTHING, 0, 0, 0.0, False))

    def consider_few(
        self, requests: list[Request], batch: Batch, load: Load, standing: Candidate
    ) -> Priced:
        tracks, start, self._row_worth = self.proposer.tracks, self.proposer.track, None
        cues = [(tracks.get(request) or start(request)).cue() for request in requests]
        if not any(cues):
            return None, []
        key = (*cues, load.time_ms)
        candidates: list[Candidate] = []
        if key not in self._known:
            batch = batch.at(standing.rate, load)
            forecasts = self._forecasts(requests, cues, standing)
            self._known[key] = self._best(batch, forecasts, 1.0, candidates)
        best, depths = self._known[key]
        if best:
            for request, depth in zip(requests, depths, strict=True):
                self.limits[request] = AT_DEPTH[depth]
        return best, candidates

    def consider_many(self, batch: Batch, load: Load, standing: Candidate) -> Priced:
        looks, candidates = [*self._looks], list[Candidate]()
        if 2 * len(looks) < LOOKS or not any(one.survival for one in looks):
            return None, []
        weight = batch.requests / len(looks)
        best, _ = self._best(batch.at(standing.rate, load), looks, weight, candidates)
        if self._row_worth is None:  # their limits are from when they were few
            self.limits.update(dict.fromkeys(self.limits, self._usual))
        costs, k = self._costs, best.k if best else self._depths[0]
        bucket = costs.buckets[batch.size, k, False]
        row_ms = costs.planes[bucket].next_row_ms(batch.requests * (k + 2) // 2)
        self._row_worth = row_ms * costs.scale(bucket)[1] * (best or standing).rate
        self._usual[:] = _depths_by_cue(self._rates, self._depths[-1], self._row_worth)
        return best, candidates

    def _best(
        self, batch: Batch, forecasts: list[Forecast], weight: float, candidates: list[Candidate]
    ) -> tuple[Candidate | None, list[int]]:
        rate, best, chosen = batch.rate, None, []
        for k in self._depths:
            candidate, depths = price(self._costs, batch, self.proposer, k, forecasts, weight)
            candidates.append(candidate)
            if any(depths) and not candidate.refused and candidate.rate > rate:
                rate, best, chosen = candidate.rate, candidate, depths
            if max(depths) < k:
                break  # nobody would go deeper
        return best, chosen

    def _forecasts(
        self, requests: list[Request], cues: list[int], standing: Candidate
    ) -> list[Forecast]:
        # Tokens from host drafts leave the drafter behind, and it must catch up to serve again.
        token_ms = self._costs.catch_up_ms(self._chunk, 0) / self._chunk if standing.k else 0.0
        expect, deepest = self.proposer.expect, self._depths[-1]
        return [
            forecast(request, expect(request), cue - 1, deepest if cue else 0, token_ms, False)
            for request, cue in zip(requests, cues, strict=True)
        ]


def _depths_by_cue(rates: Rates, deepest: int, worth: float) -> list[int]:
    """How deep to go after each cue, if a row costs `worth` tokens."""
    depths, low = [0], rates.low + rates.low[-1:] * (MOST_CUE + deepest)
    for first in range(MOST_CUE):
        depth, chance = 0, low[first]
        while depth < deepest and chance >= worth:
            depth += 1
            chance *= low[first + depth]
        depths.append(depth)
    return depths
