"""Estimates every program's cost from a few timings, for use until there is a profile."""

import math

import numpy as np

from graphs.build import profiler
from graphs.build.profiler import Bench, Trial
from graphs.bundle.surface import Surface
from graphs.memory import attended_bytes, streamed_bytes
from graphs.program.buckets import Bucket, Chunk
from graphs.runner import Runner
from graphs.spec import Spec

CONTEXT = 16  # tokens behind each request that is timed
_ROWS = (1, 4, 8)  # a few rows ride free on the weights' stream; these find how many
_PIECE_ROWS = 16  # from here on, time is taken to be in proportion to the rows
_SWEEPS = 2
_ERROR = math.log(1.15)  # how far off the controller should expect an estimate to be
_ATTENTION_ROWS = 2  # a row's work on a byte of KV is like that of so many on a byte of weights


def trials(spec: Spec) -> list[Trial]:
    """The few that are timed."""
    plain = [bucket for bucket in spec.buckets if not bucket.drafted]
    buckets = [min(plain, key=lambda one: abs(math.log(one.rows / rows))) for rows in _ROWS]
    if spec.draft and spec.ks[-1]:
        deepest = spec.bucket_for(1, spec.ks[-1])
        buckets += [deepest._replace(drafted=False), deepest]
    length = max(1, min(CONTEXT, spec.max_context - spec.ks[-1] - 1))
    rounds = [Trial(one, (one.k + 1,) * one.batch, length) for one in dict.fromkeys(buckets)]
    chunk = spec.chunk_for("target", _PIECE_ROWS)
    return [*rounds, Trial(chunk, (min(chunk.size, _PIECE_ROWS),), 0)]


def estimate(runner: Runner) -> Surface:
    bench, timed = Bench(runner), trials(runner.spec)
    sweeps = [[bench.time(trial)[0] for trial in timed] for _ in range(_SWEEPS)]
    return extrapolate(runner.spec, dict(zip(timed, np.min(sweeps, axis=0).tolist(), strict=True)))


def extrapolate(spec: Spec, timed: dict[Trial, float]) -> Surface:
    """Has the cells that a profile would have, and like it supports no more than one context."""
    model, pool = _CostModel(spec, timed), spec.slots * 2 * spec.max_context
    planned = profiler.plan_cells(spec, pool, spec.max_context)
    cells = [profiler.cell_of(one, [(model.ms(one),) * 2]) for own in planned for one in own.all]
    return Surface(profiler.fit_costs(spec, cells), cells, [-_ERROR, 0.0, _ERROR])


class _CostModel:
    """A pass costs by its rows and by the bytes that it reads. A drafter's is a share of that."""

    def __init__(self, spec: Spec, timed: dict[Trial, float]) -> None:
        self._spec, self._streamed = spec, streamed_bytes("target", spec.target)
        plain = {trial: ms for trial, ms in timed.items() if not _is_drafted(trial)}
        by_rows = dict(sorted((trial.shape.rows, ms) for trial, ms in plain.items()))
        self._rows = [*by_rows]
        self._times = np.maximum.accumulate([*by_rows.values()])  # more rows are never quicker
        self._draft_share = 0.0
        if spec.draft:
            self._draft_share = streamed_bytes("draft", spec.draft) / self._streamed
        for trial in timed.keys() - plain.keys():
            extra_ms = timed[trial] - self._pass_ms(trial.shape.rows)
            passes_ms = self._passes(trial) * self._pass_ms(len(trial.widths))
            self._draft_share = max(self._draft_share, extra_ms / passes_ms)

    def ms(self, trial: Trial) -> float:
        lanes, rows = len(trial.widths), trial.shape.rows
        if isinstance(trial.program, Chunk) and trial.program.role == "draft":
            return self._draft_share * self._target_ms(rows, lanes, trial.length)
        step_ms = self._draft_share * self._target_ms(lanes, lanes, trial.length)
        return self._target_ms(rows, lanes, trial.length) + self._passes(trial) * step_ms

    def _passes(self, trial: Trial) -> int:
        drafter = self._spec.draft
        return drafter.passes(trial.widths[0] - 1) if drafter and _is_drafted(trial) else 0

    def _target_ms(self, rows: int, lanes: int, length: int) -> float:
        cached = lanes * attended_bytes(self._spec.caches_of("target"), length)
        attention_ms = self._pass_ms(_ATTENTION_ROWS * rows / lanes) * cached / self._streamed
        return self._pass_ms(rows) + attention_ms

    def _pass_ms(self, rows: float) -> float:
        return float(np.interp(rows, self._rows, self._times)) * max(1, rows / self._rows[-1])


def _is_drafted(trial: Trial) -> bool:
    return isinstance(trial.program, Bucket) and trial.program.drafted
