"""`suffix`: the prompt that each family was trained on, and where its answer ends."""

import json

import pytest

from engine.server.http.openai.bodies import parse_completion
from engine.text.errors import RequestError
from tests.text.making import CHATML, Talk, sentencepiece, with_tags

BAR = "\N{FULLWIDTH VERTICAL LINE}"
FAMILIES = [
    "<|fim_prefix|> a <|fim_suffix|> z <|fim_middle|>",
    "<fim_prefix> a <fim_suffix> z <fim_middle>",
    "<fim-prefix> a <fim-suffix> z <fim-middle>",
    f"<{BAR}fim▁begin{BAR}> a <{BAR}fim▁hole{BAR}> z <{BAR}fim▁end{BAR}>",
    "<|code_prefix|> a <|code_suffix|> z <|code_middle|>",
    "<[fim-suffix]> z <[fim-prefix]> a <[fim-middle]>",
    "[SUFFIX] z [PREFIX] a",
]


def jobs(talk, **fields):
    return talk.jobs.make_all(parse_completion(json.dumps(fields).encode()).requests)


def spelled(talk, job):
    return " ".join(map(talk.tokenizer.id_to_token, job.prompt))


@pytest.mark.parametrize("prompt", FAMILIES)
def test_each_family_gets_its_own_order_for_every_prompt(prompt):
    talk = Talk(CHATML, with_tags([word for word in prompt.split() if len(word) > 1]))
    found = [spelled(talk, job) for job in jobs(talk, prompt=["a", "b"], suffix="z")]
    assert found == [prompt, prompt.replace(" a", " b")]


def test_sentencepiece_puts_no_space_before_the_suffix_and_keeps_the_answers():
    tokenizer = sentencepiece()
    tokenizer.add_special_tokens(["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"])
    talk = Talk(CHATML, tokenizer)
    [job] = jobs(talk, prompt="Hi", suffix="Yes No")
    assert spelled(talk, job) == "▁<PRE> ▁Hi ▁<SUF> Yes ▁No ▁<MID>"
    answer = talk.answer(job, [*map(tokenizer.token_to_id, ["▁user", "▁<EOT>", "▁No"])])
    assert (answer.text, answer.finish_reason) == (" user", "stop")


def test_only_a_middle_ends_at_the_end_of_a_file():
    talk = Talk(CHATML, with_tags(["<|endoftext|>"], FAMILIES[0].split()[::2]))
    for end in ("<|endoftext|>", "<|fim_prefix|>"):
        [filled], [plain] = jobs(talk, prompt="", suffix="z"), jobs(talk, prompt="a", suffix="")
        assert talk.answer(filled, f"b{end}c").text == "b"
        assert talk.answer(plain, f"b{end}c").text.endswith("c")


@pytest.mark.parametrize("fields", [{"prompt": [1, 2]}, {"prompt": "a", "echo": True}])
def test_a_suffix_needs_a_text_that_is_not_echoed(fields):
    with pytest.raises(RequestError) as caught:
        jobs(Talk(CHATML, with_tags(FAMILIES[0].split()[::2])), suffix="z", **fields)
    assert caught.value.field == "suffix"
