"""Lets the drafter stop short of K when it is unsure, and prices the rounds in which it may.

A lane halts once the surprisal of its drafts, by the drafter's own scores, passes a budget. How
much that says differs from drafter to drafter, so the budget is steered by the verdicts: a halted
chain should be right as often as would just have paid for another draft.

To the acceptance rates, a halt is a refusal of the next draft. So they stay the chances that a
place is emitted, and what is learnt here is only how often a place is paid for.
"""

import itertools
import math
import operator

from msgspec.structs import replace

from engine.control.acceptance import PRIOR_WEIGHT, VERDICT
from engine.control.costs import Costs
from engine.control.decisions import Candidate, Observation, Verdicts
from engine.control.pricing import Batch, Forecast
from engine.request import Request
from graphs.program.buckets import Bucket
from graphs.spec import Spec

_LEAST_BUDGET, _FIRST_BUDGET, _MOST_BUDGET = 0.3, 1.3, 100.0  # nats
_LEAST_GAIN = 0.05  # of the budget's logarithm, for one halt. The first few count for more
_RETURN = 0.001  # a round, towards the first budget, since one that halts nothing learns nothing
_KEPT = 0.995  # of the evidence on a place, each time that there is more


class Halting:
    def __init__(self, spec: Spec, costs: Costs) -> None:
        self._costs, self.budget = costs, _FIRST_BUDGET
        self._halts, self._break_even = 0, 0.25
        # By place: how often the drafter came to it, and drafted it. A calibration never halts.
        self._reached, self._drafted = ([PRIOR_WEIGHT] * spec.ks[-1] for _ in range(2))
        self._chances = [1.0] * spec.ks[-1]  # that each place is drafted
        drafted = sorted((one for one in spec.buckets if one.drafted), key=lambda one: -one.k)
        self._shallowest = {
            (one.batch, one.tree, steps): one for one in drafted for steps in range(1, one.k + 1)
        }

    def adjust(self, forecast: Forecast) -> Forecast:
        """A draft's row must be worth its time only in the rounds that make it."""
        return replace(
            forecast, survival=[*map(operator.truediv, forecast.survival, self._chances)]
        )

    def discount(self, candidate: Candidate, batch: Batch, depths: list[int]) -> Candidate:
        """Takes off the time of the steps and rows that are expected not to run."""
        if candidate.refused or not (deepest := max(depths)):
            return candidate
        bucket = Bucket(batch.size, deepest, True, tree=candidate.tree)
        lanes = [sum(depth > place for depth in depths) for place in range(deepest)]
        runs = [1 - (1 - self._chances[place]) ** lanes[place] for place in range(deepest)] + [0.0]
        ms = drafts = 0.0
        for place in range(deepest):
            drafts += lanes[place] * self._chances[place] / runs[place]
            last = runs[place] - runs[place + 1]
            ms += last * self._ms(bucket, batch.requests, batch.tokens, place + 1, drafts)
        saved = self._ms(bucket, batch.requests, batch.tokens, deepest, sum(depths)) - ms
        left = 1 - max(saved, 0.0) / candidate.ms
        return replace(candidate, ms=left * candidate.ms, ms_high=left * candidate.ms_high)

    def budget_for(self, standing: Candidate, plain: Candidate, depths: list[int]) -> float:
        """From now on it is steered by the tokens that a draft's share of that time is worth."""
        if drafts := sum(sum(self._chances[:depth]) for depth in depths):
            self._break_even = max(0.0, 1 - plain.ms / standing.ms) * standing.tokens / drafts
        return self.budget

    def observe(self, seen: Observation) -> Observation:
        """Returns it as the rates and the costs are to see it."""
        self.budget *= (_FIRST_BUDGET / self.budget) ** _RETURN
        for _, planned, made in seen.drafts:
            for place in range(1, min(planned, made + 1)):
                self._reached[place] = _KEPT * self._reached[place] + 1
                self._drafted[place] = _KEPT * self._drafted[place] + (made > place)
        going_on = map(operator.truediv, self._drafted, self._reached)
        self._chances = [max(1e-9, one) for one in itertools.accumulate(going_on, operator.mul)]
        halted = {request: made for request, planned, made in seen.drafts if made < planned}
        if not halted:
            return seen
        verdicts = [self._with_halts(own, halted) for own in seen.verdicts]
        return replace(self._at_full_depth(seen), verdicts=verdicts)

    def _with_halts(self, own: Verdicts, halted: dict[Request, int]) -> Verdicts:
        proposer, requests, verdicts = own
        verdicts = verdicts.copy()
        for lane, request in enumerate(requests):
            if request in halted:
                right = verdicts[lane] % VERDICT == halted[request]
                verdicts[lane] += VERDICT * right
                self._steer(right)
        return proposer, requests, verdicts

    def _steer(self, right: bool) -> None:
        self._halts += 1
        gain = max(_LEAST_GAIN, 3 / (self._halts + 20))
        budget = self.budget * math.exp(gain * (right - self._break_even))
        self.budget = min(max(budget, _LEAST_BUDGET), _MOST_BUDGET)

    def _at_full_depth(self, seen: Observation) -> Observation:
        """The round that the profile has a time for, off that by as much as this one was."""
        if not seen.ms or seen.bucket not in self._costs.planes:
            return seen
        made, rows_each = [made for _, _, made in seen.drafts], 1 + seen.bucket.tree
        others = seen.rows - rows_each * sum(planned for _, planned, _ in seen.drafts)
        steps, drafts = max(made), sum(made)
        bucket = self._shallowest[seen.bucket.batch, seen.bucket.tree, steps]
        full = round(drafts * bucket.k / steps)
        full_ms = self._ms(bucket, others, seen.tokens, bucket.k, full)
        ms = seen.ms * full_ms / self._ms(bucket, others, seen.tokens, steps, drafts)
        return replace(seen, bucket=bucket, rows=others + rows_each * full, ms=ms)

    def _ms(self, like: Bucket, requests: int, tokens: int, steps: int, drafts: float) -> float:
        """Between a plain round and the shallowest bucket that has so many steps."""
        costs, plain = self._costs, Bucket(like.batch, 0, False)
        bucket = self._shallowest[like.batch, like.tree, steps]
        rows = requests + round((1 + like.tree) * drafts * bucket.k / steps)
        plain_ms = costs.planes[plain].ms(requests, tokens) * costs.scale(plain)[0]
        full_ms = costs.planes[bucket].ms(rows, tokens) * costs.scale(bucket)[0]
        return plain_ms + (full_ms - plain_ms) * steps / bucket.k
