"""The README and the manual point only at what exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_TOP = "engine|graphs|plugins|tools|tests|profiles|docs"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    """As GitHub makes them."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.+)", prose)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", page.read_text())
    assert [link for link in links if not resolves(page, link)] == []


@each_page
def test_every_path_and_module_that_is_named_exists(page):
    text = page.read_text()
    named = re.findall(rf"(?<![\w/.-])(?:{_TOP})/[\w/.*-]*", text)
    paths = [path.rstrip(".") for path in named]
    paths += [name.replace(".", "/") + ".py" for name in re.findall(r"-m (tools\.[\w.]+)", text)]
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_table_of_limits_has_the_values_in_the_code():
    from engine import workers
    from engine.grammars import compiler
    from engine.release import journal
    from engine.server import access, connection
    from engine.server.http import calls, vllm
    from engine.server.http.openai import bodies
    from engine.server.http.openai.responses import store
    from engine.text import chat, constraints, jobs, prompts, request

    rows = (ROOT / "docs/limits.md").read_text().partition("\n## ")[0].splitlines()
    stated = " ".join(row.split(" | ")[1] for row in rows if " | " in row)
    modules = (workers, compiler, journal, access, connection, calls, vllm, bodies, chat)
    for module in (*modules, constraints, jobs, prompts, request, store):
        for name, value in vars(module).items():
            if re.fullmatch(r"MAX_\w+_BYTES|MAX_BYTES", name):
                size = f"{value >> 20} MiB" if value >> 20 else f"{value >> 10} KiB"
                assert size in stated, name
            elif re.fullmatch(r"MAX_\w+|[A-Z]\w*_SECONDS", name):
                assert re.search(rf"(?<![\d,.]){value:,.9g}(?!,?\d)", stated), name
