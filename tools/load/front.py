"""The front's CPU time for a request, a token and a GPU's pace, over a core that does nothing.

python -m tools.load.front BUNDLE
"""

import contextlib
import itertools
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from graphs import host
from graphs.bundle.source import Bundle
from tools.cli import run
from tools.clients import HttpClient, LineClient
from tools.flags import PATH, option, saves_report
from tools.load.generator import Outcome, ServerTarget, run_load
from tools.load.servers import Child, serving
from tools.stats import Values, median_and_range
from tools.tables import print_table

FORMAT_VERSION = 1
_RANGE = "{median} ({least} to {most})"
_PROMPT_ROOM = 112  # tokens
_QUESTION = (
    "A ferry leaves the harbour at 7:40 and crosses at 14 knots against a tide of 3. Explain, step "
    "by step, when it reaches an island 22 nautical miles away, and what changes if the tide turns."
)


class Case(NamedTuple):
    protocol: str
    streams: int
    round_ms: float  # at 0 the core outruns the front, which then takes many tokens at a time


CASES = [Case(p, *rest) for p in ("http", "lines") for rest in ((1, 0), (16, 2), (1, 2))]


class Pace(NamedTuple):
    """What a GPU offers the front over HTTP, in answers of `tokens`."""

    streams: int
    tokens_per_s: int
    tokens: int


PACES = [Pace(256, 13_000, 512), Pace(1, 1_300, 2_000)]


def _cpu_seconds(server: Child) -> float:
    """Of all its threads that are alive, in user and in system mode."""
    threads = Path(f"/proc/{server.process.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def _body(tokens: int) -> bytes:
    messages = [{"role": "user", "content": _QUESTION}]
    return json.dumps({"messages": messages, "max_tokens": tokens, "stream": True}).encode()


def _drain(client: HttpClient, tokens: int, outcome: Outcome) -> Iterator[None]:
    """It parses nothing, to leave the machine's cores to the server."""
    with client.send("/v1/chat/completions", _body(tokens)) as response:
        assert response.read().count(b'"delta"') == tokens + 1
    yield


def _ask(client: HttpClient | LineClient, tokens: int, outcome: Outcome) -> Iterator[None]:
    for reply in client.replies(_body(tokens)):
        assert "error" not in reply, reply
        yield
    assert len(outcome.times) == tokens + 1


def _seconds_a_request(server: Child, case: Case, requests: int, tokens: int) -> float:
    clients = [server.client(case.protocol == "http") for _ in range(case.streams)]
    target, before = ServerTarget[int](partial(_ask, one) for one in clients), _cpu_seconds(server)
    run_load(target, [tokens] * requests * case.streams, case.streams)
    for client in clients:
        client.close()
    return (_cpu_seconds(server) - before) / requests / case.streams


def measure(bundle: Path, turns: int, tokens: int) -> list[dict[str, Any]]:
    """A request is one with one token; a token is what a long answer costs beyond that."""
    samples: dict[Case, list[tuple[float, float]]] = {case: [] for case in CASES}
    with contextlib.ExitStack() as stack:
        servers = {
            ms: stack.enter_context(serving("tools.load.idle_core", bundle, ms, quiet=True))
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


def keep_pace(bundle: Path, pace: Pace, turns: int) -> dict[str, Any]:
    """Clients ask again as soon as they are answered. A turn is one answer for each of them."""
    round_ms = 1000 * pace.streams / pace.tokens_per_s
    with serving("tools.load.idle_core", bundle, round_ms, quiet=True) as server:
        clients = [HttpClient(server.addresses[1]) for _ in range(pace.streams)]
        target = ServerTarget[int](partial(_drain, one) for one in clients)
        marks: list[tuple[float, float]] = []

        def requests() -> Iterator[int]:
            # The first answers have every length, so that ends are spread evenly from then on.
            yield from (1 + n * pace.tokens // pace.streams for n in range(pace.streams))
            for _ in range(turns + 2):
                marks.append((target.now(), _cpu_seconds(server)))
                yield from [pace.tokens] * pace.streams

        run_load(target, requests(), pace.streams)
        for client in clients:
            client.close()
    seconds, busy = np.diff(marks[1:], axis=0).T  # the first turn only warms up
    rates, shares = pace.streams * pace.tokens / seconds, 100 * busy / seconds
    return pace._asdict() | {"delivered": _spread(rates), "core_percent": _spread(shares)}


def _spread(values: Values) -> dict[str, float]:
    return dict(zip(("median", "least", "most"), median_and_range(values), strict=True))


@click.command()
@click.argument("bundle", type=PATH)
@option("--turns", click.IntRange(1, 100), 7)
@option("--tokens", click.IntRange(8, 10_000), 400, "In a long answer.")
@saves_report
def main(bundle: Path, turns: int, tokens: int) -> dict[str, Any]:
    """Measure the front's CPU time, with this bundle's tokenizer and chat template."""
    figures = measure(bundle, turns, tokens)
    rows = [
        [
            "{protocol}, {streams} at once, rounds of {round_ms} ms".format(**one),
            *(_RANGE.format(**one[k]) for k in ("request_us", "token_us")),
        ]
        for one in figures
    ]
    print_table("The front's CPU time, microseconds", ["", "a request", "a token"], rows)
    longest = Bundle(bundle).spec.max_context - _PROMPT_ROOM
    paces = [keep_pace(bundle, p._replace(tokens=min(p.tokens, longest)), turns) for p in PACES]
    rows = [
        ["{streams} at once, offered {tokens_per_s:,} tokens/s".format(**one)]
        + [_RANGE.format(**one[k]) for k in ("delivered", "core_percent")]
        for one in paces
    ]
    print_table("At a GPU's pace, over HTTP", ["", "tokens/s", "% of a core"], rows)
    found = {"figures": figures, "paces": paces}
    return {"format_version": FORMAT_VERSION, "machine": host.processor(), **found}


if __name__ == "__main__":
    run(main, "python -m tools.load.front")
