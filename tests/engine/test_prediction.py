"""A prediction is drafted from, and never changes the answer."""

import asyncio
import os
import signal

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.cores import link as core_link
from engine.proposers.prediction import PredictionProposer
from engine.request import Request as CoreRequest
from engine.request import Submit
from engine.text.jobs import Jobs
from engine.text.request import MAX_PREDICTION_LENGTH, Request
from graphs.sampling import Sampling
from tests.checkpoints import build
from tests.driving import drain, generate, make_core, tokens_of
from tests.engine.streams import answers
from tests.engine.test_crashes import pid_of, served

FILE = [*range(100, 200)]
# At this temperature nothing repeats, and the draft model is seldom right.
ASKED = ([5, 6, 7], Sampling(max_tokens=150, temperature=3.0, seed=1))


def missed(prediction, answer, output=0):
    """The places in the answer whose token was not the guess."""
    submit = Submit(0, [1], ASKED[1], output=answer[:output], prediction=prediction)
    request, places = CoreRequest(submit, 2**20, (0, 0)), []
    track = PredictionProposer.track_type(request, PredictionProposer.places)
    for place, token in enumerate(answer[output:], start=output):
        drafts = track.draft(3) if track.cue() else None
        assert drafts is None or 1 <= len(drafts) <= 3
        places += [place] * (not drafts or drafts[0] != token)
        request.tokens.append(token)
        request.length += 1
    return places


@pytest.mark.parametrize(
    ("answer", "places"),
    [
        (FILE, []),
        ([7, 8, *FILE], [0, 1, 2]),
        ([*FILE[:40], 7, 8, *FILE[40:]], [40, 41, 42]),
        ([*FILE[:40], 7, *FILE[41:]], [40, 41]),
        (FILE[:40] + FILE[70:], [40]),
        (FILE[50:] + FILE[:50], [0, 50]),
        ([*FILE, 7, 199, 8], [100, 101, 102]),
    ],
    ids=["same", "preamble", "insertion", "replacement", "deletion", "move", "past the end"],
)
def test_its_place_is_found_again_one_token_after_an_edit(answer, places):
    assert missed(FILE, answer) == places


def test_of_lines_that_are_alike_it_goes_on_with_the_one_that_was_edited():
    lines = [token for name in FILE for token in (name, 2, 3, 4)]
    assert missed(lines, [*lines[:201], 9, *lines[202:]]) == [201, 202]


def test_a_request_that_is_resumed_finds_its_place_from_its_output():
    assert missed(FILE, [7, *FILE], output=30) == []


@given(*[st.lists(st.sampled_from([0, 2, 3, 0xD800, 262_143]), max_size=60)] * 2, st.integers(0, 9))
def test_any_prediction_has_drafts_whenever_it_has_a_cue_and_is_right_about_itself(one, other, at):
    assert missed(one, one) == []
    assert missed(one, other, at) == [place for place in missed(one, other) if place >= at]


@pytest.fixture(scope="module")
def undrafted(target, tmp_path_factory):
    out = tmp_path_factory.mktemp("bundles") / "alone"
    return build(target, out, batch=(1, 4), k=(0, 5), max_context=256)


@pytest.mark.parametrize("policy", ["adaptive", "fixed:5@prediction"])
@pytest.mark.parametrize("which", ["bundle", "undrafted"])
def test_a_good_one_is_drafted_and_none_changes_the_answer(which, policy, request):
    bundle = request.getfixturevalue(which)
    core = make_core(bundle, policy, draft_ms=90)  # too dear to use
    [plain] = generate(make_core(bundle), [ASKED])
    edited = [*plain[:30], 9, 9, *plain[33:80], *plain[90:]]
    for key, prediction in enumerate([edited, plain[::-1], []]):
        core.scheduler.submit(Submit(key, *ASKED, prediction=prediction))
    events = drain(core)
    assert [tokens_of(events[key]) for key in range(3)] == [plain] * 3
    accepted = [sum(event.accepted for event in events[key]) for key in range(3)]
    assert accepted[0] > (100 if policy.startswith("fixed") else 50) > max(accepted[1:])
    assert core.stats().rounds_by_proposer["prediction"]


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
