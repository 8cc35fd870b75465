"""The front's CPU time for a request and for a streamed token, over a core that does nothing.

python -m tools.load.front BUNDLE
"""

import asyncio
import contextlib
import itertools
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import click

from graphs import host
from graphs.storage import require_writable, write_record
from tools.load.servers import Served, cpu_seconds, serving
from tools.tables import print_table

FORMAT_VERSION = 1
_QUESTION = (
    "A ferry leaves the harbour at 7:40 and crosses at 14 knots against a tide of 3. Explain, step "
    "by step, when it reaches an island 22 nautical miles away, and what changes if the tide turns."
)


class Case(NamedTuple):
    protocol: str
    streams: int
    round_ms: float  # at 0 the core outruns the front, which then takes many tokens at a time


CASES = [Case(p, *rest) for p in ("http", "lines") for rest in ((1, 0), (16, 2), (1, 2))]


async def _client(served: Served, protocol: str, requests: int, tokens: int) -> None:
    messages = [{"role": "user", "content": _QUESTION}]
    body = json.dumps({"messages": messages, "max_tokens": tokens, "stream": True})
    if protocol == "http":
        async with aiohttp.ClientSession(served.url) as session:
            for _ in range(requests):
                async with session.post("/v1/chat/completions", data=body) as response:
                    assert (await response.read()).count(b"data: ") == tokens + 2
        return
    reader, writer = await asyncio.open_connection("127.0.0.1", served.line_port)
    with contextlib.closing(writer):
        for _ in range(requests):
            writer.write(body.encode() + b"\n")
            lines = [await reader.readline() for _ in range(tokens + 1)]
            assert b'"done":true' in lines[-1]


def _seconds_a_request(served: Served, case: Case, requests: int, tokens: int) -> float:
    async def load() -> None:
        clients = (_client(served, case.protocol, requests, tokens) for _ in range(case.streams))
        await asyncio.gather(*clients)

    before = cpu_seconds(served.pid)
    asyncio.run(load())
    return (cpu_seconds(served.pid) - before) / requests / case.streams


def measure(bundle: Path, turns: int, tokens: int) -> list[dict[str, Any]]:
    """A request is one with one token; a token is what a long answer costs beyond that."""
    samples: dict[Case, list[tuple[float, float]]] = {case: [] for case in CASES}
    with contextlib.ExitStack() as stack:
        servers = {
            ms: stack.enter_context(serving("tools.load.idle_core", str(bundle), str(ms)))
            for ms in {case.round_ms for case in CASES}
        }
        for _, case in itertools.product(range(turns + 1), CASES):
            short = _seconds_a_request(servers[case.round_ms], case, tokens // 8, 1)
            long = _seconds_a_request(servers[case.round_ms], case, 1, tokens)
            samples[case].append((1e6 * short, 1e6 * (long - short) / (tokens - 1)))
    figures = []
    for case, (_, *found) in samples.items():  # the first turn only warms up
        request, token = (_spread(column) for column in zip(*found, strict=True))
        figures.append(case._asdict() | {"request_us": request, "token_us": token})
    return figures


def _spread(values: tuple[float, ...]) -> dict[str, float]:
    found = {"median": statistics.median(values), "least": min(values), "most": max(values)}
    return {name: round(value, 1) for name, value in found.items()}


@click.command(context_settings={"show_default": True})
@click.argument("bundle", type=click.Path(path_type=Path))
@click.option("--turns", type=click.IntRange(1, 100), default=7)
@click.option("--tokens", type=click.IntRange(8, 10_000), default=400, help="In a long answer.")
@click.option("--json", "path", type=click.Path(path_type=Path, dir_okay=False))
def main(bundle: Path, turns: int, tokens: int, path: Path | None) -> None:
    """Measure the front's CPU time, with this bundle's tokenizer and chat template."""
    if path:
        require_writable(path)
    figures = measure(bundle, turns, tokens)
    rows = [
        [
            "{protocol}, {streams} at once, rounds of {round_ms} ms".format(**one),
            *("{median} ({least} to {most})".format(**one[k]) for k in ("request_us", "token_us")),
        ]
        for one in figures
    ]
    print_table("The front's CPU time, microseconds", ["", "a request", "a token"], rows)
    if path:
        report = {"format_version": FORMAT_VERSION, "machine": host.processor()}
        write_record(path, report | {"figures": figures})


if __name__ == "__main__":
    main()
