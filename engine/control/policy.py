"""What every policy offers the loop, and the simple ones: `off`, `fixed:K` and `schedule:`."""

from collections import deque
from collections.abc import Sequence

from engine.control.costs import Costs
from engine.control.decisions import PLAIN, Action, Candidate, Decision, Load, Observation, Proposer
from engine.core.messages import RemoteStats
from engine.core.requests import Request

KEPT_DECISIONS = 64


class Policy:
    def __init__(self, costs: Costs | None) -> None:
        self.costs = costs  # None if there is no profile
        self.epoch = 0
        self.decisions: deque[Decision] = deque(maxlen=KEPT_DECISIONS)
        self.may_draft = False  # whether it ever uses the draft model
        self.drafting = False  # whether it would for a request that came now
        self.saturated = False

    def admit(self, request: Request) -> None:
        """Told of each request that may speculate, before its prefill."""

    def choose(self, ready: list[Request], load: Load) -> Action:
        """May also set how deep each request goes."""
        raise NotImplementedError

    def promises(self) -> list[Candidate]:
        """At the last choice: what stands, and then lookup's offer if it made one."""
        return []

    def remote_stats(self) -> RemoteStats | None:
        return None

    def guided_k(self, action: Action) -> int:
        """How many drafts a request with a grammar may bring to a round of this action."""
        return action.k

    def observe(self, seen: Observation) -> None:
        if seen.epoch == self.epoch:
            self._learn(seen)

    def new_epoch(self) -> None:
        """Rounds that were launched before this teach nothing."""
        self.epoch += 1

    def quiesce(self) -> None:
        """Takes no more proposals from outside, until the next epoch."""

    def _learn(self, seen: Observation) -> None:
        if self.costs:
            self.costs.observe(seen)


class Schedule(Policy):
    """K by the number of requests in the round, from one. The last serves any more."""

    def __init__(
        self, ks: Sequence[int], proposer: Proposer = "model", costs: Costs | None = None
    ) -> None:
        super().__init__(costs)
        self._actions = [Action(proposer, k) if k else PLAIN for k in ks]
        self.may_draft = proposer == "model" and any(ks)
        self.drafting = self._actions[0].proposer == "model"

    def choose(self, ready: list[Request], load: Load) -> Action:
        action = self._actions[min(len(ready), len(self._actions)) - 1]
        self.drafting = action.proposer == "model"
        return action


class Fixed(Schedule):
    def __init__(self, k: int, proposer: Proposer = "model", costs: Costs | None = None) -> None:
        super().__init__([k], proposer, costs)
