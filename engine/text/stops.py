"""Finds stop strings in a stream, and holds back text that may turn out to begin one."""

from bisect import bisect_right
from collections.abc import Iterable


class StopMatcher:
    """Each character is held and let go once, so its cost hardly depends on the stop strings."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(sorted(stops))
        self._held = ""  # the longest ending of the text that a stop string could continue
        self.matched, self.stop = False, ""  # whether one has been met, and which

    def push(self, text: str, armed: bool = True) -> str:
        """The text that is now certain. While not `armed`, a stop string is text like any other."""
        if not self._stops:
            return text
        held, whole, met = self._held, self._held + text, list[tuple[int, str]]()
        for end, character in enumerate(text, len(held) + 1):
            held += character
            if armed and held.endswith(self._stops):
                met += ((end - len(stop), stop) for stop in self._stops if held.endswith(stop))
            while held and not self._may_continue(held):
                held = held[1:]
        start, self.stop = min(met, default=(len(whole) - len(held), ""))
        self.matched, self._held = bool(met), "" if met else held
        return whole[:start]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held

    def _may_continue(self, text: str) -> bool:
        after = bisect_right(self._stops, text)
        return after < len(self._stops) and self._stops[after].startswith(text)
