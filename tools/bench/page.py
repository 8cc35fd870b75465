"""A report as one HTML page, which needs no other file and runs no script."""

import base64

import jinja2

from tools.bench.chart import draw
from tools.bench.display import tables
from tools.bench.report import Report

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>draftgraph benchmark: {{ report.models.target }}</title>
<style>
  body { font: 15px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }
  img { max-width: 100% }
  div { overflow-x: auto }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums }
  th, td { padding: .2em .8em; border-bottom: 1px solid #ddd; text-align: right; white-space: pre }
  tbody th { text-align: left; font-weight: normal }
</style>
<h1>draftgraph benchmark</h1>
<p>
{% for role, model in report.models.items() %}{{ role | capitalize }}: {{ model }}.<br>{% endfor %}
{{ report.machine }}, {{ report.threads }} threads. Prompts: {{ report.prompts }}, answered with up
to {{ report.max_tokens }} tokens at temperature {{ report.temperature }}.
</p>
<img alt="The speed of each arm, as in the tables" src="data:image/svg+xml;base64,{{ chart }}">
{% for table in tables %}
<h2>{{ table.title }}</h2>
<div><table>
<thead><tr>{% for name in table.header %}<th scope="col">{{ name }}</th>{% endfor %}</tr></thead>
<tbody>{% for row in table.rows %}
<tr><th scope="row">{{ row[0] }}</th>{% for cell in row[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{%- endfor %}</tbody>
</table></div>
{% endfor %}
</html>
"""


def render_page(report: Report) -> str:
    chart = base64.b64encode(draw([report]).encode()).decode()
    template = jinja2.Environment(autoescape=True).from_string(_PAGE)
    return template.render(report=report, chart=chart, tables=tables(report))
