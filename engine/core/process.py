"""A core as a process of its own, talking to the front over an inherited socket."""

import contextlib
import gc
import os
import select
import socket
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from engine.control.names import make_policy
from engine.core import messages
from engine.core.audit import Auditor
from engine.core.intake import Intake
from engine.core.loop import Core
from engine.core.messages import Cancel, Command, SetLevel, Start
from engine.core.rounds import PageTableCorrupt
from engine.framing import frame, unframe
from engine.grammars.compiler import Grammars
from engine.proposers.remote.policy import Remote
from engine.proposers.remote.wire import manifest_hash
from engine.request import Submit
from graphs import host
from graphs.build.prepared import Prepared, prepare
from graphs.bundle.source import Bundle
from graphs.errors import UserError
from graphs.runner import Runner
from plugins.records import PAGE


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._buffer = connection, bytearray()
        self._decode = msgspec.msgpack.Decoder(Start | Command).decode
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self.send = connection.sendall

    def watch(self, descriptor: int) -> None:
        self._poll.register(descriptor, select.POLLIN)

    def receive(self, seconds: float | None) -> list[Start | Command | None]:
        """What has arrived, and None if what is watched is ready. EOFError if the front is gone."""
        arrived: list[Start | Command | None] = []
        for descriptor, _ in self._poll.poll(seconds and 1000 * seconds):
            if descriptor != self._connection.fileno():
                arrived.append(None)
                continue
            if not (data := self._connection.recv(1 << 18)):
                raise EOFError
            self._buffer += data
            arrived += map(self._decode, unframe(self._buffer))
        return arrived


class OtherBits(Exception):
    """A check has found that the core's promise does not hold."""


class Preparer:
    """Makes the bundle ready before the core serves. One of `engine.early` goes on afterwards."""

    def load(self, bundle: Bundle, start: Start) -> tuple[Prepared, Runner]:
        prepared = prepare(bundle, start.threads)
        alone = not bundle.is_release
        return prepared, prepared.load(start.kv_tokens, start.reserved_bytes, alone)

    def tend(self, core: Core) -> float | None:
        """Called before each step or wait. Returns the seconds for which an idle core may wait."""
        return None


def _open(start: Start) -> Bundle:
    bundle = Bundle(Path(start.bundle))
    bundle.require_id(start.bundle_id or bundle.manifest.id)
    return bundle


def _start(start: Start, preparer: Preparer) -> tuple[Core, Intake, messages.Ready]:
    bundle = _open(start)
    prepared, runner = preparer.load(bundle, start)
    spec, surface = prepared.recipe.spec, prepared.profile.surface
    terms = (start.policy, spec, surface, prepared.priors, start.proposer)
    policy = (
        Remote(start.remote, manifest_hash(bundle), *terms) if start.remote else make_policy(*terms)
    )
    core = Core(runner, policy, limits=start.limits)
    promise = prepared.check.equality.promise
    grammars = Grammars(bundle.tokenizer_json, spec.vocab, bundle.text.eos_tokens)
    intake = Intake(core.scheduler, grammars, start.limits.max_queue)
    _open(start)  # another may have been built over it while it was loaded
    longest_ms = max(max(cell.samples_ms) for cell in surface.cells)
    return (
        core,
        intake,
        messages.Ready(core.runner.pages * PAGE, promise, core.max_gap_ms, longest_ms),
    )


def _serve(link: _Link, tamper: Callable[[Core], None] | None, preparer: Preparer) -> None:
    received: list[Start | Command | None] = []
    while not received:
        received = link.receive(None)
    start = received[0]
    assert isinstance(start, Start)
    try:
        core, intake, ready = _start(start, preparer)
    except (UserError, OSError) as error:
        link.send(frame(messages.Refused(str(error))))
        return
    if tamper:
        tamper(core)
    gc.freeze()  # programs and tapes live for ever; the collector need not walk them between rounds
    link.send(frame(ready))
    link.watch(intake.wakeup)
    with contextlib.closing(intake):
        _run(link, core, intake, preparer)


def _run(link: _Link, core: Core, intake: Intake, preparer: Preparer) -> None:
    auditor = Auditor(core)
    try:
        while True:
            for command in link.receive(preparer.tend(core) if core.idle else 0):
                if replies := _obey(command, core, intake):
                    link.send(b"".join(map(frame, replies)))
            if not core.idle:
                preparer.tend(core)
                if events := auditor.step():
                    link.send(b"".join(map(frame, events)))
    except PageTableCorrupt:
        link.send(frame(auditor.last_words()))
        os._exit(1)  # nothing here is worth unwinding, and the front starts a clean core
    except OtherBits:
        detail = "the full check found programs that give other bits than plain decoding"
        link.send(frame(messages.Alarm("other_bits", detail, 1, core.counters.rounds.total())))
        os._exit(1)  # the next core serves only by the full check's verdict


def _obey(command: Start | Command | None, core: Core, intake: Intake) -> Sequence[messages.Event]:
    if command is None:
        return intake.take_compiled()
    if isinstance(command, Submit):
        return intake.submit(command)
    if isinstance(command, Cancel):
        intake.cancel(command.key)
    elif isinstance(command, SetLevel):
        core.move_to(command.level)
    elif isinstance(command, messages.AskDecisions):
        return [messages.Decisions(list(core.policy.decisions))]
    else:
        return [messages.Counted(core.stats())]
    return []


def main(tamper: Callable[[Core], None] | None = None, preparer: Preparer | None = None) -> None:
    """The fault suite passes `tamper`, which gets the core before any request does."""
    host.die_with_parent()
    try:
        _serve(_Link(socket.socket(fileno=int(sys.argv[-1]))), tamper, preparer or Preparer())
    except (EOFError, ConnectionError):
        return


if __name__ == "__main__":
    main()
