"""The loop and the scheduler, stepped in this process on a tiny model."""

from collections import defaultdict

import numpy as np
import pytest

from engine.core.rounds import PageTableCorrupt
from engine.request import Submit
from graphs.sampling import Sampling
from plugins.records import Status
from tests.checkpoints import build, write_checkpoint
from tests.driving import drain, generate, make_core, tokens_of


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(2, 258, size=length).tolist()


REQUESTS = [
    (prompt(1), Sampling(max_tokens=40)),
    (prompt(17), Sampling(max_tokens=60, temperature=0.9, seed=7)),
    (prompt(240), Sampling(max_tokens=40, repetition_penalty=1.2, presence_penalty=0.3)),
    (prompt(33), Sampling(max_tokens=50, temperature=1.5, top_k=20, top_p=0.8, seed=8)),
    (prompt(70), Sampling(max_tokens=30, temperature=1, min_p=0.05, frequency_penalty=1, seed=9)),
    (prompt(5), Sampling(max_tokens=1)),
]


@pytest.fixture(scope="module")
def solo(bundle):
    return [generate(make_core(bundle), [request])[0] for request in REQUESTS]


@pytest.mark.parametrize("policy", ["off", "adaptive", *(f"fixed:{k}" for k in range(1, 6))])
@pytest.mark.parametrize(("threads", "queues"), [(1, False), (3, False), (1, True)])
def test_every_policy_gives_each_request_its_solo_tokens(policy, threads, queues, bundle, solo):
    core = make_core(bundle, policy, threads=threads)
    core.runner.device.queues = queues
    assert generate(core, REQUESTS) == solo
    assert [len(tokens) for tokens in solo] == [s.max_tokens for _, s in REQUESTS]
    if policy.startswith("fixed"):
        assert 0 < core.counters.accepted[0] < core.counters.reached[0]


@pytest.mark.parametrize(("kind", "prefill"), [("itself", (3,)), ("useless", (1, 100))])
def test_neither_the_draft_nor_the_chunking_changes_a_token(kind, prefill, target, solo, tmp_path):
    draft = target if kind == "itself" else write_checkpoint(tmp_path / "draft", seed=5)
    options = {"prefill": prefill, "batch": (3,), "k": (4,), "max_context": 300}
    core = make_core(
        build(target, tmp_path / "b", draft, draft_weights="fp32", **options), "fixed:4"
    )
    assert generate(core, REQUESTS) == solo
    rate = core.counters.accepted[0] / core.counters.reached[0]
    assert rate == 1 if kind == "itself" else rate < 0.2


def test_drafted_tokens_get_plain_decodings_logprobs(bundle):
    found = []
    for policy in ("off", "fixed:4"):
        core = make_core(bundle, policy)
        core.scheduler.submit(Submit(0, prompt(9), Sampling(max_tokens=12, logprobs=3)))
        found.append([one for event in drain(core)[0] for one in event.logprobs])
    assert found[0] == found[1] and len(found[0]) == 12 and core.counters.accepted[0]
    assert all(one.logprob == one.top_logprobs[0] > one.top_logprobs[2] for one in found[0])


def test_the_end_of_the_context_is_reached_exactly(target, tmp_path):
    bundle = build(target, tmp_path / "bundle", target, k=(5,), max_context=64)
    requests = [(prompt(length), Sampling(max_tokens=99)) for length in range(57, 64)]
    tokens = generate(make_core(bundle, "fixed:5"), requests)
    assert tokens == generate(make_core(bundle), requests)
    assert [*map(len, tokens)] == [7, 6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize("queues", [False, True])
def test_preempted_requests_resume_with_their_solo_tokens(queues, bundle):
    sampling = Sampling(max_tokens=300, temperature=1, frequency_penalty=0.2, seed=3)
    requests = [(prompt(40, seed), sampling) for seed in range(3)]
    core, events, history = make_core(bundle, "fixed:3", kv_tokens=512), defaultdict(list), []
    core.runner.device.queues = queues
    for key, (tokens, _) in enumerate(requests):
        core.scheduler.submit(Submit(key, tokens, sampling))
    while not core.idle:
        for event in core.step():
            events[event.key].append(event)
        if core.scheduler.preemptions and len(tokens_of(events[1])) > 200:
            core.scheduler.cancel(1)
        stats = core.stats()
        history.append([stats.tokens, stats.preemptions, *stats.accepted_by_depth])

    first, cancelled, third = generate(make_core(bundle), requests)
    assert (tokens_of(events[0]), tokens_of(events[2])) == (first, third)
    assert 200 < len(tokens_of(events[1])) < 300
    assert tokens_of(events[1]) == cancelled[: len(tokens_of(events[1]))]
    assert stats.preemptions and (np.diff(history, axis=0) >= 0).all()
    assert stats.pages.free == stats.pages.total


def test_no_page_leaks_whenever_a_request_is_cancelled(bundle):
    core, random = make_core(bundle, "fixed:2", kv_tokens=512), np.random.default_rng(0)
    moments = set()
    for key in range(50):
        length = int(random.choice([15, 16, 17, 32, 200]))
        core.scheduler.submit(Submit(key, prompt(length), Sampling(max_tokens=200)))
    for key in range(50):
        started = any(event.key == key for _ in range(key % 4) for event in core.step())
        moments.add("queued" if key in core.scheduler.waiting else started)
        core.scheduler.cancel(key)
    stats = core.stats()
    assert moments == {"queued", False, True}
    assert core.idle and stats.pages.free + stats.pages.cached == stats.pages.total


def test_speculation_can_be_switched_off_and_on_in_mid_stream(bundle):
    sampling = Sampling(max_tokens=90, temperature=0.8, seed=4)
    core, tokens, drafted = make_core(bundle, "fixed:3"), [], defaultdict(int)
    core.scheduler.submit(Submit(0, prompt(8), sampling))
    while not core.idle:
        phase = (len(tokens) >= 20) + (len(tokens) >= 50)
        core.speculation = phase != 1
        for event in core.step():
            tokens += event.tokens
            drafted[phase] += event.drafted
    assert tokens == generate(make_core(bundle), [(prompt(8), sampling)])[0]
    assert drafted[0] and not drafted[1] and drafted[2]


def test_a_request_may_refuse_drafts_beside_one_that_takes_them(bundle):
    core = make_core(bundle, "fixed:3")
    for key in range(2):
        core.scheduler.submit(Submit(key, prompt(2), Sampling(max_tokens=20), speculate=bool(key)))
    events = drain(core)
    assert [sum(event.drafted for event in events[key]) > 0 for key in range(2)] == [False, True]
    assert tokens_of(events[0]) == tokens_of(events[1])


def record_replays(core, monkeypatch):
    programs, replay = [], core.runner.device.replay
    monkeypatch.setattr(
        core.runner.device, "replay", lambda name: (programs.append(name), replay(name))
    )
    return programs


def test_a_round_is_one_replay_and_k_0_runs_no_draft(bundle, monkeypatch):
    for policy, expected in (("off", {"round-b1-k0"}), ("fixed:2", {"draft-b1-k2"})):
        core = make_core(bundle, policy)
        programs = record_replays(core, monkeypatch)
        core.scheduler.submit(Submit(0, prompt(1), Sampling(max_tokens=99)))
        events = [core.step() for _ in range(10)]
        assert all(events) and len(programs) == 10 and set(programs) == expected


def test_a_long_prompt_delays_a_stream_by_one_chunk_a_round(bundle, monkeypatch):
    core = make_core(bundle, "fixed:2")
    core.scheduler.submit(Submit(0, prompt(4), Sampling(max_tokens=400)))
    core.step()
    core.scheduler.submit(Submit(1, prompt(400), Sampling(max_tokens=40)))
    programs, keys = record_replays(core, monkeypatch), set()
    for _ in range(16):
        programs.clear()
        served = {event.key for event in core.step()}
        keys |= served
        assert 0 in served
        *catch_ups, _ = programs
        assert len(catch_ups) <= 1 and all("prefill-draft" in name for name in catch_ups)
    assert keys == {0, 1}


def test_a_draft_catches_up_over_several_rounds_and_then_drafts(bundle):
    core = make_core(bundle, "fixed:2")
    core.scheduler.submit(Submit(0, prompt(200), Sampling(max_tokens=30)))
    assert [event.drafted for event in drain(core)[0][:5]] == [0, 0, 0, 2, 2]
    assert core.counters.prefills == 4 + 4


def test_lower_priority_numbers_are_admitted_first(target, tmp_path):
    core = make_core(build(target, tmp_path / "bundle"))
    for key, priority in enumerate([5, 0, -1, 0]):
        core.scheduler.submit(Submit(key, prompt(3), Sampling(max_tokens=2), priority=priority))
    assert list(drain(core)) == [2, 1, 3, 0]


def test_a_request_that_breaks_takes_no_other_with_it(bundle, solo):
    core = make_core(bundle, "fixed:2")
    for key in range(2):
        core.scheduler.submit(Submit(key, *REQUESTS[1 - key]))
    events = defaultdict(list, {event.key: [event] for event in core.step()})
    core.runner.device.arrays["target.pool"][0] = np.nan  # the first request's first page
    drain(core, events)
    assert events[0][-1].status == Status.BROKEN and tokens_of(events[1]) == solo[0]
    assert generate(core, REQUESTS) == solo, "the corrupt page must be harmless to its next owner"


def test_prompts_that_arrive_together_share_a_launch_with_a_stream(bundle, monkeypatch):
    requests = [(prompt(2 + 9 * seed, seed), Sampling(max_tokens=9)) for seed in range(4)]
    core = make_core(bundle, "fixed:2")
    core.scheduler.submit(Submit(0, *requests[0]))
    events = defaultdict(list, {0: core.step()})
    programs = record_replays(core, monkeypatch)
    for key in (1, 2, 3):
        core.scheduler.submit(Submit(key, *requests[key]))
    for event in core.step():
        events[event.key].append(event)
    assert programs == ["prefill-draft-64", "draft-b4-k5-p64"]
    assert [events[key][-1].drafted for key in range(4)] == [2] * 4
    drain(core, events)
    alone = [generate(make_core(bundle), [request])[0] for request in requests]
    assert [tokens_of(events[key]) for key in range(4)] == alone


def test_one_lane_takes_the_rows_that_the_others_leave(bundle, monkeypatch):
    core, repeating = make_core(bundle, "fixed:4@lookup"), ((7, 100.0),)
    for key in range(4):
        sampling = Sampling(max_tokens=99, logit_bias=repeating)
        core.scheduler.submit(Submit(key, [7, 7, 7], sampling, speculate=key == 2))
    core.step()
    programs = record_replays(core, monkeypatch)
    assert [event.accepted for event in core.step()] == [0, 0, 4, 0]
    assert programs == ["round-b4-k1"] and core.stats().rounds_by_k == {4: 2}


def scoring(key, text, **resumed):
    return Submit(
        key, text[:1], Sampling(max_tokens=len(text) - 1, logprobs=2), script=text[1:], **resumed
    )


@pytest.mark.parametrize("queues", [False, True])
def test_a_prompt_is_scored_a_chunk_at_a_time_as_decoding_would(queues, bundle):
    core = make_core(bundle, "fixed:3")
    core.scheduler.submit(Submit(0, [5], Sampling(max_tokens=150, temperature=1, logprobs=2)))
    decoded = drain(core)[0]
    text, expected = [5, *tokens_of(decoded)], [one for e in decoded for one in e.logprobs]

    core = make_core(bundle, "fixed:3")
    core.runner.device.queues = queues
    core.scheduler.submit(scoring(0, text))
    scored = drain(core)[0]
    assert [len(event.tokens) for event in scored] == [64, 64, 22]
    assert scored[-1].status == Status.LENGTH and not core.stats().rounds_by_proposer
    assert [one for event in scored for one in event.logprobs] == expected

    core.scheduler.submit(Submit(1, *REQUESTS[1]))
    core.scheduler.submit(scoring(2, text, output=text[1:71], rounds=2))
    assert [one for event in drain(core)[2] for one in event.logprobs] == expected[70:]


def test_a_prompt_whose_logits_are_not_finite_is_not_scored(bundle):
    core = make_core(bundle)
    core.scheduler.submit(scoring(0, prompt(100)))
    core.step()
    core.runner.device.arrays["target.pool"][0] = np.nan
    [event] = core.step()
    assert (event.status, event.tokens) == (Status.BROKEN, []) and core.idle


@pytest.mark.parametrize("queues", [False, True])
def test_the_audit_reads_nothing_but_results(queues, bundle, solo, monkeypatch):
    core = make_core(bundle, "fixed:2")
    device, read, seen = core.runner.device, core.runner.device.read, set()
    device.queues = queues
    monkeypatch.setattr(device, "read", lambda name, *rest: seen.add(name) or read(name, *rest))
    assert generate(core, REQUESTS) == solo and seen == {"results"}


@pytest.mark.parametrize("task", ["decode", "cache", "score", "cancelled"])
def test_no_token_is_published_from_a_wrong_page_table(task, bundle):
    core, text = make_core(bundle), prompt(20 if task in ("decode", "cancelled") else 300)
    core.runner.device.queues = task == "cancelled"
    core.scheduler.submit(scoring(0, text) if task == "score" else Submit(0, text, REQUESTS[0][1]))
    core.scheduler.submit(Submit(1, *REQUESTS[0]))
    core.step()
    core.runner.device.arrays["page_table"][0, 1] += 1
    if task == "cancelled":
        core.step()
        core.scheduler.cancel(0)
    with pytest.raises(PageTableCorrupt):
        core.step()


def test_the_pages_of_a_request_that_broke_are_not_offered_to_the_next(bundle, solo):
    core = make_core(bundle, prefix_cache=True)
    core.scheduler.submit(Submit(0, *REQUESTS[3]))
    core.step()
    core.runner.device.arrays["target.pool"][0] = np.nan
    assert drain(core)[0][-1].status == Status.BROKEN
    assert generate(core, [REQUESTS[3]]) == [solo[3]]
