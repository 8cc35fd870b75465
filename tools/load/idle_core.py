"""A core that computes nothing: each round gives every request one token of its own prompt.

Run with a bundle and a round's length in milliseconds, it is a whole server with the real front.
"""

import asyncio
import contextlib
import select
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from engine.core.messages import Cancel, Command, Emitted, Ready, Start
from engine.core.outbox import Outbox
from engine.framing import frame, unframe
from engine.release.deployment import Setup
from engine.request import Submit
from engine.server import main as server
from engine.server.access import Listeners
from engine.server.log import Logging
from graphs.bundle.source import Bundle
from plugins.records import Status

_CATCH_UP_SECONDS = 0.005


def _rounds(submit: Submit) -> Iterator[Emitted]:
    count, prompt = submit.sampling.max_tokens, submit.prompt
    for made in range(1, count + 1):
        status = Status.LENGTH if made == count else Status.RUNNING
        yield Emitted(submit.key, [prompt[made % len(prompt)]], 0, 0, status, None)


def _core(link: socket.socket, round_seconds: float) -> None:
    decode, buffer = msgspec.msgpack.Decoder(Start | Command).decode, bytearray()
    running: dict[int, Iterator[Emitted]] = {}
    outbox, due = Outbox(), 0.0
    link.sendall(frame(Ready(0, "token-equal", 0)))
    while True:
        if select.select([link], [], [], 0 if running else None)[0]:
            due = due if running else time.monotonic()
            if not (data := link.recv(1 << 18)):
                return
            buffer += data
            for command in map(decode, unframe(buffer)):
                if isinstance(command, Submit):
                    running[command.key] = _rounds(command)
                elif isinstance(command, Cancel):
                    running.pop(command.key, None)
        if round_seconds:
            # Sleep overshoots, and the next rounds make up for that.
            due = max(due, (now := time.monotonic()) - _CATCH_UP_SECONDS) + round_seconds
            time.sleep(max(0, due - now))
        shares = [*map(next, running.values())]
        running = {one.key: running[one.key] for one in shares if not one.status}
        for message in outbox.put(shares, steady=bool(running)):
            link.sendall(frame(message))


def main() -> None:
    if sys.argv[1] == "--core":
        with contextlib.suppress(ConnectionError):
            _core(socket.socket(fileno=int(sys.argv[3])), float(sys.argv[2]) / 1000)
        return
    path, round_ms = sys.argv[1:]
    start = Start(path, "off", 1, None, program=("tools.load.idle_core", "--core", round_ms))
    listeners = Listeners("127.0.0.1:0", "127.0.0.1:0")
    bundle = Bundle(Path(path))
    asyncio.run(server.serve(bundle, Setup.of_bundle(bundle, start), listeners, Logging()))


if __name__ == "__main__":
    main()
