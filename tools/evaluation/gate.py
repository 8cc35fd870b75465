"""Judges an experiment: correctness first, then timeouts, goodput and the tail."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

from tools.bench.report import times_per_token
from tools.evaluation.calibration import Calibration
from tools.evaluation.correctness import Agreement, Standard
from tools.evaluation.distribution import Distribution
from tools.evaluation.experiment import BASELINE, Experiment
from tools.evaluation.replay import Replay, Trial
from tools.stats import Bootstrap, Values, holm, percentiles

Endpoint = Literal["goodput", "p99 TPOT"]
_BETTER: dict[Endpoint, int] = {"goodput": 1, "p99 TPOT": -1}  # the sign of an improvement
_WIDEST = 20.0  # the log of a ratio past which a bound says nothing


class Effect(msgspec.Struct, frozen=True):
    """A policy over the baseline: the geometric mean of the blocks' ratios."""

    policy: str
    endpoint: Endpoint
    ratio: float
    low: float  # with the next, a 95% interval for this effect alone
    high: float
    bound: float  # one-sided, at the level that Holm's procedure held it to
    margin: float
    p_value: float  # adjusted
    shown: bool  # whether the bound clears the margin
    blocks: list[float]


class Clause(msgspec.Struct, frozen=True):
    name: str
    met: bool
    finding: str


class Verdict(msgspec.Struct, frozen=True):
    clauses: list[Clause]
    agreement: Agreement
    effects: list[Effect]  # none before the horizon

    @property
    def passed(self) -> bool:
        return all(clause.met for clause in self.clauses)

    @property
    def only_slow(self) -> bool:
        return not self.passed and all(one.met or one.name in _BETTER for one in self.clauses)


class Checker:
    """The clauses that may stop a run early."""

    def __init__(
        self,
        experiment: Experiment,
        bounded: bool,
        calibration: Calibration,
        trials: Sequence[Trial],
    ) -> None:
        self._gate, self._bounded = experiment.gate, bounded
        self._distributions = calibration.distributions
        greedy: Standard = "greedy" if bounded else "equal"
        self._standard: Standard = "near" if bounded and experiment.temperature else greedy
        if experiment.verifier == "rejection":
            self._standard = "none"
        self.agreement, self._bound = Agreement(), self._gate.max_logprob_difference
        self.agreement.compare("calibration", calibration.greedy, greedy, self._bound)
        for trial in trials:
            self.add(trial)

    def add(self, trial: Trial) -> None:
        where = f"block {trial.block + 1}, load {trial.load + 1}"
        self.agreement.compare(where, trial.replays, self._standard, self._bound)

    @property
    def failed(self) -> bool:
        return not all(clause.met for clause in self.clauses())

    def clauses(self) -> list[Clause]:
        return [self._answers(), *map(self._distribution, self._distributions)]

    def _answers(self) -> Clause:
        found = self.agreement
        if found.failures:
            return Clause("answers", False, f"{found.failures} wrong; {found.faults[0]}")
        compared = f"{found.tokens:,} tokens of {found.answers:,} answers"
        if self._standard == "none":
            compared += ", greedy and untimed,"
        if not self._bounded:
            return Clause("answers", True, f"{compared} equal the baseline's")
        finding = (
            f"{compared} have logprobs within {found.largest_logprob_difference:.3g} of the "
            f"baseline's ({self._bound:g} allowed); {found.parted} answers parted from it"
        )
        return Clause("answers", True, finding)

    def _distribution(self, test: Distribution) -> Clause:
        level = self._gate.distribution_level
        finding = (
            f"p = {test.p_value:.2g} over {test.tokens:,} tokens, with {test.rejected:,} of "
            f"{test.drafts:,} drafts rejected; must be above {level:g}"
        )
        if test.impossible:
            finding = f"{test.impossible} of {test.tokens:,} tokens could not be the target's"
        return Clause(f"{test.verifier} distribution", test.p_value > level, finding)


def judge(
    experiment: Experiment, bounded: bool, calibration: Calibration, trials: Sequence[Trial]
) -> Verdict:
    checker = Checker(experiment, bounded, calibration, trials)
    clauses, horizon = checker.clauses(), experiment.blocks * len(experiment.loads)
    if len(trials) < horizon:
        finding = f"stopped after {len(trials)} of {horizon} trials, so speed is not judged"
        return Verdict([*clauses, Clause("horizon", False, finding)], checker.agreement, [])
    effects = _effects(experiment, calibration.policies, trials)
    clauses.append(_timeouts(experiment, calibration.candidate, trials))
    clauses += [_clause(effect) for effect in effects if effect.policy == calibration.candidate]
    return Verdict(clauses, checker.agreement, effects)


def _timeouts(experiment: Experiment, candidate: str, trials: Sequence[Trial]) -> Clause:
    """The tail is of completed requests, so without this a policy could improve it by failing."""
    primary = [trial.replays for trial in trials if experiment.loads[trial.load].primary]
    ours, theirs = (sum(one[name].timeouts for one in primary) for name in (candidate, BASELINE))
    requests = sum(len(one[BASELINE].outcomes) for one in primary)
    allowed = min(theirs + experiment.gate.max_extra_timeouts, requests - 1)
    finding = f"{ours} of {requests:,} requests, and the baseline {theirs}; at most {allowed}"
    return Clause("timeouts", ours <= allowed, finding)


def _clause(effect: Effect) -> Clause:
    sure, needed = ("least", "above") if _BETTER[effect.endpoint] > 0 else ("most", "below")
    finding = (
        f"{effect.ratio:.3f} times the baseline's, and at {sure} {effect.bound:.3f}; "
        f"must be {needed} {effect.margin:g}"
    )
    return Clause(effect.endpoint, effect.shown, finding)


def _effects(experiment: Experiment, policies: list[str], trials: Sequence[Trial]) -> list[Effect]:
    """The family is every policy at both endpoints. Signs are turned so that more is better."""
    gate = experiment.gate
    margins = {"goodput": 1 + gate.min_goodput_gain, "p99 TPOT": 1 + gate.max_p99_tpot_rise}
    logs = {policy: _by_block(experiment, policy, trials) for policy in policies}
    family = [(name, endpoint) for name in policies if name != BASELINE for endpoint in _BETTER]
    gains = {(p, e): Bootstrap(_BETTER[e] * (logs[p][e] - logs[BASELINE][e])) for p, e in family}
    p_values = [gains[p, e].p_above(_BETTER[e] * math.log(margins[e])) for p, e in family]
    effects = []
    for (policy, endpoint), (p, level) in zip(family, holm(p_values, gate.level), strict=True):
        gain, sign, margin = gains[policy, endpoint], _BETTER[endpoint], margins[endpoint]
        ends = [gain.lower_bound(0.025), gain.upper_bound(0.025)][::sign]
        ratio, low, high, bound = _ratios(sign, [gain.mean, *ends, gain.lower_bound(level)])
        shown, blocks = p <= gate.level, _ratios(sign, gain.differences)
        effects.append(Effect(policy, endpoint, ratio, low, high, bound, margin, p, shown, blocks))
    return effects


def _ratios(sign: int, improvements: Values) -> list[float]:
    return [math.exp(max(-_WIDEST, min(sign * one, _WIDEST))) for one in improvements]


def _by_block(
    experiment: Experiment, policy: str, trials: Sequence[Trial]
) -> dict[Endpoint, np.ndarray]:
    """The log of each endpoint in each block, over all of the block's primary loads."""
    blocks: dict[int, list[Replay]] = defaultdict(list)
    for trial in trials:
        if experiment.loads[trial.load].primary:
            blocks[trial.block].append(trial.replays[policy])
    return {
        "goodput": np.log([_goodput(block) for block in blocks.values()]),
        "p99 TPOT": np.log([_p99_tpot(block, experiment.timeout_s) for block in blocks.values()]),
    }


def _goodput(replays: list[Replay]) -> float:
    """A block with nothing completed counts one token, so that it stays in the mean."""
    return max(sum(one.useful_tokens for one in replays), 1) / sum(one.seconds for one in replays)


def _p99_tpot(replays: list[Replay], timeout: float) -> float:
    """If no answer was completed the timeout stands in. One of a single chunk has no TPOT."""
    done = [outcome for one in replays for outcome in one.completed]
    if tpots := times_per_token(done):
        return percentiles(tpots, 99)[0]
    return max(one.latency / len(one.tokens) for one in done) if done else timeout
