"""Kills `engine batch` halfway, resumes it, and compares it with a core that has no front.

Run as `python -m tools.bench.batch BUNDLE`. The two take turns of a few seconds, the command's
processes being stopped meanwhile, so that both meet the same machine.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from engine.control.names import make_policy
from engine.core.loop import Core
from engine.text.prompts import Prompts
from graphs.build.prepared import Prepared, prepare
from graphs.bundle.source import Bundle
from graphs.errors import UserError, warn
from tools.bench.agent import MOST_REQUESTS, conversations
from tools.bench.lockstep import Stopwatch
from tools.bench.prompts import Prompt, seeded_jobs
from tools.cli import run
from tools.flags import COUNT, Positive, bundle_argument, option, saves_report, threads_flag
from tools.load.generator import CoreTarget, Job, run_load
from tools.progress import show_progress
from tools.stats import Totals, paired_ratio
from tools.tables import model_names, print_table, ratio_text


class _Bare:
    """The closed loop of `engine bench`, with every slot full."""

    def __init__(self, prepared: Prepared, jobs: list[Job]) -> None:
        runner, self._watch, self._left = prepared.load(None), Stopwatch(), deque(jobs)
        run_load(CoreTarget(Core(runner, make_policy("off", runner.spec))), jobs[:1])
        policy = make_policy("adaptive", runner.spec, prepared.profile.surface, prepared.priors)
        self.target = CoreTarget(Core(runner, policy, self._watch), self._watch)

    def catch_up(self, answers: int) -> float:
        """Returns the seconds that it took to have so many."""
        target, began = self.target, self._watch()
        while len(target.served) - len(target.in_flight) < answers:
            while self._left and len(target.in_flight) < target.core.spec.slots:
                target.send(self._left.popleft())
            self._watch.time(target.step)
        return self._watch() - began


class _Command:
    def __init__(self, bundle: Bundle, flags: list[str], folder: Path, bodies: list[Any]) -> None:
        requests, self.results = folder / "requests.jsonl", folder / "results.jsonl"
        line = {"method": "POST", "url": "/v1/chat/completions"}
        lines = ({"custom_id": str(n), **line, "body": body} for n, body in enumerate(bodies))
        requests.write_text("".join(json.dumps(one) + "\n" for one in lines))
        files = (bundle.path, requests, "-o", self.results)
        self._command = [sys.executable, "-P", "-m", "tools", "batch", *files, *flags]
        self.start_seconds: list[float] = []

    @contextlib.contextmanager
    def started(self) -> Iterator["subprocess.Popen[str]"]:
        """Yields it once it is answering, and ends it with SIGKILL."""
        began, log, command = time.perf_counter(), "", [*map(str, self._command)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as child:
            assert child.stderr
            try:
                while not (line := child.stderr.readline()).startswith("Answering"):
                    if not line:
                        raise UserError(f"the batch did not start: {log.strip()}")
                    log += line
                self.start_seconds.append(round(time.perf_counter() - began, 2))
                yield child
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)

    def turn(self, child: "subprocess.Popen[str]", seconds: float) -> float:
        """Returns how long it ran."""
        began = time.perf_counter()
        os.killpg(child.pid, signal.SIGCONT)
        try:
            if child.wait(seconds):
                raise UserError(f"the batch failed: {child.communicate()[1].strip()}")
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGSTOP)
        return time.perf_counter() - began

    def written(self) -> int:
        return self.results.read_bytes().count(b"\n")


def _take_turns(
    command: _Command, bare: _Bare, lines: int, seconds: float
) -> list[tuple[int, float, float]]:
    """After each: the results written so far, and the time that each side took for the turn."""
    turns: list[tuple[int, float, float]] = []
    for goal in (lines // 2, lines + 1):
        if turns and command.written() == lines:
            warn("the batch ended before it could be killed; give more --lines or a shorter --turn")
            break
        with command.started() as child:
            while child.returncode is None and command.written() < goal:
                ours, written = command.turn(child, seconds), command.written()
                turns.append((written, ours, bare.catch_up(written)))
    return turns


def _totals(
    turns: list[tuple[int, float, float]], answers: list[list[int]]
) -> tuple[list[Totals], list[Totals]]:
    """A turn that wrote nothing counts with the next, and the last such with the one before."""
    ours, theirs, before, carried = list[Totals](), list[Totals](), 0, 0.0
    for written, our_seconds, their_seconds in turns:
        carried += our_seconds
        if written > before and their_seconds:
            tokens = sum(map(len, answers[before:written]))
            ours.append((tokens, carried))
            theirs.append((tokens, their_seconds))
            before, carried = written, 0.0
    ours[-1] = (ours[-1][0], ours[-1][1] + carried)
    return ours, theirs


@click.command()
@bundle_argument
@option("--lines", click.IntRange(2, MOST_REQUESTS), 1000)
@option("--max-tokens", COUNT, 48, "Of each answer.")
@option("--turn seconds", Positive(60), 3.0, metavar="SECONDS")
@click.option("--prefix-cache", is_flag=True, help="Leave the command's on. The other has none.")
@saves_report
@threads_flag
def main(
    bundle: Bundle, lines: int, max_tokens: int, seconds: float, prefix_cache: bool, threads: int
) -> dict[str, object]:
    """Check that each answer is written once, and measure the batch's share of the goodput."""
    if bundle.manifest.source.backend != "cpu":
        raise UserError("a GPU works on while its process is stopped; this needs the cpu back end")
    asked, encoder = conversations(lines, seed=0), Prompts(bundle)
    prompts = [Prompt("agent", encoder.encode_chat([*messages])) for messages in asked]
    options = {"max_tokens": max_tokens, "temperature": 0, "return_token_ids": True}
    with show_progress() as progress:
        prepared = prepare(bundle, threads, progress)
    bare = _Bare(prepared, seeded_jobs(bundle, prompts, max_tokens, 0.0))
    with tempfile.TemporaryDirectory() as folder:
        bodies = [{"messages": messages, **options} for messages in asked]
        flags = [f"--threads={threads}", "--prefix-cache" if prefix_cache else "--no-prefix-cache"]
        command = _Command(bundle, flags, Path(folder), bodies)
        turns = _take_turns(command, bare, lines, seconds)
        results = [*map(json.loads, command.results.read_bytes().splitlines())]
    answers = [one.tokens for one in bare.target.served]
    found = [(r["custom_id"], r["response"]["body"]["choices"][0]["token_ids"]) for r in results]
    if found != [(str(n), tokens) for n, tokens in enumerate(answers)]:
        raise UserError("the batch does not hold each of the benchmark's answers once, in order")

    ours, theirs = _totals(turns, answers)
    tokens, ratio = sum(map(len, answers)), paired_ratio(ours, theirs)
    our_seconds, their_seconds = (sum(time for _, time in side) for side in (ours, theirs))
    figures = {
        "tokens_per_s": round(tokens / our_seconds, 1),
        "benchmark_tokens_per_s": round(tokens / their_seconds, 1),
        "start_seconds": command.start_seconds,
        "ratio_with_starts": round(their_seconds / (our_seconds + sum(command.start_seconds)), 3),
    }
    print_table("Each answer is there once", None, [("ratio", ratio_text(ratio)), *figures.items()])
    subject = {"models": model_names(bundle.spec), "machine": prepared.profile.machine}
    subject_sizes = {"threads": threads, "slots": bundle.spec.slots, "max_tokens": max_tokens}
    prompt_tokens = sum(len(one.tokens) for one in prompts)
    work = {"lines": lines, "prompt_tokens": prompt_tokens, "prefix_cache": prefix_cache}
    measured = {"tokens": tokens, "ratio": ratio, **figures, "turns": turns}
    return {"format_version": 1, **subject, **subject_sizes, **work, **measured}


if __name__ == "__main__":
    run(main, "python -m tools.bench.batch")
