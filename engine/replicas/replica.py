"""One supervised core, as a Serve deployment. It knows tokens and no text."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from engine.core.messages import AskDecisions, AskStats, Emitted, Failed
from engine.cores.supervisor import Supervisor
from engine.replicas.reports import ANSWER_SECONDS, Report
from engine.replicas.scaling import load_of
from engine.replicas.settings import Settings, open_same
from engine.request import Submit
from graphs.errors import UserError


class _Switches(msgspec.Struct, forbid_unknown_fields=True):
    speculation: bool = True


def is_last(event: Emitted | Failed) -> bool:
    return isinstance(event, Failed) or bool(event.status)


class Replica:
    # Serve awaits a constructor, and sends no request until it has returned.
    async def __init__(self, settings: Settings, bundle_id: str) -> None:  # type: ignore[misc]
        self._slots = open_same(settings, bundle_id).spec.slots
        self._name, self._requests = uuid.uuid4().hex, 0
        start = msgspec.structs.replace(settings.start, bundle_id=bundle_id)
        self._core = Supervisor(start, settings.hang_seconds)
        await self._core.launch()
        await self._core.supervise()

    async def run(self, submit: Submit) -> AsyncIterator[list[Emitted | Failed]]:
        """A request's events. If they stop before its last, the caller should submit it again."""
        core, heard = self._core, asyncio.Queue[Emitted | Failed | None]()

        def give_up(_: object) -> None:
            heard.put_nowait(None)

        cancel = core.submit(submit, heard.put_nowait)
        core.lost.add_done_callback(give_up)
        self._requests += 1
        try:
            while True:
                # Each item costs a message of Ray's, so all that are ready go as one.
                taken = [await heard.get(), *(heard.get_nowait() for _ in range(heard.qsize()))]
                if events := [event for event in taken if event]:
                    yield events
                if None in taken or is_last(events[-1]):
                    return
        finally:
            self._requests -= 1
            core.lost.remove_done_callback(give_up)
            cancel()

    async def report(self, question: AskStats | AskDecisions) -> Report:
        """A core that is being replaced raises TimeoutError."""
        answer = await asyncio.wait_for(self._core.ask(question), ANSWER_SECONDS)
        return Report(self._name, self._core.restarts, answer)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Serve samples it for `scaling.ByLoad`. A silent core's last figures must do."""
        if self._requests and not self._core.trouble:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._core.ask(AskStats()), ANSWER_SECONDS)
        return {
            "load": load_of(self._requests, self._slots, self._core.stats),
            "slots": self._slots,
        }

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls it at start and when the config changes, and restarts nothing."""
        try:
            self._core.set_speculation(msgspec.convert(user_config, _Switches).speculation)
        except msgspec.ValidationError as error:
            raise UserError(f"`user_config` takes `speculation: true|false`: {error}") from None

    async def check_health(self) -> None:
        """The supervisor mends a crash or a hang. Ray replaces the replica when it cannot."""
        if self._core.lost.done():
            raise UserError(self._core.lost.result())
