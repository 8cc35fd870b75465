"""How often a draft is accepted at each depth, among the drafts that reached that depth."""

from plugins.records import MAX_K

PRIOR = 0.7  # hopeful, so that a new server tries speculation and finds out
PRIOR_WEIGHT = 4.0  # in drafts
DECAY = 0.98  # for each request in a round: the last fifty or so count


class Acceptance:
    def __init__(self) -> None:
        self._reached = [0.0] * MAX_K
        self._accepted = [0.0] * MAX_K

    def observe(self, depth: int, accepted: int) -> None:
        for place in range(MAX_K):
            if place >= depth and not self._reached[place]:
                break
            reached = place < depth and place <= accepted
            self._reached[place] = DECAY * self._reached[place] + reached
            self._accepted[place] = DECAY * self._accepted[place] + (place < accepted)

    def expected_tokens(self, deepest: int) -> list[float]:
        """What a request emits in a round, for each K up to `deepest`."""
        expected, rate, survival = [1.0], PRIOR, 1.0
        for place in range(deepest):
            # A depth that is seldom reached is taken to be like the one before it.
            rate = (self._accepted[place] + PRIOR_WEIGHT * rate) / (
                self._reached[place] + PRIOR_WEIGHT
            )
            survival *= rate
            expected.append(expected[-1] + survival)
        return expected
