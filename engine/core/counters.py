"""What a core has done since it started."""

from collections import Counter

from engine.control.acceptance import VERDICT


class Counters:
    def __init__(self, deepest: int) -> None:
        self.rounds_by_k: Counter[int] = Counter()
        self.rounds_by_proposer: Counter[str] = Counter()
        self.prefills = self.dropped = 0
        self.verdicts = [0] * VERDICT**2  # how many lanes had each
        self._depths = range(1, deepest + 1)

    @property
    def reached(self) -> list[int]:
        return [sum(self.verdicts[depth * VERDICT :]) for depth in self._depths]

    @property
    def accepted(self) -> list[int]:
        totals = [sum(self.verdicts[accepted::VERDICT]) for accepted in range(VERDICT)]
        return [sum(totals[depth:]) for depth in self._depths]
