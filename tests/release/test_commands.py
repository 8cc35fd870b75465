"""`engine faults`, `release` and `ctl`, as an operator meets them."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest

from engine.core.messages import Level
from engine.release import store
from engine.release.state import Cause
from tests.driving import Client, engine, fetch, running_server
from tests.release.making import write_evidence
from tools.faults import suite

JSON = {"Content-Type": "application/json"}
OFF = {"action": "speculation", "enabled": False}
KEYS = {"DRAFTGRAPH_API_KEY": "user", "DRAFTGRAPH_OPERATOR_KEY": "boss"}
MARKUP = "<img src=x onerror=alert(1)>[bold]"


def test_create_runs_the_fault_suite_and_keeps_its_report(bundle, tmp_path):
    report, where = write_evidence(tmp_path / "e.json", bundle), ("--store", tmp_path / "store")
    made = engine("release", "create", bundle.path, "--evidence", report, *where).stdout.strip()
    release = store.find(made, tmp_path)
    [kept] = (release.path / "evidence").glob("faults-*")
    results = json.loads(kept.read_text())["results"]
    assert {one["fault"]: one["verdict"] for one in results} == dict.fromkeys(
        suite.FAULTS, "passed"
    )
    assert all(one["right"] and not one["wrong"] for one in results)
    assert results[-1]["events"][-1]["after"] == "aborted"
    assert "7 of 7 faults" in engine("release", "list", *where).stdout
    assert release.id in engine("release", "verify", *where).stdout
    kept.chmod(0o644)
    kept.write_text(kept.read_text().replace("passed", "PASSED", 1))
    assert kept.name in engine("release", "verify", release.id[:5], *where, status=1).stderr


@pytest.mark.parametrize(
    ("tokens", "reason", "level", "detail"),
    [
        ([1, 3], "stale_result", Level.TARGET_ONLY, "1 answers were wrong"),
        ([1, 2], "operator", Level.TARGET_ONLY, "no stale_result event"),
        ([1, 2], "stale_result", Level.ENABLED, "speculation stayed on"),
    ],
)
def test_the_fault_suite_can_fail(tokens, reason, level, detail):
    of = SimpleNamespace
    ended = [of(answer=of(tokens=tokens), job=of(text="a"), error=None)]
    deployment = of(journal=of(events=[of(cause=Cause(reason))]), active=of(core=of(level=level)))
    result = suite.judge(
        "stale-result", of(ended=ended, deployment=deployment), {"a": [1, 2]}, True
    )
    assert result.verdict == "failed" and result.detail.startswith(detail)


@pytest.fixture(scope="module")
def server(releases, tmp_path_factory):
    """Of a release in a folder with an awkward name, behind keys, at both doors."""
    folder = tmp_path_factory.mktemp("served") / MARKUP
    shutil.copytree(releases[0].path.parent, folder)
    socket = str(folder.parent / "s")
    flags = ("--http", "127.0.0.1:0", "--socket", socket, "--no-guards")
    with running_server(folder / releases[0].path.name, *flags, env=os.environ | KEYS) as (_, at):
        yield SimpleNamespace(url=at.split(" and ")[1], socket=socket, folder=folder)


def test_only_the_operator_gives_orders(server):
    def post(body, key, headers=JSON):
        return fetch(server.url, "/control", body, headers | {"Authorization": f"Bearer {key}"})[0]

    assert [post(OFF, key) for key in ("", "user")] == [401, 403]
    assert [post({"action": "status"}, key) for key in ("", "user")] == [401, 200]
    assert post(OFF, "boss", {"Content-Type": "text/plain"}) == 400
    assert [post({"action": action}, "boss") for action in ("dance", "promote")] == [400, 409]
    user = os.environ | {"DRAFTGRAPH_API_KEY": "user", "DRAFTGRAPH_SERVER": server.url}
    assert "operator's key" in engine("ctl", "rollback", status=1, env=user).stderr


def test_an_operator_deploys_rolls_back_and_is_told_why(server, releases):
    def ctl(*words, at=server.url, **options):
        return engine("ctl", "--server", at, *words, env=os.environ | KEYS, **options)

    old, new = (release.id[:12] for release in releases)
    held = ctl("deploy", new, "--shadow", 0, "--canary", 0, "--wait").stdout
    assert "waits for `engine ctl promote`" in held and MARKUP in held
    shown = fetch(server.url, "/dashboard/data", None, {"Authorization": "Bearer user"})[1]
    assert shown["facts"]["Deploying"].startswith(f"{new}: canary") and MARKUP not in str(shown)
    ctl("promote", at=server.socket)
    assert json.loads(ctl("promote", "--json").stdout)["active"]["version"]["id"].startswith(new)
    ctl("speculation", "off")
    assert "the level is TARGET_ONLY" in ctl("why").stdout
    assert f"release {old}, policy fixed:2, ENABLED" in ctl("rollback", "prior_release").stdout
    assert "UNLOADED -> PRIOR_RELEASE" in ctl("events").stdout
    metrics = fetch(server.url, "/metrics", None, {"Authorization": "Bearer user"})[1]
    assert f'level="ENABLED",release="{releases[0].id}",stage="active"' in metrics
    assert "no answer" in ctl("status", at=server.socket + "x", status=1).stderr
    store.verify(store.open_release(server.folder / old))  # serving wrote nothing into it
    assert (server.folder / store.JOURNAL).exists()


def test_why_shows_what_the_controller_weighed(bundle):
    with running_server(bundle.path, "--socket", "127.0.0.1:0", "--no-guards") as (_, address):
        client = Client(address)
        client.ask({"prompt": "ab", "max_tokens": 20, "ignore_eos": True})
        decision = client.ask({"op": "control", "order": {"action": "status"}})["status"][
            "decision"
        ]
        client.close()
        shown = engine("ctl", "why", "--server", address).stdout
    assert f"({decision['reason']})" in shown and "K=5 model" in shown


def test_a_release_keeps_its_policy(releases):
    assert "own policy" in engine("serve", releases[0].path, "--policy", "off", status=1).stderr
