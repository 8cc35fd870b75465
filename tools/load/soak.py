"""Many requests of every kind over many connections, a tenth of them malformed or abandoned.

python -m tools.load.soak BUNDLE
"""

import asyncio
import contextlib
import json
import random
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import click

from engine.release.history import resident_bytes
from graphs.storage import require_writable, write_record
from tools.load.servers import DOORS, Served, serving

FORMAT_VERSION = 1
_TOKENS = 6
_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
_KINDS: list[dict[str, Any]] = [
    {},
    {"stream": True},
    {"temperature": 0.8, "seed": 1, "stop": ["e"], "stream": True},
    {"frequency_penalty": 1, "logit_bias": {"5": 2}},
    {"regex": "[a-c]{3}"},
    {"response_format": _SCHEMA, "stream": True},
]
_MALFORMED = ['{"messages": [', '{"messages": 1}', '{"prompt": "a", "top_q": 1}', "{\udcff}"]
_MALFORMED += ['{"messages": [{"role": "user", "content": "a"}], "regex": "("}']


def _body(kind: int, question: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": f"What is {question} squared?"}]
    return {"messages": messages, "max_tokens": _TOKENS} | _KINDS[kind]


class _Client:
    """One connection, made again after each request that it abandons."""

    def __init__(self, served: Served, http: bool) -> None:
        self._served = served
        self._session = aiohttp.ClientSession(served.url) if http else None
        self._lines: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def ask(self, data: bytes) -> dict[str, Any]:
        """The answer's `text`, or its `error`."""
        if self._session is None:
            reader = await self._send_line(data)
            while "delta" in (reply := json.loads(await reader.readline())):
                pass
            return dict(reply)
        async with self._session.post("/v1/chat/completions", data=data) as response:
            raw = await response.read()
        if not raw.endswith(b"data: [DONE]\n\n"):
            reply = json.loads(raw)
            return reply if response.status != 200 else {"text": _content(reply, "message")}
        chunks = [json.loads(event.removeprefix(b"data: ")) for event in raw.split(b"\n\n")[:-2]]
        return {"text": "".join(_content(chunk, "delta") for chunk in chunks)}

    async def abandon(self, data: bytes, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.ask(data), seconds)
        self._hang_up()

    async def close(self) -> None:
        self._hang_up()
        if self._session:
            await self._session.close()

    async def _send_line(self, data: bytes) -> asyncio.StreamReader:
        port = self._served.line_port
        self._lines = self._lines or await asyncio.open_connection("127.0.0.1", port)
        self._lines[1].write(data + b"\n")
        return self._lines[0]

    def _hang_up(self) -> None:
        if self._lines:
            self._lines[1].close()
        self._lines = None


def _content(reply: dict[str, Any], holder: str) -> str:
    return str(reply["choices"][0][holder].get("content", ""))


class _Soak:
    def __init__(self, served: Served, requests: int) -> None:
        self._served, self._requests, self._sent = served, requests, 0
        self._random, self._core = random.Random(0), 0
        self._answers: dict[tuple[int, int], str] = {}
        self.outcomes: Counter[str] = Counter()
        self.resident_mb: list[dict[str, float]] = []  # after each tenth of the requests

    async def run(self, connections: int) -> dict[str, Any]:
        """Returns the core's statistics, once it is at rest."""
        watcher = _Client(self._served, http=False)
        self._core = (await watcher.ask(b'{"op":"stats"}'))["stats"]["core_pid"]
        await asyncio.gather(*(self._work(index % 2 == 0) for index in range(connections)))
        for _ in range(100):
            stats = (await watcher.ask(b'{"op":"stats"}'))["stats"]
            if not stats["running"] + stats["waiting"]:
                break
            await asyncio.sleep(0.1)
        await watcher.close()
        return dict(stats)

    async def _work(self, http: bool) -> None:
        client = _Client(self._served, http)
        while self._sent < self._requests:
            self._sent += 1
            if self._sent % max(1, self._requests // 10) == 0:
                pids = {"front": self._served.pid, "core": self._core}
                self.resident_mb.append({k: resident_bytes(v) / 1e6 for k, v in pids.items()})
            self.outcomes.update([await asyncio.wait_for(self._one(client), 600)])
        await client.close()

    async def _one(self, client: _Client) -> str:
        draw, choose = self._random.random(), self._random
        asked = choose.randrange(len(_KINDS)), choose.randrange(50)
        if draw < 0.05:
            reply = await client.ask(choose.choice(_MALFORMED).encode(errors="surrogateescape"))
            return "refused" if reply.get("error", {}).get("code", "")[:7] == "invalid" else "wrong"
        if draw < 0.1:
            endless = _body(*asked) | {"max_tokens": None}
            await client.abandon(json.dumps(endless).encode(), choose.expovariate(5))
            return "abandoned"
        text = (await client.ask(json.dumps(_body(*asked)).encode())).get("text")
        # Each question is greedy or seeded, so it has one answer, whatever the load.
        right = text is not None and self._answers.setdefault(asked, text) == text
        return "answered" if right else "wrong"


def soak(bundle: Path, requests: int, connections: int, *flags: str) -> dict[str, Any]:
    with serving("tools", "serve", str(bundle), *DOORS, *flags) as served:
        run = _Soak(served, requests)
        pages = asyncio.run(run.run(connections))["pages"]
    return {
        "format_version": FORMAT_VERSION,
        "connections": connections,
        "outcomes": dict(run.outcomes),
        "leaked_pages": pages["total"] - pages["free"] - pages["cached"],
        "resident_mb": {
            k: [round(one[k], 1) for one in run.resident_mb] for k in ("front", "core")
        },
    }


@click.command(context_settings={"show_default": True, "ignore_unknown_options": True})
@click.argument("bundle", type=click.Path(path_type=Path))
@click.argument("flags", nargs=-1)
@click.option("--requests", type=click.IntRange(min=1), default=10_000)
@click.option("--connections", type=click.IntRange(1, 900), default=200)
@click.option("--json", "path", type=click.Path(path_type=Path, dir_okay=False))
def main(
    bundle: Path, flags: tuple[str, ...], requests: int, connections: int, path: Path | None
) -> None:
    """Soak a server of this bundle. Any other FLAGS go to `engine serve`."""
    if path:
        require_writable(path)
    report = soak(bundle, requests, connections, *flags)
    click.echo(json.dumps(report))
    if path:
        write_record(path, report)
    sys.exit(1 if report["leaked_pages"] or "wrong" in report["outcomes"] else 0)


if __name__ == "__main__":
    main()
