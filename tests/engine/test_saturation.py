"""A full core on a simulated device that queues its work: what makes the device wait."""

import itertools

import pytest

from engine.core.rounds import Rounds
from tests.simulated import record_replays
from tools.plan import saturation
from tools.plan.saturation import Case, FullCore


def full(case, seconds=1e-4):
    """Every stretch of the host's work takes so long."""
    return FullCore(case, itertools.count(0, seconds).__next__)


@pytest.mark.parametrize(
    "case",
    [
        Case("off", slots=64, prompt=40, answer=48),
        Case("fixed:1", drafter=True, slots=64, prompt=40, answer=200),
        Case("fixed:1", drafter=True, slots=64, prompt=1000, answer=300),  # it catches up in parts
        Case("off", slots=64, prompt=64, answer=64, pool=64 * 112),  # under two pages to spare each
    ],
    ids=str,
)
def test_the_device_never_waits_while_requests_end_and_arrive(case):
    run = full(case)
    run.time(60)
    before = run.core.counters.prefills
    assert run.time(100).idle_percent == 0
    assert run.core.counters.prefills > before + 15 and not run.core.scheduler.preemptions


def test_a_round_of_host_drafts_makes_the_device_wait():
    assert full(Case("fixed:1@lookup", slots=4, prompt=40, answer=48)).time(50).idle_percent > 3


@pytest.mark.parametrize(("seconds", "chosen"), [(1e-6, True), (1e-3, False)])
def test_host_drafts_must_win_back_that_wait(seconds, chosen):
    run = full(Case("adaptive", slots=16, prompt=200, answer=300), seconds)
    run.time(100)
    before = run.core.counters.proposals["lookup"]
    run.time(300)
    assert (run.core.counters.proposals["lookup"] > before) == chosen


def test_many_waiting_prompts_fill_large_pieces(monkeypatch):
    run, rows, launch = full(Case("off")), [], Rounds.launch

    def counted(self, shares, pieces, epoch):
        rows.append(sum(piece.rows for piece in pieces.values()))
        return launch(self, shares, pieces, epoch)

    monkeypatch.setattr(Rounds, "launch", counted)
    programs = record_replays(run.device)
    run.time(20)
    assert set(programs) == {"prefill-target-4096"}
    assert rows[0] == 4096 and min(rows) > 2000  # the rest of a gap goes to the streams


def test_lookup_reads_few_of_many_requests_while_it_does_not_pay():
    run, read = full(Case("adaptive", slots=32, prompt=40, answer=64), 1e-3), set()
    run.time(64)
    for _ in range(256):
        run.time(1)
        read.update(*(proposer.tracks for proposer in run.core.policy.proposers))
    assert 4 <= len(read) <= 24  # of 128


def test_the_benchmark_reports_every_case():
    [figure] = saturation.measure([Case("adaptive", True, 2, 20, 10)], turns=1, steps=4)
    assert figure["policy"] == "adaptive" and min(figure["tokens_per_s"]) > 0
