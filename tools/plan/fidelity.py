"""The simulation's error: runs what `engine bench --json` ran, in the same blocks, and compares.

python -m tools.plan.fidelity BUNDLE --report REPORT.json [the benchmark's --prompts and --limit]
"""

from pathlib import Path

import click
import msgspec
from msgspec.structs import replace

from graphs.errors import UserError
from tools.bench.arms import Arm, block_of
from tools.bench.report import ArmReport, Figures, Report, figures_of, read_report
from tools.cli import run
from tools.flags import saves_report
from tools.plan.inputs import Inputs, input_flags, load_inputs
from tools.plan.recording import Script
from tools.plan.simulation import Server, Simulation
from tools.progress import show_progress
from tools.tables import print_table

FORMAT_VERSION = 1


class Comparison(msgspec.Struct):
    """Errors are the simulated figure over the real one, less 1."""

    policy: str
    concurrency: int
    real_tokens_per_s: float
    real_ttft_ms: float
    goodput_error: float
    ttft_error: float  # at p50
    ttft_p95_error: float
    # With every launch scaled by the error in goodput, as if the machine had kept its speed.
    levelled_ttft_error: float


class Errors(msgspec.Struct):
    format_version: int
    machine: str
    arms: list[Comparison]


def compare(report: Report, server: Server, recorded: list[Script]) -> list[Comparison]:
    """A recording of longer answers serves too, as a shorter answer is the start of a longer."""
    most = report.max_tokens
    if most > recorded[0].max_tokens or report.temperature != server.temperature:
        raise UserError(f"give --max-tokens {most} or more, and --temperature {report.temperature}")
    scripts = [replace(one, answer=one.answer[:most], max_tokens=most) for one in recorded]
    return [_compare(real, server, scripts) for real in report.arms]


def _compare(real: ArmReport, server: Server, scripts: list[Script]) -> Comparison:
    virtual = _simulate(real, server, scripts, 1.0)
    faster = virtual.goodput_tokens_per_s / real.goodput_tokens_per_s
    levelled = _simulate(real, server, scripts, faster)
    assert real.ttft_ms and virtual.ttft_ms and levelled.ttft_ms
    return Comparison(
        real.policy,
        real.concurrency,
        real.goodput_tokens_per_s,
        real.ttft_ms.p50,
        faster - 1,
        virtual.ttft_ms.p50 / real.ttft_ms.p50 - 1,
        virtual.ttft_ms.p95 / real.ttft_ms.p95 - 1,
        levelled.ttft_ms.p50 / real.ttft_ms.p50 - 1,
    )


def _simulate(real: ArmReport, server: Server, scripts: list[Script], slowdown: float) -> Figures:
    virtual = Simulation(server, real.policy, scripts)
    virtual.device.slowdown = lambda program: slowdown
    arm, work = Arm(real.policy, real.concurrency, virtual), [*virtual.jobs()]
    while len(virtual.served) < real.requests:
        arm.run(block_of(work, real.concurrency, len(arm.blocks)))
    figures, read = figures_of(arm), sum(len(job.prompt) for job in virtual.requests)
    if figures.tokens != real.tokens or real.prompt_tokens not in (None, read):
        raise UserError("the report is of other requests; give the benchmark's --prompts, --limit")
    return figures


def _row(one: Comparison) -> list[str]:
    errors = (one.goodput_error, one.ttft_error, one.ttft_p95_error, one.levelled_ttft_error)
    return [f"{one.policy}, {one.concurrency}", *(f"{error:+.0%}" for error in errors)]


@click.command()
@input_flags
@click.option("--report", "paths", type=Path, multiple=True, required=True, help="May be repeated.")
@saves_report
def main(inputs: Inputs, paths: tuple[Path, ...]) -> Errors:
    """Compare the simulation with real runs of `engine bench`."""
    reports = [*map(read_report, paths)]
    with show_progress() as progress:
        server, scripts, machine = load_inputs(inputs, [], progress)
    arms = [one for report in reports for one in compare(report, server, scripts)]
    header = ["policy, concurrency", "goodput", "TTFT p50", "TTFT p95", "TTFT p50, levelled"]
    print_table("The simulation's error", header, [*map(_row, arms)])
    return Errors(FORMAT_VERSION, machine, arms)


if __name__ == "__main__":
    run(main, "python -m tools.plan.fidelity")
