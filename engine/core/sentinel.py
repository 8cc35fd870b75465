"""Steps a serving core, and looks for the faults that no round reports by itself."""

import numpy as np

from engine.core.loop import Core
from engine.core.messages import Alarm, Emitted, Failed, Level
from plugins.records import DRAW, Status

AUDIT_STEPS = 64  # between two audits of a device that queues, which each make the host wait


class Spoilt(Exception):
    """Nothing on the device can be trusted. These are the core's last words."""

    def __init__(self, events: list[Alarm | Failed]) -> None:
        self.events = events


class Sentinel:
    def __init__(self, core: Core) -> None:
        self._core, self._device, self._spec = core, core.runner.device, core.spec
        self._period = AUDIT_STEPS if self._device.queues else 1
        self._steps = self._dropped = 0
        self._unvouched: set[int] = set()  # keys that were sent tokens since the last audit
        self._excused = False  # whether a request broke the target too

    def step(self) -> list[Alarm | Emitted]:
        core, alarms = self._core, []
        try:
            events = core.step()
        except MemoryError:
            if not core.speculation:
                raise  # there is nothing left to give up
            return [self._alarm("allocator_failure", "memory ran out in a round", 1)]
        if dropped := core.counters.dropped - self._dropped:
            self._dropped += dropped
            alarms.append(self._alarm("stale_result", "a result was late or repeated", dropped))
        self._steps += 1
        ends = [event.status for event in events if event.status]
        self._excused |= Status.BROKEN in ends
        # No answer ends before it is vouched for.
        if ends or self._steps >= self._period:
            alarms += self.audit()
        else:
            self._unvouched.update([event.key for event in events])
        return [*alarms, *events]

    def audit(self) -> list[Alarm]:
        """Also due when a request is cancelled, as its slot's next owner would hide the damage."""
        if not self._steps:
            return []
        if wrong := self._core.runner.wrong_pages():
            detail = "the device's page table is not what was written to it"
            message = f"{detail}, so this answer cannot be trusted"
            failures = [Failed(key, "state_corrupt", message) for key in self._unvouched]
            raise Spoilt([self._alarm("page_table_corrupt", detail, wrong), *failures])
        broken, excused = self._broken_drafts(), self._excused
        self._steps, self._unvouched, self._excused = 0, set(), False
        if broken and not excused:
            return [self._alarm("draft_not_finite", "the draft's logits are not finite", broken)]
        return []

    def _broken_drafts(self) -> int:
        if not self._spec.draft or self._core.level == Level.UNLOADED:
            return 0
        rows = self._spec.slots * (self._spec.ks[-1] + 1)
        if broken := int(np.count_nonzero(self._device.read("draft.draws", rows)["broken"])):
            self._device.write("draft.draws", np.zeros(rows, DRAW))  # or they would count again
        return broken

    def _alarm(self, reason: str, detail: str, observed: int) -> Alarm:
        core = self._core
        if core.speculation:
            core.move_to(Level.DRAINING)
        return Alarm(reason, detail, observed, core.counters.rounds.total())
