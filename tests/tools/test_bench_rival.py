"""`engine bench --against`, on a made-up server, and `--html`."""

import base64
import html
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from graphs.errors import UserError
from graphs.sampling import Sampling
from tests.driving import engine
from tools.bench.arms import Arm
from tools.bench.chart import chart as chart_command
from tools.bench.report import figures_of
from tools.bench.rival import KEY_VARIABLE, Rival
from tools.load.generator import Job, ServerTarget

WORK = [Job([5, 6, 7], Sampling(max_tokens=9, seed=3))]


def arm(url, model=None, concurrency=1, **options):
    rival = Rival(url, model, len)
    return Arm(rival.name, concurrency, ServerTarget([rival.complete] * concurrency, **options))


def piece(text, reason=None):
    return {"choices": [{"text": text, "finish_reason": reason}]}


def events(*chunks):
    return "".join(f": ping\r\ndata: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks)


USAGE = {"choices": [], "usage": {"completion_tokens": 8}}
ANSWER = events(piece(""), piece("ab"), piece("c"), piece("def"), piece("", "length"), USAGE)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200 if self.path == "/v1/models" else 404, '{"data": [{"id": "m"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((self.path, self.headers["Authorization"], body))
        if self.server.together:
            self.server.together.wait(30)
        self.reply(*self.server.answer)

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}", []
        server.answer, server.together = (200, ANSWER + "data: [DONE]\n\n"), None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_rival_gets_our_tokens_and_is_timed_by_its_chunks(server, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    rival = arm(f"them={server.url}/v1/", clock=itertools.count().__next__)
    rival.run(WORK)
    [(path, key, body)] = server.asked
    assert (path, key, body["model"]) == ("/v1/completions", "Bearer secret", "m")
    asked = [body[name] for name in ("prompt", "max_tokens", "temperature", "seed")]
    assert asked == [[5, 6, 7], 9, 0, 3]
    figures = figures_of(rival)
    # Of the eight tokens that it counted, two came in the first chunk and six in two more ticks.
    assert (figures.policy, figures.tokens, figures.decode_tokens_per_s) == ("them", 8, 3)
    assert (figures.ttft_ms.p50, figures.goodput_tokens_per_s) == (1000, 8 / 6)


@pytest.mark.parametrize(
    ("answer", "sizes"),
    [([piece("a"), piece("bc"), piece("", "stop")], [1, 1, 2]), ([piece("", "length")], [1])],
)
def test_without_usage_the_text_is_counted_and_an_end_token_too(answer, sizes, server):
    server.answer = (200, events(*answer))
    assert arm(server.url, "m").run(WORK).outcomes[0].sizes == sizes


def test_a_rival_has_as_many_requests_in_flight_as_we_do(server):
    server.together = threading.Barrier(3)
    assert len(arm(server.url, None, 3).run(WORK * 6).completed) == 6


@pytest.mark.parametrize(
    ("answer", "named"),
    [
        ((400, "too long"), "400 'too long'"),
        ((401, ""), KEY_VARIABLE),
        ((200, events(piece("a"))), "broke off"),
        ((200, json.dumps(piece("a", "stop"))), "not a stream"),
        ((200, "data: <html>\n"), "not in OpenAI's format"),
        ((200, events({"error": {"message": "no slot"}})), "no slot"),
    ],
)
def test_a_rivals_failure_is_named(answer, named, server):
    server.answer = answer
    with pytest.raises(UserError, match=named):
        arm(server.url).run(WORK)


def test_a_wrong_address_is_named(server):
    for given, named in {
        server.url.removeprefix("http://"): "give a URL",
        server.url + "/other": "404",
        server.url + "x": "Port",
        server.url.replace("//", "//me:word@"): "no password",
    }.items():
        with pytest.raises(UserError, match=named):
            arm(given)
    gone = arm(server.url)
    server.shutdown()
    server.socket.close()
    with pytest.raises(UserError, match="is the server running"):
        gone.run(WORK)


def test_bench_races_a_server_and_its_page_keeps_names_as_text(bundle, server, tmp_path):
    name, prompts = "<b>$x^$&", tmp_path / "<i>.jsonl"
    prompts.write_text('{"prompt": "a", "category": "<u>"}\n{"prompt": "b"}')
    flags = ["--policies", "off", "--prompts", prompts, "--max-tokens", 8, "--threads", 1]
    flags += ["--against", f"{name}={server.url}", "--json", tmp_path / "r.json"]
    run = engine("bench", bundle.path, *flags, "--html", tmp_path / "r.html")
    report, page = json.loads((tmp_path / "r.json").read_text()), (tmp_path / "r.html").read_text()
    [ours], [theirs] = report["arms"], report["rivals"]
    ratio = ours["against"][name]["goodput"]
    assert ratio["low"] <= ratio["value"] <= ratio["high"] and theirs["tokens"] == 16
    speeds = ours["goodput_tokens_per_s"], theirs["goodput_tokens_per_s"]
    assert ratio["value"] == pytest.approx(speeds[0] / speeds[1])
    first = page.partition("</style>")[2].strip().splitlines()[0]
    assert html.unescape(first) == f'<p class="verdict plain">{run.stdout.splitlines()[0]}</p>'
    assert f"over {name}" in run.stdout and "over &lt;b&gt;$x^$&amp;" in page
    assert not re.search("<[biu]>|<script|https?:", page)
    chart = base64.b64decode(re.search('base64,([^"]*)', page)[1])
    assert name in ElementTree.fromstring(chart).itertext()
    saved = CliRunner().invoke(chart_command, [str(tmp_path / "r.json")], catch_exceptions=False)
    assert saved.stdout_bytes == chart
