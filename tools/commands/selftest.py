"""`engine selftest`"""

import platform
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import get_args

import click
from msgspec.structs import replace

from graphs.backends import NAMES, get_backend, has_nvidia_gpu
from graphs.errors import UserError
from graphs.storage import write_record
from tools.flags import option, output_option, threads_flag
from tools.selftest.goals import goals
from tools.selftest.report import FORMAT_VERSION, Outcome, Report, Status
from tools.selftest.steps import STORING, Job, all_steps, is_brief, is_untimed
from tools.selftest.supervisor import run_side_by_side, run_steps

_BRIEF_SECONDS, _LONG_SECONDS = 560, 1800
_THREADS_TO_A_WORKER = 2
_PACKAGES = r"(draftgraph|numpy|torch|triton|cuda.bindings|cupy|tensorrt(.rtx)?)(.cu(da)?\d+x?)?"


@click.command()
@option("--backend", click.Choice(["auto", *NAMES]), "auto")
@click.option("--tiny", is_flag=True, help="Tiny models in place of real shapes, as with no GPU.")
@click.option("--only", default="", metavar="TEXT", help="Run the steps whose names hold this.")
@click.option("--skip", default="", metavar="TEXT", help="Leave out those whose names hold this.")
@click.option("--checkpoint", metavar="FOLDER", help="A small real model to compare as well.")
@click.option("--thorough", is_flag=True, help="Also the other formats, and compute-sanitizer.")
@click.option(
    "--seconds",
    type=click.FloatRange(min=1),
    help=f"For all the steps.  [default: {_BRIEF_SECONDS}; "
    f"{_LONG_SECONDS} if thorough, or with TensorRT]",
)
@output_option("json", "Write the report here.", default="selftest.json")
@threads_flag
def selftest(
    backend: str,
    tiny: bool,
    only: str,
    skip: str,
    checkpoint: str | None,
    thorough: bool,
    seconds: float | None,
    json_path: Path,
    threads: int,
) -> int:
    """Check and time a back end on this machine, which needs no checkpoint and no network."""
    started = time.monotonic()
    if backend == "auto":
        backend = "cuda" if has_nvidia_gpu() else "cpu"
    on_gpu = backend in ("cuda", "tensorrt")
    tiny = tiny or not on_gpu
    chosen = get_backend(backend)
    target = chosen.target(None)
    tensorrt = on_gpu and _has_tensorrt()
    prefix = "tensorrt/" if backend == "tensorrt" else ""
    get_backend("reference")  # says how to install it, if it is missing
    names = [name for name in all_steps(tiny, tensorrt, checkpoint) if name.startswith(prefix)]
    names = [name for name in names if only in name and not (skip and skip in name)]
    if not (thorough or tiny or only):
        names = list(filter(is_brief, names))
    seconds = seconds or (_LONG_SECONDS if thorough or tensorrt else _BRIEF_SECONDS)
    if not names:
        raise UserError(f"no step's name holds {only!r}")

    report = Report(FORMAT_VERSION, backend, chosen.machine(), target, _versions(), False, 0, [])
    with tempfile.TemporaryDirectory(prefix="selftest-") as folder:
        for outcome in _run(names, Job(backend, folder, threads, tiny, checkpoint), seconds):
            click.echo(f"{outcome.status:8}{outcome.seconds or 0:7.1f} s  {outcome.name}", err=True)
            if outcome.status == "failed":
                click.echo(outcome.message, err=True)
            report.steps.append(outcome)
            report.goals = list(goals(report.steps))
            report.seconds = round(time.monotonic() - started, 1)
            write_record(json_path, report)  # now, so that a killed run leaves its findings
    counts = Counter(step.status for step in report.steps)
    report.passed = not counts["failed"]
    write_record(json_path, report)
    for goal in report.goals:
        verdict = f"{'meets' if goal.met else 'misses'} the goal of {goal.goal:g} for an H100"
        rival = f" (transformers: {goal.transformers:.4g})" if goal.transformers else ""
        click.echo(f"{goal.name}: {goal.measured:.4g}{rival}, which {verdict}")
    summary = ", ".join(f"{counts[one]} {one}" for one in get_args(Status))
    click.echo(f"{backend} on {report.machine}: {summary}. The report is in {json_path}.")
    return 0 if report.passed else 1


def _run(names: list[str], job: Job, seconds: float) -> Iterator[Outcome]:
    deadline, workers = time.monotonic() + seconds, job.threads // _THREADS_TO_A_WORKER
    shared = list(filter(is_untimed, names)) if workers > 1 and not job.tiny else []
    if shared:
        command = replace(job, threads=_THREADS_TO_A_WORKER).command
        checks = [name for name in shared if not name.startswith(STORING)]
        groups = [[name] for name in shared if name not in checks]
        groups += [checks[worker::workers] for worker in range(workers)]
        outcomes = run_side_by_side(groups, command, seconds / 2)
        yield from sorted(outcomes, key=lambda one: names.index(one.name))
    rest = [name for name in names if name not in shared]
    yield from run_steps(rest, job.command, deadline - time.monotonic(), seconds / 2)


def _has_tensorrt() -> bool:
    try:
        return bool(get_backend("tensorrt").target(None))
    except UserError:
        return False


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in metadata.distributions():
        if re.fullmatch(_PACKAGES, package.name or "", re.IGNORECASE):
            found.setdefault(package.name, package.version)
    return found
