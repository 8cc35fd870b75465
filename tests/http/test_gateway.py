"""What every call gets, whatever its route: an id, a browser's permission and the served name."""

import asyncio
import contextlib
import json
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest

from engine.server.access import Keys
from engine.server.generation import Generator
from engine.server.http.calls import Endpoint
from engine.server.http.cors import read_origin
from engine.server.http.gateway import Gateway
from engine.server.http.router import Router
from engine.server.log import Logging
from engine.server.request_log import RequestLog
from graphs.errors import UserError
from tests.driving import running_server

PAGE, LOCAL_PAGE = "https://chat.example", "http://localhost:3000"
ASK = {"prompt": "a", "max_tokens": 3}
CALLS = [
    ("/v1/completions", ASK, 200),
    ("/v1/completions", ASK | {"stream": True}, 200),
    ("/v1/completions", {"prompt": 1}, 400),
    ("/v1/models", None, 200),
    ("/nowhere", None, 404),
]


@pytest.fixture(scope="module")
def call(bundle):
    flags = ["--cors-origin", PAGE + "/", "--cors-origin", LOCAL_PAGE, "--served-model-name", "a/b"]
    with running_server(bundle.path, "--http", ":0", *flags) as (_, url):

        def call(path, body=None, headers=None, method=None):
            with contextlib.closing(HTTPConnection(url.removeprefix("http://"))) as connection:
                method = method or ("POST" if body else "GET")
                connection.request(method, path, body and json.dumps(body), headers or {})
                reply = connection.getresponse()
                return reply.status, reply.headers, reply.read().decode()

        call.url = url
        yield call


@pytest.mark.parametrize(("path", "body", "status"), CALLS)
def test_every_reply_has_an_id_and_an_allowed_page_may_read_it(call, path, body, status):
    got, headers, _ = call(path, body, {"Origin": PAGE})
    assert got == status and headers["Access-Control-Allow-Origin"] == PAGE
    assert headers["x-request-id"] == headers["request-id"] != call(path, body)[1]["request-id"]


@pytest.mark.parametrize("id", ["trace-1.a:b", "a b", "é", "x" * 129, '"'])
def test_only_a_sane_id_of_the_clients_is_kept(call, id):
    got = call("/health", headers={"X-Request-Id": id})[1]["x-request-id"]
    assert got == id if id.startswith("trace") else got.startswith("req_")


def test_a_preflight_passes_only_for_an_allowed_origin(call):
    asked = {"Access-Control-Request-Method": "POST"}
    asked["Access-Control-Request-Headers"] = "authorization,x-stainless-os"
    status, headers, _ = call("/v1/completions", None, asked | {"Origin": PAGE}, "OPTIONS")
    assert (status, headers["Access-Control-Allow-Origin"]) == (204, PAGE)
    assert headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
    for origin in (PAGE + ".org", "http://chat.example", "null"):
        for method in ("OPTIONS", "POST"):
            status, headers, text = call("/v1/completions", ASK, asked | {"Origin": origin}, method)
            assert status == 403 and "--cors-origin" in text
            assert "Access-Control-Allow-Origin" not in headers


def test_an_allowed_page_may_use_the_model_and_not_control_it(call):
    order = {"action": "speculation", "enabled": True}
    for origin, status in ((PAGE, 403), (LOCAL_PAGE, 403), (call.url, 200)):
        headers = {"Origin": origin, "Content-Type": "application/json"}
        assert call("/control", order, headers)[0] == status


def test_the_served_name_is_in_every_reply(call):
    for path, body, _ in [*CALLS[:2], ("/v1/models", None, 0), ("/v1/models/a/b", None, 0)]:
        assert '"a/b"' in call(path, body)[2]
    assert 'model="a/b"' in call("/metrics")[2]


def test_an_origin_is_read_as_a_browser_writes_it():
    assert read_origin("HTTPS://Chat.Example:443/") == PAGE
    assert read_origin("app://obsidian.md") == "app://obsidian.md"
    for wrong in ("localhost:3000", PAGE + "/chat", "https://*.example", f"{PAGE},{PAGE}", "null"):
        with pytest.raises(UserError, match="one origin"):
            read_origin(wrong)


def test_a_fault_of_ours_is_an_error_with_an_id(bundle, capsys):
    routes = {"/": Endpoint("GET", lambda http, role: 1 / 0)}
    router = Router(Generator(bundle, None), Keys(), apis=[lambda _: routes])
    call = SimpleNamespace(method="GET", path="/x", headers={})
    log = SimpleNamespace(settings=Logging(log_level="warning"))
    reply = asyncio.run(Gateway(router, RequestLog(router.generator, log)).answer(call))
    assert reply.status == 500 and reply.headers["request-id"] in capsys.readouterr().err
