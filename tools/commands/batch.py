"""`engine batch`"""

import asyncio
import contextlib
import signal
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from engine.api.opening import open_bundle
from engine.calibration import ensure_priors
from engine.control.names import read_policy
from engine.core.messages import Start
from engine.cores.supervisor import Supervisor
from engine.early import early_start
from engine.server.generation import running
from engine.text.errors import RequestError
from engine.workers import ENDING_SIGNALS
from graphs.build.prepared import is_prepared, prepare
from graphs.build.upkeep import hold
from graphs.bundle.source import Bundle
from graphs.errors import UserError, tell
from tools.batch.answering import Answering
from tools.batch.requests import Line, count_requests, read_requests
from tools.batch.results import Results
from tools.flags import FILE, build_flags, core_flags, grouped, policy_flag, prefix_cache_flag
from tools.progress import show_count, show_progress

_ANY_QUEUE = 2**24  # few lines run at a time, but each may ask for hundreds of choices


@click.command()
@click.argument("bundle", metavar="BUNDLE|MODEL")
@click.argument("requests", type=FILE, metavar="REQUESTS.jsonl")
@click.option("-o", "--output", required=True, type=FILE, metavar="RESULTS.jsonl")
@policy_flag
@prefix_cache_flag
@core_flags
@grouped("start", Start)
@build_flags
def batch(start: Start, requests: Path, output: Path, preset: Path | None, **flags: Any) -> int:
    """Answer a file in OpenAI's batch format. Run it again to go on after an interruption."""
    # The files are read before anything is downloaded, and `lines` then waits for the model.
    with asyncio.Runner() as runner, contextlib.ExitStack() as stack:
        total, lines = runner.run(count_requests(requests)), read_requests(requests)
        results = stack.enter_context(contextlib.closing(Results(output)))
        runner.run(results.pass_over_answered(lines))
        with show_progress() as progress:
            bundle, _ = open_bundle(start, flags, preset, progress)
        stack.enter_context(hold(bundle.path))
        results.begin(bundle)
        if results.count < total:
            start = _make_ready(bundle, start)
            try:
                runner.run(_answer(bundle, start, lines, results, total))
            except (UserError, asyncio.CancelledError) as error:
                tell(f"{output} has {results.count:,} of {total:,}; the same command goes on")
                raise error if isinstance(error, UserError) else click.Abort from None
    failures = f", the first at {results.first_failure}" * bool(results.failed)
    tell(f"{output} has all {results.count:,} results; {results.failed:,} failed{failures}")
    return int(results.failed == results.count)


def _make_ready(bundle: Bundle, start: Start) -> Start:
    read_policy(start.policy, bundle.spec, start.proposer)
    limits = replace(start.limits, max_queue=_ANY_QUEUE)
    start = replace(start, bundle=str(bundle.path), bundle_id=bundle.manifest.id, limits=limits)
    if early := early_start(bundle, start):
        return early
    if not is_prepared(bundle, start.threads):
        with show_progress() as progress:
            prepare(bundle, start.threads, progress)
            ensure_priors(bundle, start.threads, progress)
    return start


async def _answer(
    bundle: Bundle, start: Start, lines: AsyncIterator[Line], results: Results, total: int
) -> None:
    _cancel_at_signals()
    async with running(bundle, Supervisor(start), start.policy, warm=True) as (generator, _):
        generator.core.lost.add_done_callback(
            lambda lost: generator.fail_all(RequestError("core_died", lost.result()))
        )
        before, began = results.count, time.monotonic()
        with show_count("Answering", before, total) as advance:
            await Answering(generator, results, advance).run(lines)
        seconds, tokens = time.monotonic() - began, generator.ended["output"]
    answered = results.count - before
    tell(f"Answered {answered:,} in {seconds:,.1f} s, at {tokens / seconds:,.0f} tokens a second")


def _cancel_at_signals() -> None:
    """Raised as an exception, a signal could stop the loop in the middle of any callback."""
    task = asyncio.current_task()
    assert task
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
