"""The dashboard in Chromium. Each step is watched at once on a desktop and on a phone."""

import contextlib
import json
import os
import re
import shutil
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.driving import Client, fetch, running_server

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")

# At its start Chromium would look up its maker's hosts.
LOOPBACK_ONLY = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
JSON = {"Content-Type": "application/json"}
ANSWER = {"prompt": "ab", "max_tokens": 200, "ignore_eos": True, "temperature": 0}
MARKUP = "<img src=x onerror=alert(1)>"
TIMES = re.compile(r"[\d.,]+ m?s p95 [\d.,]+ m?s")
GAIN = re.compile(r"\d\.\d\d\u00d7")
GREEN = """() => [...document.querySelectorAll("main *")].some((node) => {
  const [red, green, blue] = getComputedStyle(node).color.match(/[\\d.]+/g).map(Number);
  return green > red + 30 && green > blue + 30;
})"""
# Read in one go, since on a busy machine the state may change between two looks.
HEALTH = f"""(title) => document.querySelector("#health .answer").innerText === title && {{
  green: ({GREEN})(),
  coloured: getComputedStyle(document.querySelector("#speed")).filter === "none",
  running: document.querySelector("#health dl").innerText.includes("running"),
  current: !document.querySelector("#speed h2").innerText.includes("as of"),
}}"""
CUT_OFF = """() => [...document.querySelectorAll("body, body *:not(svg, svg *)")].filter((node) => {
  const box = node.getBoundingClientRect(), card = node.closest(".card")?.getBoundingClientRect();
  const scrolls = node.clientWidth && node.scrollWidth > node.clientWidth + 1;
  return scrolls || box.right > (card?.right ?? innerWidth) + 1;
}).map((node) => node.outerHTML.slice(0, 80))"""

CALL = """async (url) => {
  const headers = {"Content-Type": "application/json", "x-api-key": "a", "x-request-id": "mine"};
  const body = JSON.stringify({messages: [{role: "user", content: "Hi"}], max_tokens: 1});
  const reply = await fetch(`${url}/v1/messages`, {method: "POST", headers, body});
  return [(await reply.json()).type, reply.headers.get("request-id")];
}"""


class Screens:
    def __init__(self, pages):
        self.pages = pages

    def __iter__(self):
        return iter(self.pages)

    def see(self, selector, text):
        for page in self:
            expect(page.locator(selector).first).to_contain_text(text, use_inner_text=True)

    def see_figure(self, name, text):
        self.see(f"dl > div:has(> dt:text-is('{name}')) > dd", text)

    def see_health(self, title):
        """Whatever is wrong, nothing is green, and no request is said to run."""
        for page in self:
            signs = page.wait_for_function(HEALTH, arg=title, polling=100).json_value()
            assert signs == dict.fromkeys(signs, title == "Healthy")
            expect(page.locator("#health .answer")).to_be_in_viewport(ratio=1)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=LOOPBACK_ONLY)


@pytest.fixture
def watch(browser):
    """Opens an address. No page may meet a fault, or ask anything of another server."""
    pages, faults = [], []

    def open_at(url, prepare=lambda page: None):
        def check(request):
            if urlsplit(request.url).netloc != urlsplit(url).netloc:
                faults.append(request.url)

        for width, height, scheme in ((1280, 800, "light"), (390, 740, "dark")):
            size = {"width": width, "height": height}
            pages.append(page := browser.new_page(viewport=size, color_scheme=scheme))
            page.set_default_timeout(60_000)
            page.on("pageerror", faults.append)
            page.on("request", check)
            prepare(page)
            page.goto(url)
        return Screens(pages)

    yield open_at
    for page in pages:
        page.close()
    assert not faults


@contextlib.contextmanager
def serving(bundle, *flags, at="127.0.0.1:0", **options):
    flags = ("--socket", "127.0.0.1:0", "--http", at, "--no-guards", *flags)
    with running_server(bundle.path, *flags, **options) as (process, where):
        lines, url = where.split(" and ")
        yield SimpleNamespace(process=process, lines=lines, url=url)


@pytest.fixture(scope="module")
def chat_page():
    """The origin of somebody's page, on another port."""

    class Blank(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as pages:
        threading.Thread(target=pages.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{pages.server_port}"
        pages.shutdown()


@pytest.fixture(scope="module")
def server(bundle, chat_page):
    with serving(bundle, "--policy", "fixed:3", "--cors-origin", chat_page) as started:
        yield started


def order(server, **fields):
    status, reply = fetch(server.url, "/control", fields, JSON)
    assert status == 200
    return reply


def answer(server):
    assert fetch(server.url, "/v1/completions", ANSWER)[0] == 200


def core_of(server):
    return order(server, action="status")["stats"]["core_pid"]


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_the_servers_address_leads_to_three_answers_on_the_first_screen(server, watch):
    screens = watch(server.url)
    screens.see_health("Healthy")
    answer(server)
    screens.see("#speed .answer", re.compile(r"[1-9][\d.,]*\s+tokens/s"))
    screens.see("#speed h2", "last minute")
    screens.see_figure("time to first token, median", TIMES)
    screens.see_figure("time a token, median", TIMES)
    screens.see("#speculation .answer", GAIN)
    for page in screens:
        assert page.url == f"{server.url}/dashboard" and page.title().startswith("Healthy")
        for card in ("#health", "#speed", "#speculation"):
            expect(page.locator(card)).to_be_in_viewport(ratio=1)
        page.get_by_label("Throughput").hover()
        expect(page.get_by_label("Throughput")).to_contain_text(re.compile(r"epoch \d+ · round"))


def test_no_figure_of_speculation_outlives_its_being_turned_off(server, watch):
    screens = watch(f"{server.url}/dashboard/")
    answer(server)
    screens.see("#speculation .answer", GAIN)
    screens.see("#speculation h2", "last minute")
    screens.see_figure("drafts accepted", re.compile(r"\d+%"))
    order(server, action="speculation", enabled=False)
    answer(server)
    screens.see("#speculation .answer", "Off")
    screens.see("#speculation .detail", "An operator ordered it")
    screens.see("#events li", "Speculation off")
    screens.see("#decision", "None")
    for page in screens:
        assert not re.search(r"\d", page.inner_text("#speculation"))
        expect(page.get_by_label("Acceptance by depth")).to_contain_text("no drafts")
    order(server, action="speculation", enabled=True)
    screens.see("#speculation .answer", "Idle")  # the rounds from before count no more
    answer(server)
    screens.see("#speculation .answer", GAIN)
    screens.see("#speculation h2", re.compile(r"last (\d+ s|minute)"))


def test_refused_requests_are_counted_whichever_way_they_came(server, watch):
    screens = watch(server.url)
    screens.see_figure("refused", re.compile("^0$"))
    assert fetch(server.url, "/v1/completions", ANSWER | {"top_p": 2})[0] == 400
    assert fetch(server.url, "/v1/completions", {"prompt": [70] * 999})[0] == 400
    with contextlib.closing(Client(server.lines)) as client:
        assert "error" in client.ask({"prompt": [], "top_p": 2})
        client.send("a chat line that is too long " * 50)
        assert client.file.readline().startswith(b"error")
    screens.see_figure("refused", re.compile("^4$"))
    screens.see("#errors", re.compile(r"context_too_long\s+2\s+2"))
    screens.see_figure("failed", re.compile("^0$"))
    screens.see_health("Healthy")  # a client's mistake is not the server's


def test_a_page_of_an_allowed_origin_can_call_the_apis(server, chat_page, browser):
    with browser.new_page() as page:
        page.goto(chat_page)
        assert page.evaluate(CALL, server.url) == ["message", "mine"]


def test_it_is_not_green_while_the_core_or_the_front_hangs(server, watch):
    screens = watch(server.url)
    screens.see_health("Healthy")
    for pid, title in ((core_of(server), "Hung"), (server.process.pid, "Not answering")):
        with stopped(pid):
            screens.see_health(title)
        screens.see_health("Healthy")


def test_no_verdict_outlasts_a_sleep_or_five_silent_seconds_of_the_pages_clock(server, watch):
    for page in watch(server.url, lambda page: page.clock.install(time=0)):
        expect(page.locator("#health .answer")).to_have_text("Healthy")
        page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 2)
        page.route("**/data", lambda route: None)  # never answered
        page.wait_for_timeout(300)  # for a poll that had already left
        page.clock.set_system_time(page.evaluate("Date.now()") / 1000 + 600)  # it slept
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        expect(page.locator("#health .answer")).to_have_text("Checking")
        page.clock.run_for(5000)
        expect(page.locator("#health .answer")).to_have_text("Not answering")


def test_a_drain_and_a_stop_are_told_and_a_restart_leaves_a_gap(bundle, watch):
    with serving(bundle, "--drain-seconds", 600) as first:
        screens = watch(first.url)
        answer(first)
        screens.see("#speed .answer", "tokens/s")
        screens.see("#decision", re.compile(r"K=\d.* in round \d+"))
        screens.see_health("Healthy")
        assert [page.evaluate(CUT_OFF) for page in screens] == [[], []]
        with contextlib.closing(Client(first.lines)) as client, stopped(core_of(first)):
            client.send(ANSWER)
            client.ask({"op": "auth", "key": ""})  # so the request before it has been read
            first.process.terminate()
            screens.see_health("Draining")
            screens.see("#health .detail", "1 answer to finish")
        first.process.wait(60)
        screens.see_health("Unreachable")
    with serving(bundle, "--policy", "off", at=urlsplit(first.url).netloc) as second:
        answer(second)
        screens.see("#speed .answer", "tokens/s")
        screens.see("#speculation .answer", "Off")
        screens.see("#speculation .detail", "runs with --policy off")
        screens.see_health("Healthy")
        for page in screens:
            assert "ENABLED" not in page.inner_text("body")
            expect(page.locator("#speculation")).not_to_contain_class("good")
            page.wait_for_function("() => points.at(-1).time > latest.events[0].time")
            assert_no_line_crosses_a_gap(page)


def assert_no_line_crosses_a_gap(page):
    gaps, lines = page.get_by_label("Throughput").evaluate("""(chart) => [
      [...chart.querySelectorAll(".gap")].map((gap) => gap.getBBox()).map((b) => [b.x, b.width]),
      chart.querySelector(".solid").getAttribute("d").split("M").slice(1)]""")
    spans = [[float(x) for x in re.findall(r"([\d.]+) ", line)] for line in lines]
    middles = [x + width / 2 for x, width in gaps]
    assert spans[0][-1] < middles[-1] < spans[-1][0]
    assert not any(span[0] < middle < span[-1] for span in spans for middle in middles)


def test_a_key_is_asked_for_once_and_polls_are_no_requests(bundle, watch):
    with serving(bundle, env=os.environ | {"DRAFTGRAPH_API_KEY": "user"}) as locked:
        screens = watch(locked.url)
        screens.see("#login", "needs its API key")
        for page in screens:
            assert page.locator(".card:visible").count() == 1 and page.evaluate(CUT_OFF) == []
            for key in ("wrong", "ключ", " user "):
                page.get_by_label("API key").fill(key)
                page.keyboard.press("Enter")
                if key != " user ":
                    expect(page.get_by_role("alert")).to_contain_text("not this server's key")
            expect(page.locator("#health .answer")).to_have_text("Healthy")
            page.reload()
        screens.see_health("Healthy")
        screens.see("#errors", "None since the start")
        metrics = fetch(locked.url, "/metrics", None, {"Authorization": "Bearer user"})[1]
        assert "request_errors_total{" not in metrics
        assert fetch(locked.url, "/dashboard/data")[0] == 401
        for page in screens:
            page.get_by_role("button", name="Forget the key").click()
            expect(page.get_by_label("API key")).to_be_visible()


def test_all_can_be_read_and_text_stays_text_however_long(server, watch):
    text, overview = MARKUP + "x" * 200, fetch(server.url, "/dashboard/data")[1]
    choice = {"proposer": "model", "k": 5, "refused": text}
    choice |= dict.fromkeys(("tokens", "tokens_low", "ms", "ms_high"), 12345.6)
    slow = {"median": 123456, "p95": 987654}
    overview |= {"model": text, "facts": {"Deploying": text}, "running": 256, "waiting": 4096}
    overview["minute"] |= {"answered": 123456, "ttft_ms": slow, "tpot_ms": slow}
    overview["events"] = [{"time": 0, "what": text, "why": text, "where": text}]
    overview["errors"] = [{"code": text, "fault": False, "last_minute": 123456, "total": 10**9}]
    overview["decision"] = choice | {"round": 1, "reason": text, "candidates": [choice]}

    def mock(page):
        page.route("**/data", lambda route: route.fulfill(body=json.dumps(overview)))

    screens = watch(server.url, mock)
    for part in ("#serving", "#events", "#errors", "#facts", "#decision"):
        screens.see(part, text)
    for page in screens:
        assert page.evaluate(CUT_OFF) == [] and not page.locator("img").count()


@pytest.mark.parametrize(
    ("reply", "title"),
    [({"status": 502, "body": "<h1>Bad Gateway</h1>"}, "Unavailable"), ({"body": "{}"}, "Unknown")],
)
def test_a_proxys_reply_is_not_taken_for_health(server, watch, reply, title):
    screens = watch(server.url)
    screens.see_health("Healthy")
    for page in screens:
        page.route("**/data", lambda route: route.fulfill(**reply))
    screens.see("#health .answer", title)
    assert not any(page.evaluate(GREEN) for page in screens)


def test_a_crash_is_told_with_its_cause(server, watch):
    """It comes last, as the server is not called healthy for a minute after it."""
    screens = watch(server.url)
    os.kill(core_of(server), signal.SIGKILL)
    screens.see("#health .answer", "Recovered")
    screens.see("#events li", re.compile(r"Core crashed\s+The core process was killed by signal 9"))
    screens.see("#facts", re.compile(r"Core restarts\s+1"))
    assert [page.evaluate(CUT_OFF) for page in screens] == [[], []]
