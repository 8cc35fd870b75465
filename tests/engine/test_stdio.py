"""The line protocol, through a real server on standard input."""

import json
import os
import shutil
import signal

import pytest

from tests.checkpoints import EOS, build, byte_tokenizer, write_reciter
from tests.driving import as_lines, engine, running_server, serve_lines

BYTES = byte_tokenizer()
ENDLESS = {"prompt": "a", "ignore_eos": True}


def outcome(replies):
    """The last line, checked against the stream, less what may differ with speculation."""
    *deltas, last = replies
    if deltas:
        assert "".join(delta["delta"] for delta in deltas) == last["text"]
        assert [token for delta in deltas for token in delta["token_ids"]] == last["token_ids"]
    return {name: last[name] for name in last.keys() - {"id", "speculation", "timing"}}


def test_a_stream_adds_up_to_its_last_line(bundle):
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "logprobs": 2}
    request |= {"temperature": 0.7, "seed": 1, "ignore_eos": True, "stop": None}
    lines = [request | {"id": "a", "stream": True}, request | {"id": 7, "speculate": False}]
    replies = serve_lines(bundle.path, lines, "--policy", "fixed:3", "--no-prefix-cache")
    last, plain = replies["a"][-1], replies[7][0]
    assert outcome(replies["a"]) == outcome(replies[7])
    assert last["text"] == BYTES.decode(last["token_ids"]) and last["finish_reason"] == "length"
    assert last["usage"] == {"prompt_tokens": 20, "completion_tokens": 30, "cached_tokens": 0}
    assert (
        last["speculation"]["rounds"]
        == len(replies["a"]) - 1
        == 30 - last["speculation"]["accepted"]
    )
    assert plain["speculation"] == {"rounds": 30, "drafted": 0, "accepted": 0}
    assert 0 < last["timing"]["ttft_ms"] <= last["timing"]["total_ms"]
    assert [one["token_id"] for one in last["logprobs"]] == last["token_ids"]
    assert {len(one["top"]) for one in last["logprobs"]} == {2}


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    model = write_reciter(folder / "model", "a;b cdefx🦊龘é")
    return build(model, folder / "bundle", model, k=(1, 2, 3, 4, 5)).path


@pytest.mark.parametrize("k", range(1, 6))
def test_stops_and_characters_fall_where_they_do_without_speculation(k, reciter):
    semicolon = BYTES.encode(";").ids
    cases = {
        "early": ({"stop": [";"]}, "", 1, "stop"),
        "across": ({"stop": "b cd", "logprobs": 1}, ";", 5, "stop"),
        "nearly": ({"stop": ["b cX"], "max_tokens": 4}, ";b c", 4, "length"),
        "wide": ({"max_tokens": 17}, ";b cdefx🦊龘é", 17, "length"),
        "cut": ({"max_tokens": 10}, ";b cdefx\ufffd", 10, "length"),
        "wide stop": ({"stop": ["龘"]}, ";b cdefx🦊", 15, "stop"),
        "token": ({"stop_token_ids": semicolon}, "", 1, "stop"),
        "later": ({"stop": [";"], "min_tokens": 3}, ";b cdefx🦊龘éa", 19, "stop"),
        "eos": ({"logit_bias": {str(EOS): 100}, "min_tokens": 2}, ";b", 3, "stop"),
    }
    lines = [
        {"id": f"{name}/{speculate}", "prompt": "a", "stream": speculate, "speculate": speculate}
        | options
        for name, (options, *_) in cases.items()
        for speculate in (True, False)
    ]
    replies = serve_lines(reciter, lines, "--policy", f"fixed:{k}")
    for name, (_, text, tokens, reason) in cases.items():
        found = outcome(replies[f"{name}/True"])
        assert found == outcome(replies[f"{name}/False"]), name
        assert (found["text"], len(found["token_ids"]), found["finish_reason"]) == (
            text,
            tokens,
            reason,
        )
    assert replies["wide/True"][-1]["speculation"]["accepted"] >= 8


BAD = {
    "unknown": ({"prompt": "a", "temprature": 1}, "invalid_request", "temprature"),
    "two inputs": ({"prompt": "a", "prompt_ids": [5]}, "invalid_request", "exactly one"),
    "no input": ({}, "invalid_request", "exactly one"),
    "empty": ({"prompt": ""}, "invalid_request", "empty"),
    "type": ({"prompt": "a", "max_tokens": "9"}, "invalid_request", "max_tokens"),
    "range": ({"prompt": "a", "top_p": 0}, "invalid_request", "top_p"),
    "seed": ({"prompt": "a", "seed": 2**64}, "invalid_request", "seed"),
    "token": ({"prompt_ids": [258]}, "invalid_request", "258"),
    "negative": ({"prompt_ids": [-1]}, "invalid_request", "prompt_ids"),
    "bias": ({"prompt": "a", "logit_bias": {"999": 1}}, "invalid_request", "logit_bias"),
    "stops": ({"prompt": "a", "stop_token_ids": list(range(40))}, "invalid_request", "32"),
    "logprobs": ({"prompt": "a", "logprobs": 21}, "invalid_request", "logprobs"),
    "op": ({"op": "dance"}, "invalid_request", "dance"),
    "full": ({"prompt": "a" * 512}, "context_too_long", "512 tokens"),
    "huge": ({"prompt": "a" * 2_000_000}, "context_too_long", "2000000 characters"),
}


def test_each_bad_line_gets_its_error_and_the_rest_go_on(bundle):
    unreadable = ['{"id": "x", ', '{"a":' * 100_000, '{"prompt": "' + "a" * 9_000_000 + '"}']
    lines = [*unreadable, *({"id": name} | body for name, (body, *_) in BAD.items())]
    replies = serve_lines(bundle.path, [*lines, {"id": "fits", "prompt": "a" * 511}])
    codes = [reply["error"]["code"] for reply in replies[None]]
    assert codes == ["invalid_json", "invalid_json", "line_too_long"]
    for name, (_, code, named) in BAD.items():
        [reply] = replies[name]
        assert reply["error"]["code"] == code and named in reply["error"]["message"], reply
    assert replies["fits"][0]["usage"]["completion_tokens"] == 1


def test_replies_to_lines_with_no_id_carry_the_lines_number(bundle):
    lines = [ENDLESS | {"max_tokens": 9, "stream": True}, "", ENDLESS | {"max_tokens": 1}]
    lines += [{"prompt": ""}, "{", {"op": "stats"}, ENDLESS | {"id": 1, "max_tokens": 1}]
    replies = serve_lines(bundle.path, lines)
    last = {reply["line"]: reply for reply in replies[None]}
    assert [len(last[number]["token_ids"]) for number in (1, 3)] == [9, 1]
    assert "error" in last[4] and "error" in last[5] and "stats" in last[6]
    assert len(last) == 5 and "line" not in replies[1][0]


def test_a_file_with_a_bom_crlf_and_no_last_newline_reads_like_a_clean_one(bundle, tmp_path):
    lines = [json.dumps(ENDLESS | {"id": id, "max_tokens": 3}).encode() for id in "ab"]
    (tmp_path / "in").write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n  ".join(lines))
    with (tmp_path / "in").open() as file, (tmp_path / "out").open("w") as out:
        options = {"input": None, "stdin": file, "stdout": out, "capture_output": False}
        engine("serve", bundle.path, "--threads", 1, **options)
    first, second = map(json.loads, (tmp_path / "out").read_bytes().splitlines())
    assert first["token_ids"] == second["token_ids"] and len(first["token_ids"]) == 3


def test_plain_lines_are_answered_in_plain_text_in_order(tmp_path):
    model = write_reciter(tmp_path / "model", "\nok!")
    (model / "generation_config.json").write_text(
        json.dumps({"eos_token_id": BYTES.encode("!").ids})
    )
    bundle = build(model, tmp_path / "bundle", batch=(2,))
    run = engine("serve", bundle.path, "--threads", 1, input=as_lines("hello", "x" * 300, "again"))
    first, error, third = run.stdout.splitlines()
    assert (first, third) == ("ok", "ok") and error.startswith("error: the prompt has 318 tokens")


def test_control_lines(bundle):
    lines = [
        {"op": "speculation", "id": "s", "enabled": False},
        ENDLESS | {"id": "a"},
        ENDLESS | {"id": "a"},
        {"op": "cancel", "id": "a"},
        {"op": "cancel", "id": "nobody"},
        {"op": "stats", "id": "t"},
        ENDLESS | {"id": "b", "max_tokens": 9},
    ]
    replies = serve_lines(bundle.path, lines, "--policy", "fixed:2")
    assert set(replies) == {"s", "a", "t", "b"}
    assert replies["a"][0]["error"]["code"] == "duplicate_id"
    assert replies["a"][1]["finish_reason"] == "cancelled"
    assert replies["b"][0]["speculation"]["drafted"] == 0
    stats = replies["t"][0]["stats"]
    pages = stats["pages"]
    assert pages["free"] + pages["cached"] == pages["total"] and stats["preemptions"] == 0


def test_a_server_reports_its_cache_its_decisions_and_a_full_queue(bundle):
    with running_server(bundle.path, "--max-queue", 0, "--proposer", "lookup") as (server, _):

        def ask(*lines):
            print(as_lines(*lines), end="", file=server.stdin, flush=True)
            return [json.loads(server.stdout.readline()) for _ in lines]

        request = ENDLESS | {"prompt": "abc" * 14, "max_tokens": 20}
        first, second = ask(request) + ask(request)
        assert [one["usage"]["cached_tokens"] for one in (first, second)] == [0, 32]
        assert first["token_ids"] == second["token_ids"]
        decisions, stats = ask({"op": "decisions"}, {"op": "stats"})
        assert decisions["decisions"][-1]["candidates"][0]["proposer"] == "none"
        assert "model" not in stats["stats"]["rounds_by_proposer"]

        # While the core is stopped, six requests pile up for its four slots.
        os.kill(stats["stats"]["core_pid"], signal.SIGSTOP)
        server.stdin.write(as_lines(*(request | {"id": id} for id in range(6))))
        ask({"op": "speculation", "enabled": True})
        os.kill(stats["stats"]["core_pid"], signal.SIGCONT)
        replies = [json.loads(server.stdout.readline()) for _ in range(6)]
        refused = {one["id"]: one["error"]["code"] for one in replies if "error" in one}
        assert refused == {4: "queue_full", 5: "queue_full"}


def test_more_requests_than_may_be_in_flight_are_all_answered(bundle):
    replies = serve_lines(bundle.path, [ENDLESS | {"id": i, "max_tokens": 2} for i in range(1500)])
    assert [len(replies[i][0]["token_ids"]) for i in range(1500)] == [2] * 1500


def test_a_core_that_cannot_be_replaced_fails_its_requests_and_says_why(bundle, tmp_path):
    with running_server(shutil.copytree(bundle.path, tmp_path / "b")) as (server, _):
        print(json.dumps({"op": "stats"}), file=server.stdin, flush=True)
        core = json.loads(server.stdout.readline())["stats"]["core_pid"]
        os.kill(core, signal.SIGSTOP)
        server.stdin.write(as_lines(ENDLESS | {"id": "a"}, {"op": "speculation", "enabled": True}))
        server.stdin.flush()
        server.stdout.readline()
        shutil.rmtree(tmp_path / "b")
        os.kill(core, signal.SIGKILL)
        assert json.loads(server.stdout.readline())["error"]["code"] == "core_died"
        assert server.wait(30) == 1
        warning, error = server.stderr.readlines()
        assert "killed by signal 9" in warning and "is not a bundle" in error


def test_a_reader_that_leaves_ends_the_server_quietly(bundle):
    with running_server(bundle.path) as (server, _):
        server.stdout.close()
        print(json.dumps(ENDLESS | {"stream": True}), file=server.stdin, flush=True)
        assert (server.wait(30), server.stderr.read()) == (0, "")
