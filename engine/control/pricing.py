"""Prices one round: each proposer at each K, with every request as deep as pays for it."""

import msgspec

from engine.control.acceptance import Rates
from engine.control.costs import Costs
from engine.control.decisions import PLAIN, Candidate, Load
from engine.control.proposer import Proposer
from engine.request import Request
from graphs.program.buckets import Bucket
from graphs.program.buffers import pages_for

UNSUPPORTED, NO_PAGES = "outside the profile's support", "too few pages"
TOO_LONG = "longer than the gap allows"


class Forecast(msgspec.Struct, frozen=True):
    """What drafts would bring one request."""

    request: Request
    survival: list[float]  # the lower bound on the chance that each further draft is emitted
    low: list[float]  # drafts emitted by depth, from depth 0
    mean: list[float]
    token_ms: float  # the draft's catch-up, for each token that the request emits
    optional: bool  # whether that is spared by leaving the request out


def forecast(
    request: Request, rates: Rates, first: int, deepest: int, token_ms: float, optional: bool
) -> Forecast:
    """From the place `first` on. Places past the last are like it."""
    survival, low, mean = [], [0.0], [0.0]
    low_chance = mean_chance = 1.0
    last = len(rates.low) - 1
    for place in range(first, first + min(deepest, request.limit - request.length - 1)):
        low_chance *= rates.low[place if place < last else last]
        mean_chance *= rates.mean[place if place < last else last]
        survival.append(low_chance)
        low.append(low[-1] + low_chance)
        mean.append(mean[-1] + mean_chance)
    return Forecast(request, survival, low, mean, token_ms, optional)


class Batch(msgspec.Struct, frozen=True):
    """The requests of a round, and what time is worth to them."""

    size: int  # of the bucket
    requests: int
    tokens: int
    rate: float  # tokens a millisecond that the best choice so far gives
    load: Load

    def at(self, rate: float, load: Load) -> "Batch":
        return Batch(self.size, self.requests, self.tokens, rate, load)


def price(
    costs: Costs,
    batch: Batch,
    proposer: Proposer | None,
    k: int,
    forecasts: list[Forecast],
    weight: float = 1.0,
) -> tuple[Candidate, list[int]]:
    """Returns each forecast's depth too. Each stands for `weight` requests.

    A draft is kept if its chance of being emitted is worth more than the time that its row takes.
    """
    drafted = proposer is not None and proposer.on_device
    bucket = costs.buckets[batch.size, k, drafted]
    plane, (scale, high) = costs.planes[bucket], costs.scale(bucket)
    worth = plane.next_row_ms(batch.requests * (k + 2) // 2) * high * batch.rate
    depths, low, mean, extra_ms = [], 0.0, 0.0, 0.0
    for one in forecasts:
        survival, lows, means = one.survival, one.low, one.mean
        depth = k if k < len(survival) else len(survival)
        while depth and survival[depth - 1] < worth:
            depth -= 1
        charge_ms = one.token_ms * (1 + means[depth])
        if one.optional and lows[depth] - depth * worth <= charge_ms * batch.rate:
            depth, charge_ms = 0, 0.0
        depths.append(depth)
        low, mean, extra_ms = low + lows[depth], mean + means[depth], extra_ms + charge_ms
    drafts = min(round(weight * sum(depths)), batch.requests * k)
    if k and (used := costs.fit(batch.requests, drafts, drafted and max(depths))) != bucket:
        bucket = used  # few go that deep, so the round runs in a smaller one
        plane, (scale, high) = costs.planes[bucket], costs.scale(bucket)
    ms = plane.ms(batch.requests + drafts, batch.tokens)
    refused = _refusal(costs, batch, bucket, ms * scale, forecasts, depths) if k else None
    tokens, extra_ms = batch.requests + weight * mean, weight * extra_ms
    if proposer and proposer.needs_published:
        extra_ms += batch.load.idle_ms
    bounds = (batch.requests + weight * low, ms * scale + extra_ms, ms * high + extra_ms)
    return Candidate(proposer.name if proposer else PLAIN.name, k, tokens, *bounds, refused), depths


def _refusal(
    costs: Costs,
    batch: Batch,
    bucket: Bucket,
    ms: float,
    forecasts: list[Forecast],
    depths: list[int],
) -> str | None:
    if batch.tokens > costs.planes[bucket].reach:
        return UNSUPPORTED
    if batch.load.pages < 2 * batch.requests:
        lanes = zip(forecasts, depths, strict=True)
        needs = (pages_for(p.request.length + d) - len(p.request.pages) for p, d in lanes)
        if sum(max(need, 0) for need in needs) > batch.load.pages:
            return NO_PAGES
    return None if costs.fits(ms, batch.load.time_ms) else TOO_LONG
