"""One request's answer as it grows: its text, and all else trimmed to agree with the text."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from engine.core.messages import Emitted, Logprob
from engine.text.calls import CallParser, CallPiece, joined
from engine.text.detokenizer import Detokenizer
from engine.text.stops import StopMatcher
from engine.text.thoughts import ThoughtParser
from plugins.records import Status


class Delta(NamedTuple):
    text: str = ""
    tokens: Sequence[int] = ()
    logprobs: Sequence[Logprob] = ()
    reasoning: str = ""
    calls: Sequence[CallPiece] = ()


class Answer:
    def __init__(
        self,
        detokenizer: Detokenizer,
        stops: list[str],
        min_tokens: int,
        prompt_tokens: int,
        stand_ins: Mapping[int, str],
        thoughts: ThoughtParser | None = None,
        calls: CallParser | None = None,
    ) -> None:
        """Text passes the thoughts' parser, then the stop strings, then the calls' parser."""
        self._detokenizer, self._stops = detokenizer, StopMatcher(stops)
        self._thoughts, self._parser = thoughts, calls
        self._stand_ins, self._unseen = stand_ins, dict.fromkeys(map(ord, stand_ins.values()))
        self._min_tokens, self._thought = min_tokens, ""  # what no delta has had yet
        self._said: list[str] = []
        self._reasoned: list[str] = []
        self._calls: list[CallPiece] = []
        self.prompt_tokens = prompt_tokens
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []  # from the prompt's second token
        self.rounds = self.drafted = self.accepted = self.cached_tokens = 0
        self.reasoning_tokens, self._thinking = 0, False  # with the tags around a thought
        self.finish_reason: str | None = None

    @property
    def text(self) -> str:
        return "".join(self._said)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoned)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        whole = call_deltas(self._calls)
        return [{name: call[name] for name in ("id", "type", "function")} for call in whole]

    @property
    def whole(self) -> Delta:
        return Delta(self.text, self.tokens, self.logprobs, self.reasoning, self._calls)

    @property
    def stop_string(self) -> str:
        """The one that ended it, if one did."""
        return self._stops.stop

    def extend(self, event: Emitted) -> Delta:
        """Token by token, so that the end falls where it would without speculation."""
        tokens, status, text = event.tokens, event.status, ""
        for kept, token in enumerate(tokens, start=1):
            self.tokens.append(token)
            if kept < len(tokens) or status != Status.STOPPED:
                text += self._match(self._stand_ins.get(token) or self._detokenizer.push(token))
            if self._stops.matched:
                tokens = tokens[:kept]
                break
        logprobs = event.logprobs[: len(tokens)] if event.logprobs else ()
        self.logprobs += logprobs
        if not self.rounds:  # a core that takes the request up later knows nothing of it
            self.cached_tokens = event.cached_tokens
        self.rounds += 1
        if event.drafted:
            self.drafted += event.drafted
            self.accepted += min(event.accepted, len(tokens))
        if status or self._stops.matched:
            text += self._end("length" if status == Status.LENGTH else "stop")
        return self._delta(text, tokens, logprobs)

    def finish(self, reason: str) -> Delta:
        """Ends the answer, and gives up what was being held back."""
        return self._delta(self._end(reason), (), ())

    def _end(self, reason: str) -> str:
        rest = "" if self._stops.matched else self._match(self._detokenizer.finish(), last=True)
        self.finish_reason = "stop" if self._stops.matched else reason
        return rest + self._stops.finish()

    def _delta(self, text: str, tokens: Sequence[int], logprobs: Sequence[Logprob]) -> Delta:
        thought, self._thought = self._thought, ""
        calls: list[CallPiece] = []
        if self._unseen:
            text, thought = text.translate(self._unseen), thought.translate(self._unseen)
        if self._parser:
            text, calls = self._parser.push(text, last=self.finish_reason is not None)
            self._calls += calls
            if self._calls and self.finish_reason == "stop":
                self.finish_reason = "tool_calls"
        self._said.append(text)
        if thought:
            self._reasoned.append(thought)
        return Delta(text, tokens, logprobs, thought, calls)

    def _match(self, text: str, last: bool = False) -> str:
        if self._thoughts:
            thought, text = self._thoughts.push(text, last)
            self._thought += thought
            if thought or self._thinking:
                self._thinking = not text
                self.reasoning_tokens = len(self.tokens) - (not thought and bool(text))
        return self._stops.push(text, len(self.tokens) > self._min_tokens)


def call_deltas(pieces: Sequence[CallPiece]) -> list[dict[str, Any]]:
    """In OpenAI's shape, one for each call: its clients merge no two within a chunk."""
    deltas = []
    for call in joined(pieces):
        function = {"arguments": call.arguments}
        delta: dict[str, Any] = {"index": call.number, "function": function}
        if call.id:
            delta |= {"id": call.id, "type": "function"}
            delta["function"] = {"name": call.name} | function
        deltas.append(delta)
    return deltas
