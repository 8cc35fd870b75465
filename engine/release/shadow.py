"""Repeats requests on a new release, whose answers are compared and then thrown away."""

from collections.abc import Callable

from engine.core.messages import Emitted, Failed
from engine.cores.routing import Cancel, Listener, Route
from engine.release.state import Cause
from engine.request import Submit
from graphs.sampling import LEAST_TEMPERATURE
from plugins.records import Status

MOST_AT_ONCE = 2  # so that the copies take little from those who wait for an answer


class Shadow:
    """A route that runs a request where it belongs, and perhaps a copy of it elsewhere."""

    def __init__(
        self,
        real: Route,
        copies: Route,
        same_tokens: bool,
        judge: Callable[[Cause | None], None],
        context: int,
    ) -> None:
        """`judge` hears what was wrong with each pair, or None. `context` is the copies'."""
        self.real, self.copies, self.same_tokens, self.judge = real, copies, same_tokens, judge
        self.context = context
        self.pairs: set[_Pair] = set()

    def submit(self, submit: Submit, listener: Listener) -> Cancel:
        if submit.script or len(submit.prompt) >= self.context or len(self.pairs) >= MOST_AT_ONCE:
            return self.real.submit(submit, listener)
        self.pairs.add(pair := _Pair(self, submit, listener))
        return pair.end


class _Pair:
    def __init__(self, shadow: Shadow, submit: Submit, listener: Listener) -> None:
        self._shadow, self._listener, sampling = shadow, listener, submit.sampling
        # Under the rejection verifier the tokens depend on the drafts, and so on the release.
        repeatable = not sampling.rejection or sampling.temperature < LEAST_TEMPERATURE
        self._compared = shadow.same_tokens and repeatable
        self._room = shadow.context - len(submit.prompt)  # a shorter context ends the copy early
        self._real: list[int] = []
        self._copy: list[int] = []
        self._real_ended = self._copy_ended = self._void = self._broken = False
        self._cancel_copy = shadow.copies.submit(submit, self._on_copy_event)
        self._cancel_real = shadow.real.submit(submit, self._on_real_event)

    def _on_real_event(self, event: Emitted | Failed) -> None:
        if isinstance(event, Failed) or event.status == Status.BROKEN:
            self._void = True
        else:
            self._real += event.tokens
        self._listener(event)

    def end(self) -> None:
        """The real request is over, perhaps early. The copy goes as far as it went."""
        self._cancel_real()
        self._real_ended = True
        self._settle()

    def _on_copy_event(self, event: Emitted | Failed) -> None:
        if isinstance(event, Failed):
            self._copy_ended = self._void = True  # refused, or lost in a crash that is reported
        else:
            self._copy += event.tokens
            self._copy_ended, self._broken = bool(event.status), event.status == Status.BROKEN
        self._settle()

    def _settle(self) -> None:
        caught_up = self._copy_ended or len(self._copy) >= len(self._real)
        if not (self._real_ended and caught_up and self in self._shadow.pairs):
            return
        self._shadow.pairs.remove(self)
        self._cancel_copy()
        if self._real and not self._void:
            self._shadow.judge(self._fault())

    def _fault(self) -> Cause | None:
        if self._broken and len(self._copy) < len(self._real):
            return Cause("shadow_error", "a copy of a good request met non-finite logits", 1, 0)
        if self._compared and self._copy[: len(self._real)] != self._real[: self._room]:
            return Cause("shadow_mismatch", "a copy of a request got other tokens", 1, 0)
        return None
