"""The Responses and Messages APIs, through their official clients, against real servers."""

import json

import anthropic
import openai
import pydantic
import pytest

from tests.checkpoints import byte_tokenizer
from tests.http.agents import HI, PARAMETERS, reciter, serving

FUNCTION = {"type": "function", "name": "f", "parameters": PARAMETERS}
TOOL = {"name": "f", "input_schema": PARAMETERS}
CHAT_TOOL = {"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}
CALLED = {"id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}
SECOND_TURN = [
    *HI,
    {"role": "assistant", "reasoning": "Hmm.", "content": "Well.", "tool_calls": [CALLED]},
    {"role": "tool", "tool_call_id": "c", "content": "Done"},
]


class Verdict(pydantic.BaseModel):
    guilty: bool


@pytest.fixture(scope="module")
def random(bundle):
    with serving(bundle) as clients:
        yield clients


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    with serving(reciter(tmp_path_factory.mktemp("caller"))) as clients:
        yield clients


def respond(clients, **fields):
    return clients.openai.responses.create(**{"model": "any", "input": "Hi"} | fields)


def message(clients, **fields):
    usual = {"model": "any", "messages": HI, "max_tokens": 99}
    return clients.anthropic.messages.create(**usual | fields)


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_k": 40, "seed": 3}])
def test_all_three_apis_give_the_same_tokens_whole_streamed_and_without_speculation(
    sampling, random
):
    def answers(**extra):
        extra |= sampling | {"return_token_ids": True, "ignore_eos": True}
        system = [{"role": "system", "content": "Be brief"}]
        [chat] = random.openai.chat.completions.create(
            model="any", messages=system + HI, max_tokens=40, extra_body=extra
        ).choices
        yield chat.token_ids, chat.message.content
        asked = {"instructions": "Be brief", "max_output_tokens": 40, "extra_body": extra}
        response = respond(random, **asked)
        yield response.token_ids, response.output_text
        *events, last = respond(random, stream=True, **asked)
        yield last.response.token_ids, "".join(getattr(one, "delta", "") for one in events)
        asked = {"system": "Be brief", "max_tokens": 40, "extra_body": extra}
        reply = message(random, **asked)
        yield reply.token_ids, reply.content[0].text
        *events, last, _ = message(random, stream=True, **asked)
        yield last.token_ids, "".join(one.delta.text for one in events if hasattr(one, "delta"))

    first, *others = *answers(speculate=False), *answers(prediction="abc" * 9)
    assert others == [first] * 9 and len(first[0]) == 40 and len(set(first[0])) > 1


def test_a_response_streams_its_items_in_order_and_ends_as_the_whole_one(caller):
    with caller.openai.responses.stream(model="any", input="Hi", tools=[FUNCTION]) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    order = """created in_progress
        output_item.added content_part.added reasoning_text.delta
        reasoning_text.done content_part.done output_item.done
        output_item.added content_part.added output_text.delta
        output_text.done content_part.done output_item.done
        output_item.added function_call_arguments.delta function_call_arguments.delta
        function_call_arguments.done output_item.done
        completed"""
    assert [event.type.removeprefix("response.") for event in events] == order.split()
    for response in (streamed, respond(caller, tools=[FUNCTION])):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text) == ("Hmm.", "Well.")
        assert (call.name, call.arguments, response.status) == ("f", '{"a": 1}', "completed")
        usage = response.usage
        assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (10, 3)
        assert usage.total_tokens == caller.count(HI, tools=[CHAT_TOOL]) + 10


@pytest.mark.parametrize("history", ["sent back", "previous", "references"])
def test_a_tool_loop_of_responses_has_the_prompt_that_chat_has(history, caller):
    first = respond(caller, tools=[FUNCTION], instructions="Not carried over")
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Done"}
    asked = {
        "sent back": {"input": [*HI, *first.output, result]},
        "previous": {"input": [result], "previous_response_id": first.id},
        "references": {"input": [*HI, *({"id": item.id} for item in first.output), result]},
    }[history] | {"tools": [FUNCTION]}
    counted = caller.openai.responses.input_tokens.count(**asked).input_tokens
    second = respond(caller, **asked)
    assert second.usage.input_tokens == counted == caller.count(SECOND_TURN, tools=[CHAT_TOOL])


def test_a_stored_response_is_retrieved_outlasts_its_past_and_is_deleted(caller):
    responses = caller.openai.responses
    *_, ended = respond(caller, stream=True, metadata={"a": "b"})
    first = responses.retrieve(ended.response.id)
    assert first == ended.response and first.metadata == {"a": "b"}
    with pytest.raises(openai.NotFoundError, match="`input_items` is not supported"):
        responses.input_items.list(first.id)
    second = respond(caller, previous_response_id=first.id)
    responses.delete(first.id)
    third = respond(caller, previous_response_id=second.id)
    sizes = [one.usage.input_tokens for one in (first, second, third)]
    assert sizes[2] - sizes[1] == sizes[1] - sizes[0] > 0
    for gone in (first.id, respond(caller, store=False).id):
        for ask in (responses.retrieve, responses.delete):
            with pytest.raises(openai.NotFoundError):
                ask(gone)
        with pytest.raises(openai.BadRequestError) as caught:
            respond(caller, previous_response_id=gone)
        assert caught.value.code == "previous_response_not_found"


def test_a_response_that_runs_out_of_tokens_is_incomplete(caller):
    *_, done, last = respond(caller, tools=[FUNCTION], max_output_tokens=7, stream=True)
    assert (done.item.status, done.item.arguments) == ("incomplete", '{"a"')
    assert (last.type, last.response.status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"


def test_a_responses_logprobs_are_chats(random):
    asked = {"top_logprobs": 20, "extra_body": {"seed": 1, "ignore_eos": True}}
    [chat] = random.openai.chat.completions.create(
        model="any", messages=HI, logprobs=True, max_tokens=120, **asked
    ).choices
    *_, last = respond(random, max_output_tokens=120, stream=True, **asked)
    for response in (last.response, respond(random, max_output_tokens=120, **asked)):
        found = response.output[0].content[0].logprobs
        assert [one.to_dict() for one in found] == [one.to_dict() for one in chat.logprobs.content]


def test_each_clients_own_parser_gets_its_model(random):
    asked = {"model": "any", "extra_body": {"seed": 1}}
    response = random.openai.responses.parse(input="Hi", text_format=Verdict, **asked)
    reply = random.anthropic.messages.parse(
        messages=HI, max_tokens=99, output_format=Verdict, **asked
    )
    assert isinstance(response.output_parsed, Verdict) and isinstance(reply.parsed_output, Verdict)


def test_a_named_tool_is_called_and_held_to_its_schema(random):
    named = {"type": "function", "name": "f"}
    [call] = respond(random, tools=[FUNCTION], tool_choice=named).output
    [use] = message(random, tools=[TOOL], tool_choice=named | {"type": "tool"}).content
    assert json.loads(call.arguments) == use.input == {"a": 7}


def test_a_custom_tool_in_a_namespace_gets_text_that_fits_its_regex(random):
    format = {"type": "grammar", "syntax": "regex", "definition": r"a\d|b\d"}
    custom = {"type": "custom", "name": "c", "format": format}
    tools = [{"type": "namespace", "name": "n", "description": "", "tools": [custom]}]
    asked = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    *_, delta, done, _, last = respond(random, stream=True, **asked)
    [call] = last.response.output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "n", "c")
    assert (
        delta.delta == done.input == call.input and call.input[0] in "ab" and len(call.input) == 2
    )


@pytest.mark.parametrize(("eager", "pieces"), [(False, ['{"a": 1}']), (True, ['{"a"', ": 1}"])])
def test_a_message_streams_its_blocks_in_order_and_ends_as_the_whole_one(eager, pieces, caller):
    asked = {"tools": [TOOL | {"eager_input_streaming": eager}], "max_tokens": 99}
    events = list(message(caller, stream=True, **asked))
    order = ["thinking_delta", "signature_delta", "stop", "start", "text_delta", "stop", "start"]
    order = ["start", *order, *["input_json_delta"] * len(pieces), "stop"]
    kinds = [x.delta.type if x.type.endswith("delta") else x.type[14:] for x in events[1:-2]]
    assert kinds == order and [x.delta.partial_json for x in events[9:-3]] == pieces
    assert [x.type[8:] for x in (events[0], *events[-2:])] == ["start", "delta", "stop"]
    with caller.anthropic.messages.stream(model="any", messages=HI, **asked) as stream:
        streamed = stream.get_final_message()
    for reply in (streamed, message(caller, **asked)):
        thought, text, use = reply.content
        assert (thought.thinking, text.text, use.name, use.input) == (
            "Hmm.",
            "Well.",
            "f",
            {"a": 1},
        )
        assert (reply.stop_reason, reply.usage.output_tokens) == ("tool_use", 10)
        assert prompt_tokens(reply) == caller.count(HI, tools=[CHAT_TOOL])


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Hmm."), ("omitted", "")])
def test_a_tool_loop_of_messages_has_the_prompt_that_chat_has(display, shown, caller):
    asked = {"tools": [TOOL], "thinking": {"type": "adaptive", "display": display}}
    first = message(caller, **asked)
    result = {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "Done"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    asked["messages"] = HI + turns
    counted = caller.anthropic.messages.count_tokens(model="any", **asked).input_tokens
    thinks = {"enable_thinking": True}
    expected = caller.count(SECOND_TURN, tools=[CHAT_TOOL], chat_template_kwargs=thinks)
    assert prompt_tokens(second := message(caller, **asked)) == counted == expected
    assert first.content[0].thinking == shown and second.usage.cache_read_input_tokens


def test_a_message_says_why_it_stopped(caller, random):
    stopped = message(caller, stop_sequences=["no", "ll"], thinking={"type": "disabled"})
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "ll")
    assert [block.text for block in stopped.content] == ["We"]
    assert message(caller).stop_reason == "end_turn"
    cut = message(caller, tools=[TOOL], max_tokens=7)
    assert (cut.stop_reason, cut.content[2].input) == ("max_tokens", {"INVALID_JSON": '{"a"'})
    long = {"system": "a" * 470, "extra_body": {"ignore_eos": True}}
    assert message(random, **long).stop_reason == "model_context_window_exceeded"
    [start] = byte_tokenizer().encode("<|start|>").ids
    special = message(random, stop_sequences=["<|start|>"], extra_body={"logit_bias": {start: 100}})
    assert (special.stop_sequence, special.content[0].text) == ("<|start|>", "")


def test_a_last_message_of_the_assistant_is_continued(caller):
    begun = [*HI, {"role": "assistant", "content": "Well."}]
    reply = message(caller, messages=begun, max_tokens=1)
    assert reply.content[0].text == "<tool_call>"
    assert prompt_tokens(reply) == caller.count(begun, continue_final_message=True)


def test_beta_headers_are_accepted_and_the_model_is_listed(random, bundle):
    reply = random.anthropic.beta.messages.create(
        model="any", messages=HI, max_tokens=1, betas=["context-management-2025-06-27"]
    )
    [model] = random.anthropic.models.list()
    assert reply.model == model.id == bundle.spec.target.name and reply._request_id


@pytest.mark.parametrize("stream", [False, True])
def test_errors_are_each_clients_own_classes(stream, random):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 512") as caught:
        respond(random, input="a" * 600, stream=stream)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="too long: 620 tokens > 511 max") as caught:
        message(random, messages=[{"role": "user", "content": "a" * 602}], stream=stream)
    assert (caught.value.body["type"], caught.value.type) == ("error", "invalid_request_error")

    unique = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="`text` cannot be enforced") as caught:
        respond(random, text={"format": unique}, stream=stream)
    assert caught.value.param == "text"
    with pytest.raises(anthropic.BadRequestError, match="`output_config` cannot be enforced"):
        message(random, output_config={"format": unique}, stream=stream)

    with pytest.raises(openai.AuthenticationError):
        respond(random, extra_headers={"Authorization": "Bearer no"}, stream=stream)
    stranger = random.anthropic.with_options(api_key="no")
    with pytest.raises(anthropic.AuthenticationError) as caught:
        stranger.messages.create(model="any", messages=HI, max_tokens=1, stream=stream)
    assert caught.value.type == "authentication_error"
