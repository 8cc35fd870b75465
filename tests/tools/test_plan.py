"""`engine profile` and `engine plan`, and the records that they stand on."""

import json
import shutil
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from msgspec.structs import asdict, replace

from engine.request import Submit
from graphs.backends import no_progress
from graphs.build import profiler
from graphs.build.prepared import is_prepared, prepare
from graphs.bundle import surface
from graphs.bundle.source import Bundle
from graphs.checkpoints import hub
from graphs.errors import UserError
from graphs.sampling import Sampling
from tests import simulated
from tests.driving import drain, make_core
from tools.bench.arms import Arm, interleave
from tools.bench.prompts import Prompt
from tools.bench.report import figures_of
from tools.cli import engine
from tools.plan import fidelity, overhead, regret, workloads
from tools.plan.recording import Script, record
from tools.plan.simulation import Server, Simulation
from tools.plan.sweep import Work, sweep
from tools.plan.traces import read_trace

TRACE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:46.5000000,1200,44
2023-11-16 18:15:47.0000000,30,400
2023-11-16 18:15:50.5000000,800,0
"""


def run(*arguments):
    return CliRunner().invoke(engine, [*map(str, arguments)], catch_exceptions=False).stdout


@pytest.fixture
def copy(bundle, tmp_path):
    return Bundle(shutil.copytree(bundle.path, tmp_path / "copy"))


def test_a_fit_finds_the_plane_though_one_block_was_slow_and_one_sample_wild():
    def cell(rows, tokens, wild=1):
        ms = 10 + 2 * rows + 0.01 * tokens
        samples = [ms, 2 * ms, wild * ms]
        return surface.Cell("round", rows, tokens, surface.summarise(samples), 0, samples)

    cost = surface.fit([cell(8, 200), cell(4, 100, wild=3), cell(8, 4000)])["round"]
    assert (cost.base_ms, cost.row_ms, cost.token_ms) == pytest.approx((10, 2, 0.01))
    assert cost.reach == 4000 and cost.ms(1, 0) == cost.ms(4, 0)


def fitted_over_true(noise, odd=1):
    """For each cell of a made-up machine, on which one program takes `odd` times its due."""
    spec, random, cells, truth = simulated.SPEC, np.random.default_rng(0), [], []
    for own in profiler.plan_cells(spec, 4096, 4096):
        for trial in own.all:
            ms = simulated.surface().costs[trial.program.name].ms(*trial.shape[1:])
            truth.append(ms * (odd if trial.program.name == "draft-b4-k2" else 1))
            samples = truth[-1] * np.exp(random.normal(0, noise, 3))
            cells.append(profiler.cell_of(trial, [(ms, 0) for ms in samples]))
    costs = profiler.fit_costs(spec, cells)
    return np.array([costs[c.program].ms(c.rows, c.tokens) for c in cells]) / truth


def test_a_batch_that_fills_the_reach_at_the_short_context_still_gets_a_price_for_context():
    spec, truth = simulated.SPEC, surface.Cost(45, 7, 0.03, 0)
    trials = (one for own in profiler.plan_cells(spec, 4096, 1024) for one in own.all)
    cells = [profiler.cell_of(one, [(truth.ms(*one.shape[1:]), 0)] * 3) for one in trials]
    cost = profiler.fit_costs(spec, cells)["round-b8-k0"]
    assert (cost.row_ms, cost.token_ms) == pytest.approx((7, 0.03), rel=0.01)
    assert cost.reach > 8 * profiler.CONTEXT


def test_programs_that_do_the_same_work_average_out_each_others_noise():
    assert fitted_over_true(noise=0.12).std() < 0.04  # a cell alone is off by 0.08


def test_a_program_that_is_really_slow_is_not_averaged_away():
    assert fitted_over_true(noise=0.01, odd=1.5) == pytest.approx(1, abs=0.03)


def test_a_fit_finds_what_experts_cost_and_prices_a_row_by_those_that_it_adds():
    def cell(program, rows):
        samples = [5 + 0.5 * rows + 40 * (1 - 0.75**rows)] * 3
        return surface.Cell(program, rows, 200, surface.summarise(samples), 0, samples)

    cells = [cell(f"round-b1-k{k}", k + 1) for k in (0, 1, 3)]
    cells += [cell("round-b4-k3", 16), cell("round-b4-k3", 5)]
    cost = surface.fit(cells, missed=0.75)["round-b4-k3"]
    assert (cost.base_ms, cost.row_ms, cost.experts_ms) == pytest.approx((5, 0.5, 40))
    assert cost.next_row_ms(6) == pytest.approx(cost.ms(7, 200) - cost.ms(6, 200))
    assert cost.next_row_ms(1) > 10 * cost.next_row_ms(16)


def test_profile_measures_again_calibrates_and_keeps_to_its_reach(copy, tmp_path):
    assert not prepare(copy, 1).priors
    shown = run("profile", copy.path, "--threads", 1, "--reach", 400, "--json", tmp_path / "p")
    assert all(word in shown for word in ("p99", "+ drafting", "residuals", "model, greedy"))
    found = prepare(copy, 1)
    assert found.profile.surface.costs["draft-b1-k3"].reach == 400
    assert json.loads((tmp_path / "p").read_text())["manifest"] == found.profile.manifest
    [greedy] = [one for one in found.priors if (one.proposer, one.sampled) == ("model", False)]
    assert greedy.accepted[0] > 0 and greedy.rejected[0] > 0


def test_a_profile_is_invalid_once_anything_in_the_manifest_changes(copy):
    before = prepare(copy, 1).profile
    path = copy.path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"built_by": "another release"}))
    copy = Bundle(copy.path)
    assert not is_prepared(copy, 1)
    assert prepare(copy, 1).profile.manifest != before.manifest and is_prepared(copy, 1)


@pytest.mark.parametrize("policy", ["fixed:1", "fixed:5", "fixed:3@lookup"])
@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_a_recording_tells_exactly_what_every_real_round_accepts(policy, temperature, bundle):
    prompts = [Prompt("all", [5 + seed, 6, 7] * 4) for seed in range(6)]
    scripts = record(bundle, prompts, 60, temperature, 1, no_progress)
    core, ends = make_core(bundle, policy), bundle.text.eos_tokens
    for key, prompt in enumerate(prompts):
        sampling = Sampling(max_tokens=60, stop_tokens=ends, temperature=temperature, seed=key)
        core.scheduler.submit(Submit(key, prompt.tokens, sampling))
    real = drain(core)
    server = Server(bundle.spec, simulated.surface(bundle.spec), 128, limits=core.limits)
    virtual = Simulation(server, policy, scripts)
    for _ in scripts:
        virtual.submit()
    assert drain(virtual.core) == real and core.counters.accepted[0]


def test_a_sweep_agrees_with_queueing_theory():
    """One slot and equal requests make an M/D/1 queue, whose mean latency is known."""
    spec, random = replace(simulated.SPEC, batches=(1,)), np.random.default_rng(0)
    work = Work([simulated.script(0, length=2, prompt=1)] * 3000, workloads.poisson(3000, random))
    service = 2 * 0.052
    loads = [share / service for share in (0.2, 0.5, 1.2)]
    [curve] = sweep(Server(spec, simulated.surface(spec), 64), ["off"], work, loads, no_progress)
    assert curve.capacity_per_s == pytest.approx(1 / service)
    assert [point.saturated for point in curve.points] == [False, False, True]
    expected = [1000 * service * (1 + share / (2 - 2 * share)) for share in (0.2, 0.5)]
    assert [one.latency_ms.mean for one in curve.points[:2]] == pytest.approx(expected, rel=0.05)
    fitted = [curve.fit.c1_ms / (1 - load * curve.fit.c2_ms / 1000) for load in loads[:2]]
    assert fitted == pytest.approx(expected, rel=0.05)


def test_bursts_keep_the_mean_rate_and_raise_its_variance():
    random = np.random.default_rng(0)
    even, bursty = workloads.poisson(4000, random), workloads.bursty(4000, random)
    assert even[-1] == pytest.approx(4000) == bursty[-1]
    assert np.diff(bursty).std() > 2 * np.diff(even).std()


@pytest.mark.parametrize(
    ("flags", "points"),
    [
        ([], 8),
        (["--arrivals", "bursty", "--rates", "1,2"], 2),
        (["--concurrency", "1,2,9"], 3),
        (["--trace", "TRACE", "--length-scale", "0.25", "--rate-scale", "0.5,2"], 2),
    ],
)
def test_plan_says_that_it_is_simulated_in_every_output(flags, points, bundle, tmp_path):
    (tmp_path / "trace").write_text(TRACE)
    flags = [tmp_path / "trace" if flag == "TRACE" else flag for flag in flags]
    flags += ["--json", tmp_path / "plan", "--svg", tmp_path / "svg", "--requests", 6]
    policies = "off,schedule:1=3,2-4=1,adaptive"
    shown = run("plan", bundle.path, "--threads", 1, "--limit", 2, "--policies", policies, *flags)
    plan = json.loads((tmp_path / "plan").read_text())
    assert shown.startswith("SIMULATED") and "C2 ms" in shown and plan["simulated"]
    assert [len(curve["points"]) for curve in plan["curves"]] == [points] * 3
    text = "".join(ElementTree.parse(tmp_path / "svg").getroot().itertext())
    assert "Simulated" in text and "schedule:1=3,2-4=1" in text
    if plan["arrivals"] == "trace":
        assert [point["load"] for point in plan["curves"][0]["points"]] == [0.25, 1]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--trace", "TRACE"], "lower --length-scale"),
        (["--rate-scale", "2"], "need a --trace"),
        (["--arrivals", "poisson", "--concurrency", "2"], "for closed arrivals"),
        (["--profile", "TRACE"], "damaged"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(flags, named, bundle, tmp_path):
    (tmp_path / "trace").write_text(TRACE)
    flags = [tmp_path / "trace" if flag == "TRACE" else flag for flag in flags]
    with pytest.raises(UserError, match=named):
        run("plan", bundle.path, "--threads", 1, "--limit", 2, *flags)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TRACE.replace("\n", "\r\n"), "utf-8-sig"),
        (TRACE.replace(",", "\t"), "utf-16"),
        ("Arrivals;;\n;;\n" + TRACE.replace(",", ";").replace(".", ",") + ";;\n", "utf-8"),
        (TRACE.replace("1200", '"1,200"').replace("44", "44.0").lower(), "utf-8"),
        (TRACE.replace("1200", "1.2E+03").replace("-", "/"), "utf-8"),
        ("GeneratedTokens,x,TIMESTAMP,ContextTokens\n0,,9,800\n44,,5,1200\n400,,5.5,30", "utf-8"),
    ],
)
def test_a_trace_reads_alike_however_it_was_saved(text, encoding, tmp_path):
    (tmp_path / "trace").write_bytes(text.encode(encoding))
    assert read_trace(tmp_path / "trace", 9) == [(0, 1200, 44), (0.5, 30, 400), (4, 800, 0)]


@pytest.mark.parametrize(
    "row", ["11/12/2023 18:15,1,1", "5,1", "5,-1,1", "5,1.5,1", "nan,1,1", "#REF!,1,1"]
)
def test_a_bad_row_of_a_trace_is_named_by_its_line(row, tmp_path):
    (tmp_path / "trace").write_text(TRACE + row)
    with pytest.raises(UserError, match="line 5"):
        read_trace(tmp_path / "trace", 9)


def test_a_resized_request_gives_lookup_no_repeats_that_the_text_lacks():
    sized = workloads.resized(simulated.scripts(1, 0.5), 500, 450, np.random.default_rng(0))
    assert (len(sized.prompt), len(sized.answer), len(sized.agreed)) == (500, 450, 450)
    assert len({*sized.prompt, *sized.answer}) == 950


def test_the_comparison_with_fixed_k_covers_every_workload():
    server = Server(simulated.SPEC, simulated.surface(), 256)
    work = regret.make_workloads(simulated.scripts(2, 0.8, length=20), 2, seed=0)
    cells = {cell.workload: cell.goodput for cell in regret.compare(server, work, [1], no_progress)}
    assert list(cells) == ["made up", "drifting mix", regret.USELESS, regret.RETURNING]
    assert cells[regret.USELESS]["fixed:3@model"] < cells[regret.USELESS]["off"]
    assert cells[regret.RETURNING]["fixed:3@model"] > cells[regret.RETURNING]["off"]


def test_the_simulation_can_be_held_against_a_real_benchmark(bundle, tmp_path):
    flags = [bundle.path, "--threads", 1, "--limit", 3]
    arms = ["--policies", "off,fixed:2", "--concurrency", "1,2", "--max-tokens", 9]
    run("bench", *flags, *arms, "--json", tmp_path / "report")
    flags = [*map(str, flags), "--report", str(tmp_path / "report")]
    assert "fixed:2, 2" in CliRunner().invoke(fidelity.main, flags).stdout
    other = CliRunner().invoke(fidelity.main, [*flags, "--limit", "2"])
    assert "other requests" in str(other.exception)


def test_the_simulation_is_given_the_very_blocks_that_the_benchmark_ran():
    """Blocks that do not divide the prompts begin elsewhere in each repeat."""
    work = [simulated.script(0.5, length=6, prompt=10 + 60 * n) for n in range(5)]
    real = Arm("off", 2, simulated.simulation("off", work))
    interleave([real], [*real.target.jobs()], 2, lambda: 1.0, no_progress)
    figures = SimpleNamespace(**asdict(figures_of(real)), prompt_tokens=None)
    report = SimpleNamespace(max_tokens=6, temperature=0.0, arms=[figures])
    [same] = fidelity.compare(report, Server(simulated.SPEC, simulated.surface(), 2048), work)
    assert (same.goodput_error, same.ttft_error, same.ttft_p95_error) == (0, 0, 0)


def test_the_overhead_benchmark_runs_every_policy():
    figures = overhead.measure([overhead.Case(2, 64, 5)], turns=1, rounds=4)
    assert tuple(figure.policy for figure in figures) == overhead.POLICIES


@pytest.mark.parametrize("terminal", [True, False])
def test_the_hubs_progress_bars_show_only_at_a_terminal(terminal, monkeypatch, tmp_path):
    import huggingface_hub
    from huggingface_hub import utils

    def download(*_, **__):
        assert utils.are_progress_bars_disabled() != terminal
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    utils.enable_progress_bars()
    assert hub._download("owner/model", []) == tmp_path


def test_a_first_token_pays_for_the_head_which_a_profiled_chunk_never_reaches():
    spec, work = simulated.SPEC, [Script("chat", [1] * 10, [2], "1", 1)]
    costs = {bucket.name: surface.Cost(14, 0, 0, 4096) for bucket in spec.buckets}
    costs |= {chunk.name: surface.Cost(10, 0, 0, 4096) for chunk in spec.chunks}
    virtual = Simulation(Server(spec, surface.Surface(costs), 2048), "off", work).closed_loop(1)
    assert virtual.served[0].ttft == pytest.approx(0.014)
