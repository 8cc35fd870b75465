"""The soak and the front's benchmark, at a size that shows them working."""

from tools.load import front, soak


def test_a_short_soak_answers_or_refuses_everything_and_leaks_no_page(bundle):
    report = soak.soak(bundle.path, 1000, 200, "--threads", "1", "--kv-tokens", "512")
    assert report["outcomes"].keys() == {"answered", "refused", "abandoned"}
    assert (sum(report["outcomes"].values()), report["leaked_pages"]) == (1000, 0)


def test_the_fronts_cost_is_measured_for_every_case(bundle):
    figures = front.measure(bundle.path, turns=1, tokens=8)
    assert len(figures) == len(front.CASES) and all(f["request_us"]["median"] > 0 for f in figures)
