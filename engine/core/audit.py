"""Steps a serving core, and raises the alarm at what the results' own audits find."""

from engine.core.loop import Core
from engine.core.messages import Alarm, Level, Published
from engine.core.outbox import Outbox


class Auditor:
    def __init__(self, core: Core, outbox: Outbox | None = None) -> None:
        self._core, self._dropped, self._broken = core, 0, 0
        self._outbox, self._waiting = outbox or Outbox(), 0

    def step(self) -> list[Alarm | Published]:
        """What to send to the front."""
        core, counters, alarms = self._core, self._core.counters, []
        scheduler = core.scheduler
        if len(scheduler.waiting) > self._waiting and (held := self._outbox.flush()):
            return [*held]  # before a prompt is read, which may take long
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
        self._waiting = len(scheduler.waiting)
        steady = len(events) == len(scheduler.running) > 0 and not alarms
        return [*alarms, *self._outbox.put(events, steady)]

    def last_words(self) -> Alarm:
        """After `PageTableCorrupt`. No token of that launch was sent, so every answer can go on."""
        detail = "the device's page table is not what was written to it"
        return self._alarm("page_table_corrupt", detail, 1)

    def _alarm(self, reason: str, detail: str, observed: int) -> Alarm:
        core = self._core
        if core.speculation:
            core.move_to(Level.DRAINING)
        return Alarm(reason, detail, observed, core.counters.rounds.total())
