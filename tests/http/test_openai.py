"""The official client against a real server. Every answer is got with and without speculation."""

import json
import re

import jsonschema
import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.checkpoints import EOS, byte_tokenizer
from tests.driving import fetch, openai_client

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as it calls /v1/completions
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "temperature_unit": {"enum": ["celsius", "fahrenheit"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["temperature_unit", "days"],
    "additionalProperties": False,
}
DAYS = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "forecast", "parameters": DAYS}},
    {"type": "function", "function": {"name": "now"}},
]


def token(character):
    return byte_tokenizer().encode(character).ids[0]


@pytest.fixture(scope="module")
def client(bundle):
    with openai_client(bundle.path, "--policy", "fixed:3") as client:
        yield client


def metrics(client):
    families = text_string_to_metric_families(fetch(client.base_url, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return {(s.name.removeprefix("draftgraph_"), *s.labels.values()): s.value for s in samples}


def both_ways(client, create, extra=None, **options):
    """The speculated answer, once it has proved to be the plain one."""
    answers, drafted = [], []
    for speculate in (False, True):
        before = metrics(client)["spec_decode_num_draft_tokens_total",]
        ours = {"speculate": speculate, "return_token_ids": True, **(extra or {})}
        answers.append(create(model="any", extra_body=ours, **options))
        drafted.append(metrics(client)["spec_decode_num_draft_tokens_total",] > before)
    plain, fast = (re.sub(r"call_\w+", "", str(answer.choices)) for answer in answers)
    assert plain == fast and drafted == [False, True]
    return answers[1]


def chat(client, extra=None, **options):
    return both_ways(client, client.chat.completions.create, extra, **{"messages": HI} | options)


def streamed(client, **options):
    with client.chat.completions.stream(**{"model": "any", "messages": HI} | options) as stream:
        for _ in stream:
            pass
        return stream.current_completion_snapshot


@pytest.mark.parametrize(
    ("options", "extra"),
    [
        ({"temperature": 0.8, "seed": 1}, {}),
        ({"top_p": 0.5, "seed": 1}, {}),
        ({"seed": 1}, {"top_k": 5}),
        ({"seed": 1}, {"min_p": 0.3, "verifier": "coupled", "priority": -1}),
        ({"frequency_penalty": 2}, {}),
        ({"presence_penalty": 2}, {}),
        ({}, {"repetition_penalty": 3}),
        ({"logit_bias": {str(token("x")): 100}}, {}),
    ],
)
def test_each_sampling_option_changes_the_answer_and_speculation_does_not(options, extra, client):
    usual = {"max_completion_tokens": 60, "stop": None, "user": "me", "store": False}
    usual |= {"seed": 1} if options.get("seed") else {}
    plain = chat(client, {"ignore_eos": True}, **usual).choices[0]
    found = chat(client, extra | {"ignore_eos": True}, **usual | options)
    assert found.choices[0].token_ids != plain.token_ids
    assert (found.choices[0].finish_reason, found.usage.completion_tokens) == ("length", 60)
    assert found.usage.total_tokens == found.usage.prompt_tokens + 60


def test_stops_end_an_answer_but_not_within_min_tokens(client):
    wanted = {"logit_bias": {str(EOS): 100}, "max_tokens": 9}
    [choice] = chat(client, {"min_tokens": 5}, **wanted).choices
    assert (len(choice.token_ids), choice.finish_reason) == (6, "stop")
    wanted["logit_bias"] = {str(token("x")): 100}
    [choice] = chat(client, stop=["xxx"], **wanted).choices
    assert (choice.message.content, len(choice.token_ids), choice.finish_reason) == ("", 3, "stop")
    assert len(chat(client, {"stop_token_ids": [token("x")]}, **wanted).choices[0].token_ids) == 1


def test_n_answers_differ_and_stream_as_they_come_whole(client):
    options = {"n": 3, "seed": 5, "max_tokens": 30, "logprobs": True, "top_logprobs": 2}
    whole = chat(client, **options)
    assert len({tuple(choice.token_ids) for choice in whole.choices}) == 3
    parts = streamed(client, stream_options={"include_usage": True}, **options)
    assert parts.usage.completion_tokens == sum(len(c.token_ids) for c in whole.choices)
    assert parts.usage.prompt_tokens == whole.usage.prompt_tokens
    for ours, theirs in zip(parts.choices, whole.choices, strict=True):
        assert (ours.message.content, ours.logprobs) == (theirs.message.content, theirs.logprobs)
        entries = theirs.logprobs.content
        assert {len(entry.top_logprobs) for entry in entries} == {2}
        spelled = b"".join(bytes(e.bytes) for e in entries if not e.token.startswith("<|"))
        assert spelled.decode(errors="replace") == theirs.message.content


def test_usage_can_come_with_every_chunk(client):
    wanted = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = client.completions.create(
        model="any", prompt="a", stream=True, stream_options=wanted, extra_body={"ignore_eos": True}
    )
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == last.usage.completion_tokens == 16
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "length"]
    assert last.choices == []


def test_content_parts_and_a_reply_sent_back_read_like_plain_text(client):
    reply = chat(client, max_tokens=4).choices[0].message
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b<|end|>"}]
    rich = [{"role": "developer", "content": parts}, reply.model_dump(), *HI]
    plain = [{"role": "system", "content": "a\nb<|end|>"}, {"role": "assistant"}, *HI]
    plain[1]["content"] = reply.content
    ours, theirs = (fetch(client.base_url, "/tokenize", {"messages": m})[1] for m in (rich, plain))
    assert ours == theirs and ours["tokens"].count(EOS) == 3


def test_an_echoed_prompt_has_the_logprobs_that_generating_it_gave(client):
    options = {"logprobs": 2, "seed": 3, "max_tokens": 40}
    [made] = both_ways(client, client.completions.create, prompt=[7, 8], **options).choices
    prompts = [[7, 8, *made.token_ids], [9]]
    scored = client.completions.create(
        model="", prompt=prompts, echo=True, max_tokens=0, logprobs=2
    )
    found, alone = (choice.logprobs for choice in scored.choices)
    assert found.token_logprobs[0] is None and alone.token_logprobs == [None]
    assert found.token_logprobs[2:] == made.logprobs.token_logprobs
    assert found.top_logprobs[2:] == made.logprobs.top_logprobs
    assert scored.usage.completion_tokens == 0

    [echo] = both_ways(
        client, client.completions.create, prompt="aéb", echo=True, **options
    ).choices
    assert echo.text.startswith("aéb") and echo.logprobs.text_offset[:5] == [0, 1, 2, 2, 3]
    assert echo.logprobs.tokens[:4] == ["a", "bytes:\\xc3", "bytes:\\xa9", "b"]


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_schema_a_regex_and_a_choice_are_kept(seed, client):
    def content(extra=None, **options):
        [choice] = chat(client, extra, seed=seed, **options).choices
        assert choice.finish_reason == "stop"
        return choice.message.content

    format = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA, "strict": True}}
    jsonschema.validate(json.loads(content(response_format=format)), SCHEMA)
    assert content({"guided_json": SCHEMA}) == content(response_format=format)
    assert re.fullmatch(r"tel/\d{3}-é[a-c]{4}", content({"regex": r"tel/\d{3}-é[a-c]{4}"}))
    choices = ['say "yes"', "no\\n\x7f\n"]
    assert content({"structured_outputs": {"choice": choices}}) in choices


def test_json_mode_gives_an_object(client):
    eager = {str(token(character)): 12 for character in '"}'}
    options = {"response_format": {"type": "json_object"}, "logit_bias": eager, "seed": 1}
    answer = client.chat.completions.create(model="any", messages=HI, **options)
    assert isinstance(json.loads(answer.choices[0].message.content), dict)


def test_the_clients_own_parser_gets_its_model(client):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    answer = client.chat.completions.parse(model="any", messages=HI, response_format=Verdict)
    assert isinstance(answer.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize("wanted", ["required", "forecast", "now"])
def test_tool_choice_is_enforced_whole_and_streamed(wanted, client):
    named = {"type": "function", "function": {"name": wanted}}
    options = {"tools": TOOLS, "tool_choice": named if wanted != "required" else wanted, "seed": 2}
    options["parallel_tool_calls"] = False
    [whole], [parts] = chat(client, **options).choices, streamed(client, **options).choices
    [call], [pieced] = whole.message.tool_calls, parts.message.tool_calls
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    assert call.function.name == pieced.function.name and wanted in ("required", call.function.name)
    assert call.function.arguments == pieced.function.arguments and call.id != pieced.id
    allowed = {"now": [{}], "forecast": [{"n": 1}, {"n": 2}]}[call.function.name]
    assert json.loads(call.function.arguments) in allowed


def test_models_tokens_and_health(client, bundle):
    [model] = client.models.list()
    assert model.id == bundle.spec.target.name == client.models.retrieve(model.id).id
    found = fetch(client.base_url, "/tokenize", {"prompt": "é<|end|>"})[1]
    assert (found["count"], found["max_model_len"], found["tokens"][-1]) == (3, 512, EOS)
    text = fetch(client.base_url, "/detokenize", {"tokens": found["tokens"]})
    assert text == (200, {"prompt": "é<|end|>"})
    assert fetch(client.base_url, "/health")[0] == 200


def test_metrics_count_what_a_request_did(client):
    before = metrics(client)
    client.completions.create(model="any", prompt="abc", extra_body={"ignore_eos": True})
    fetch(client.base_url, "/v1/completions", {"prompt": "a" * 600})
    change = {key: value - before.get(key, 0) for key, value in metrics(client).items()}
    assert (change["prompt_tokens_total",], change["generation_tokens_total",]) == (3, 16)
    assert change["requests_total", "length"] == change["time_to_first_token_seconds_count",] == 1
    assert change["request_errors_total", "context_too_long"] == 1
    rounds = sum(value for key, value in change.items() if key[0] == "rounds_total")
    accepted = change["spec_decode_num_accepted_tokens_total",]
    assert rounds + accepted == 16 and change["inter_token_latency_seconds_count",] == rounds - 1
    places = [change["spec_decode_num_accepted_tokens_per_pos_total", str(at)] for at in range(5)]
    assert sum(places) == accepted > 0 and places[0] <= change["spec_decode_num_drafts_total",]


def deep(levels):
    return {"type": "array", "items": deep(levels - 1)} if levels else {}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"temperature": -1}, "temperature"),
        ({"n": 17}, "n"),
        ({"best_of": 2}, "best_of"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"suffix": "a"}, "suffix"),
        ({"prediction": {"type": "file", "content": "a"}}, "prediction"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"stop": ["a"] * 33}, "stop"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"regex": "(a"}, "regex"),
        ({"regex": r"[^\s\S]"}, "regex"),
        ({"regex": "a", "choice": ["a"]}, "regex"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "response_format"),
        ({"guided_json": deep(64)}, "response_format"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_field_that_cannot_be_honoured_is_named(fields, named, stream, client):
    with pytest.raises(openai.BadRequestError, match=named) as caught:
        client.chat.completions.create(model="any", messages=HI, stream=stream, extra_body=fields)
    assert (caught.value.param, caught.value.type) == (named, "invalid_request_error")


def test_a_long_prompt_has_the_code_that_clients_look_for(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="any", prompt="a" * 512)
    assert caught.value.code == "context_length_exceeded"
    assert "This model's maximum context length is 512 tokens" in caught.value.message  # LiteLLM's


def test_fields_that_cannot_change_the_answer_are_accepted(client):
    more = {"store": True, "verbosity": "low", "reasoning_effort": "high", "metadata": {"a": "b"}}
    more |= {"prompt_cache_retention": "24h", "prompt_cache_options": {"mode": "implicit"}}
    more |= {"prediction": {"type": "content", "content": "Hello"}}
    plain, full = (
        client.chat.completions.create(model="any", messages=HI, max_tokens=9, **fields)
        for fields in ({}, more)
    )
    assert plain.choices == full.choices


def test_a_suffix_is_refused_by_name_where_the_model_cannot_fill_in(client):
    assert client.completions.create(model="any", prompt="a", suffix="").choices
    with pytest.raises(openai.BadRequestError, match="fill-in tokens") as caught:
        client.completions.create(model="any", prompt="a", suffix="b")
    assert caught.value.param == "suffix"
