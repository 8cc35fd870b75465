"""Rounds that are run to learn something, and the account that keeps their cost within a share."""

from engine.control.acceptance import Rates
from engine.control.costs import Costs
from engine.control.decisions import Action, Candidate
from engine.control.hysteresis import ENABLE
from engine.control.pricing import Batch, forecast, price
from engine.control.proposer import AT_DEPTH, Proposer
from engine.request import Request
from graphs.program.buckets import Bucket
from graphs.spec import Spec

SHARE = 0.01  # of the time in rounds
SATURATED_SHARE = SHARE / 4
PROBE_ROUNDS = 4  # that must be paid for before a probe starts
_RETRY_ROUNDS = 8  # between looks at whether one can
_SAVED_ROUNDS = 4  # the most that is saved up for plain rounds, in rounds
_HOPE = Rates([0.95], [0.95])  # a draft that could not pay even at this rate is left alone


class Probes:
    """At K=0 nothing is learnt about the draft, so one request drafts whenever that is paid for.

    Accepted drafts pay back the time that they save, so a probe that goes well goes on.
    """

    def __init__(self, spec: Spec, costs: Costs) -> None:
        self._spec, self._costs = spec, costs
        self._credit_ms = self._token_ms = self._ceiling_ms = 0.0
        self._subject: Request | None = None
        self._wait = 0

    def stop(self) -> None:
        self._subject = None

    def earn(self, round_ms: float, saturated: bool) -> None:
        self._credit_ms += round_ms * (SATURATED_SHARE if saturated else SHARE)
        # Nothing is saved beyond the next probe's price, so a quiet hour buys no burst of them.
        self._credit_ms = min(self._credit_ms, self._ceiling_ms + _SAVED_ROUNDS * round_ms)

    def refund(self, accepted: int) -> None:
        self._credit_ms += accepted * self._token_ms

    def contrast(self, chosen: Candidate, plain: Candidate, drafted: bool) -> bool:
        """Whether to run a plain round in place of `chosen`, so that the costs can compare them."""
        if not self._costs.wants_contrast or self._credit_ms < 0:
            return False
        lost_ms = plain.ms - plain.tokens * chosen.ms / chosen.tokens
        if drafted:
            lost_ms += self._costs.catch_up_ms(2 * round(plain.tokens), 0)
        self._credit_ms -= max(lost_ms, 0.0)
        return True

    def is_due(self, ready: list[Request]) -> bool:
        """Once in each plain round: whether a probe may go on, or it is time to look for one."""
        if not (self._subject and self._credit_ms > 0 and self._subject in ready):
            self._subject = None
        self._wait -= 1
        return self._subject is not None or self._wait <= 0

    def probe(
        self, drafter: Proposer, requests: list[Request], batch: Batch, plain: Candidate
    ) -> Action | None:
        """A round in which one of them drafts, if that is paid for."""
        subject, self._subject, k, costs = self._subject, None, self._spec.ks[1], self._costs
        if starting := subject is None:
            self._wait = max(_RETRY_ROUNDS, batch.requests)
            able = [one for one in requests if one.limit - one.length > 2 * PROBE_ROUNDS]
            if not able or not self._could_pay(able, batch, plain):
                return None
            subject = min(able, key=lambda request: request.backlog)
        assert subject is not None
        candidate, _ = price(costs, batch, drafter, k, [forecast(subject, _HOPE, 0, k, 0.0, False)])
        # However cheap the profile makes it look, a probe ends unless drafts are accepted.
        extra_ms = max(candidate.ms - plain.ms, 4 * SHARE * plain.ms)
        catch_up_ms = costs.catch_up_ms(subject.backlog, subject.draft_length) if starting else 0.0
        if starting:
            self._ceiling_ms = catch_up_ms + PROBE_ROUNDS * extra_ms
        if candidate.refused or (starting and self._credit_ms < self._ceiling_ms):
            return None
        self._credit_ms -= catch_up_ms + extra_ms
        self._subject, self._token_ms = subject, plain.ms / plain.tokens
        return Action(drafter, k, {one: AT_DEPTH[k * (one is subject)] for one in requests})

    def _could_pay(self, able: list[Request], batch: Batch, plain: Candidate) -> bool:
        for k in self._spec.ks[1:]:
            bucket = Bucket(batch.size, k, True)
            ms = self._costs.planes[bucket].ms(batch.requests + k * len(able), batch.tokens)
            tokens = batch.requests + len(able) * sum(_HOPE.mean[0] ** d for d in range(1, k + 1))
            if tokens * plain.ms > (1 + ENABLE) * plain.tokens * ms * self._costs.scale(bucket)[0]:
                return True
        return False
