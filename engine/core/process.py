"""A core as a process of its own, talking to the front over an inherited socket."""

import gc
import select
import signal
import socket
import sys
from pathlib import Path

import msgspec

from engine.control.names import make_policy
from engine.core import messages
from engine.core.loop import Core
from engine.core.messages import Cancel, Command, SetSpeculation, Start, Submit, frame
from graphs.bundle import Bundle
from graphs.errors import UserError
from graphs.prepared import prepare
from plugins.records import PAGE


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._buffer = connection, bytearray()
        self._decode = msgspec.msgpack.Decoder(Start | Command).decode
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self.send = connection.sendall

    def receive(self, wait: bool) -> list[Start | Command]:
        """What has arrived. Raises EOFError once the front is gone."""
        if not self._poll.poll(None if wait else 0):
            return []
        if not (data := self._connection.recv(1 << 18)):
            raise EOFError
        self._buffer += data
        return [self._decode(body) for body in messages.unframe(self._buffer)]


def _start(start: Start) -> tuple[Core, messages.Ready]:
    prepared = prepare(Bundle(Path(start.bundle)), start.threads)
    spec, surface = prepared.recipe.spec, prepared.profile.surface
    policy = make_policy(start.policy, spec, surface, prepared.priors, start.proposer)
    core = Core(prepared.load(start.kv_tokens), policy, limits=start.limits)
    promise = prepared.check.equality.promise
    return core, messages.Ready(core.runner.pages * PAGE, promise, core.max_gap_ms)


def _serve(link: _Link) -> None:
    received: list[Start | Command] = []
    while not received:
        received = link.receive(wait=True)
    start = received[0]
    assert isinstance(start, Start)
    try:
        core, ready = _start(start)
    except (UserError, OSError) as error:
        link.send(frame(messages.Refused(str(error))))
        return
    gc.freeze()  # programs and tapes live for ever; the collector need not walk them between rounds
    link.send(frame(ready))
    while True:
        for command in link.receive(wait=core.idle):
            if isinstance(command, Submit):
                if not core.scheduler.submit(command):
                    link.send(frame(messages.QueueFull(command.key, start.limits.max_queue)))
            elif isinstance(command, Cancel):
                core.scheduler.cancel(command.key)
            elif isinstance(command, SetSpeculation):
                core.speculation = command.enabled
            elif isinstance(command, messages.AskDecisions):
                link.send(frame(messages.Decisions(list(core.policy.decisions))))
            else:
                link.send(frame(core.stats()))
        if events := core.step():
            link.send(b"".join(map(frame, events)))


def main() -> None:
    # Ctrl-C reaches the whole process group. The front decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        _serve(_Link(socket.socket(fileno=int(sys.argv[1]))))
    except (EOFError, ConnectionError):
        return


if __name__ == "__main__":
    main()
