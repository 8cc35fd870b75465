"""The log: one line for each request, which no client can forge and no reader can hold up."""

import asyncio
import contextlib
import json
import os
import pty
import signal
import subprocess
from http.client import HTTPConnection

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.messages import Start
from engine.cores.supervisor import Supervisor
from engine.server import log as logs
from engine.server.generation import running
from engine.server.log import Log, Logging
from engine.server.request_log import RequestLog
from engine.text.request import Request
from tests.driving import ENGINE, Client, as_lines, engine, fetch, running_server
from tests.engine.streams import answers

SECRET = "my secret"
ASK = {"prompt": SECRET, "max_tokens": 5, "ignore_eos": True}
FORGED = 'x"\nwarning: forged\r\x1b[2J\u2028\x85'
LISTENING = ("--socket", ":0", "--http", ":0", "--log-level", "info")


@contextlib.contextmanager
def json_server(bundle, *flags):
    """Yields the process, its socket, its URL, and a way to read its next event."""
    command = [ENGINE, "serve", bundle.path, "--threads", "1", "--log-format", "json", *flags]
    with subprocess.Popen([*command, *LISTENING], stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = json.loads(server.stderr.readline())
            address, _, url = ready["message"].split()[2:5]
            assert ready["event"] == "ready" and ready["message"].endswith(f"{url[:-1]}/dashboard")

            def next_event(name="request"):
                return next(e for e in map(json.loads, server.stderr) if e["event"] == name)

            yield server, address, url[:-1], next_event
        finally:
            server.kill()


def has(event, **fields):
    assert {name: event.get(name) for name in fields} == fields
    assert SECRET not in json.dumps(event)


def test_each_request_has_one_line_whatever_became_of_it_and_polls_have_none(bundle):
    with json_server(bundle, "--policy", "fixed:2") as (server, address, url, next_event):
        for path in ("/health", "/metrics"):
            fetch(url, path)
        fetch(url, "/control", {"action": "status"}, {"Content-Type": "application/json"})
        usage = fetch(url, "/v1/completions", ASK | {"n": 2}, {"X-Request-Id": "one"})[1]["usage"]
        event = next_event()
        has(event, id="one", path="/v1/completions", status=200, finish="length", choices=2)
        has(event, prompt_tokens=usage["prompt_tokens"], completion_tokens=10, client="127.0.0.1")
        assert event["drafted"] and 0 < event["ttft_ms"] <= event["total_ms"]

        fetch(url, "/v1/completions", ASK | {"verifier": SECRET})
        has(next_event(), status=400, error="invalid_request", field="verifier")
        fetch(url, "/v1/completions", {"prompt": SECRET, "regex": f"({SECRET}", "stream": True})
        has(next_event(), status=400, error="invalid_grammar")
        fetch(url, "/a%0Ab?key=sesame")
        has(next_event(), status=404, path="/a\nb")

        client = Client(address)
        core = client.ask({"op": "stats"})["stats"]["core_pid"]
        client.ask(ASK | {"id": FORGED})
        has(next_event(), id=FORGED, line=2, completion_tokens=5)
        client.ask({"id": 7, "prompt": ""})
        has(next_event(), id=7, error="invalid_request")
        client.ask({"op": "speculation", "enabled": False})
        has(next_event("journal"), before="ENABLED", reason="operator")

        os.kill(core, signal.SIGSTOP)
        with contextlib.closing(HTTPConnection(url.removeprefix("http://"))) as leaver:
            leaver.request("POST", "/v1/completions", json.dumps(ASK))
            fetch(url, "/health")  # by when the server has read it
        has(next_event(), status=499, finish="cancelled")
        os.kill(core, signal.SIGKILL)
        has(next_event("message"), level="warning")
        client.close()
        server.terminate()
        assert "request" not in [json.loads(line)["event"] for line in server.stderr]


def test_prompts_are_logged_only_if_asked_and_stay_on_their_line(bundle):
    lines = as_lines(ASK | {"id": FORGED, "prompt": FORGED + SECRET}, "{")
    for flags in ((), ("--log-prompts",)):
        log = engine("serve", bundle.path, "--threads", 1, *flags, input=lines).stderr
        assert [line.split()[1] for line in log.splitlines()] == ["on", "request", "request"]
        assert (SECRET in log) == (" message=" in log) == bool(flags) and "\x1b" not in log


def test_an_error_at_the_start_is_json_too(tmp_path):
    said = json.loads(engine("serve", tmp_path / "none", "--log-format", "json", status=1).stderr)
    assert said["level"] == "error" and "none" in said["message"]


@given(st.text(st.characters(codec=None)), st.sampled_from(["text", "json"]))
def test_any_text_comes_back_whole_from_one_line(text, format):
    line = logs._event_line(format, "request", {"id": text})
    assert len(line.encode().decode().splitlines()) == 1
    written = line[:-1].partition(" request id=")[2]
    if format == "json":
        assert json.loads(line)["id"] == json.loads(json.dumps(text))
    else:
        assert written == text or json.loads(written) == json.loads(json.dumps(text))
        assert written.startswith('"') or not {*written} & {*' ="'}


def test_a_log_that_nobody_reads_holds_up_no_stream_even_when_the_core_dies(bundle):
    with running_server(bundle.path, *LISTENING) as (server, addresses):
        client = Client(addresses.partition(" and ")[0])
        for _ in range(20):  # several times what a pipe holds
            client.send(*[{"id": "x" * 200, "prompt": ""}] * 50)
            assert all("error" in client.receive() for _ in range(50))
        os.kill(client.ask({"op": "stats"})["stats"]["core_pid"], signal.SIGKILL)  # which warns
        assert client.ask(ASK)["done"]
        client.close()
        server.terminate()
        assert server.wait(60) == 0


def test_lines_past_the_limit_are_dropped_and_counted(monkeypatch):
    monkeypatch.setattr(logs, "MAX_UNWRITTEN_BYTES", 1000)
    inlet, outlet = os.pipe()
    os.set_blocking(outlet, False)  # as some parents leave it
    log, kept, dropped = Log(Logging("json"), outlet), 0, 0
    for _ in range(3000):
        log.event("request", {"id": "x" * 100})
    with os.fdopen(inlet) as pipe:
        while kept + dropped < 3000:
            event = json.loads(pipe.readline())
            kept += event["event"] == "request"
            dropped += sum(int(word) for word in event.get("message", "").split() if word.isdigit())
    log.close()
    os.close(outlet)
    assert dropped and kept + dropped == 3000


def test_summaries_count_every_answer_once_and_stop_when_idle(bundle, monkeypatch):
    monkeypatch.setattr("engine.server.request_log.SUMMARY_SECONDS", 0.01)
    seen = []

    async def scenario():
        start = Start(str(bundle.path), "fixed:2", 1, None)
        async with running(bundle, Supervisor(start), start.policy) as (generator, _):
            monkeypatch.setattr(log := Log(Logging()), "event", lambda _, said: seen.append(said))
            task = asyncio.create_task(RequestLog(generator, log).summarize())
            await asyncio.sleep(0.05)
            assert not seen
            await answers(generator, [Request(prompt="ab", max_tokens=200, ignore_eos=True)] * 3)
            async with asyncio.timeout(60):
                while sum(one["finished"] for one in seen) < 3:
                    await asyncio.sleep(0.01)
            count = len(seen)
            await asyncio.sleep(0.1)
            task.cancel()
            assert len(seen) == count

    asyncio.run(scenario())
    assert sum(one["finished"] for one in seen) == 3
    assert any(one["tokens_per_s"] and one["acceptance"] is not None for one in seen)


def test_answers_at_a_terminal_have_no_log_between_them(bundle):
    ours, theirs = pty.openpty()
    command = [ENGINE, "serve", bundle.path, "--threads", "1"]
    subprocess.run(command, input=as_lines(ASK).encode(), stdout=theirs, stderr=theirs, check=True)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):
        while part := os.read(ours, 1 << 16):
            shown += part
    os.close(ours)
    assert b'"done":true' in shown and b" request " not in shown


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_standard_error_that_cannot_be_written_costs_no_answer(bundle, redirection):
    script = f'exec "$0" serve "$1" --threads 1 {redirection}'
    run = engine("-c", script, ENGINE, bundle.path, command="sh", input=as_lines(ASK))
    assert json.loads(run.stdout)["done"]
