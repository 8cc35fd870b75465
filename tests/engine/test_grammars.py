"""Requests with a grammar in the core: their tokens, their drafts, and their neighbours."""

import os
import signal
from collections import defaultdict

import numpy as np
import pytest

from engine.core.rounds import Rounds
from engine.grammars.compiler import Grammar, Grammars
from engine.proposers import grammar as proposer
from engine.request import Submit
from graphs.checkpoints.tokenizer import read_tokenizer
from graphs.sampling import Sampling
from plugins.records import Status
from tests.checkpoints import EOS
from tests.driving import drain, make_core, tokens_of
from tools.load.servers import family

GRAMMARS = ['start: ("the answer is " /[0-9]{2}/ "; ")+', "start: /(ab|c)+/", None, None]


@pytest.fixture(scope="module")
def compiler(bundle):
    grammars = Grammars(bundle.tokenizer_json, bundle.spec.vocab, [EOS])
    yield grammars
    grammars.close()


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """Or else which rounds a request sits out would depend on the machine."""
    monkeypatch.setattr(proposer, "PATIENCE_SECONDS", 60)


@pytest.fixture(scope="module")
def begin(bundle, compiler):
    def begin(sources, policy, queues=False, speculate=True, **options):
        core = make_core(bundle, policy, **options)
        core.runner.device.queues = queues
        for key, source in enumerate(sources):
            ends = {"max_tokens": 200, "min_tokens": 200, "stop_tokens": (EOS,)}
            submit = Submit(key, [5 + key] * 30, Sampling(**ends, temperature=key % 3), speculate)
            if source:
                compiler.compile(source).result()
            core.scheduler.submit(submit, source and Grammar(compiler, source, [EOS]))
        return core

    return begin


@pytest.fixture(scope="module")
def run(begin):
    return lambda *given, **options: (core := begin(*given, **options), drain(core))


@pytest.fixture(scope="module")
def plain(run):
    events = run(GRAMMARS, "off")[1]
    assert not any(event.drafted for own in events.values() for event in own)
    return {key: tokens_of(own) for key, own in events.items()}


@pytest.mark.parametrize("queues", [False, True])
@pytest.mark.parametrize("policy", ["fixed:3", "fixed:5@lookup", "adaptive"])
def test_constrained_and_free_requests_keep_their_tokens_when_mixed_and_preempted(
    policy, queues, bundle, run, plain
):
    core, events = run(GRAMMARS, policy, queues, kv_tokens=512)
    assert {key: tokens_of(own) for key, own in events.items()} == plain
    assert core.scheduler.preemptions and not core.counters.dropped
    assert read_tokenizer(bundle.source_folder).decode(plain[0]).startswith("the answer is ")


@pytest.mark.parametrize(("grammar", "least"), [(GRAMMARS[0], 100), ("start: /[ab]+/", 50)])
def test_forced_tokens_and_lookup_are_drafted_with_no_draft_model(grammar, least, run):
    core, events = run([grammar], "fixed:5@lookup")
    assert sum(event.accepted for event in events[0]) > least
    assert set(core.counters.rounds_by_proposer) - {"none"} == {"grammar"}
    assert not any(e.drafted for e in run([grammar], "fixed:5", speculate=False)[1][0])


FREE_TEXT = 'start: ("<" /[!-;A-~]{1,40}/ "> "){99}'


@pytest.mark.parametrize("queues", [False, True])
@pytest.mark.parametrize(
    "sampling",
    [
        {"frequency_penalty": 2.0},
        {"temperature": 3.0},
        {"temperature": 5.0, "top_k": 20, "top_p": 0.9},
    ],
)
def test_the_drafter_serves_free_text_and_changes_no_token(sampling, queues, bundle, compiler):
    def answer(policy):
        core = make_core(bundle, policy)
        core.runner.device.queues = queues
        compiler.compile(FREE_TEXT).result()
        for key in range(3):
            settings = Sampling(max_tokens=150, seed=key, logprobs=0, **sampling)
            grammar = Grammar(compiler, FREE_TEXT, [EOS]) if key else None
            core.scheduler.submit(Submit(key, [5 + key] * 30, settings, key > 0), grammar)
        events = drain(core)
        assert not core.counters.dropped
        return core, [[(e.tokens, e.logprobs) for e in events[key]] for key in range(3)]

    def joined(answers):
        return [[x for parts in own for x in zip(*parts, strict=True)] for own in answers]

    (_, plain), (core, drafted) = answer("off"), answer("fixed:4")
    assert joined(drafted) == joined(plain)
    assert core.counters.rounds_by_proposer["model"] > 20
    assert len(drafted[1]) < len(plain[1]) - 15, "what is forced saves under eight rounds"


def test_a_grammar_that_is_late_after_a_round_keeps_one_token_and_is_lent_no_more(run, monkeypatch):
    confirm, unconfirmed = proposer.GrammarProposer.confirm, []

    def late(self, emitted):
        unconfirmed.append(len(emitted))
        with monkeypatch.context() as patch:
            patch.setattr(Grammar, "answered", lambda *_: False)
            return confirm(self, emitted)

    expected = tokens_of(run([None, FREE_TEXT], "off")[1][1])
    monkeypatch.setattr(proposer.GrammarProposer, "confirm", late)
    assert tokens_of(run([None, FREE_TEXT], "fixed:3")[1][1]) == expected
    assert sum(unconfirmed) == 3


def test_a_grammar_that_grows_too_slow_fails_alone(run, plain, monkeypatch):
    monkeypatch.setattr("engine.grammars.compiler.MASK_SECONDS", 0.04)
    events = run(["start: /[ab]{9}((c{1000}){1000}){1000}/", None, None], "fixed:3")[1]
    assert events[0][-1].status == Status.BROKEN and "limit of 0.04 s" in events[0][-1].fault
    assert len(tokens_of(events[0])) >= 8 and tokens_of(events[2]) == plain[2]


def test_others_go_on_while_one_waits_for_its_masks(begin, plain, monkeypatch):
    core, events = begin([GRAMMARS[0], None, None], "fixed:3"), defaultdict(list)
    before = {*family(os.getpid())}
    while not events[0]:
        for event in core.step():
            events[event.key].append(event)
    [worker] = {*family(os.getpid())} - before
    monkeypatch.setattr(proposer, "PATIENCE_SECONDS", 0.001)
    os.kill(worker, signal.SIGSTOP)
    while len(core.scheduler.running) > 1:
        for event in core.step():
            events[event.key].append(event)
    assert tokens_of(events[2]) == plain[2] and len(events[0]) <= 2
    os.kill(worker, signal.SIGCONT)
    assert tokens_of(drain(core, events)[0]) == plain[0]


def test_a_grammar_is_compiled_once_and_again_if_its_worker_is_lost(compiler):
    before = {*family(os.getpid())}
    first = compiler.compile("start: /once/")
    assert first.result() and compiler.compile("start: /once/") is first
    os.kill(max({*family(os.getpid())} - before), signal.SIGKILL)
    assert first.result().answered(60)
    assert not compiler.compile("start: /once/").result().answered()


def test_a_grammar_and_the_draft_model_propose_in_the_same_round(run):
    core, _ = run([GRAMMARS[0], None], "fixed:3")
    by_proposer, rounds = core.counters.rounds_by_proposer, core.counters.rounds.total()
    assert by_proposer["grammar"] + by_proposer["model"] > rounds + 20


@pytest.mark.parametrize(("free", "overlaps"), [(3, True), (1, False)])
def test_one_grammar_among_many_leaves_rounds_queued_ahead(free, overlaps, run, monkeypatch):
    """Among few, they wait for it, since it would else get only every other round."""
    launch, publish, order = Rounds.launch, Rounds.publish, []
    monkeypatch.setattr(Rounds, "launch", lambda *given: order.append("L") or launch(*given))
    monkeypatch.setattr(Rounds, "publish", lambda *given: order.append("P") or publish(*given))
    run([GRAMMARS[0], *[None] * free], "off", queues=True)
    in_flight = np.cumsum([1 if step == "L" else -1 for step in order])[20:220]
    assert set(in_flight) == ({1, 2} if overlaps else {0, 1})
