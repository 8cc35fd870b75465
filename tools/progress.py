"""Progress on standard error: bars at a terminal, a line for each stage in a log."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

import rich.progress as bars
from rich.console import Console

from graphs.backends import Progress
from graphs.errors import tell

Item = TypeVar("Item")
_LOG_SECONDS = 30  # between two lines of a count


@contextlib.contextmanager
def show_progress() -> Iterator[Progress]:
    console = Console(stderr=True)
    stages: dict[str, bars.TaskID] = {}
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        console=console,
        disable=not console.is_terminal,
        # Redrawn only between steps: a thread that did it would disturb what is being timed.
        auto_refresh=False,
        redirect_stdout=False,
    )

    def progress(stage: str, done: int, total: int) -> None:
        if stage not in stages:
            stages[stage] = display.add_task(stage)
            if not console.is_terminal:
                console.print(f"{stage}...", markup=False, highlight=False)
        display.update(stages[stage], completed=done, total=total, refresh=True)

    with display if console.is_terminal else contextlib.nullcontext():
        yield progress


@contextlib.contextmanager
def show_count(stage: str, done: int, total: int) -> Iterator[Callable[[], None]]:
    """For work of many steps, that may take hours. Yields the function that counts one."""
    console, logged = Console(stderr=True), -float(_LOG_SECONDS)
    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn())
    display = bars.Progress(stage, *columns, console=console, refresh_per_second=2)
    task = display.add_task(stage, completed=done, total=total)

    def advance(steps: int = 1) -> None:
        nonlocal done, logged
        done += steps
        if console.is_terminal:
            display.update(task, completed=done)
        elif time.monotonic() >= logged + _LOG_SECONDS:
            logged = time.monotonic()
            tell(f"{stage}: {done:,} of {total:,}")

    with display if console.is_terminal else contextlib.nullcontext():
        advance(0)
        yield advance


def track(items: Collection[Item], stage: str, progress: Progress) -> Iterator[Item]:
    for done, item in enumerate(items):
        progress(stage, done, len(items))
        yield item
    progress(stage, len(items), len(items))
