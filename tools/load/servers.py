"""Starts a server as a child process, waits until it is ready, and finds its processes."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from engine.server.access import API_KEY, OPERATOR_KEY
from graphs.errors import UserError
from tools.clients import HttpClient, LineClient

ON_LOOPBACK = ("--socket", "127.0.0.1:0", "--http", "127.0.0.1:0")


class Child(NamedTuple):
    process: "subprocess.Popen[str]"
    addresses: list[str]  # of its socket, and then of HTTP
    ready_seconds: float

    def ask(self, request: dict[str, Any]) -> Any:
        """On standard input."""
        assert self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        reply = json.loads(self.process.stdout.readline())
        assert "error" not in reply, reply
        return reply

    def client(self, http: bool) -> HttpClient | LineClient:
        return HttpClient(self.addresses[1]) if http else LineClient(self.addresses[0])


@contextlib.contextmanager
def serving(module: str, *arguments: object, quiet: bool = False) -> Iterator[Child]:
    """A `quiet` server must also end cleanly, with no warning since it was ready."""
    environment = {k: v for k, v in os.environ.items() if k not in (API_KEY, OPERATOR_KEY)}
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    pipe, began, log = subprocess.PIPE, time.monotonic(), ""
    with (
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=environment
        ) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        assert process.stderr
        try:
            while not (line := process.stderr.readline()).startswith("ready"):
                if not line:
                    raise UserError(f"the server did not start: {log.strip()}")
                log += line
            warned = pool.submit(_all_but_events, process.stderr)
            addresses = re.findall(r"\S+:\d+", line.partition(": ")[0])
            yield Child(process, addresses, time.monotonic() - began)
        finally:
            process.terminate()
        log = warned.result()
        if quiet and (log or process.wait()):
            raise UserError(f"the server did not end cleanly: {log[-2000:]}")


def _all_but_events(log: Iterable[str]) -> str:
    """Read as it comes, as a service's log is. The line of an event begins with its time."""
    return "".join(line for line in log if not line[:1].isdigit())


def family(pid: int) -> list[int]:
    """A process and all its descendants."""
    children: list[str] = []
    with contextlib.suppress(OSError):  # it has just ended
        for task in Path(f"/proc/{pid}/task").iterdir():
            children += (task / "children").read_text().split()
    return [pid, *(one for child in children for one in family(int(child)))]


def family_bytes(pid: int) -> int:
    """Their resident memory but for files. What a fork shares with its parent counts twice."""
    pages = 0
    for one in family(pid):
        with contextlib.suppress(OSError):
            _, resident, of_files = map(int, Path(f"/proc/{one}/statm").read_text().split()[:3])
            pages += resident - of_files
    return pages * os.sysconf("SC_PAGE_SIZE")
