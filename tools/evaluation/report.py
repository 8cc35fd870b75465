"""An evaluation's report: the verdict, what was frozen, and the figures behind both."""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from engine.release.evidence import Evidence
from tools.bench.report import times_per_token
from tools.evaluation.calibration import Cell
from tools.evaluation.design import Manifest
from tools.evaluation.distribution import Distribution
from tools.evaluation.experiment import BASELINE
from tools.evaluation.gate import Verdict, judge
from tools.evaluation.replay import Replay
from tools.evaluation.run import Run
from tools.stats import Percentiles, Ratio, paired_ratio, percentiles_ms
from tools.tables import model_names


class PolicyReport(msgspec.Struct, frozen=True):
    """One policy at one load. Exploratory: no interval here is corrected, and none is judged."""

    policy: str
    requests: int
    timeouts: int
    preemptions: int
    goodput_tokens_per_s: float
    goodput_ratio: Ratio | None
    latency_ms: Percentiles | None  # this and the next two are of completed requests
    ttft_ms: Percentiles | None
    tpot_ms: Percentiles | None


class LoadReport(msgspec.Struct, frozen=True):
    name: str
    primary: bool
    arrivals: str
    load: float  # requests a second, or in a closed loop requests in flight
    policies: list[PolicyReport]


class Speculation(msgspec.Struct, frozen=True):
    policy: str
    reached: list[int]  # drafts whose turn came, by depth
    accepted: list[int]
    rounds: list[tuple[int, int, int]]  # batch, K, and how many

    @property
    def acceptance(self) -> list[float]:
        return [yes / of for yes, of in zip(self.accepted, self.reached, strict=True) if of]


class Report(Evidence, frozen=True, kw_only=True):
    experiment: str  # the hash of the manifest
    manifest: Manifest
    models: dict[str, str]
    machine: str
    promise: str
    policies: list[str]
    capacity_per_s: float | None
    measured_seconds: float
    verdict: Verdict
    distributions: list[Distribution]
    loads: list[LoadReport]
    speculation: list[Speculation]
    surface: list[Cell]


def make_report(run: Run, manifest: Manifest) -> Report:
    experiment, calibration, prepared = run.design.experiment, run.calibration, run.prepared
    assert calibration
    verdict = judge(experiment, run.bounded, calibration, run.trials)
    measured = calibration.policies if run.trials else []
    return Report(
        kind="evaluation",
        subject=manifest.subject,
        policy=calibration.candidate,
        passed=verdict.passed,
        only_slow=verdict.only_slow,
        summary=_summary(calibration.candidate, verdict),
        experiment=run.store.id,
        manifest=manifest,
        models=model_names(prepared.recipe.spec),
        machine=prepared.profile.machine,
        promise=prepared.check.equality.promise,
        policies=calibration.policies,
        capacity_per_s=calibration.capacity,
        measured_seconds=sum(one.seconds for t in run.trials for one in t.replays.values()),
        verdict=verdict,
        distributions=calibration.distributions,
        loads=[_load(run, load, measured) for load in sorted({t.load for t in run.trials})],
        speculation=[_speculation(one, [t.replays[one] for t in run.trials]) for one in measured],
        surface=calibration.surface,
    )


def _summary(candidate: str, verdict: Verdict) -> str:
    if unmet := next((clause for clause in verdict.clauses if not clause.met), None):
        return f"{candidate} fails on {unmet.name}: {unmet.finding}"
    goodput, tail = (effect for effect in verdict.effects if effect.policy == candidate)
    return (
        f"{candidate} passes: {goodput.ratio:.2f} times the goodput of {BASELINE} (at least "
        f"{goodput.bound:.2f}), {tail.ratio:.2f} times its p99 TPOT (at most {tail.bound:.2f})"
    )


def _load(run: Run, index: int, policies: list[str]) -> LoadReport:
    load = run.design.experiment.loads[index]
    blocks = [trial.replays for trial in run.trials if trial.load == index]
    served = [_policy_report(policy, blocks) for policy in policies]
    return LoadReport(
        load.name, load.primary, load.arrivals, load.concurrency or run.rate(index), served
    )


def _policy_report(policy: str, blocks: list[dict[str, Replay]]) -> PolicyReport:
    ours, theirs = (
        [(block[name].useful_tokens, block[name].seconds) for block in blocks]
        for name in (policy, BASELINE)
    )
    tokens, seconds = np.sum(ours, axis=0).tolist()
    done = [one for block in blocks for one in block[policy].completed]
    # The benchmark's ratio would leave out a block that completed nothing.
    comparable = policy != BASELINE and all(count for count, _ in ours + theirs)
    return PolicyReport(
        policy=policy,
        requests=sum(len(block[policy].outcomes) for block in blocks),
        timeouts=sum(block[policy].timeouts for block in blocks),
        preemptions=sum(block[policy].preemptions for block in blocks),
        goodput_tokens_per_s=tokens / seconds,
        goodput_ratio=paired_ratio(ours, theirs) if comparable else None,
        latency_ms=percentiles_ms([one.latency for one in done]),
        ttft_ms=percentiles_ms([one.ttft for one in done]),
        tpot_ms=percentiles_ms(times_per_token(done)),
    )


def _speculation(policy: str, replays: Sequence[Replay]) -> Speculation:
    rounds: Counter[tuple[int, int]] = Counter()
    for replay in replays:
        for (batch, k, _), count in replay.rounds:
            rounds[batch, k] += count
    return Speculation(
        policy,
        np.sum([replay.reached for replay in replays], axis=0).tolist(),
        np.sum([replay.accepted for replay in replays], axis=0).tolist(),
        [(*shape, count) for shape, count in sorted(rounds.items())],
    )
