"""What a request says of reasoning reaches the template, and the answer counts what it took."""

import json

import pytest

from engine.server.http.openai.bodies import parse_chat
from tests.text.making import CHATML, MARKERS, Talk, with_tags

HI = [{"role": "user", "content": "Hi"}]
SHOWING = "{{ reasoning_effort }}/{{ enable_thinking }}/{{ verbosity }} " + CHATML
PICKY = "{{ raise_exception('no') if reasoning_effort | default('low') not in ('low', 'xhigh') }}"


@pytest.mark.parametrize(
    ("check", "fields", "shown"),
    [
        ("", {}, "//"),
        ("", {"reasoning_effort": "high", "verbosity": "low"}, "high/True/low"),
        ("", {"reasoning_effort": "none"}, "none/False/"),
        ("", {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": 0}}, "low/0/"),
        (PICKY, {"reasoning_effort": "high"}, "xhigh/True/"),
        (PICKY, {"reasoning_effort": "minimal"}, "low/True/"),
        (PICKY, {"reasoning_effort": "none"}, "/False/"),
    ],
)
def test_a_template_gets_the_effort_or_the_nearest_that_it_takes(check, fields, shown):
    talk = Talk(check + SHOWING, with_tags(MARKERS))
    job = talk.jobs.make(parse_chat(json.dumps({"messages": HI} | fields).encode()).requests[0])
    assert talk.tokenizer.decode(job.prompt).partition(" ")[0] == shown


@pytest.mark.parametrize("size", [1, 4, 99])
@pytest.mark.parametrize(
    ("said", "count"), [("<think>ab</think>\ncd</s>", 5), ("<think>ab", 3), ("cd</s>", 0)]
)
def test_reasoning_tokens_are_those_before_the_content(said, count, size):
    template = "{{ '<think>' if enable_thinking }}" + CHATML
    talk = Talk(template, with_tags(MARKERS, ["<think>", "</think>"]))
    assert talk.answer(talk.job(HI), said, size).reasoning_tokens == count
