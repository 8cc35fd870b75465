"""An evaluation's report as one HTML page, which needs no other file and runs no script."""

import base64
from pathlib import Path

import jinja2
import msgspec

from tools.evaluation.display import effects_table, gate_rows, load_table, speculation_table
from tools.evaluation.plots import plots
from tools.evaluation.report import Report


def render_page(report: Report) -> str:
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(source).render(
        report=report,
        settings=report.manifest.experiment,
        gate=gate_rows(report),
        effects=effects_table(report),
        loads=[*map(load_table, report.loads)],
        speculation=speculation_table(report),
        plots={name: base64.b64encode(svg).decode() for name, svg in plots(report).items()},
        manifest=msgspec.json.format(msgspec.json.encode(report.manifest)).decode(),
    )
