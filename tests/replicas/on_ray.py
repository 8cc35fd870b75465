"""The shipped config on a real Ray. `test_cluster.py` runs these, in order, on one cluster."""

import contextlib
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import anthropic
import openai
import pytest
import ray
import yaml
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray.serve.schema import ServeDeploySchema

from engine import Engine
from engine.core.messages import AskStats
from tests.driving import fetch
from tests.replicas.isolation import start_ray
from tests.replicas.test_cluster import BUNDLE, CONFIG

URL, KEY = "http://127.0.0.1:8000", {"Authorization": "Bearer sesame"}
PAGE = "https://chat.example"
STORY = [{"role": "user", "content": "Tell me a story"}]
SEEDED = {"max_tokens": 450, "temperature": 1.0, "seed": 7, "frequency_penalty": 0.5}
LONG = {"prompt": "ab", "max_tokens": 500, "ignore_eos": True}
SHORT = LONG | {"max_tokens": 2}


def deploy(speculation=True):
    """The calls that `serve run` makes once Ray is up, with a key, small sizes and no delays."""
    config, home = yaml.safe_load(CONFIG.read_text()), Path.home()
    assert config["http_options"]["host"] == "127.0.0.1"
    [application] = config["applications"]
    [replica] = application["deployments"]
    (home / "key").write_text("sesame\n")
    application["args"] |= {"api_key_file": "~/key"}
    application["args"] |= {"threads": 1, "policy": "fixed:2", "max_queue": 8}
    application["args"] |= {"served_model_name": "ours", "cors_origin": PAGE}
    replica["user_config"]["speculation"] = speculation
    replica["autoscaling_config"] |= {"max_replicas": 2}
    replica["autoscaling_config"] |= {"upscale_delay_s": 0, "metrics_interval_s": 0.2}
    replica["autoscaling_config"] |= {"look_back_period_s": 0.5}
    schema = ServeDeploySchema.model_validate(config)
    serve.start(schema.proxy_location, schema.http_options.model_dump())
    serve.context._get_global_client().deploy_apps(schema, _blocking=False)


@pytest.fixture(scope="module", autouse=True)
def client():
    start_ray(num_cpus=2, num_gpus=0)  # two replicas fit only if the ingress takes none
    deploy()
    until(lambda: status() and status().status != "DEPLOYING")
    assert status().status == "RUNNING", status()
    with openai.OpenAI(base_url=f"{URL}/v1", api_key="sesame", max_retries=0, timeout=120) as made:
        yield made
    serve.context._get_global_client().shutdown_cached_handles()  # or they log after Ray has gone


@pytest.fixture(scope="module")
def plain():
    """The story as one core tells it, with no Ray and no speculation."""
    with Engine(BUNDLE, threads=1, policy="off") as engine:
        told = engine.generate(STORY, ignore_eos=True, **SEEDED)
    return told.text.encode(), told.token_ids


def status():
    return serve.status().applications.get("draftgraph")


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline, status()
        time.sleep(0.05)
    return found


def cores():
    """The statistics of each core that answers, by its process."""
    handle = serve.get_deployment_handle("Replica", "draftgraph")
    reports = handle.broadcast("report", AskStats()).results(return_exceptions=True)
    return {r.answer.core_pid: r.answer for r in reports if not isinstance(r, Exception)}


def who_serves(work):
    """The one core that made tokens during `work`."""
    before = cores()
    work()
    [pid] = [pid for pid, stats in cores().items() if stats.tokens > before[pid].tokens]
    return pid


def replica_of(core):
    return int(Path(f"/proc/{core}/stat").read_text().rpartition(")")[2].split()[1])


def ended(pid):
    return not Path(f"/proc/{pid}/cwd").exists()  # which holds for a zombie too


def metric(name):
    families = text_string_to_metric_families(fetch(URL, "/metrics", headers=KEY)[1])
    return sum(s.value for f in families for s in f.samples if s.name == f"draftgraph_{name}")


@contextlib.contextmanager
def held(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def crawling(pid):
    """Lets a core run a millisecond at a time, and leaves it stopped."""
    done = threading.Event()

    def crawl():
        while not done.wait(0.03):
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.001)
            os.kill(pid, signal.SIGSTOP)

    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(crawl)
        try:
            yield
        finally:
            done.set()


class Story:
    """The seeded stream, read as far as is asked."""

    def __init__(self, client):
        ours = {"ignore_eos": True, "return_token_ids": True}
        self.stream = client.chat.completions.create(
            model="any", messages=STORY, stream=True, extra_body=ours, **SEEDED
        )
        self.text, self.tokens = "", []

    def read(self, tokens=None):
        while (tokens is None or len(self.tokens) < tokens) and (chunk := next(self.stream, None)):
            self.text += chunk.choices[0].delta.content or ""
            self.tokens += getattr(chunk.choices[0], "token_ids", [])
        return self.text.encode(), self.tokens


def begin_story(client, core):
    """Leaves `core` stopped in the middle of it."""
    others = {pid: stats.tokens for pid, stats in cores().items() if pid != core}
    with crawling(core):
        story = Story(client)
        story.read(20)
    assert {pid: stats.tokens for pid, stats in cores().items()} == others
    return story


def test_load_brings_a_second_replica_and_a_full_queue_is_a_429():
    [first] = cores()
    with ThreadPoolExecutor(4) as pool, held(first):
        assert fetch(URL, "/v1/completions", LONG | {"n": 16}, KEY)[0] == 429
        waiting = [pool.submit(fetch, URL, "/v1/completions", SHORT, KEY) for _ in range(3)]
        until(lambda: status().deployments["Replica"].replica_states == {"RUNNING": 2})
    assert [one.result()[0] for one in waiting] == [200] * 3
    until(lambda: len(cores()) == 2)
    assert ray.available_resources().get("CPU", 0) == 0


def test_the_key_the_limits_and_the_errors_are_the_servers(client):
    assert client.models.list().data[0].owned_by == "draftgraph"
    assert fetch(URL, "/health") == (200, {"status": "ok"})
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="top_p"):
        client.chat.completions.create(model="any", messages=STORY, top_p=2, stream=True)
    assert fetch(URL, "/v1/completions", b"", KEY | {"Content-Length": str(2**40)})[0] == 413
    assert fetch(URL, "/v2", headers=KEY)[0] == 404
    assert fetch(URL, "/v1/completions", {"prompt": "a", "regex": "("}, KEY)[0] == 400
    parts = iter([b'{"prompt":"abc", "echo":true,', b'"logprobs":0, "max_tokens":2, "regex":"xy"}'])
    [scored] = fetch(URL, "/v1/completions", parts, KEY)[1]["choices"]
    assert (scored["text"], len(scored["logprobs"]["tokens"])) == ("abcxy", 5)


def test_responses_are_stored_and_messages_are_streamed_by_the_ingress(client):
    first = client.responses.create(input="Hi", max_output_tokens=4)
    *_, last = client.responses.create(
        input="Go on", previous_response_id=first.id, max_output_tokens=4, stream=True
    )
    assert last.response.usage.input_tokens > 2 * first.usage.input_tokens
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)
    with (
        anthropic.Anthropic(base_url=URL, api_key="sesame", max_retries=0, timeout=120) as other,
        other.messages.stream(
            model="any", messages=[{"role": "user", "content": "Hi"}], max_tokens=4
        ) as stream,
    ):
        assert stream.get_final_text() == first.output_text


def test_a_reply_has_one_id_which_is_in_the_log_and_a_page_may_read_it(client):
    asked = {"model": "any", "prompt": "a", "max_tokens": 2, "extra_headers": {"Origin": PAGE}}
    reply = client.completions.with_raw_response.create(**asked)
    [id] = reply.headers.get_list("x-request-id")
    assert (reply.headers["request-id"], reply.parse().model) == (id, "ours")
    assert reply.headers["access-control-allow-origin"] == PAGE
    logs = Path.home() / "ray/session_latest/logs"
    until(lambda: any(f" request id={id} " in one.read_text() for one in logs.glob("worker-*.err")))


def test_conversations_spread_and_each_turn_finds_its_prefix(client):
    def say(messages):
        return client.chat.completions.create(model="any", messages=messages, max_tokens=1).usage

    def converse(topic):
        system = {"role": "system", "content": "Be brief"}
        opening = [system, {"role": "user", "content": f"{topic} " * 30}]
        more = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go on"}]
        first, second = say(opening), say(opening + more)
        assert second.prompt_tokens_details.cached_tokens >= first.prompt_tokens - 16  # a page

    homes = []
    while len(homes) < 10 or len(set(homes)) < 2:
        assert len(homes) < 40, "every conversation went to one replica"
        homes.append(who_serves(lambda: converse(len(homes))))


def test_a_client_that_leaves_frees_its_slot():
    core = who_serves(lambda: fetch(URL, "/v1/completions", SHORT, KEY))
    before, cancelled = cores()[core].tokens, metric("requests_total")
    with crawling(core), contextlib.closing(HTTPConnection("127.0.0.1", 8000)) as leaver:
        leaver.request("POST", "/v1/completions", json.dumps(LONG | {"stream": True}), KEY)
        assert leaver.getresponse().status == 200
        leaver.close()
        until(lambda: metric("requests_total") > cancelled and not metric("num_requests_running"))
        assert cores()[core].tokens - before < LONG["max_tokens"]
    os.kill(core, signal.SIGCONT)


def test_a_frozen_replica_does_not_hide_the_others_metrics():
    (frozen, _), (_, other) = cores().items()
    with held(replica_of(frozen)):
        # A scrape does not wait for the frozen one, so the first has the figures from before.
        until(lambda: metric("kv_pages") == other.pages.total)


def test_a_seeded_stream_outlives_its_replica_and_then_the_next_ones_core(client, plain):
    doomed = who_serves(lambda: Story(client).read())
    [heir] = cores().keys() - {doomed}
    before, committed = cores()[heir].tokens, metric("committed_tokens_total")
    story = begin_story(client, doomed)
    with crawling(heir):
        os.kill(replica_of(doomed), signal.SIGKILL)
        until(lambda: (stats := cores().get(heir)) and stats.tokens > before + 20)
    os.kill(heir, signal.SIGKILL)
    assert story.read() == plain
    with contextlib.suppress(ProcessLookupError):
        os.kill(doomed, signal.SIGCONT)
    until(lambda: ended(doomed))  # an orphan would keep its GPU
    until(lambda: len(cores()) == 2)
    assert metric("core_restarts_total") == 1
    assert metric("committed_tokens_total") > committed


def test_the_config_switches_speculation_off_and_restarts_nothing():
    before = cores()
    assert all(stats.speculation for stats in before.values())
    deploy(speculation=False)
    # Ray routes nothing to a replica while it tells it, so both must be seen at once.
    off = dict.fromkeys(before, False)
    until(lambda: {pid: stats.speculation for pid, stats in cores().items()} == off)
    assert not metric("speculation_enabled")


def test_a_replica_whose_core_will_not_start_is_unhealthy_and_hands_its_stream_on(client, plain):
    doomed = who_serves(lambda: Story(client).read())
    story, manifest = begin_story(client, doomed), BUNDLE / "manifest.json"
    replica, hidden = replica_of(doomed), manifest.rename(manifest.with_name("hidden"))
    os.kill(doomed, signal.SIGKILL)
    assert story.read() == plain
    hidden.rename(manifest)
    until(lambda: ended(replica))
