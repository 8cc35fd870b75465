"""The core's process for an early start: a child finishes the bundle whenever the core is idle."""

import time
from collections.abc import Callable

from engine.control.names import make_policy
from engine.core import process
from engine.core.loop import Core
from engine.core.messages import Level, Start
from engine.early import early_start
from engine.early.child import FAILED, PausableChild
from graphs.backends import no_progress
from graphs.build.early import EarlyStart
from graphs.build.prepared import Prepared, stored_profile
from graphs.bundle.priors import read_priors
from graphs.bundle.source import Bundle
from graphs.errors import UserError, warn
from graphs.runner import Runner

_QUIET_SECONDS = 1.0  # of idleness before the child goes on, and between two looks at it
_OTHER_BITS = 2  # the child's exit status


class Finisher(process.Preparer):
    def __init__(self) -> None:
        self._child: PausableChild | None = None
        self._idle_since: float | None = None

    def load(self, bundle: Bundle, start: Start) -> tuple[Prepared, Runner]:
        if not early_start(bundle, start):  # as for a release that is deployed later
            return super().load(bundle, start)
        self._bundle, self._start, self._early = bundle, start, EarlyStart(bundle, start.threads)
        loaded = self._early.load(start.kv_tokens, start.reserved_bytes)
        # Now, since a page that the core had written before the fork would be held twice.
        self._child = PausableChild(self._finish)
        return loaded

    def tend(self, core: Core) -> float | None:
        if (child := self._child) is None:
            return None
        if not core.idle:
            self._idle_since = None
            if not child.paused:
                child.pause()
                self._require_equal_bits(child.poll())
            return None
        if core.level == Level.UNLOADED:
            child.kill()  # it holds the draft's memory too
            self._child = None
        elif (status := child.poll()) is not None:
            self._child = None
            self._conclude(core, status)
        elif self._idle_since is None:
            self._idle_since = time.monotonic()
        elif child.paused and time.monotonic() >= self._idle_since + _QUIET_SECONDS:
            child.resume()
        return _QUIET_SECONDS

    def _finish(self, was_paused: Callable[[], bool]) -> int:
        """Runs in the child."""
        from engine.calibration import calibrate  # slow to import, and no request needs it

        try:
            if (prepared := self._early.finish(was_paused)) is None:
                return _OTHER_BITS
            if not prepared.priors:
                calibrate(self._bundle, prepared, no_progress)
        except (UserError, OSError) as error:
            warn(str(error))
            return FAILED
        return 0

    def _conclude(self, core: Core, status: int) -> None:
        self._require_equal_bits(status)
        bundle, start = self._bundle, self._start
        if status:
            warn("the check, profile and calibration are not finished; the next start goes on")
        if profile := stored_profile(bundle, start.threads):
            priors = read_priors(bundle)
            core.use(make_policy(start.policy, core.spec, profile.surface, priors, start.proposer))

    def _require_equal_bits(self, status: int | None) -> None:
        if status == _OTHER_BITS:
            raise process.OtherBits


if __name__ == "__main__":
    process.main(preparer=Finisher())
