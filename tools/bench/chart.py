"""Draws reports as an SVG chart: a panel for each concurrency, and a bar for each arm.

`python -m tools.bench.chart REPORT.json... > CHART.svg` draws saved ones.
"""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from graphs.storage import read_record
from tools.bench.display import columns_by_concurrency
from tools.bench.report import FORMAT_VERSION, ArmReport, Figures, Report
from tools.cli import run

_OURS, _RIVAL = "#1f6fb2", "#8c959f"
# Names stay text, in the reader's fonts, and the same reports give the same bytes.
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "",
    "font.size": 10,
}


def draw(reports: Sequence[Report]) -> str:
    panels = [panel for report in reports for panel in columns_by_concurrency(report).items()]
    sizes = [len(arms) + 1 for _, arms in panels]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(figsize=(7.5, 0.3 * sum(sizes) + 0.3), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=sizes)
        for axes, (concurrency, arms) in zip(grid[:, 0], panels, strict=True):
            _draw_panel(axes, concurrency, arms)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator"]))
    return svg.getvalue()


def _draw_panel(axes: Axes, concurrency: int, arms: list[Figures]) -> None:
    if concurrency == 1:
        title, speeds = "One request: decode", [arm.decode_tokens_per_s or 0 for arm in arms]
    else:
        title = f"{concurrency} requests at once: goodput with prefill"
        speeds = [arm.goodput_tokens_per_s for arm in arms]
    ours = [isinstance(arm, ArmReport) for arm in arms]
    names = ["draftgraph, " * own + arm.policy for own, arm in zip(ours, arms, strict=True)]
    bars = axes.barh(range(len(arms)), speeds, color=[_OURS if own else _RIVAL for own in ours])
    axes.bar_label(bars, fmt="%.1f", padding=4)
    axes.set_yticks(range(len(arms)), ["".join(filter(str.isprintable, name)) for name in names])
    axes.set_title(f"{title}, tokens/s", loc="left", fontsize=11, fontweight="bold")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


@click.command()
@click.argument("paths", metavar="REPORT.json...", nargs=-1, required=True, type=Path)
def chart(paths: tuple[Path, ...]) -> None:
    """Draw the reports that `engine bench --json` wrote, as SVG on standard output."""
    remedy = "run `engine bench --json` again"
    click.echo(
        draw([read_record(path, Report, FORMAT_VERSION, remedy) for path in paths]), nl=False
    )


if __name__ == "__main__":
    run(chart, "python -m tools.bench.chart")
