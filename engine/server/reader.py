"""Turns what a client sent into jobs. All but the plainest requests are read in a worker."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from engine import workers
from engine.text.errors import invalid
from engine.text.jobs import Job, Jobs
from engine.text.prompts import READ_SECONDS
from engine.text.request import Request

_PLAIN_BYTES = 4096  # with no template to run, a request of this size costs less than a worker
_LARGE_BYTES = 256 << 10  # these have workers of their own, so that they hold up no others
_AT_ONCE = 2  # of each size
_Result = TypeVar("_Result")


class Parsed(NamedTuple):
    requests: list[Request]  # the first has the options of all
    choices: int = 1  # for each
    options: Any = None  # what else its API needs of it


Parse = Callable[[Any], Parsed]


class Reader:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs, self._nursery = jobs, workers.Nursery(Jobs, jobs.bundle, workers.allow)
        self._small, self._large = (ThreadPoolExecutor(_AT_ONCE) for _ in range(2))
        self._own = threading.local()  # each of those threads waits for a worker of its own

    def warm(self) -> None:
        """Or else the first chat would wait for a process to start."""
        self._small.submit(self._nursery.fork)

    def close(self) -> None:
        for threads in (self._small, self._large):
            threads.shutdown(wait=False, cancel_futures=True)
        self._nursery.close()

    async def read(self, parse: Parse, sent: Any, size: int) -> tuple[list[Job], Any]:
        """The jobs, and the API's options. `parse` must be a module's own function."""
        if size <= _PLAIN_BYTES and not (parsed := parse(sent)).requests[0].messages:
            return self._jobs.make_all(parsed.requests, parsed.choices), parsed.options
        return await self.run(size, _read, parse, sent)

    async def run(self, size: int, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Gives `work` a worker's `Jobs`, and then the arguments."""
        threads, loop = (
            self._large if size > _LARGE_BYTES else self._small,
            asyncio.get_running_loop(),
        )
        return await loop.run_in_executor(threads, self._call, size, work, arguments)

    def _call(self, size: int, work: Callable[..., _Result], arguments: tuple[Any, ...]) -> _Result:
        worker: workers.Worker | None = getattr(self._own, "worker", None)
        try:
            if worker is None or worker.answered():
                worker = self._nursery.fork()
            # A large request leaves a large heap behind, so its worker is not kept.
            self._own.worker = worker if size <= _LARGE_BYTES else None
            context = self._jobs.bundle.spec.max_context
            result: _Result = worker.call(READ_SECONDS, _within, context, work, *arguments)
            return result
        except workers.Stopped:
            self._own.worker = None
            raise invalid(
                "reading this request, with its chat template, took more than the limit of "
                f"{READ_SECONDS:g} s of CPU time or {workers.MAX_WORKER_BYTES >> 20} MiB of memory"
            ) from None


def _within(jobs: Jobs, context: int, work: Callable[..., _Result], *arguments: Any) -> _Result:
    jobs.set_context(context)
    return work(jobs, *arguments)


def _read(jobs: Jobs, parse: Parse, sent: Any) -> tuple[list[Job], Any]:
    parsed = parse(sent)
    return jobs.make_all(parsed.requests, parsed.choices), parsed.options
