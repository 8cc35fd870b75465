"""One request's answer as it grows: its text, and all else trimmed to agree with the text."""

from typing import NamedTuple

from engine.core.messages import Emitted, Logprob
from engine.front.detokenizer import Detokenizer
from engine.front.stops import StopMatcher
from plugins.records import Status


class Delta(NamedTuple):
    text: str
    tokens: list[int]


class Answer:
    def __init__(
        self, detokenizer: Detokenizer, stops: list[str], min_tokens: int, prompt_tokens: int
    ) -> None:
        self._detokenizer, self._stops = detokenizer, StopMatcher(stops)
        self._min_tokens = min_tokens
        self._pieces: list[str] = []
        self.prompt_tokens = prompt_tokens
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []
        self.rounds = self.drafted = self.accepted = self.cached_tokens = 0
        self.finish_reason: str | None = None

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def extend(self, event: Emitted) -> Delta:
        """Token by token, so that the end falls where it would without speculation."""
        start, text = len(self.tokens), ""
        for count, token in enumerate(event.tokens, start=1):
            self.tokens.append(token)
            if not (event.status == Status.STOPPED and count == len(event.tokens)):
                text += self._match(self._detokenizer.push(token))
            if self._stops.matched:
                break
        kept = len(self.tokens) - start
        self.logprobs += (event.logprobs or [])[:kept]
        self.cached_tokens = event.cached_tokens
        self.rounds += 1
        self.drafted += event.drafted
        self.accepted += min(event.accepted, kept)
        self._pieces.append(text)
        if self._stops.matched or event.status != Status.RUNNING:
            text += self.finish("length" if event.status == Status.LENGTH else "stop")
        return Delta(text, self.tokens[start:])

    def finish(self, reason: str) -> str:
        """Ends the answer, and returns the text that was being held back."""
        rest = "" if self._stops.matched else self._match(self._detokenizer.finish())
        rest += self._stops.finish()
        self._pieces.append(rest)
        self.finish_reason = "stop" if self._stops.matched else reason
        return rest

    def _match(self, text: str) -> str:
        return self._stops.push(text, armed=len(self.tokens) > self._min_tokens)
