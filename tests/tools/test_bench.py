import json
from types import SimpleNamespace

import numpy as np
import pytest

from engine.text.prompts import Prompts
from graphs.backends import no_progress
from graphs.errors import UserError
from graphs.memory import streamed_bytes
from graphs.sampling import Sampling
from tests.driving import engine, make_core
from tests.tools.clock import StepClock
from tools.bench.arms import Arm, MeteredCore, interleave
from tools.bench.display import headline
from tools.bench.prompts import OUR_PROMPTS, read_prompts
from tools.bench.report import decode_speed, judge, lead_over, summarise
from tools.load.generator import Job, Outcome, run_load
from tools.stats import paired_ratio

WORK = [Job([5 + i, 6, 7], Sampling(max_tokens=9)) for i in range(3)]


def test_decode_speed_leaves_out_the_whole_first_chunk():
    assert decode_speed([Outcome(0, times=[10, 11, 12], sizes=[5, 2, 4])]) == 3


def test_figures_follow_from_the_clock(bundle):
    core = make_core(bundle, "off")
    arm = Arm("off", 1, MeteredCore(core, bundle.spec, StepClock(core, 2).read))
    arm.run(WORK[:1])
    report = summarise(arm, arm, bandwidths=[1e9])
    assert (report.ttft_ms.p50, report.gap_ms.p99, report.time_per_token_ms.p50) == (2000,) * 3
    assert (report.decode_tokens_per_s, report.goodput_tokens_per_s) == (0.5, 0.5)
    kv = 2 * 2 * 2 * 8 * 2 * 7.5  # a token's bytes, times the mean length in the last eight rounds
    step_bytes = streamed_bytes("target", bundle.spec.target) + kv
    assert report.gb_per_s * 1e9 == pytest.approx(step_bytes / 2)


def test_drafts_from_lookup_read_no_draft_model(bundle):
    target = MeteredCore(make_core(bundle, "fixed:3@lookup"), bundle.spec)
    run_load(target, [Job([5] * 20, Sampling(max_tokens=9, logit_bias=((5, 99),)))])
    assert target.core.counters.accepted[0]
    rounds, weights = len(target.served[0].sizes) - 1, streamed_bytes("target", bundle.spec.target)
    assert 0 < target.streamed_bytes - rounds * weights < rounds * 29 * 128  # KV alone


def test_a_ratio_pairs_blocks_so_that_the_machines_swings_cancel():
    ratio = paired_ratio([(10, 1), (10, 5), (10, 2)], [(10, 2), (10, 10), (10, 4)])
    assert (ratio.value, ratio.low, ratio.high) == pytest.approx((2, 2, 2))
    ratio = paired_ratio([(10, 1)] * 4, [(10, 1), (10, 3)] * 2)
    assert ratio.low < ratio.value == 2 < ratio.high


def timed_arm(name, seconds, concurrency=2):
    arm = Arm(name, concurrency, None)
    arm.blocks = [SimpleNamespace(useful_tokens=10, seconds=one, outcomes=[]) for one in seconds]
    return arm


@pytest.mark.parametrize(
    ("seconds", "said"),
    [
        (
            {"off": [2, 4] * 3, "a": [1, 2] * 3},
            "a won with 6.7 tokens/s of goodput, 2.00 times off (95%: 2.00 to 2.00), beyond the",
        ),
        ({"off": [1] * 6, "a": [2] * 6}, "off won with 10.0 tokens/s of goodput, 2.00 times a ("),
        ({"off": [1, 2] * 3, "a": [1.9, 1] * 3}, "no clear winner; a led"),
        ({"off": [9] * 6, "a": [1, 2] * 3, "b": [1.9, 1] * 3}, "within the noise; and 6.21 times"),
        ({"off": [2, 2], "a": [1, 1]}, "2.00 times off, but 2 blocks are too few to tell"),
        ({"off": [2], "a": [1]}, "1 block is too few"),
        ({"off": [2]}, "off made 5.0 tokens/s of goodput, with nothing to compare it with."),
    ],
)
def test_the_headline_says_what_won_by_how_much_and_whether_it_is_noise(seconds, said):
    arms = [timed_arm(*arm) for arm in seconds.items()]
    assert said in headline(judge(arms, arms[0]))


def test_answers_too_short_to_time_have_no_winner():
    arms = [timed_arm(name, [1], concurrency=1) for name in "ab"]
    assert "raise --max-tokens" in headline(judge(arms, arms[0]))


def test_equal_arms_are_seldom_said_to_differ(monkeypatch):
    monkeypatch.setattr("tools.stats._RATIO_DRAWS", 100)
    trials = np.random.default_rng(0).lognormal(0, 0.2, (300, 2, 5))
    leads = [lead_over("b", *([(10, one) for one in arm] for arm in arms)) for arms in trials]
    by_interval = sum(lead.ratio.low > 1 for lead in leads)
    assert sum(lead.beyond_noise for lead in leads) <= 0.04 * 300 < by_interval


def test_arms_take_turns_and_take_turns_to_go_first(monkeypatch):
    order = []
    monkeypatch.setattr(Arm, "run", lambda arm, work: order.append((arm.name, work[0].prompt[0])))
    interleave([Arm(name, 1, None) for name in "ab"], WORK, 1, float, no_progress)
    assert order == [("a", 5), ("b", 5), ("b", 6), ("a", 6), ("a", 7), ("b", 7)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spec_bench_files_read_however_they_were_saved(encoding, bundle, tmp_path):
    lines = [{"question_id": 1, "category": "qa", "turns": ["é\u2028?", "more"]}, {"prompt": "b"}]
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "p").write_text(text, encoding)
    prompts = Prompts(bundle)
    chat, raw = read_prompts(tmp_path / "p", prompts, bundle.spec, None)
    assert chat == ("qa", prompts.encode_chat([{"role": "user", "content": "é\u2028?"}]))
    assert (raw.category, len(raw.tokens)) == ("all", 1)


@pytest.mark.parametrize(
    "bad", ["{", "{}", '{"prompt_ids": [-1]}', '{"prompt": "%s"}' % ("a" * 600)]
)
def test_a_bad_prompt_is_named_by_its_line(bad, bundle, tmp_path):
    (tmp_path / "p").write_text('{"prompt": "a"}\n\n' + bad)
    with pytest.raises(UserError, match="line 3"):
        read_prompts(tmp_path / "p", Prompts(bundle), bundle.spec, None)


def test_our_prompts_cover_four_kinds_of_work(bundle):
    prompts = read_prompts(OUR_PROMPTS, Prompts(bundle), bundle.spec, None)
    assert {prompt.category for prompt in prompts} == {"chat", "code", "maths", "editing"}


def test_bench_reports_each_policy_at_each_concurrency(bundle, tmp_path):
    # The answers outlast all prefill, however finely the profile has it cut, as GB/s needs.
    flags = ["--policies", "off,fixed:3", "--concurrency", "1,4", "--limit", 2, "--max-tokens", 128]
    run = engine("bench", bundle.path, *flags, "--threads", 1, "--json", tmp_path / "r.json")
    arms = json.loads((tmp_path / "r.json").read_text())["arms"]
    found = [(arm["policy"], arm["concurrency"], arm["requests"]) for arm in arms]
    assert found == [("off", 1, 2), ("fixed:3", 1, 2), ("off", 4, 8), ("fixed:3", 4, 8)]
    assert all(arm["same_tokens"] and arm["gb_per_s"] > 0 for arm in arms)
    assert arms[0]["acceptance_by_depth"][0] is None and arms[1]["acceptance_by_depth"][0] > 0
    first, second = run.stdout.splitlines()[:2]
    assert first.startswith("One request: ") and second.startswith("4 requests at once: ")
    assert " times " in first and "noise" in first
    assert "TTFT" in run.stdout and "fixed:3" in run.stdout
