"""A prediction is drafted from, and never changes the answer."""

import asyncio
import os
import signal

import msgspec
import pytest

from engine.cores import link as core_link
from engine.request import Submit
from engine.text.jobs import Jobs
from engine.text.request import MAX_PREDICTION_LENGTH, Request
from tests.engine.streams import answers
from tests.engine.test_crashes import pid_of, served


def test_only_what_an_answer_could_reach_is_kept_and_more_than_the_limit_is_refused(bundle):
    jobs, text = Jobs(bundle), "ab " * (MAX_PREDICTION_LENGTH // 3)
    kept = jobs.make(Request(prompt="a", prediction=text)).prediction
    assert len(kept) == bundle.spec.max_context
    assert text.startswith(jobs.prompts.tokenizer.decode(kept))
    with pytest.raises(msgspec.ValidationError, match="prediction"):
        msgspec.convert({"prompt": "a", "prediction": text + "ab "}, Request)


def test_the_core_that_takes_over_after_a_crash_gets_the_prediction_too(bundle, monkeypatch):
    send, sent = core_link.CoreLink.send, []
    request = Request(prompt="a", prediction="some words", max_tokens=400, ignore_eos=True)

    def watched(link, command):
        sent.extend([command] * isinstance(command, Submit))
        send(link, command)

    async def scenario(generator):
        first = pid_of(generator)
        answering = asyncio.create_task(answers(generator, [request]))
        while not sent:
            await asyncio.sleep(0)
        os.kill(first, signal.SIGKILL)
        await answering
        return generator.jobs.make(request).prediction

    monkeypatch.setattr(core_link.CoreLink, "send", watched)
    tokens = served(bundle, scenario)
    assert tokens and [submit.prediction for submit in sent] == [tokens, tokens]
