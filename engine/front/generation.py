"""Runs requests on a core, whatever protocol they came by."""

import asyncio
import time
from collections.abc import Callable

from engine.core.messages import Emitted, QueueFull
from engine.front.answer import Answer, Delta
from engine.front.core_client import CoreClient
from engine.front.detokenizer import Detokenizer
from engine.front.errors import RequestError
from engine.front.prompts import Prompts
from engine.front.request import Request, check_prompt, make_sampling
from graphs.bundle import Bundle
from plugins.records import Status

_INLINE_CHARACTERS = 4096  # longer texts are tokenized off the event loop


class Generation:
    """One request in flight. `notify` gets each delta; after the last, `finished` is true."""

    def __init__(
        self,
        core: CoreClient,
        request: Request,
        answer: Answer,
        notify: Callable[["Generation", Delta], None],
        started: float,
    ) -> None:
        self.request, self.answer = request, answer
        self.error: RequestError | None = None
        self.key = -1
        self.ttft_ms: float | None = None
        self._core, self._notify, self._started = core, notify, started

    @property
    def finished(self) -> bool:
        return self.error is not None or self.answer.finish_reason is not None

    @property
    def elapsed_ms(self) -> float:
        return round(1000 * (time.monotonic() - self._started), 3)

    def receive(self, event: Emitted | QueueFull) -> None:
        if isinstance(event, QueueFull):
            message = f"{event.waiting} requests are waiting; try later, or raise --max-queue"
            self.fail(RequestError("queue_full", message))
            return
        if event.status == Status.BROKEN:
            self.fail(RequestError("non_finite", "the model gave logits that are not finite"))
            return
        if self.ttft_ms is None:
            self.ttft_ms = self.elapsed_ms
        self._report(self.answer.extend(event))

    def cancel(self) -> None:
        self._report(Delta(self.answer.finish("cancelled"), []))

    def fail(self, error: RequestError) -> None:
        self.error = error
        self._report(Delta("", []))

    def _report(self, delta: Delta) -> None:
        if self.finished:
            self._core.cancel(self.key)
        self._notify(self, delta)


class Generator:
    def __init__(self, bundle: Bundle, core: CoreClient) -> None:
        self.core, self.prompts = core, Prompts(bundle)
        self._bundle, self._special = bundle, self.prompts.special_tokens

    async def start(
        self, request: Request, notify: Callable[[Generation, Delta], None]
    ) -> Generation:
        started, spec = time.monotonic(), self._bundle.spec
        sampling = make_sampling(request, spec, self._bundle.text)
        size = len(request.prompt or "") + sum(len(m.content) + 16 for m in request.messages or [])
        encode, long = self.prompts.encode_request, size > _INLINE_CHARACTERS
        prompt = await asyncio.to_thread(encode, request) if long else encode(request)
        check_prompt(prompt, spec)

        # A raw prompt is continued, so its end decides whether the answer begins with a space.
        before = [] if request.messages else prompt
        detokenizer = Detokenizer(self.prompts.tokenizer, self._special, before)
        answer = Answer(detokenizer, request.stop_strings, sampling.min_tokens, len(prompt))
        generation = Generation(self.core, request, answer, notify, started)
        generation.key = self.core.submit(
            prompt,
            sampling,
            request.speculate is not False,
            request.priority or 0,
            generation.receive,
        )
        return generation
