"""The choices of a chat or a completion: whole, and as the chunks of a stream."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from engine.core.messages import Logprob
from engine.server.generation import Generation
from engine.server.http.openai.bodies import Options
from engine.server.writer import encoded
from engine.text.answer import Delta, call_deltas
from engine.text.jobs import Job, Jobs

Json = dict[str, Any]
_ROLE: Json = {"role": "assistant", "content": ""}


def usage(generations: list[Generation], n: int) -> Json:
    """A prompt counts once, however many answers it has."""
    answers = [generation.answer for generation in generations]
    prompt = sum([answer.prompt_tokens for answer in answers[::n]])
    completion = sum([len(answer.tokens) for answer in answers])
    cached = sum([answer.cached_tokens for answer in answers[::n]])
    reasoning = sum([answer.reasoning_tokens for answer in answers])
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }


class ResponseBuilder:
    """For one request."""

    _PREFIX = _WHOLE = _CHUNK = ""

    def __init__(self, jobs: Jobs, options: Options, streams: bool, model: str = "") -> None:
        self._jobs, self._options, self.streams = jobs, options, streams
        self.head: Json = {
            "id": f"{self._PREFIX}-{secrets.token_hex(12)}",
            "object": self._CHUNK if streams else self._WHOLE,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": jobs.bundle.manifest.id[:16],
        }

    def openings(self, count: int) -> list[Json]:
        """The choices with which a stream begins, before any token."""
        return []

    def echoes(self, index: int) -> bool:
        """Whether this choice's next chunk begins with its prompt."""
        return False

    def whole(self, index: int, generation: Generation) -> Json:
        answer = generation.answer
        delta = Delta(answer.text, answer.tokens, answer.logprobs)
        return self.chunk(index, generation, delta, answer.finish_reason)

    def chunk(self, index: int, generation: Generation, delta: Delta, finish: str | None) -> Json:
        choice = self._choice(index, generation, delta)
        choice["index"], choice["finish_reason"] = index, finish
        if self._options.return_token_ids:
            choice["token_ids"] = delta.tokens
        return choice

    def _choice(self, index: int, generation: Generation, delta: Delta) -> Json:
        raise NotImplementedError


class ChatBuilder(ResponseBuilder):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def openings(self, count: int) -> list[Json]:
        # OpenAI's client would count twice any logprobs that came with the role.
        empty = {"delta": _ROLE, "logprobs": None, "finish_reason": None}
        return [{"index": index} | empty for index in range(count)]

    def whole(self, index: int, generation: Generation) -> Json:
        choice, answer = super().whole(index, generation), generation.answer
        message = choice["message"] = _ROLE | choice.pop("delta") | _reasoning(answer.reasoning)
        if calls := answer.tool_calls:
            message["content"], message["tool_calls"] = answer.text or None, calls
        return choice

    def _choice(self, index: int, generation: Generation, delta: Delta) -> Json:
        said: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            said |= _reasoning(delta.reasoning)
        if delta.calls:
            said["tool_calls"] = call_deltas(delta.calls)
        if generation.job.sampling.logprobs is None:
            return {"delta": said, "logprobs": None}
        content = logprob_entries(self._jobs, delta.tokens, delta.logprobs)
        return {"delta": said, "logprobs": {"content": content}}


def logprob_entries(jobs: Jobs, tokens: Sequence[int], logprobs: Sequence[Logprob]) -> list[Any]:
    def entry(token: int, logprob: float) -> Json:
        raw = list(jobs.spellings.bytes_of(token))
        return {"token": jobs.spellings.text_of(token), "logprob": logprob, "bytes": raw}

    return [
        encoded(
            entry(token, one.logprob)
            | {"top_logprobs": list(map(entry, one.top_tokens, one.top_logprobs))}
        )
        for token, one in zip(tokens, logprobs, strict=True)
    ]


def _reasoning(text: str) -> Json:
    """Clients know it by either name."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


class CompletionBuilder(ResponseBuilder):
    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, jobs: Jobs, options: Options, streams: bool, model: str = "") -> None:
        super().__init__(jobs, options, streams, model)
        self._offsets: dict[int, int] = {}  # of each choice's next token
        self._echoed: tuple[Job, str, Json, int] | None = None  # the last prompt, as `_echo` has it

    def echoes(self, index: int) -> bool:
        return self._options.echo and index not in self._offsets

    def _choice(self, index: int, generation: Generation, delta: Delta) -> Json:
        job = generation.job
        text, before, at = "", dict[str, list[Any]](), self._offsets.get(index, len(job.text))
        if self.echoes(index):
            text, before, at = self._echo(generation)
        own, self._offsets[index] = self._logprobs(job, delta.tokens, delta.logprobs, at)
        logprobs = {name: before.get(name, []) + column for name, column in own.items()}
        return {"text": text + delta.text, "logprobs": logprobs or None}

    def _echo(self, generation: Generation) -> tuple[str, Json, int]:
        """A prompt's text, its logprobs and where they end. They serve all of its choices."""
        job = generation.job
        if self._echoed is None or self._echoed[0] is not job:
            decode, scores = self._jobs.prompts.tokenizer.decode, generation.answer.prompt_logprobs
            text = job.text or decode(job.prompt, skip_special_tokens=False)
            self._echoed = (job, text, *self._logprobs(job, job.prompt, [None, *scores], 0))
        return self._echoed[1:]

    def _logprobs(
        self, job: Job, tokens: Sequence[int], logprobs: Sequence[Logprob | None], at: int
    ) -> tuple[Json, int]:
        """For tokens that begin `at` a character; and where they end."""
        if job.sampling.logprobs is None:
            return {}, at
        text_of, offsets = self._jobs.spellings.text_of, []
        for token in tokens:
            offsets.append(at)
            at += self._jobs.characters_of(token, job)

        def top(token: int, one: Logprob) -> object:
            found = zip([*one.top_tokens, token], [*one.top_logprobs, one.logprob], strict=True)
            return encoded({text_of(other): logprob for other, logprob in found})

        columns = {
            "tokens": list(map(text_of, tokens)),
            "token_logprobs": [one and one.logprob for one in logprobs],
            "top_logprobs": [one and top(t, one) for t, one in zip(tokens, logprobs, strict=True)],
            "text_offset": offsets,
        }
        return columns, at
