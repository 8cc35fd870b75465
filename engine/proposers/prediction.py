"""Drafts from a request's `prediction`: text that the client expects the answer to repeat."""

from engine.control.proposer import MOST_CUE, Proposer, Track
from engine.request import Request

_LENGTHS = (1, 2, 3, 4, 6, 8, 16, 32)  # of the answer's ends that are searched for


class _Track(Track):
    """Follows the prediction while the answer does, and finds its place again after an edit.

    The place is where the longest end of the answer occurs; of several, the nearest to the
    *anchor*, where the two last ran together. Like lookup, it scores every guess, drafted or not.
    """

    def __init__(self, request: Request, places: int) -> None:
        super().__init__(request, places)
        # A character for each token, so that `str.find` does the searching and needs no index.
        self._text = _spelt(request.prediction)
        self._seen, self._at, self._anchor = request.prompt_length, 0, 0
        self._cue = 1 if self._text else 0

    def draft(self, depth: int) -> list[int]:
        return self.request.prediction[self._at : self._at + depth]

    def cue(self) -> int:
        request = self.request
        while self._text and self._seen < request.length:
            self._seen += 1
            self._read(request.tokens[self._seen - 1])
        return self._cue

    def _read(self, token: int) -> None:
        right = self._cue and self.request.prediction[self._at] == token
        if self._cue:
            (self.history.accepted if right else self.history.rejected)[self._cue - 1] += 1
        if right and self._at + 1 < len(self._text):
            self._at, self._cue = self._at + 1, min(self._cue + 1, MOST_CUE)
            if self._cue == MOST_CUE:
                self._anchor = self._at
        else:
            self._find_place()

    def _find_place(self) -> None:
        start = max(self.request.prompt_length, self._seen - _LENGTHS[-1])
        answer, self._cue = _spelt(self.request.tokens[start : self._seen]), 0
        for length in _LENGTHS:
            if length > len(answer) or (at := self._after(answer[-length:])) is None:
                return
            self._at, self._cue = at, min(length, MOST_CUE)

    def _after(self, end: str) -> int | None:
        """The position after the occurrence that is nearest to the anchor, if a token is there."""
        text, anchor = self._text, self._anchor
        starts = text.find(end, max(0, anchor - len(end)), -1), text.rfind(end, 0, anchor)
        found = (start + len(end) for start in starts if start >= 0)
        return min(found, key=lambda at: abs(at - anchor), default=None)


def _spelt(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))


class PredictionProposer(Proposer):
    name, track_type, places = "prediction", _Track, MOST_CUE
    prior = (0.15, 0.35, 0.5, 0.65, 0.75, 0.8, 0.85, 0.95)  # by the length of the match

    def observe(self, requests: list[Request], verdicts: list[int]) -> None:
        """Its guesses are scored as their tokens arrive."""
