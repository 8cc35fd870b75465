"""Whether a round of the drafter should be a tree: what its leaves bring, for what they cost."""

from msgspec.structs import replace

from engine.control.acceptance import VERDICT
from engine.control.costs import Costs
from engine.control.decisions import Candidate, Observation
from engine.control.pricing import Batch, Forecast

# Of refused drafts, the share whose leaf is right, and how many refusals that guess counts for.
_PRIOR, _PRIOR_WEIGHT = 0.3, 20
_KEPT = 0.998  # of the evidence, each round. So trees that once did badly are tried again


class Trees:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._hits = self._refusals = 0.0

    def observe(self, seen: Observation) -> None:
        self._hits, self._refusals = _KEPT * self._hits + seen.leaves, _KEPT * self._refusals
        for proposer, _, verdicts in seen.verdicts if seen.bucket.tree else ():
            if proposer.on_device:
                self._refusals += sum(one // VERDICT > one % VERDICT for one in verdicts)

    def grow(
        self, chain: Candidate, batch: Batch, forecasts: list[Forecast], depths: list[int]
    ) -> Candidate | None:
        """The tree of the same depths, if that is feasible."""
        costs, drafts = self._costs, sum(depths)
        bucket = costs.fit(batch.requests, drafts, max(depths))
        if chain.refused or (tree := bucket._replace(tree=True)) not in costs.planes:
            return None
        rate = (self._hits + _PRIOR * _PRIOR_WEIGHT) / (self._refusals + _PRIOR_WEIGHT)
        lanes = zip(forecasts, depths, strict=True)
        refusals = sum(1 - (one.mean[depth] - one.mean[depth - 1]) for one, depth in lanes if depth)
        gain = rate * refusals
        chain_ms = costs.planes[bucket].ms(batch.requests + drafts, batch.tokens)
        tree_ms = costs.planes[tree].ms(batch.requests + 2 * drafts, batch.tokens)
        (chain_scale, chain_high), (scale, high) = costs.scale(bucket), costs.scale(tree)
        grown = replace(
            chain,
            tokens=chain.tokens + gain,
            tokens_low=chain.tokens_low + gain,
            ms=chain.ms + tree_ms * scale - chain_ms * chain_scale,
            ms_high=chain.ms_high + tree_ms * high - chain_ms * chain_high,
            tree=True,
        )
        feasible = costs.fits(tree_ms * scale, batch.load.time_ms)
        feasible &= batch.tokens <= costs.planes[tree].reach
        return grown if feasible else None
