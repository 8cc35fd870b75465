"""The Responses and Messages APIs with no server: what their bodies become, and their replies."""

import contextlib
import json
import re
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.messages import Emitted
from engine.server.http.anthropic import bodies as messages
from engine.server.http.anthropic.errors import error_reply
from engine.server.http.anthropic.messages import MessageShape
from engine.server.http.openai.responses import bodies as responses
from engine.server.http.openai.responses.events import ResponseShape
from engine.server.http.openai.responses.store import Needs, Store, Stored
from engine.text.errors import RequestError
from plugins.records import Status
from tests.http.agents import HI, PARAMETERS, SHOWING
from tests.text.making import Talk, with_tags

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TALK = Talk(SHOWING, with_tags(["<|start|>", "<|end|>"], TAGS))
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
FUNCTION = {"type": "function", "name": "f", "parameters": PARAMETERS}
TOOL = {"name": "f", "input_schema": PARAMETERS}


def text(said, kind="text"):
    return {"type": kind, "text": said}


CODEX = {
    "model": "any",
    "instructions": "Rules",
    "input": [
        {"type": "message", "role": "developer", "content": [text("Sandbox", "input_text")]},
        {"type": "message", "role": "user", "content": [text("Folder", "input_text")]},
        {"type": "message", "role": "user", "content": [text("Task", "input_text")]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA"},
        {"role": "assistant", "content": [text("On it", "output_text")], "phase": "commentary"},
        {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "+a"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": [text("Ok", "input_text")]},
    ],
    "tools": [
        {"type": "custom", "name": "patch", "description": "Edits"},
        {"type": "namespace", "name": "mcp__x", "description": "X", "tools": [FUNCTION]},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "low", "summary": "auto"},
    "text": {"verbosity": "low"},
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "k",
    "client_metadata": {"x-codex-installation-id": "i"},
}
CLAUDE_CODE = {
    "model": "any",
    "max_tokens": 64000,
    "system": [text("x-anthropic-billing-header: cch=fa690;"), text("Rules") | EPHEMERAL],
    "messages": [
        {"role": "user", "content": [text("Folder"), text("Task") | EPHEMERAL]},
        {"role": "system", "content": "Once", "clear_at": "next_user_message"},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "c", "content": "No", "is_error": True}
            ],
        },
        {"role": "system", "content": [text("Agents")], "output_config": {"effort": "low"}},
    ],
    "tools": [TOOL | EPHEMERAL | {"defer_loading": True}],
    "metadata": {"user_id": "u"},
    "thinking": {"type": "adaptive", "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "safeguards": [{"type": "dangerous_tool_use"}],
    "output_config": {"effort": "high"},
    "stream": True,
}


def read_response(fields, talk=TALK):
    return responses.read_request(talk.jobs, json.dumps({"input": "Hi"} | fields).encode(), {})


def read_message(fields, talk=TALK):
    body = {"messages": HI, "max_tokens": 999} | fields
    return messages.read_request(talk.jobs, json.dumps(body).encode())


def turns(job):
    """What comes before them, and each turn without its markers."""
    prompt = TALK.tokenizer.decode(job.prompt, skip_special_tokens=False)
    return prompt.replace("<|end|>", "").split("<|start|>")[:-1]


def test_what_codex_sends_becomes_a_chat():
    head, *said, called, result = turns(read_response(CODEX)[0])
    assert re.findall(r'"name": "(.*?)"', head) == ["patch", "mcp__x.f"] and head.endswith("low")
    assert said == ["system\nRules", "system\nSandbox", "user\nFolder", "user\nTask"]
    assert called.startswith("assistant\nOn it") and '"arguments": {"input": "+a"}' in called
    assert result == "tool\nOk"


def test_what_claude_code_sends_becomes_a_chat():
    head, *said, called, result, system = turns(read_message(CLAUDE_CODE)[0])
    assert head.endswith("<think>low") and said == ["system\nRules", "user\nFolder\nTask"]
    assert '"name": "f"' in called and (result, system) == ("tool\nError: No", "system\nAgents")


@pytest.mark.parametrize(
    ("refused", "expected"),
    [
        (
            "m.role == 'system' and not loop.first",
            ["system\nA\n\nB", "user\nC", "user\nD", "user\nE"],
        ),
        ("m.role == 'system'", ["user\nA", "user\nB", "user\nC", "user\nD", "user\nE"]),
        (
            "not loop.first and m.role in ('system', loop.previtem.role)",
            ["system\nA\n\nB", "user\nC\n\nD\n\nE"],
        ),
    ],
)
def test_turns_that_a_template_refuses_are_rearranged(refused, expected):
    check = "{% for m in messages %}{{ raise_exception('no') if " + refused + " }}{% endfor %}"
    roles = zip(["developer", "user", "system", "user"], "BCDE", strict=True)
    asked = {"instructions": "A", "input": [{"role": r, "content": said} for r, said in roles]}
    assert turns(read_response(asked, Talk(check + SHOWING, TALK.tokenizer))[0])[1:] == expected


def test_only_the_allowed_tools_are_offered():
    allowed = {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "function", "name": "g"}],
    }
    job, _ = read_response({"tools": [FUNCTION, FUNCTION | {"name": "g"}], "tool_choice": allowed})
    assert [*job.chat.functions] == ["g"]


def user(*blocks):
    return [{"role": "user", "content": [*blocks]}]


LARK = {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "lark"}}
PDF = {"type": "document", "source": {"type": "base64", "data": ""}}


@pytest.mark.parametrize(
    ("read", "fields", "said"),
    [
        (read_response, {"background": True}, "background"),
        (read_response, {"conversation": "c"}, "conversation"),
        (read_response, {"prompt": {"id": "p"}}, "prompt"),
        (read_response, {"moderation": {"model": "m"}}, "moderation"),
        (read_response, {"context_management": [{"type": "compaction"}]}, "context_management"),
        (read_response, {"prompt_cache_options": {"prewarm": True}}, "prewarm"),
        (read_response, {"reasoning": {"mode": "pro"}}, "mode"),
        (read_response, {"tools": [{"type": "web_search"}]}, "`web_search` is not supported"),
        (read_response, {"tools": [LARK]}, "lark"),
        (read_response, {"tool_choice": {"type": "mcp"}}, "mcp"),
        (read_response, {"input": user({"type": "input_image"})}, "input_image"),
        (read_response, {"input": [{"type": "compaction"}]}, "compaction"),
        (read_response, {"input": []}, "empty"),
        (read_response, {"messages": HI}, "messages"),
        (read_response, {"max_output_tokens": 0}, "max_output_tokens"),
        (read_response, {"top_logprobs": 1, "tools": [FUNCTION]}, "tools"),
        (read_response, {"truncation": "auto", "input": "a" * (1 << 20)}, "truncation"),
        (read_message, {"max_tokens": None}, "max_tokens"),
        (read_message, {"container": "c"}, "container"),
        (read_message, {"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        (read_message, {"tools": [{"type": "web_search_20250305"}]}, "web_search_20250305"),
        (read_message, {"messages": user({"type": "image"})}, "`image` is not supported"),
        (read_message, {"messages": user(PDF)}, "base64"),
        (read_message, {"messages": CLAUDE_CODE["messages"][:3]}, "tool_result"),
        (read_message, {"context_management": {"edits": [{"type": "compact"}]}}, "compact"),
        (read_message, {"output_config": {"task_budget": {}}}, "task_budget"),
        (read_message, {"stop_sequences": ["a"] * 33}, "stop_sequences"),
    ],
)
def test_what_would_change_the_answer_and_is_lacking_is_refused_by_name(read, fields, said):
    with pytest.raises(RequestError, match=said) as caught:
        read(fields)
    assert caught.value.field == next(iter(fields))


def paths(value):
    if not isinstance(value, dict | list):
        return [()]
    inner = value.items() if isinstance(value, dict) else enumerate(value)
    return [(), *((key, *rest) for key, one in inner for rest in paths(one))]


@given(st.data(), st.sampled_from([None, True, 0, -1, "", "a", [], {}, [[]], [{}], {"type": []}]))
def test_a_body_with_any_one_value_wrong_is_read_or_refused_clearly(data, wrong):
    for read, body in ((read_response, CODEX), (read_message, CLAUDE_CODE)):
        holder = body = json.loads(json.dumps(body))
        *way, last = data.draw(st.sampled_from(paths(body)[1:]))
        for key in way:
            holder = holder[key]
        holder[last] = wrong
        with contextlib.suppress(RequestError):
            read(body)


def shape_of(api):
    if api is openai:
        job, options = read_response({"tools": [FUNCTION], "include": CODEX["include"]})
        shape = ResponseShape(SimpleNamespace(jobs=TALK.jobs, model_name="m"), options, Store())
    else:
        job, options = read_message({"tools": [TOOL]})
        shape = MessageShape("m", options)
    shape.generations.append(SimpleNamespace(job=job, answer=TALK.jobs.answer(job)))
    return shape


def events(shape, said, size):
    tokens, data = TALK.tokenizer.encode(f"{said}</s>").ids, shape.opening()
    for at in range(0, len(tokens), size):
        status = Status.STOPPED if (last := at + size >= len(tokens)) else Status.RUNNING
        delta = shape.answer.extend(Emitted(0, tokens[at : at + size], 0, 0, status, None))
        data += shape.events(0, delta, last)
    return data


def as_the_client_reads(api, data):
    """The blocks that it puts together from a stream, without their ids."""
    reply = httpx2.Response(200, content=data, headers={"Content-Type": "text/event-stream"})
    http = httpx2.Client(transport=httpx2.MockTransport(lambda request: reply), trust_env=False)
    options = {"api_key": "k", "base_url": "http://127.0.0.1", "http_client": http}
    if api is openai:
        with openai.OpenAI(**options).responses.stream(model="m", input="") as stream:
            items = stream.get_final_response().output
        return [x.arguments if x.type == "function_call" else x.content[0].text for x in items]
    with anthropic.Anthropic(**options).messages.stream(
        model="m", messages=HI, max_tokens=1
    ) as stream:
        blocks = [one.to_dict() for one in stream.get_final_message().content]
    return [x.get("thinking") or x.get("text") or json.dumps(x["input"]) for x in blocks]


def call(arguments):
    return f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'


@pytest.mark.parametrize("api", [openai, anthropic])
@pytest.mark.parametrize("size", [1, 7, 50, 999])
def test_blocks_keep_the_models_order_wherever_the_rounds_end(api, size):
    shape, one, two = shape_of(api), '{"a": 1}', '{"a": 2}'
    data = events(shape, f"<think>T</think>Aé{call(one)}B{call(two)}{call(one)}C", size)
    assert as_the_client_reads(api, data + shape.closing()) == ["T", "Aé", one, "B", two, one, "C"]


def test_input_that_is_not_json_does_not_break_anthropics_client():
    shape = shape_of(anthropic)
    data = events(shape, call("{a: 1}"), 3) + shape.closing()
    assert as_the_client_reads(anthropic, data) == ['{"INVALID_JSON": "{a: 1}"}']


@pytest.mark.parametrize("api", [openai, anthropic])
def test_a_failure_within_a_stream_is_raised_by_the_client(api):
    shape = shape_of(api)
    data = shape.opening() + shape.failure(RequestError("core_died", "it is gone"))
    with pytest.raises(api.APIError, match="it is gone"):
        as_the_client_reads(api, data)
    assert (b"event: response.failed" in data) == (api is openai)


def test_a_thought_comes_back_from_its_encoded_form_alone():
    events(shape := shape_of(openai), "<think>Deep</think>A", 9)
    thought = {
        "type": "reasoning",
        "encrypted_content": shape.reply()["output"][0]["encrypted_content"],
    }
    assert turns(read_response({"input": [*HI, thought, *HI]})[0])[2] == "assistant\nDeep"


@pytest.mark.parametrize(
    ("code", "status", "kind"),
    [
        ("body_too_large", 413, "request_too_large"),
        ("queue_full", 429, "rate_limit_error"),
        ("non_finite", 500, "api_error"),
        ("shutdown", 529, "overloaded_error"),
    ],
)
def test_anthropics_errors_have_its_statuses(code, status, kind):
    reply = error_reply(RequestError(code, "why"))
    assert (reply.status, json.loads(reply.body)["error"]) == (
        status,
        {"type": kind, "message": "why"},
    )


@pytest.mark.parametrize("limits", [(2, 999), (99, 25)])
def test_the_store_forgets_what_was_used_longest_ago(limits):
    store, stored = Store(*limits), Stored(b"1234", b"567", b"890")
    store.put("a", stored)
    store.put("b", stored)
    store.get("a")
    store.put("c", stored)
    store.put("huge", stored._replace(response=bytes(1000)))
    assert store.get("a") == store.get("c") == stored
    for id in ("b", "huge"):
        with pytest.raises(RequestError, match="not found"):
            store.get(id)


def test_stored_history_counts_towards_the_limit_of_a_body():
    (store := Store()).put("a", Stored(b"", bytes(5 << 20), b""))
    assert store.recall(Needs("a", set()), 1)[1] == (5 << 20) + 1
    with pytest.raises(RequestError, match="history"):
        store.recall(Needs("a", set()), 4 << 20)
