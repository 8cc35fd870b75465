"""Measures how the time and memory that a request takes grow with its size, below the limits."""

import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from engine.core.messages import Emitted, Logprob
from engine.grammars.matcher import Matcher
from engine.server.http.openai.bodies import parse_chat, parse_completion
from engine.server.http.openai.choices import CompletionBuilder
from engine.server.writer import encode
from engine.text.jobs import Job, Jobs
from engine.text.request import Request
from engine.workers import Nursery
from graphs import host
from graphs.bundle.source import Bundle
from tools.cli import run
from tools.flags import bundle_argument, option, saves_report
from tools.load.inputs import chain, chat, fitting, properties, text
from tools.stats import median_and_range
from tools.tables import print_table

FORMAT_VERSION = 1
_ANSWER_TOKENS = 512


def _tools(count: int) -> dict[str, Any]:
    functions = [{"name": f"f{at}", "parameters": properties(1)} for at in range(count)]
    tools = [{"type": "function", "function": function} for function in functions]
    return chat(tools=tools, tool_choice="required")


# Each has its usual size, and makes a body of any size.
WORKS: dict[str, tuple[int, Callable[[int], dict[str, Any]]]] = {
    "Messages": (50, lambda n: chat(messages=[{"role": "user", "content": "How so?"}] * n)),
    "Words of a prompt": (700, lambda n: text(prompt="the " * n)),
    "Prompts of 500 words": (25, lambda n: text(prompt=["the " * 500] * n)),
    "Tools": (12, _tools),
    "Properties of a schema": (100, lambda n: chat(**fitting(properties(n)))),
    "Chained $refs": (25, lambda n: chat(**fitting(chain(n, lambda to: {"items": to})))),
    "Choices": (1000, lambda n: chat(choice=[f"{at * 7919:x}" for at in range(n)])),
    "Alternatives of a regex": (1000, lambda n: chat(regex="|".join(map(hex, range(n))))),
    "Biased tokens": (4000, lambda n: text(logit_bias=dict.fromkeys(range(n), 1))),
    "Characters of 32 stop strings": (
        100,
        lambda n: text(stop=[f"{' ' * n}{at}" for at in range(32)]),
    ),
    "Echoed tokens, 20 logprobs": (700, lambda n: text(prompt=[9] * n, echo=True, logprobs=20)),
}


class _Parts:
    """All that a request passes through but the model, in one process."""

    def __init__(self, bundle: Bundle) -> None:
        self.jobs = Jobs(bundle)
        self.matcher = Matcher(bundle.tokenizer_json, bundle.spec.vocab, bundle.text.eos_tokens)
        self.handle(json.dumps(chat(regex="a")).encode())  # what is done once is not counted
        self.jobs.prompts.encode_request(Request(prompt="the " * bundle.spec.max_context))

    def handle(self, body: bytes) -> None:
        parsed = (parse_chat if b'"messages"' in body[:12] else parse_completion)(body)
        job = self.jobs.make_all(parsed.requests)[0]
        if job.grammar:
            self.matcher.compile(job.grammar)
        if job.stops or job.prompt_logprobs:
            self._answer(job, parsed.options)

    def _answer(self, job: Job, options: Any) -> None:
        answer, [space] = self.jobs.answer(job), self.jobs.prompts.tokenizer.encode(" ").ids[-1:]
        for _ in range(_ANSWER_TOKENS * bool(job.stops)):
            answer.extend(Emitted(0, [space], 0, 0, 0, None))
        for at in range(len(job.prompt) - 1):
            answer.prompt_logprobs.append(Logprob(-1.0, (*range(20),), (-at / 7,) * 20))
        generation: Any = type("Ended", (), {"job": job, "answer": answer})
        encode(CompletionBuilder(self.jobs, options, False).whole(0, generation))

    def cost(self, body: bytes) -> tuple[float, float]:
        """Milliseconds of CPU time, and the megabytes by which its peak memory rose."""
        Path("/proc/self/clear_refs").write_text("5")
        before, began = _peak_bytes(), time.process_time()
        self.handle(body)
        return 1000 * (time.process_time() - began), (_peak_bytes() - before) / 1e6


def _peak_bytes() -> int:
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def measure(bundle: Bundle, turns: int, whole: bool = True) -> dict[str, Any]:
    """Each in a new worker."""
    from tools.load.growth import _Parts  # by its true name, which a worker can import

    nursery, figures = Nursery(_Parts, bundle), {}
    try:
        for name, (usual, make) in WORKS.items():
            sizes = [1, usual, 10 * usual] if whole else [1, 1, 1]
            bodies = [json.dumps(make(size)).encode() for size in sizes]
            costs = [[nursery.fork().call(0, _Parts.cost, b) for b in bodies] for _ in range(turns)]
            figures[name] = {"sizes": sizes, "costs": costs}
    finally:
        nursery.close()
    return figures


def _cells(costs: list[list[tuple[float, float]]], part: int) -> list[str]:
    least, usual, tenfold = (
        median_and_range([turn[size][part] for turn in costs])[0] for size in range(3)
    )
    return [f"{value:.1f}" for value in (least, usual, tenfold)]


@click.command()
@bundle_argument
@option("--turns", click.IntRange(1, 100), 7)
@saves_report
def main(bundle: Bundle, turns: int) -> dict[str, Any]:
    """Measure requests of the least size, the usual one, and ten times that."""
    figures = measure(bundle, turns)
    rows = [
        [name, one["sizes"][1], *(" / ".join(_cells(one["costs"], part)) for part in (0, 1))]
        for name, one in figures.items()
    ]
    print_table("At 1, the usual size and ten times it", ["", "Usual", "CPU, ms", "MB"], rows)
    return {"format_version": FORMAT_VERSION, "machine": host.processor(), "figures": figures}


if __name__ == "__main__":
    run(main, "python -m tools.load.growth")
