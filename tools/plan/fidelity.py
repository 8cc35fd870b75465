"""The simulation's error: runs what `engine bench --json` ran, in the same blocks, and compares.

python -m tools.plan.fidelity BUNDLE --report REPORT.json [the benchmark's --prompts and --limit]
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import click
from msgspec.structs import replace

from engine.core.messages import Emitted
from graphs.backends import no_progress
from graphs.errors import UserError
from graphs.sampling import Sampling
from graphs.storage import read_record
from tools.bench.arms import Arm, Block, interleave
from tools.bench.prompts import Prompt
from tools.bench.report import FORMAT_VERSION, ArmReport, Ratio, Report, summarise
from tools.cli import run
from tools.plan.recording import Script
from tools.plan.simulation import Server, Simulation
from tools.plan.subject import Inputs, load_subject, subject_flags
from tools.progress import show_progress
from tools.tables import print_table


class _VirtualArm(Arm):
    def __init__(self, real: ArmReport, server: Server, scripts: list[Script]) -> None:
        virtual = Simulation(server, real.policy, scripts)
        super().__init__(real.policy, real.concurrency, virtual.core.runner, virtual.core.policy)
        self.core, self._clock = virtual.core, virtual.clock

    def run(
        self,
        work: Sequence[tuple[Prompt, Sampling]],
        watch: Callable[[Emitted], None] | None = None,
        clock: Callable[[], float] | None = None,
    ) -> Block:
        return super().run(work, watch, self._clock)


def simulate(report: Report, server: Server, recorded: list[Script]) -> list[ArmReport]:
    """A recording of longer answers serves too, as a shorter answer is the start of a longer."""
    most = report.max_tokens
    if most > recorded[0].max_tokens or report.temperature != server.temperature:
        raise UserError(f"give --max-tokens {most} or more, and --temperature {report.temperature}")
    scripts = [replace(one, answer=one.answer[:most], max_tokens=most) for one in recorded]
    sampling = Sampling(max_tokens=most, temperature=report.temperature)
    work = [
        (Prompt(s.category, s.prompt), replace(sampling, seed=i)) for i, s in enumerate(scripts)
    ]
    arms = {(a.policy, a.concurrency): _VirtualArm(a, server, scripts) for a in report.arms}
    for real in report.arms:
        arm = arms[real.policy, real.concurrency]
        while sum(len(block.traces) for block in arm.blocks) < real.requests:
            interleave([arm], work, 1, lambda: 1.0, no_progress)
    return [
        summarise(arms[real.policy, real.concurrency], arms[real.baseline, real.concurrency], [1.0])
        for real in report.arms
    ]


def _ratio(ratio: Ratio | None) -> str:
    if ratio is None or ratio.low is None or ratio.high is None:
        return f"{ratio.value:.2f}" if ratio else ""
    return f"{ratio.value:.2f} ({ratio.low:.2f} to {ratio.high:.2f})"


def _row(real: ArmReport, virtual: ArmReport) -> list[str]:
    if real.tokens != virtual.tokens:
        raise UserError("the report is of other requests; give the benchmark's --prompts, --limit")
    assert real.ttft_ms and virtual.ttft_ms
    return [
        f"{real.policy}, {real.concurrency}",
        f"{real.goodput_tokens_per_s:.1f}",
        f"{virtual.goodput_tokens_per_s / real.goodput_tokens_per_s - 1:+.0%}",
        f"{virtual.ttft_ms.p50 / real.ttft_ms.p50 - 1:+.0%}",
        _ratio(real.goodput_ratio),
        f"{virtual.goodput_ratio.value:.2f}" if virtual.goodput_ratio else "",
    ]


@click.command(context_settings={"show_default": True})
@subject_flags
@click.option("--report", "paths", type=Path, multiple=True, required=True, help="May be repeated.")
def main(inputs: Inputs, paths: tuple[Path, ...]) -> None:
    """Compare the simulation with real runs of `engine bench`."""
    remedy = "run `engine bench --json` again"
    reports = [read_record(path, Report, FORMAT_VERSION, remedy) for path in paths]
    with show_progress() as progress:
        server, scripts, _ = load_subject(inputs, [], progress)
    rows = [
        _row(real, virtual)
        for report in reports
        for real, virtual in zip(report.arms, simulate(report, server, scripts), strict=True)
    ]
    header = ["policy, concurrency", "real tokens/s", "error", "error in TTFT p50"]
    print_table("Simulated against real", [*header, "real over baseline", "simulated"], rows)


if __name__ == "__main__":
    run(main, "python -m tools.plan.fidelity")
