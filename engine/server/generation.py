"""Runs jobs on a core, whatever protocol they came by."""

import asyncio
import contextlib
import textwrap
import time
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from typing import Any

from msgspec.structs import replace

from engine.core.messages import Emitted, Failed, Ready
from engine.cores.routing import Cancel, Cores, LocalCores, Outcome, Route
from engine.request import Submit
from engine.server.metrics import Metrics
from engine.server.reader import Reader
from engine.text.answer import Answer, Delta
from engine.text.errors import RequestError
from engine.text.jobs import Job, Jobs
from graphs.bundle.source import Bundle
from graphs.errors import warn
from graphs.sampling import Sampling
from plugins.records import Status

Notify = Callable[["Generation", Delta], None]


class Trace:
    """What became of one HTTP request."""

    def __init__(self) -> None:
        self.generations: list[Generation] = []
        self.error: RequestError | None = None


# That of the request whose task is running, so that no API can forget to report to the log.
TRACE = ContextVar[Trace | None]("trace", default=None)


def own_fault(where: str) -> RequestError:
    """Logs the exception that is being handled, and gives what the client is told."""
    lines = textwrap.indent(traceback.format_exc().rstrip(), "  ")
    warn(f"{where} met a fault of ours:\n{lines}")
    return RequestError("internal_error", "see the server's log")


def count_tokens(answer: Answer, totals: Counter[str]) -> None:
    totals["prompt"] += answer.prompt_tokens if answer.rounds else 0
    totals["output"] += len(answer.tokens)
    totals["drafted"] += answer.drafted
    totals["accepted"] += answer.accepted


class Generation:
    """One answer in flight. `notify` gets each delta; after the last, `finished` is true."""

    def __init__(
        self, owner: "Generator", job: Job, notify: Notify, choice: int, arrived: float
    ) -> None:
        self.job, self.answer, self._arrived = job, owner.jobs.answer(job), arrived
        self.error: RequestError | None = None
        self.finished = False
        self.ttft_ms: float | None = None
        self._owner, self._notify, self.choice = owner, notify, choice
        self.route, self._heard = owner.core.route(job), 0.0
        self._cancel: Cancel = lambda: None
        self._waiting: list[Generation] = []  # for its prompt's scores: it, and the other choices

    @property
    def elapsed_ms(self) -> float:
        return round(1000 * (time.monotonic() - self._arrived), 3)

    @property
    def tpot_ms(self) -> float | None:
        """So far. Nothing can be said of an answer that came in one round."""
        if self.ttft_ms is None or self.answer.rounds < 2 or len(self.answer.tokens) < 2:
            return None
        return (self.elapsed_ms - self.ttft_ms) / (len(self.answer.tokens) - 1)

    def begin(self, first: "Generation | None") -> None:
        """`first` is the first choice for the same prompt, which scores it for them all."""
        prompt, top = self.job.prompt, self.job.prompt_logprobs
        if top is None or len(prompt) == 1:
            self._generate()
        elif first:
            self.answer.prompt_logprobs = first.answer.prompt_logprobs
            first._waiting.append(self)
        else:
            self._waiting.append(self)
            sampling = Sampling(max_tokens=len(prompt) - 1, logprobs=top)
            self._submit(Submit(0, prompt[:1], sampling, script=prompt[1:]), self._on_scores)

    def finish(self, reason: str) -> None:
        if not self.finished:
            self._end(self.answer.finish(reason))

    def cancel(self) -> None:
        self.finish("cancelled")

    def fail(self, error: RequestError) -> None:
        if not self.finished:
            self.error = error
            self._end(Delta())

    def _generate(self) -> None:
        job = self.job
        if not job.answered:
            # Later, since whoever starts a generation must have it before it ends.
            asyncio.get_running_loop().call_soon(self.finish, "length")
            return
        sampling = replace(job.sampling, choice=self.choice)
        submit = Submit(
            0, job.prompt, sampling, job.speculate, grammar=job.grammar, prediction=job.prediction
        )
        self._submit(submit, self._on_round)

    def _submit(self, submit: Submit, listener: Callable[[Emitted], None]) -> None:
        def hear(event: Emitted | Failed) -> None:
            if isinstance(event, Failed):
                self.fail(_refused(event.code, event.message, self.job))
            elif event.status == Status.BROKEN:
                self.fail(_broken(event, self.job))
            else:
                try:
                    listener(event)
                except Exception:  # or it would take the core's link down, and every request
                    self.fail(own_fault("a request"))

        self._cancel = self.route.submit(replace(submit, priority=self.job.priority), hear)

    def _on_scores(self, event: Emitted) -> None:
        self.answer.prompt_logprobs += event.logprobs or []
        if event.status != Status.RUNNING:
            for generation in self._waiting:
                if not generation.finished:
                    generation._generate()
            self._waiting.clear()

    def _on_round(self, event: Emitted) -> None:
        before, self._heard = self._heard, time.monotonic()
        if not before:
            self.ttft_ms = self.elapsed_ms
        self._owner.metrics.round(event, self._heard - before if before else None)
        delta = self.answer.extend(event)
        if self.answer.finish_reason:
            self._end(delta)
        else:
            self._notify(self, delta)

    def _end(self, delta: Delta) -> None:
        self.finished = True
        self._cancel()
        self._owner.retire(self)
        self._notify(self, delta)


def _refused(code: str, message: str, job: Job) -> RequestError:
    if code != "invalid_grammar":
        return RequestError(code, message)
    return RequestError(code, f"`{job.constraint}` cannot be enforced: {message}", job.constraint)


def _broken(event: Emitted, job: Job) -> RequestError:
    if event.fault:
        return _refused("invalid_grammar", event.fault, job)
    return RequestError("non_finite", "the model's logits are not finite, or no token is allowed")


class Generator:
    def __init__(self, bundle: Bundle, core: Cores, model_name: str | None = None) -> None:
        self.model_name = model_name or bundle.spec.target.name  # as every API gives it
        self.core, self.jobs, self.metrics = core, Jobs(bundle), Metrics()
        self.reader = Reader(self.jobs)
        self.on_end: Callable[[Route, Outcome], None] = lambda route, outcome: None
        self.refusal: RequestError | None = None  # of every new request, once the server is ending
        self.ended = Counter[str]()  # answers, and their tokens
        self.idle = asyncio.Event()
        self.idle.set()
        self._in_flight: set[Generation] = set()
        self._writing: set[asyncio.Task[Any]] = set()

    @property
    def in_flight(self) -> list[Generation]:
        return [*self._in_flight]

    def keep_for(self, task: "asyncio.Task[Any] | None") -> None:
        """It writes out an answer that has ended, which a drain must wait for too."""
        assert task
        self._writing.add(task)
        task.add_done_callback(self._writing.discard)

    async def drained(self) -> None:
        await self.idle.wait()
        if self._writing:
            await asyncio.wait(self._writing)

    def start(
        self,
        job: Job,
        notify: Notify,
        arrived: float | None = None,
        choice: int = 0,
        first: Generation | None = None,
    ) -> Generation:
        """All the choices for a prompt are started in one turn of the loop."""
        if self.refusal:
            raise RequestError(self.refusal.code, str(self.refusal))
        generation = Generation(self, job, notify, choice, arrived or time.monotonic())
        self._in_flight.add(generation)
        self.idle.clear()
        if trace := TRACE.get():
            trace.generations.append(generation)
        generation.begin(first)
        return generation

    def retire(self, generation: Generation) -> None:
        self._in_flight.remove(generation)
        if not self._in_flight:
            self.idle.set()
        self.ended["answers"] += 1
        count_tokens(generation.answer, self.ended)
        ttft_ms, tpot_ms = generation.ttft_ms, generation.tpot_ms
        if generation.error is None:
            self.metrics.answered(generation.answer, ttft_ms, tpot_ms, generation.elapsed_ms)
        else:
            self.metrics.failed(generation.error.code)
            generation.error.counted = True
        error = generation.error.code if generation.error else None
        self.on_end(generation.route, Outcome(ttft_ms, tpot_ms, error))

    def refused(self, error: RequestError) -> None:
        """A transport tells it of each error that it answers with."""
        if not error.counted:
            self.metrics.failed(error.code)
        if trace := TRACE.get():
            trace.error = error

    def fail_all(self, error: RequestError) -> None:
        self.refusal = self.refusal or error
        for generation in list(self._in_flight):
            generation.fail(error)


@contextlib.asynccontextmanager
async def running(
    bundle: Bundle, core: LocalCores, policy: str, warm: bool = False, model_name: str | None = None
) -> AsyncIterator[tuple[Generator, Ready]]:
    """Starts the cores, and yields a generator once they take requests."""
    with contextlib.ExitStack() as stack:
        await core.launch()
        stack.callback(core.stop)
        generator = Generator(bundle, core, model_name)  # the tokenizer loads beside the weights
        stack.callback(generator.reader.close)
        if warm:
            generator.reader.warm()
        ready = await core.supervise()
        generator.metrics.set_info(
            bundle, model=generator.model_name, promise=ready.promise, policy=policy
        )
        yield generator, ready
