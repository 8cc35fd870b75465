"""The stages of a deploy: which requests the new release gets, and the gate after each."""

import math
from collections import deque
from typing import Literal

from engine.cores.routing import Outcome
from engine.release.guards import CONFIDENCE, mean_and_error
from engine.release.state import Cause, Plan, Stage

LEAST_SAMPLES = 5  # on each side, for a comparison
_SAFETY = 3.0  # standard errors, to stop before the bound: this is looked at after every request
_SERVER_FAULTS = {"non_finite", "request_killed_core", "core_died"}


class Rollout:
    """Counts one stage. Its gate's `failure` or `verdict` is set once it is known."""

    def __init__(self, plan: Plan, stage: Stage) -> None:
        self.plan, self.stage, self.bound = plan, stage, int(getattr(plan, stage))
        self.sent = self.done = 0
        self.failure: Cause | None = None
        self.verdict: Literal["passed", "inconclusive"] | None = None if self.bound else "passed"
        self._owed = 0.0
        self._logs = {side: deque[float](maxlen=2000) for side in ("new", "old")}

    def takes(self) -> bool:
        """Whether the next request is the new release's."""
        if self.stage != "canary":
            return self.stage == "full"
        if self.verdict or self.sent >= self.bound:
            return False
        self._owed += self.plan.share
        if taken := self._owed > 1 - 1e-9:
            self._owed, self.sent = self._owed - 1, self.sent + 1
        return taken

    def shadowed(self, failure: Cause | None) -> None:
        self.failure = self.failure or failure
        if self.stage == "shadow":  # a copy may end in a later stage, and count only if it failed
            self.done += 1
            if self.done >= self.bound:
                self.verdict = "passed"

    def finished(self, new: bool, outcome: Outcome) -> None:
        if new and outcome.error in _SERVER_FAULTS:
            self.failure = Cause("candidate_error", f"a request failed with {outcome.error}", 1, 0)
        if self.stage == "shadow" or self.verdict:
            return
        if self.stage == "full":
            # One that was refused, or left before its first token, shows nothing of the release.
            self.done += new and outcome.error is None and outcome.ttft_ms is not None
            self.verdict = "passed" if self.done >= self.bound else None
            return
        self.done += new
        if outcome.tpot_ms:
            self._logs["new" if new else "old"].append(math.log(outcome.tpot_ms))
        if new:
            self._judge_canary()

    def slowdown(self) -> tuple[float, float] | None:
        """The log of the new release's time a token over the old one's, and its standard error."""
        if min(map(len, self._logs.values())) < LEAST_SAMPLES:
            return None
        (new, new_error), (old, old_error) = map(mean_and_error, self._logs.values())
        return new - old, math.hypot(new_error, old_error)

    def _judge_canary(self) -> None:
        ended, allowed = self.done >= self.bound, 1 + self.plan.margin
        if self.plan.skip_speed_gate:
            self.verdict = "passed" if ended else None
            return
        if (found := self.slowdown()) is None:
            self.verdict = "inconclusive" if ended else None
            return
        slower, error = found
        plainly = slower - _SAFETY * error > math.log(allowed) and self.done >= 2 * LEAST_SAMPLES
        if plainly or (ended and slower > max(math.log(allowed), CONFIDENCE * error)):
            detail = "the canary takes longer a token than the release that it would replace"
            self.failure = Cause("canary_slower", detail, math.exp(slower), allowed)
        elif ended:
            self.verdict = "passed" if slower <= math.log(allowed) else "inconclusive"
