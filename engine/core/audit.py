"""Steps a serving core, and raises the alarm at what the results' own audits find."""

from engine.core.loop import Core
from engine.core.messages import Alarm, Level, Published


class Auditor:
    def __init__(self, core: Core) -> None:
        self._core, self._dropped, self._broken = core, 0, 0

    def step(self) -> list[Alarm | Published]:
        core, counters, alarms = self._core, self._core.counters, list[Alarm | Published]()
        try:
            events = core.step()
        except MemoryError:
            if not core.speculation:
                raise  # there is nothing left to give up
            return [self._alarm("allocator_failure", "memory ran out in a round", 1)]
        if dropped := counters.dropped - self._dropped:
            alarms.append(self._alarm("stale_result", "a result was late or repeated", dropped))
        if broken := counters.broken_drafts - self._broken:
            detail = "the draft's logits are not finite"
            alarms.append(self._alarm("draft_not_finite", detail, broken))
        self._dropped, self._broken = self._dropped + dropped, self._broken + broken
        return [*alarms, Published(events)] if events else alarms

    def last_words(self) -> Alarm:
        """After `PageTableCorrupt`. No token of that launch was sent, so every answer can go on."""
        detail = "the device's page table is not what was written to it"
        return self._alarm("page_table_corrupt", detail, 1)

    def _alarm(self, reason: str, detail: str, observed: int) -> Alarm:
        core = self._core
        if core.speculation:
            core.move_to(Level.DRAINING)
        return Alarm(reason, detail, observed, core.counters.rounds.total())
