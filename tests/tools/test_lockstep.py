"""The race in which policies take turns at single steps."""

import pytest
from click.testing import CliRunner

from tests.simulated import scripts, simulation
from tools.bench import lockstep
from tools.bench.arms import Arm, block_of
from tools.bench.report import compare, read_report
from tools.load.generator import CoreTarget
from tools.plan.device import Clock


def race(policies, slowdown):
    """All arms share a machine, whose speed depends on the time of day."""
    wall, watches = Clock(), {}
    for policy in policies:
        virtual, watch = simulation(policy, scripts(8, 0.8)), lockstep.Stopwatch(wall)
        virtual.device._clock = wall
        virtual.device.slowdown = lambda program: slowdown(wall())
        watches[Arm(policy, 4, CoreTarget(virtual.core, watch))] = watch
    lockstep.run_block(watches, block_of([*virtual.jobs()], 4, 0))
    assert sum(arm.blocks[0].seconds for arm in watches) == pytest.approx(wall())
    return compare(*watches).goodput.value


def test_a_machine_that_halves_its_speed_slows_equal_arms_alike():
    assert race(["off", "off"], lambda now: 1 + (now > 15)) == pytest.approx(1, abs=0.005)


def test_each_arm_has_the_goodput_that_it_would_have_alone():
    alone = [simulation(p, scripts(8, 0.8)).closed_loop(4).goodput for p in ("fixed:2", "off")]
    assert race(["fixed:2", "off"], lambda now: 1) == pytest.approx(alone[0] / alone[1])


def test_it_writes_a_benchmarks_report(bundle, tmp_path):
    flags = "--threads 1 --limit 3 --max-tokens 9 --concurrency 2 --blocks 2 --policies off,fixed:2"
    result = CliRunner().invoke(
        lockstep.main, [str(bundle.path), *flags.split(), "--json", str(tmp_path / "report")]
    )
    assert result.exit_code == 0, result.exception
    _, drafted = read_report(tmp_path / "report").arms
    assert drafted.same_tokens and drafted.requests == 8 and drafted.rounds_by_k["2"]
