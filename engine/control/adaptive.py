"""The `adaptive` policy: the feasible action with the most tokens, at their lower bound, for its
time, at its upper bound.

The drafter's K stands until the hysteresis lets it change. Host drafts take any round for which
they promise more than what stands.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from engine.control.acceptance import VERDICT
from engine.control.costs import Costs
from engine.control.decisions import PLAIN, Action, Candidate, Decision, Load, Observation
from engine.control.halting import Halting
from engine.control.host_drafts import FEW, LOOKS, HostDrafts
from engine.control.hysteresis import CHANGE, ENABLE, Hysteresis, SaturationGate
from engine.control.policy import Policy
from engine.control.pricing import Batch, Forecast, forecast, price
from engine.control.probes import Probes
from engine.control.proposer import AT_DEPTH, Proposer
from engine.control.trees import Trees
from engine.request import Request
from graphs.program.buckets import Bucket
from graphs.spec import Spec

REVIEW_ROUNDS = 8  # between two pricings of the same requests, or as many as there are requests
SAMPLE = 4  # of many requests, whose host drafts are looked at in turn
HORIZON = 128  # tokens over which a catch-up must pay, if the request may run that long


class Adaptive(Policy):
    def __init__(self, spec: Spec, proposers: Sequence[Proposer], costs: Costs) -> None:
        super().__init__(proposers, costs)
        self._spec, self._costs, self._depths = spec, costs, spec.ks[1:]
        self._drafter = next((one for one in proposers if one.on_device), None)
        hosts = [one for one in proposers if one.selectable and not one.on_device]
        self._hosts = [HostDrafts(one, costs) for one in hosts]
        self.may_draft = self._drafter is not None
        self.hysteresis, self._gate = Hysteresis(), SaturationGate()
        self._probes, self._trees = Probes(spec, costs), Trees(costs) if spec.trees else None
        self._halting = Halting(spec, costs) if spec.halts else None
        self._round = self._next_review = self._turn = 0
        self._ready: list[Request] = []  # as of the last review, as are the next five
        self._batch = Batch(1, 1, 0, 0.0, Load(0, 0, 0, 0, 0.0))
        self._candidates: list[Candidate] = []
        self._feasible: dict[int, Candidate] = {}
        self._forecasts: list[Forecast] = []
        self._lanes: dict[int, list[int]] = {}  # by K, each forecast's depth
        self._standing = PLAIN
        self._sample: dict[int, Request] = {}
        self._challenger: tuple[Candidate, Action] | None = None  # host drafts that beat it

    def admit(self, request: Request, speculating: bool) -> None:
        super().admit(request, speculating)
        for host in self._hosts:
            host.admit(request)

    def forget(self, request: Request) -> None:
        super().forget(request)
        for host in self._hosts:
            host.limits.pop(request, None)

    def new_epoch(self) -> None:
        super().new_epoch()
        self._ready = []
        self._probes.stop()

    def choose(self, ready: list[Request], load: Load) -> Action:
        self._round += 1
        self._gate.update(load.waiting, load.preemptions)
        self.saturated = self._gate.saturated
        self._refresh_one(ready)
        reviewed = self._review_is_due(ready, load)
        if reviewed:
            self._review(ready, load)
        changed = self.hysteresis.update(self._feasible, self.saturated)
        standing = self._feasible[self.hysteresis.k]
        if reviewed or changed:
            self._stand_at(standing.k)
        priced = self._challenge(ready, load, standing, reviewed)
        action, reason = self._settle(ready, load, standing)
        if reviewed or changed or priced or reason:
            reason = reason or changed or "held"
            if self._challenger and self._challenger[0] not in priced:
                priced.append(self._challenger[0])  # as it was priced in an earlier round
            found = (len(ready), action.name, action.k, reason, self._candidates + priced)
            self.decisions.append(Decision(self._round, self.epoch, *found))
        return action

    def observe(self, seen: Observation) -> None:
        if self._halting and seen.drafts and seen.epoch == self.epoch:
            seen = self._halting.observe(seen)
        super().observe(seen)

    def promises(self) -> list[Candidate]:
        standing = self._feasible[self.hysteresis.k]
        return [standing, self._challenger[0]] if self._challenger else [standing]

    def claimed_k(self, action: Action) -> int:
        """Their drafts are certain or likely, so only a saturated server goes without."""
        return action.k if self.saturated else self._depths[-1]

    def _stand_at(self, k: int) -> None:
        self.drafting, self._standing = k > 0, PLAIN
        if k:
            lanes = zip(self._forecasts, self._lanes[k], strict=True)
            limits = {one.request: AT_DEPTH[depth] for one, depth in lanes}
            standing, budget = self._feasible[k], 0.0
            if self._halting:
                budget = self._halting.budget_for(standing, self._feasible[0], self._lanes[k])
            self._standing = Action(self._drafter, k, limits, tree=standing.tree, budget=budget)
        for host in self._hosts:
            host.reprice()

    def _challenge(
        self, ready: list[Request], load: Load, standing: Candidate, reviewed: bool
    ) -> list[Candidate]:
        """Finds the best host drafts that beat what stands. Returns what was priced anew."""
        if len(ready) <= FEW:
            served = [*filter(self.decides_for, ready)]
            found = [host.consider_few(served, self._batch, load, standing) for host in self._hosts]
        else:
            request = self._next_sampled(ready)
            for host in self._hosts:
                host.look_at(request, self.decides_for(request), standing)
            if not reviewed and self._round % (LOOKS // 2):
                return []
            found = [host.consider_many(self._batch, load, standing) for host in self._hosts]
        self._challenger, priced = None, []
        for host, (best, anew) in zip(self._hosts, found, strict=True):
            priced += anew
            if best and (self._challenger is None or best.rate > self._challenger[0].rate):
                self._challenger = (best, host.actions[best.k])
        return priced

    def _next_sampled(self, ready: list[Request]) -> Request:
        """A proposer must read all of a request that it prices, so a sample lasts until it ends."""
        place = self._round % SAMPLE
        if (request := self._sample.get(place)) is None or request.slot < 0:
            newest = (one for one in reversed(ready) if one not in self._sample.values())
            request = self._sample[place] = next(newest)
        return request

    def _settle(
        self, ready: list[Request], load: Load, standing: Candidate
    ) -> tuple[Action, str | None]:
        """This round's action, and why if it is not the one that stands."""
        plain, (chosen, action) = self._feasible[0], self._challenger or (standing, self._standing)
        self._probes.earn(chosen.ms, self.saturated)
        if chosen.k:
            self._probes.stop()
            if self._probes.contrast(chosen, plain, action.on_device):
                return PLAIN, "a plain round, to check the profile"
            return action, f"{action.name} promises more" if self._challenger else None
        if self._drafter and self._probes.is_due(ready):
            able = [*filter(self.drafts_for, ready)]
            if probe := self._probes.probe(self._drafter, able, self._batch.at(0.0, load), plain):
                return probe, "probe"
        return PLAIN, None

    def _learn(self, seen: Observation) -> None:
        self._costs.observe(seen)
        if self._trees:
            self._trees.observe(seen)
        if seen.bucket.drafted and not self.drafting:
            for proposer, _, verdicts in seen.verdicts:
                if proposer is self._drafter:
                    self._probes.refund(sum(verdict % VERDICT for verdict in verdicts))

    def _refresh_one(self, ready: list[Request]) -> None:
        """Requests take turns to have their verdicts taken in, so no round pays for many."""
        pace = 1 if len(ready) <= FEW else 3
        self._turn = (self._turn + 1) % max(pace * len(ready), REVIEW_ROUNDS)
        turn, resting = divmod(self._turn, pace)
        if not resting and turn < len(ready):
            request = ready[turn]
            if self._drafter and request in self._drafter.tracks:
                self._drafter.expect(request, afresh=True)
            for host in self._hosts:
                host.refresh(request)

    def _review_is_due(self, ready: list[Request], load: Load) -> bool:
        batch, count = self._batch, len(ready)
        if self._round >= self._next_review or not self._ready:
            return True
        held = self._challenger[0] if self._challenger else self._feasible[self.hysteresis.k]
        if load.pages < 2 * count or (held.k and not self._costs.fits(held.ms, load.time_ms)):
            return True
        if count <= FEW:
            return ready != self._ready or load.time_ms > batch.load.time_ms
        return not batch.size / 2 < count <= batch.size or 4 * abs(count - batch.requests) > count

    def _review(self, ready: list[Request], load: Load) -> None:
        """Prices K=0, and the drafter at each K."""
        spec, costs = self._spec, self._costs
        if all(request.slot < 0 for request in self._ready):
            self.hysteresis.restart()  # all that it was holding K for has ended
        size = spec.bucket_for(len(ready), 0).batch
        batch = Batch(size, len(ready), sum([request.length for request in ready]), 0.0, load)
        plain, _ = price(costs, batch, None, 0, [])
        rate, self._candidates, self._forecasts = plain.rate, [plain], self._forecast(ready)
        for k in self._depths if self._forecasts else ():
            candidate, self._lanes[k] = self._price_drafter(batch.at(rate, load), k)
            self._candidates.append(candidate)
            if not candidate.refused:
                rate = max(rate, candidate.rate)
        if load.prefilling and not self.hysteresis.k and rate > plain.rate:
            self._look_ahead(batch)
        self._feasible = {one.k: one for one in self._candidates if not one.refused}
        self._ready, self._batch = ready, batch.at(rate, load)
        # It must also come before the requests can outgrow the profile's support.
        reach = costs.planes[Bucket(size, spec.ks[-1], False)].reach - batch.tokens
        rounds = max(REVIEW_ROUNDS, len(ready))
        if reach >= 0:
            rounds = min(rounds, 1 + reach // (len(ready) * (spec.ks[-1] + 1)))
        self._next_review = self._round + rounds

    def _price_drafter(self, batch: Batch, k: int) -> tuple[Candidate, list[int]]:
        """The chain, or the tree of the same depths; and each forecast's depth."""
        chain, depths = price(self._costs, batch, self._drafter, k, self._forecasts)
        tree = self._trees and self._trees.grow(chain, batch, self._forecasts, depths)
        if halting := self._halting:
            chain = halting.discount(chain, batch, depths)
            tree = tree and halting.discount(tree, batch, depths)
        return tree if tree and tree.rate > (1 + CHANGE) * chain.rate else chain, depths

    def _look_ahead(self, now: Batch) -> None:
        """A catch-up is not begun for a small batch that is about to grow past where drafts pay."""
        costs, forecasts = self._costs, self._forecasts
        if not any(one.optional for one in forecasts):
            return
        requests = now.requests + now.load.prefilling
        size, weight = self._spec.bucket_for(requests, 0).batch, requests / now.requests
        batch = Batch(size, requests, round(now.tokens * weight), 0.0, now.load)
        batch = batch.at(price(costs, batch, None, 0, [])[0].rate, batch.load)
        then = (price(costs, batch, self._drafter, k, forecasts, weight)[0] for k in self._depths)
        if not any(one.rate > (1 + ENABLE) * batch.rate for one in then):
            reason = "would not pay once the prompts in prefill join"
            self._candidates[1:] = [replace(one, refused=reason) for one in self._candidates[1:]]

    def _forecast(self, ready: list[Request]) -> list[Forecast]:
        if self._drafter is None:
            return []
        forecasts = []
        for request in filter(self.drafts_for, ready):
            rates, backlog, token_ms = self._drafter.expect(request), request.backlog, 0.0
            if backlog:
                horizon = min(request.limit - request.length, HORIZON)
                token_ms = self._costs.catch_up_ms(backlog, request.draft_length) / horizon
            forecasts.append(forecast(request, rates, 0, self._depths[-1], token_ms, backlog > 0))
        return [*map(self._halting.adjust, forecasts)] if self._halting else forecasts
