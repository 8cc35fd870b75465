"""What one step costs by its number of rows, and a prefill, interleaved with llama-bench's."""

import itertools
import shlex
import subprocess
import time
from collections.abc import Callable
from functools import partial

import click
import msgspec
import numpy as np

from graphs.backends import Progress
from graphs.build.prepared import open_rig, prepare
from graphs.bundle.source import Bundle
from graphs.errors import UserError
from graphs.memory import attended_bytes, streamed_bytes
from graphs.program.buckets import Bucket
from graphs.rig import Lane, Rig
from graphs.spec import Spec
from plugins.records import MAX_K
from tools.cli import run
from tools.flags import bundle_argument, list_option, option, saves_report, threads_flag
from tools.progress import show_progress, track
from tools.stats import Ratio, paired_ratio
from tools.tables import model_names, print_table, ratio_text

FORMAT_VERSION = 2
_SAMPLES = {"step": 5, "prefill": 1}  # in each turn


class RivalTimed(msgspec.Struct):
    ms: list[float] = []  # by turn
    ratio: Ratio | None = None  # our speed over its


class Timed(msgspec.Struct):
    kind: str  # "step" or "prefill"
    rows: int
    ms: list[float] = []  # by turn, as is the next
    bandwidth_share: list[float] = []  # weights and KV over time, against the probe that followed
    rivals: dict[str, RivalTimed] = {}  # by command


class StepsReport(msgspec.Struct):
    format_version: int
    model: str
    machine: str
    derived: str
    threads: int
    context: int
    work: list[Timed]
    bandwidth_gb_per_s: list[float] = []


class _RivalTest(msgspec.Struct):
    n_prompt: int
    samples_ns: list[float]


class _Steps:
    """One request that has `context` tokens in its pages."""

    def __init__(self, rig: Rig, context: int) -> None:
        self.rig, self.context = rig, context
        random = np.random.default_rng(0)
        self.tokens = random.integers(rig.spec.vocab, size=rig.spec.max_context + 1, dtype=np.int32)
        rig.fill("target", 0, self.tokens[: context + 1])

    def seconds(self, work: Timed) -> float:
        rig, start, end = self.rig, self.context, self.context + work.rows
        rig.load(0, self.tokens[: start + 1], drafting=False)
        rig.runner.wait()
        began = time.perf_counter()
        if work.kind == "prefill":
            rig.fill("target", 0, self.tokens[: end + 1], start)
            rig.runner.wait()
        else:
            drafts = self.tokens[start + 1 : end].tolist()
            rig.round(_bucket(rig.spec, work.rows), [Lane(0, drafts=drafts)])
        return time.perf_counter() - began

    def take_turn(self, report: StepsReport, works: list[Timed]) -> None:
        spec, probe = self.rig.spec, self.rig.device.bandwidth
        kv = attended_bytes(spec.caches_of("target"), self.context)
        bytes_read = streamed_bytes("target", spec.target) + kv
        for work in works:
            pairs = [(self.seconds(work), probe()) for _ in range(_SAMPLES[work.kind])]
            seconds, bandwidth = np.array(pairs).T
            work.ms.append(round(1000 * float(np.median(seconds)), 2))
            report.bandwidth_gb_per_s.append(round(float(np.median(bandwidth)) / 1e9, 1))
            if work.kind == "step":
                shares = bytes_read / seconds / bandwidth
                work.bandwidth_share.append(round(float(np.median(shares)), 3))


def _bucket(spec: Spec, rows: int) -> Bucket:
    """The smallest with room, since one lane may take the rows of a whole batch."""
    plain = [bucket for bucket in spec.buckets if not bucket.drafted]
    if not 1 <= rows <= (most := min(MAX_K + 1, max(bucket.rows for bucket in plain))):
        raise UserError(f"--rows: this bundle has steps of 1 to {most}; see build's --k")
    return min((one for one in plain if one.rows >= rows), key=lambda one: one.rows)


def _llama_bench_turn(command: str, report: StepsReport, works: list[Timed]) -> None:
    """Its prompt test of N tokens is one step of N rows, with logits for the last row alone."""
    flags = {"-t": report.threads, "-n": 0, "-o": "json"}
    if report.context:  # ik_llama.cpp's has no such flag
        flags["-d"] = report.context
    flags["-p"] = ",".join(str(work.rows) for work in works)
    flags["-r"] = _SAMPLES[works[0].kind]
    try:
        words = [*shlex.split(command), *(str(word) for flag in flags.items() for word in flag)]
        done = subprocess.run(words, capture_output=True, check=False)
        if done.returncode:
            raise ValueError(f"it failed, saying {done.stderr[-300:].decode(errors='replace')!r}")
        tests = msgspec.json.decode(done.stdout, type=list[_RivalTest])
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise UserError(f"--llama-bench: {error}") from error
    if [test.n_prompt for test in tests] != [work.rows for work in works]:
        raise UserError("--llama-bench: give it one model, and one value for each flag")
    for work, test in zip(works, tests, strict=True):
        ms = round(float(np.median(test.samples_ns)) / 1e6, 2)
        work.rivals.setdefault(command, RivalTimed()).ms.append(ms)


def _measure(
    steps: _Steps, commands: list[str], report: StepsReport, turns: int, progress: Progress
) -> None:
    for work in report.work:
        steps.seconds(work)  # untimed: the first touch of memory
    rivals = [partial(_llama_bench_turn, command) for command in commands]
    sides: list[Callable[[StepsReport, list[Timed]], None]] = [steps.take_turn, *rivals]
    kinds = [[*works] for _, works in itertools.groupby(report.work, lambda work: work.kind)]
    for _ in track(range(turns), "Timing steps", progress):
        for works, side in itertools.product(kinds, sides):
            side(report, works)
        sides.reverse()
    for work in report.work:
        for rival in work.rivals.values():
            rival.ratio = paired_ratio([(1, ms) for ms in work.ms], [(1, ms) for ms in rival.ms])


def _print(report: StepsReport) -> None:
    def median(values: list[float], form: str) -> str:
        return format(np.median(values), form) if values else "-"

    title = (
        f"{report.model} at a context of {report.context}: {report.machine}, "
        f"{median(report.bandwidth_gb_per_s, '.1f')} GB/s measured"
    )
    header, rows = ["", "ms", "of bandwidth", "ours over it (95%)"], []
    for work in report.work:
        share = median(work.bandwidth_share, ".0%")
        rows.append([f"{work.kind} of {work.rows}", median(work.ms, ".1f"), share, ""])
        for command, rival in work.rivals.items():
            rows.append([f"  {command}", median(rival.ms, ".1f"), "", ratio_text(rival.ratio)])
    print_table(title, header, rows)


@click.command()
@bundle_argument
@list_option("--rows", "1", "Of each step.")
@click.option(
    "--prefill", type=click.IntRange(min=1), multiple=True, help="Also prefill so many tokens."
)
@option("--context", click.IntRange(min=0), 128, "Tokens already cached.")
@option("--turns", click.IntRange(min=1), 6)
@click.option(
    "--llama-bench",
    metavar="COMMAND",
    multiple=True,
    help="Such as 'llama-bench -m model.gguf'. Repeat it for each rival.",
)
@saves_report
@threads_flag
def steps(
    bundle: Bundle,
    rows: list[int],
    prefill: tuple[int, ...],
    context: int,
    turns: int,
    llama_bench: tuple[str, ...],
    threads: int,
) -> StepsReport:
    """Time steps of one request, each a token and its drafts, without the draft model."""
    spec = bundle.spec
    works = [Timed("step", count) for count in dict.fromkeys(rows)]
    works += [Timed("prefill", count) for count in dict.fromkeys(prefill)]
    widest = max(_bucket(spec, count).rows for count in rows)
    if (tokens := context + max([widest + 1, *prefill])) > spec.max_context:
        raise UserError(f"this needs a context of {tokens}; the bundle's is {spec.max_context}")
    with show_progress() as progress:
        backend, recipe, check, profile, _ = prepare(bundle, threads, progress)
        subject = model_names(spec)["target"], profile.machine, profile.derived
        report = StepsReport(FORMAT_VERSION, *subject, threads, context, works)
        with open_rig(backend, recipe, tokens, threads, check.tuning) as rig:
            _measure(_Steps(rig, context), [*dict.fromkeys(llama_bench)], report, turns, progress)
    _print(report)
    return report


if __name__ == "__main__":
    run(steps, "python -m tools.bench.steps")
