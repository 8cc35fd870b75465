"""`engine batch`: its files, and what an interruption leaves of them."""

import asyncio
import codecs
import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess

import msgspec
import pytest
from click.testing import CliRunner
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response as ResponsesReply
from openai.types.shared import ErrorObject

from engine import Engine
from engine.server.access import MAX_REQUEST_BYTES
from engine.server.generation import Generator
from engine.server.http.calls import Endpoint, json_reply, read_body
from engine.server.http.router import Router
from graphs.bundle.source import Bundle
from graphs.errors import UserError
from tests.checkpoints import build, write_checkpoint
from tests.driving import ENGINE, as_lines, engine, eventually
from tools.batch import answering
from tools.batch.requests import count_requests, read_requests
from tools.batch.results import Response, Results
from tools.bench import batch as benchmark
from tools.load.servers import family

CHAT = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}


def asking(name, url="/v1/completions", **body):
    return {"custom_id": str(name), "method": "POST", "url": url, "body": body}


def results_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read(path):
    async def lines():
        return [line async for line in read_requests(path)]

    return asyncio.run(lines())


@pytest.fixture
def files(tmp_path):
    return tmp_path / "requests.jsonl", tmp_path / "results.jsonl"


def arguments(model, files):
    return ["batch", str(model), str(files[0]), "-o", str(files[1]), "--threads", "1"]


def test_every_route_answers_in_openais_shapes_and_a_bad_line_costs_only_itself(bundle, files):
    good = [
        asking("chat", "/v1/chat/completions", **CHAT, n=2),
        asking("text\n\u2028", prompt="a", stream=True, stream_options={"include_usage": True}),
        asking("responses", "/v1/responses", input="Hi", max_output_tokens=16),
    ]
    refused = [
        asking("field", prompt="a", top_p=2),
        asking("long", prompt="a" * 600),
        asking("route", "/v1/embeddings", input="a"),
        asking("control", "/control", action="speculation", enabled=False),
    ]
    bad = ["{", "[]", "[" * 9999, asking("chat", prompt="a"), asking("get") | {"method": "GET"}]
    bad += [{"custom_id": 1}, {"custom_id": "bare"}, "x" * (MAX_REQUEST_BYTES + 1)]
    files[0].write_text(as_lines(*good, "", *refused, *bad, asking("last", prompt="a")))
    told = engine(*arguments(bundle.path, files)).stderr
    assert "all 16 results; 12 failed, the first at line 5" in told and "top_p" in told

    results = results_in(files[1])
    assert {tuple(one) for one in results} == {("id", "custom_id", "response", "error")}
    assert len({one["id"] for one in results}) == 16
    names = [one["custom_id"] for one in (*good, *refused)]
    names += [None, None, None, "chat", "get", None, "bare", None, "last"]
    assert [one["custom_id"] for one in results] == names
    replies = [one["response"] for one in results if not one["error"]]
    assert [one["status_code"] for one in replies] == [200] * 3 + [400, 400, 404, 404, 200]
    chat, text, response = (one["body"] for one in replies[:3])
    assert len(ChatCompletion.model_validate(chat, strict=True).choices) == 2
    assert (
        Completion.model_validate(text).choices[0].text == replies[-1]["body"]["choices"][0]["text"]
    )
    assert ResponsesReply.model_validate(response).usage.output_tokens
    assert ErrorObject.model_validate(replies[3]["body"]["error"]).param == "top_p"
    errors = [BatchError.model_validate(one["error"]) for one in results if not one["response"]]
    assert [error.code for error in errors] == [
        *("invalid_json", "invalid_request", "invalid_request", "duplicate_custom_id"),
        *("invalid_request", "invalid_request", "invalid_request", "line_too_long"),
    ]
    assert errors[0].message.startswith("line 9: ")


def test_a_batch_that_is_stopped_in_every_way_has_each_answer_once(bundle, files, tmp_path):
    asked = [
        {"prompt": f"n{n}", "max_tokens": 10 + n * 37 % 90, "seed": n, "ignore_eos": True}
        for n in range(240)
    ]
    lines = (asking(n, **one, return_token_ids=True) for n, one in enumerate(asked))
    files[0].write_text(as_lines(*lines))
    files[1].touch()
    copy, kept = tmp_path / "bundle", b""

    def end_the_core(process):
        shutil.rmtree(copy)  # so that no other can start
        for pid in family(process.pid)[1:]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    blows = {-9: subprocess.Popen.kill, 130: subprocess.Popen.terminate, 1: end_the_core}
    shutil.copytree(bundle.path, copy)
    for status, blow in blows.items():
        command = [ENGINE, *arguments(copy, files)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            least = kept.count(b"\n") + 10
            eventually(lambda least=least: files[1].read_bytes().count(b"\n") > least, 0.002)
            blow(process)
            told = process.stderr.read()
        assert process.returncode == status and "Traceback" not in told, told
        assert status < 0 or "the same command goes on" in told
        written = files[1].read_bytes()
        assert written.startswith(kept)
        files[1].write_bytes(written[:-50])
        kept = written[: written.rindex(b"\n", 0, -50) + 1]

    engine(*arguments(bundle.path, files))
    whole, results = files[1].read_bytes(), results_in(files[1])
    assert whole.startswith(kept)
    assert [one["custom_id"] for one in results] == [*map(str, range(240))]
    with Engine(bundle.path, threads=1, policy="off") as plain:
        expected = [plain.generate(**one).token_ids for one in asked]
    assert [one["response"]["body"]["choices"][0]["token_ids"] for one in results] == expected
    assert "Answered" not in engine(*arguments(bundle.path, files)).stderr
    assert files[1].read_bytes() == whole


def test_a_model_is_built_first_and_a_terminal_gets_a_bar(target, files):
    files[0].write_text(as_lines(asking(0, prompt="a"), asking(1, prompt="b")))
    ours, theirs = pty.openpty()
    command = [ENGINE, *arguments(target, files), "--batch", "1", "--k", "0", "--max-context", "32"]
    shown = b""
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # once it has ended
            while True:
                shown += os.read(ours, 4096)
    assert process.returncode == 0 and b"2/2" in shown, shown
    assert [one["response"]["status_code"] for one in results_in(files[1])] == [200, 200]


def go_on(bundle, files):
    """As the command does, with an empty answer to each. Returns how many were there."""

    async def run():
        with contextlib.closing(Results(files[1])) as results:
            await results.pass_over_answered(lines := read_requests(files[0]))
            results.begin(bundle)
            before = results.count
            async for line in lines:
                results.append(line, Response(200, "req", msgspec.Raw(b'{"text":"\xc3\xa9"}')))
            return before

    return asyncio.run(run())


@pytest.fixture
def done(bundle, files):
    files[0].write_text(as_lines(*(asking(n, prompt="a") for n in range(2))))
    go_on(bundle, files)
    return files[1].read_bytes()


def test_a_file_that_is_cut_at_any_byte_is_completed(bundle, files, done):
    for size in range(len(done) + 1):
        files[1].write_bytes(done[:size])
        assert go_on(bundle, files) == done[: size + 1].count(b"\n")
        assert files[1].read_bytes() == done


def test_requests_may_be_added_and_saved_otherwise_and_the_bundle_resized(target, files, done):
    text = "\n" + files[0].read_text() + as_lines("", asking(2, prompt="a"))
    files[0].write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert go_on(build(target, files[0].with_name("b"), k=(0,), max_context=32), files) == 2
    assert files[1].read_bytes().startswith(done) and len(results_in(files[1])) == 3


@pytest.mark.parametrize(
    ("which", "change", "said"),
    [
        (0, lambda text: text.replace(b'"a"', b'"b"'), "result 1 .* is not for line 1"),
        (0, lambda text: b"".join(text.splitlines(True)[::-1]), "result 1 .* is not for line 1"),
        (0, lambda text: text.splitlines()[0], "more results than there are requests"),
        (1, lambda text: text.splitlines(True)[1], "result 1 .* is not for line 1"),
        (1, lambda text: text[:30] + b"\n" + text, "line 1 .* is no result"),
        (1, lambda text: text + b"a note", "line 3 .* is no result"),
        (1, lambda text: text.replace(b"_v1_", b"_v2_")[:-1], "line 1 .* is no result"),
        (1, lambda text: b'{"id":"mine"}', "line 1 .* is no result"),
    ],
)
def test_results_that_are_not_this_batchs_are_left_as_they_are(
    which, change, said, bundle, files, done
):
    files[which].write_bytes(change(files[which].read_bytes()))
    before = files[1].read_bytes()
    with pytest.raises(UserError, match=said):
        go_on(bundle, files)
    assert files[1].read_bytes() == before


def test_another_model_another_template_and_a_second_run_are_refused(bundle, files, done, tmp_path):
    files[1].write_bytes(done[:-9])
    other = build(write_checkpoint(tmp_path / "m", seed=1), tmp_path / "b", k=(0,), max_context=32)
    retold = Bundle(bundle.path)
    retold.text = msgspec.structs.replace(retold.text, chat_template="{{ messages }}")
    rounded, source = Bundle(bundle.path), bundle.manifest.source
    source = msgspec.structs.replace(source, spec=msgspec.structs.replace(source.spec, kv="fp8"))
    rounded.manifest = msgspec.structs.replace(bundle.manifest, source=source)
    for one in (other, retold, rounded):
        with pytest.raises(UserError, match="was begun with another model"):
            go_on(one, files)
    with contextlib.closing(Results(files[1])), pytest.raises(UserError, match="is writing"):
        go_on(bundle, files)
    with pytest.raises(UserError, match="is no result"):
        go_on(bundle, (files[0], files[0]))
    assert files[1].read_bytes() == done[:-9]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("\n", "holds no request; each"),
        ('{"prompt": "a"}', "line 1: .*custom_id"),
        (None, "missing"),
    ],
)
def test_a_file_with_no_request_is_refused_as_a_whole(text, said, files):
    if text:
        files[0].write_text(text)
    with pytest.raises(UserError, match=said):
        asyncio.run(count_requests(files[0]))


def test_a_byte_that_is_not_utf8_spoils_only_its_line(files):
    good = json.dumps(asking("é", prompt="é"), ensure_ascii=False)
    files[0].write_bytes(codecs.BOM_UTF8 + good.encode("latin-1") + b"\r" + good.encode())
    first, second = read(files[0])
    assert "UTF-8" in str(first.fault) and json.loads(second.body) == {"prompt": "é"}


def test_lines_go_on_beside_a_slow_one_only_as_far_as_the_bound(bundle, files, monkeypatch, capsys):
    begun = []

    async def toy(http, role):
        begun.append(n := json.loads(await read_body(http))["n"])
        if n == 0:
            for _ in range(2000):
                await asyncio.sleep(0)
            begun.append("slow one ends")
        return json_reply("x" * 9000 * (1 // (n != 150)))

    def router(*arguments):
        return Router(*arguments, apis=[lambda _: {"/toy": Endpoint("POST", toy)}])

    async def run():
        with contextlib.closing(Results(files[1])) as results:
            results.begin(bundle)
            generator = Generator(bundle, None)
            await answering.Answering(generator, results, lambda: 0).run(read_requests(files[0]))

    monkeypatch.setattr(answering, "Router", router)
    monkeypatch.setattr(answering, "MAX_HELD_BYTES", 500_000)
    files[0].write_text(as_lines(*(asking(n, "/toy", n=n) for n in range(200))))
    asyncio.run(run())
    assert 45 < begun.index("slow one ends") < 65
    found = [(one["custom_id"], one["response"]["status_code"]) for one in results_in(files[1])]
    assert found == [(str(n), 500 if n == 150 else 200) for n in range(200)]
    assert "line 151 met a fault of ours" in capsys.readouterr().err


def test_the_benchmarks_turns_add_up_to_all_the_work(bundle, tmp_path):
    flags = f"--threads 1 --lines 24 --max-tokens 16 --turn 0.02 --json {tmp_path / 'report'}"
    CliRunner().invoke(benchmark.main, [str(bundle.path), *flags.split()], catch_exceptions=False)
    report = json.loads((tmp_path / "report").read_text())
    written, ours, theirs = zip(*report["turns"], strict=True)
    assert written[-1] == 24
    assert report["ratio"]["value"] == pytest.approx(sum(theirs) / sum(ours))
