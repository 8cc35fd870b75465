"""The load generator, and the soak and the front's benchmark at a size that shows them working."""

import threading

from graphs.sampling import Sampling
from tests.driving import make_core
from tests.tools.clock import StepClock
from tools.load import front, soak
from tools.load.generator import CoreTarget, Job, ServerTarget, run_load


def stepped(bundle):
    clock = StepClock(core := make_core(bundle))
    return CoreTarget(core, clock.read, clock.sleep)


def jobs(*lengths):
    return [Job([5, 6], Sampling(max_tokens=length)) for length in lengths]


def test_a_wait_counts_from_when_a_request_was_due_and_a_timeout_frees_its_slot(bundle):
    target = stepped(bundle)
    found = run_load(target, jobs(3, 99, 2), arrivals=(0, 0.5, 100), timeout=10)
    assert [(one.arrived, one.end, one.times[-1]) for one in found.outcomes] == [
        (0, "done", 3),
        (0.5, "timeout", 11),
        (100, "done", 102),
    ]
    assert (found.useful_tokens, found.seconds, target.core.idle) == (5, 102, True)


def test_an_answer_that_ends_in_the_step_that_passes_its_timeout_is_too_late(bundle):
    found = run_load(stepped(bundle), jobs(2, 3), concurrency=1, timeout=2.5)
    assert [(one.end, len(one.tokens)) for one in found.outcomes] == [("done", 2), ("timeout", 3)]


def test_a_closed_loop_starts_a_request_when_one_ends(bundle):
    found = run_load(stepped(bundle), jobs(2, 9, 3, 3), 2)
    assert [one.arrived for one in found.outcomes] == [0, 0, 2, 5]


def test_an_open_loop_sends_to_a_server_without_waiting_for_answers():
    together = threading.Barrier(2)

    def client(request, outcome):
        yield together.wait(30)

    found = run_load(ServerTarget([client] * 2), "ab", arrivals=(0, 0.01))
    assert [(one.arrived, one.end) for one in found.outcomes] == [(0, "done"), (0.01, "done")]
    assert found.outcomes[0].ttft >= 0.01


def test_a_short_soak_answers_or_refuses_everything_and_leaks_no_page(bundle):
    report = soak.soak(bundle.path, 1000, 200, "--threads", "1", "--kv-tokens", "512")
    assert report["outcomes"].keys() == {"answered", "refused", "abandoned"}
    assert (sum(report["outcomes"].values()), report["leaked_pages"]) == (1000, 0)


def test_the_fronts_cost_is_measured_for_every_case(bundle):
    figures = front.measure(bundle.path, turns=1, tokens=8)
    assert len(figures) == len(front.CASES) and all(f["request_us"]["median"] > 0 for f in figures)


def test_the_front_is_measured_at_a_given_pace(bundle):
    found = front.keep_pace(bundle.path, front.Pace(4, 4000, 8), turns=2)
    assert found["delivered"]["least"] > 0 and found["core_percent"]["least"] > 0
