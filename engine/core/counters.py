"""What a core has done since it started."""

from collections import Counter


class Counters:
    def __init__(self, deepest: int) -> None:
        self.rounds_by_k: Counter[int] = Counter()
        self.reached = [0] * deepest
        self.accepted = [0] * deepest
        self.tokens = 0
        self.prefills = 0

    def count_lane(self, depth: int, accepted: int, emitted: int) -> None:
        self.tokens += emitted
        # Each emitted token within the depth is one draft's verdict. Later drafts had none.
        for place in range(min(depth, emitted)):
            self.reached[place] += 1
            self.accepted[place] += place < accepted
