"""Drafts with no model: what followed an earlier occurrence of the request's last tokens."""

from collections.abc import Sequence

import numpy as np

from engine.control.acceptance import History
from engine.control.proposer import MOST_CUE, Proposer, Track
from engine.request import Request, Submit
from graphs.build.agreement import Answer
from graphs.sampling import Sampling

_DIGIT = 20  # bits. Larger token ids could only make a guess worse
_ORDER = 3  # suffixes up to this long are indexed; longer matches grow from them
_TAIL = 128  # of a prompt's tokens are read one by one, to find the match that it ends in


class Lookup(Track):
    """Each token costs one comparison while a match goes on, and three look-ups at most if not.

    `tokens[source - match : source]` equals the last `match` tokens, so `tokens[source]` is the
    guess. Every guess is scored when its token arrives, whether or not it was ever drafted. So
    lookup's acceptance is known without running it.
    """

    def __init__(self, request: Request, places: int) -> None:
        super().__init__(request, MOST_CUE)
        self._tokens = request.tokens  # the request's own list, which only grows
        self._after: dict[int, int] = {}  # by suffix, the position after an occurrence
        self._seen = self.source = self.match = 0
        if request.prompt_length > 2 * _TAIL:
            self._index(request.prompt_length - _TAIL)
        self.cue(request.prompt_length)
        self.history = History(MOST_CUE)  # guesses at the prompt say nothing of the answer

    def draft(self, depth: int) -> list[int]:
        drafts = self._tokens[self.source : self.source + depth]
        # A match that runs into the end is a repeating pattern, which is taken to go on.
        return drafts if len(drafts) == depth else (drafts * depth)[:depth]

    def cue(self, end: int = 0) -> int:
        """Reads the new tokens, or those up to `end`. The cue is the length of the match."""
        end = end or self.request.length
        tokens, after, source, match = self._tokens, self._after, self.source, self.match
        accepted, rejected = self.history.accepted, self.history.rejected
        for position in range(self._seen, end):
            token = tokens[position]
            if match:
                place = match - 1 if match < MOST_CUE else MOST_CUE - 1
                if tokens[source] == token:
                    accepted[place] += 1
                    source += 1
                    match += 1
                    if match >= _ORDER:
                        continue  # all three suffixes occurred before, so they are indexed
                else:
                    rejected[place] += 1
                    match = 0
            # A suffix's key has a digit for each token. Only a missing token gives a zero.
            one, following = token + 1, position + 1
            two = one + (tokens[position - 1] + 1 << _DIGIT) if position else -1
            three = (
                two + (tokens[position - 2] + 1 << 2 * _DIGIT) if position > 1 else -2 - position
            )
            if (found := after.setdefault(three, following)) != following:
                source, match = found, 3
            elif (found := after.setdefault(two, following)) != following:
                if match < 2:
                    source, match = found, 2
            elif not match and one in after:
                source, match = after[one], 1
            after[one] = following
        self._seen, self.source, self.match = end, source, match
        return match if match < MOST_CUE else MOST_CUE

    def _index(self, end: int) -> None:
        """Enters the suffixes up to `end` as `cue` would, several times as fast."""
        one, following = np.array(self._tokens[:end], np.int64) + 1, [*range(1, end + 1)]
        two = one[1:] + (one[:-1] << _DIGIT)
        three = two[1:] + (one[:-2] << 2 * _DIGIT)
        self._after.update(zip(one.tolist(), following, strict=True))
        for keys in (two, three):  # backwards, so that the first occurrence stays
            self._after.update(zip(keys[::-1].tolist(), reversed(following), strict=False))
        self._seen = end


class LookupProposer(Proposer):
    name, track_type, preference, places = "lookup", Lookup, 1, MOST_CUE
    prior = (0.2, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.9)  # by the length of the match

    def observe(self, requests: list[Request], verdicts: list[int]) -> None:
        """Its guesses are scored as their tokens arrive."""

    def calibrate(self, prompts: list[list[int]], answers: Sequence[Answer]) -> History:
        total = History(MOST_CUE)
        for prompt, answer in zip(prompts, answers, strict=True):
            answered = Submit(0, prompt, Sampling(max_tokens=1), output=answer.tokens)
            lookup = Lookup(Request(answered, self.spec.max_context, (0, 0)), MOST_CUE)
            lookup.history = total
            lookup.cue()
        return total
