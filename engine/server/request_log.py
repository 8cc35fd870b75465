"""What the log says of each request, and of them all while the server is busy."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from engine.core.messages import AskStats
from engine.server.generation import Generation, Generator, count_tokens
from engine.server.log import Log
from engine.text.errors import RequestError

SUMMARY_SECONDS = 10
MAX_LOGGED_TOKENS = 4096  # of a prompt's end, as decoding them holds up the event loop
_LONGEST_NAME = 200  # characters of an id, a path or an origin, which a client chooses
_LONGEST_ANSWER = 4 * MAX_LOGGED_TOKENS
_STATS_SECONDS = 1


class RequestLog:
    def __init__(self, generator: Generator, log: Log) -> None:
        self._generator, self.log = generator, log

    def write(
        self,
        asked: Mapping[str, object],
        generations: Sequence[Generation] = (),
        error: RequestError | None = None,
        total_ms: float | None = None,
    ) -> None:
        """`asked` is what the transport knows of a request that has ended."""
        if self.log.settings.log_level != "info":
            return
        fields: dict[str, Any] = {
            name: value[:_LONGEST_NAME] if isinstance(value, str) else value
            for name, value in asked.items()
        }
        if error := error or next((one.error for one in generations if one.error), None):
            fields |= {"error": error.code, "field": error.field and error.field[:_LONGEST_NAME]}
        if generations:
            fields |= _figures(generations)
        fields["total_ms"] = _rounded(total_ms)
        if self.log.settings.log_prompts:
            # An error's message may quote the request.
            fields["message"] = str(error)[:_LONGEST_ANSWER] if error else None
            fields |= self._texts(generations[0]) if generations else {}
        self.log.event("request", fields)

    def _texts(self, generation: Generation) -> dict[str, str]:
        tokenizer, end = self._generator.jobs.prompts.tokenizer, generation.job.prompt
        return {
            "prompt": tokenizer.decode(end[-MAX_LOGGED_TOKENS:], skip_special_tokens=False),
            "answer": generation.answer.text[:_LONGEST_ANSWER],
        }

    async def summarize(self) -> None:
        """For ever. It reads what the answers hold, so that a token costs it nothing."""
        before, began = self._totals(), time.monotonic()
        while True:
            await asyncio.sleep(SUMMARY_SECONDS)
            after, now = self._totals(), time.monotonic()
            if after != before or self._generator.in_flight:
                self.log.event("summary", _rates(after - before, now - began) | await self._load())
            before, began = after, now

    def _totals(self) -> Counter[str]:
        totals = self._generator.ended.copy()
        for generation in self._generator.in_flight:
            count_tokens(generation.answer, totals)
        return totals

    async def _load(self) -> dict[str, Any]:
        core = self._generator.core
        with contextlib.suppress(TimeoutError, RequestError):  # its last figures must do
            await asyncio.wait_for(core.ask(AskStats()), _STATS_SECONDS)
        if not (stats := core.stats):
            return {"trouble": core.trouble}
        return {
            "running": stats.running,
            "waiting": stats.waiting,
            "kv_used": round(stats.pages.used / stats.pages.total, 3),
            "speculation": "on" if stats.speculation else "off",
            "trouble": core.trouble,
        }


def _figures(generations: Sequence[Generation]) -> dict[str, Any]:
    answers = [one.answer for one in generations]
    prompts = [one.answer for one in generations if not one.choice]  # each counts once
    firsts = [one.ttft_ms for one in generations if one.ttft_ms is not None]
    return {
        "finish": "+".join(sorted({one.finish_reason or "error" for one in answers})),
        "choices": len(answers) if len(answers) > 1 else None,
        "prompt_tokens": sum(one.prompt_tokens for one in prompts),
        "cached_tokens": sum(one.cached_tokens for one in prompts),
        "completion_tokens": sum(len(one.tokens) for one in answers),
        "drafted": sum(one.drafted for one in answers),
        "accepted": sum(one.accepted for one in answers),
        "ttft_ms": _rounded(min(firsts, default=None)),
    }


def _rates(counts: Counter[str], seconds: float) -> dict[str, Any]:
    return {
        "finished": counts["answers"],
        "prompt_tokens_per_s": _rounded(counts["prompt"] / seconds),
        "tokens_per_s": _rounded(counts["output"] / seconds),
        "acceptance": round(counts["accepted"] / counts["drafted"], 3)
        if counts["drafted"]
        else None,
    }


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 1)
