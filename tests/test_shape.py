"""Rules of the code's shape that no import can show."""

import ast
from collections import defaultdict
from pathlib import Path

from engine.control.names import PROPOSERS
from engine.proposers.grammar import GrammarProposer
from engine.request import Request, Sequence

ROOT = Path(__file__).parents[1]
_MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear"}


def nodes(*folders):
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.relative_to(ROOT), node


def changed(node):
    """The attribute that a node assigns, deletes, or changes in place."""
    stores = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
    if isinstance(node, ast.Subscript) and stores:
        return node.value
    if isinstance(node, ast.Attribute):
        return node if stores else node.value if node.attr in _MUTATORS else None
    return None


def test_each_field_of_a_request_has_one_writer():
    fields, writers = {*Request.__slots__, *Sequence.__slots__}, defaultdict(set)
    for path, node in nodes("engine/core", "engine/control", "engine/proposers"):
        found = changed(node)
        if isinstance(found, ast.Attribute) and found.attr in fields:
            owner = ast.unparse(found.value)
            if owner != "self" and not owner.endswith(("tally", "history")):
                writers[found.attr].add(path.stem)
    assert {name: files for name, files in writers.items() if len(files) > 1} == {}
    assert set().union(*writers.values()) == {"pages", "rounds", "scheduler"}


def test_no_file_outside_the_proposers_branches_on_a_proposers_name():
    names, found = {*PROPOSERS, GrammarProposer.name} - {"auto"}, []
    for path, node in nodes("engine", "graphs", "tools"):
        if isinstance(node, ast.Compare | ast.MatchValue) and path.parent.parts[:2] != (
            "engine",
            "proposers",
        ):
            spelled = {one.value for one in ast.walk(node) if isinstance(one, ast.Constant)}
            found += [f"{path}:{node.lineno}"] * bool(spelled & names)
    assert found == []
