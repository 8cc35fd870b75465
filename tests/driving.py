"""Ways to drive the product: a core in this process, and the `engine` command in another."""

import contextlib
import json
import math
import socket
import subprocess
import sys
import time
from collections import defaultdict
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from engine.control.names import make_policy
from engine.core.loop import Core
from engine.core.messages import Limits
from engine.request import Submit
from graphs.build.prepared import open_rig, prepare
from graphs.bundle.surface import Cost
from graphs.storage import write_record
from tests.simulated import surface

ENGINE = str(Path(sys.executable).with_name("engine"))


def make_core(bundle, policy="off", kv_tokens=None, threads=1, draft_ms=5.0, **limits):
    """It does the same on any machine: prices are made up, and by default time is never short."""
    prepared = prepare(bundle, 1)
    prepared = prepared._replace(profile=replace(prepared.profile, threads=threads))
    policy = make_policy(policy, bundle.spec, surface(bundle.spec, draft_ms))
    policy.costs.observe = lambda seen: None
    limits = Limits(**{"max_gap_ms": math.inf} | limits)
    return Core(prepared.load(kv_tokens), policy, limits=limits)


def make_up_profile(path):
    """For a server that must speculate: one slow sample of a tiny model could talk it out of it."""
    [file] = path.glob("measured/*/profile-*.json")
    profile = json.loads(file.read_text())
    costs = dict.fromkeys(profile["timings"], Cost(45, 1, 0, 2**20))
    write_record(file, profile | {"surface": profile["surface"] | {"costs": costs}})


def rig_of(bundle, threads=1):
    prepared = prepare(bundle, 1)
    return open_rig(prepared.backend, prepared.recipe, bundle.spec.max_context, threads)


def drain(core, events=None):
    """Steps until idle, and returns each request's events by key."""
    events = defaultdict(list) if events is None else events
    for _ in range(100_000):
        if core.idle:
            return events
        for event in core.step():
            events[event.key].append(event)
    raise AssertionError("the core makes no progress")


def tokens_of(events):
    return [token for event in events for token in event.tokens]


def generate(core, requests):
    """The tokens of each (prompt, sampling), all submitted at once."""
    for key, (prompt, sampling) in enumerate(requests):
        core.scheduler.submit(Submit(key, list(prompt), sampling))
    events = drain(core)
    return [tokens_of(events[key]) for key in range(len(requests))]


def engine(*arguments, status=0, command=ENGINE, **options):
    options = {"input": "", "timeout": 600, "capture_output": True, "text": True} | options
    run = subprocess.run([command, *map(str, arguments)], **options)
    assert run.returncode == status, run.stderr
    assert "Traceback" not in str(run.stderr), run.stderr
    return run


def eventually(condition, pause=0.1):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(pause)


def as_lines(*requests):
    return "".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in requests)


class Client:
    def __init__(self, address):
        host, _, port = address.rpartition(":")
        self.socket = socket.socket(socket.AF_INET if host else socket.AF_UNIX)
        self.socket.settimeout(60)
        self.socket.connect((host, int(port)) if host else address)
        self.file = self.socket.makefile("rb")

    def send(self, *lines):
        self.socket.sendall(as_lines(*lines).encode())

    def receive(self):
        return json.loads(self.file.readline())

    def ask(self, line):
        self.send(line)
        return self.receive()

    def close(self):
        self.file.close()
        self.socket.close()


def serve_lines(bundle, requests, *flags, **options):
    """Each id's replies, from a server on standard input."""
    run = engine("serve", bundle, "--threads", 1, *flags, input=as_lines(*requests), **options)
    replies = defaultdict(list)
    for line in run.stdout.removesuffix("\n").split("\n"):
        replies[json.loads(line)["id"]].append(json.loads(line))
    return replies


@contextlib.contextmanager
def running_server(bundle, *flags, **options):
    """Yields the process, and where it says that it is ready. It logs only warnings."""
    usual = ["--threads", "1", "--log-level", "warning"]
    command = [ENGINE, "serve", str(bundle), *usual, *map(str, flags)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes, **options) as process:
        try:
            ready = process.stderr.readline()
            if not ready.startswith("ready on "):
                process.terminate()  # or the rest of what it says might never end
                raise AssertionError(ready + process.stderr.read())
            yield process, ready.removeprefix("ready on ").partition(": ")[0]
        finally:
            process.kill()


@contextlib.contextmanager
def openai_client(bundle, *flags, key="unused", **options):
    """The official client, of a server on loopback that must end cleanly and say nothing more."""
    import openai

    with running_server(bundle, "--http", "127.0.0.1:0", *flags, **options) as (server, url):
        direct = openai.DefaultHttpxClient(trust_env=False)  # never by way of a proxy
        settings = {"api_key": key, "max_retries": 0, "timeout": 120, "http_client": direct}
        with openai.OpenAI(base_url=f"{url}/v1", **settings) as client:
            yield client
        server.terminate()
        assert (server.wait(60), server.stderr.read()) == (0, "")


def fetch(url, path, body=None, headers=None):
    """The status, and the body: parsed if it is JSON."""
    url = urlsplit(str(url))
    with contextlib.closing(HTTPConnection(url.hostname, url.port, timeout=120)) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        response = connection.getresponse()
        parse = json.loads if "json" in response.getheader("Content-Type") else bytes.decode
        return response.status, parse(response.read())
