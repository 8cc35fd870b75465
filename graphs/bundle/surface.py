"""What a profile says: the measured times, and the cost of each program as fitted to them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

LEAST_NOISE = 0.01  # no timer is trusted further than this
_MOST_PULL = 2.5  # how far the other cells may move one, in its standard errors


class Shape(NamedTuple):
    """One way to run a program."""

    program: str
    rows: int  # of the target's pass, or of the chunk, that are not padding
    tokens: int  # cached behind all of its requests together


class Timing(msgspec.Struct, frozen=True):
    median_ms: float
    p95_ms: float
    p99_ms: float
    least_ms: float
    most_ms: float
    samples: int


class Cell(msgspec.Struct, frozen=True):
    program: str
    rows: int
    tokens: int
    timing: Timing
    launch_ms: float  # the median time until the host was free again
    samples_ms: list[float]  # one from each block, as measured


class Cost(msgspec.Struct, frozen=True):
    """A plane through a program's cells, and its experts. It is not for past `reach` tokens."""

    base_ms: float
    row_ms: float
    token_ms: float
    reach: int
    least_rows: int = 1  # fewer were not measured, and are taken to save nothing
    experts_ms: float = 0.0  # to read them all
    missed: float = 1.0  # the chance that a row does without a given one

    def ms(self, rows: int, tokens: int) -> float:
        covered = self.experts_ms and self.experts_ms * (1 - self.missed**rows)
        rows = rows if rows > self.least_rows else self.least_rows
        return self.base_ms + self.row_ms * rows + self.token_ms * tokens + covered

    def next_row_ms(self, rows: int) -> float:
        """The more experts that the others have touched, the less one more row costs."""
        return self.row_ms + self.experts_ms * self.missed**rows * (1 - self.missed)


class Surface(msgspec.Struct, frozen=True):
    costs: dict[str, Cost]
    cells: list[Cell] = []
    # log(measured / predicted) at shapes that the fit never saw, less their median.
    residuals: list[float] = []

    @property
    def noise(self) -> float:
        """The residuals' standard deviation, as their median size implies it."""
        typical = float(np.median(np.abs(self.residuals))) if self.residuals else 0.0
        return max(1.4826 * typical, LEAST_NOISE)

    def envelope(self, percentile: float = 95) -> float:
        """How many times its prediction a replay takes at most, that often."""
        return float(np.exp(np.percentile(self.residuals or [0.0], percentile)))


def summarise(samples_ms: list[float]) -> Timing:
    p50, p95, p99 = np.percentile(samples_ms, [50, 95, 99]).tolist()
    return Timing(p50, p95, p99, min(samples_ms), max(samples_ms), len(samples_ms))


def fit(
    cells: list[Cell], missed: float = 1.0, work: Sequence[dict[str, float]] = ()
) -> dict[str, Cost]:
    """Each program's first cell is full and short. Its others have fewer rows or other contexts.

    `work` has each cell's amount of every kind of work, whose prices all programs roughly share.
    """
    times, error = _steady_ms(cells)
    if work:
        times = _pooled(times, error, work)
    points = list(zip(cells, times.tolist(), strict=True))
    experts_ms = _experts_ms(points, missed) if missed < 1 else 0.0
    found: dict[str, list[tuple[Cell, float]]] = defaultdict(list)
    for cell, ms in points:
        found[cell.program].append((cell, ms))
    costs = {}
    for program, own in found.items():
        all_ms = 0.0 if program.startswith("prefill-draft") else experts_ms
        plane = _plane([(cell, ms - all_ms * (1 - missed**cell.rows)) for cell, ms in own])
        costs[program] = replace(plane, experts_ms=all_ms, missed=missed)
    return costs


def _experts_ms(points: list[tuple[Cell, float]], missed: float) -> float:
    """One program has too few cells to show a curve, so all rounds of the target alone share it."""
    rounds = [(cell, ms) for cell, ms in points if cell.program.startswith("round-")]
    if len({cell.rows for cell, _ in rounds}) < 3:
        return 0.0
    terms = np.array([(1 - missed**cell.rows, 1, cell.rows, cell.tokens) for cell, _ in rounds])
    times = np.array([ms for _, ms in rounds])
    fitted = np.linalg.lstsq(terms / times[:, None], np.ones(len(times)), rcond=None)[0][0]
    targets = (one for one in points if not one[0].program.startswith("prefill-draft"))
    return float(np.clip(fitted, 0, 0.95 * min(ms / (1 - missed**c.rows) for c, ms in targets)))


def _steady_ms(cells: list[Cell]) -> tuple[np.ndarray, float]:
    """Each cell's usual time, from few and disturbed samples; and the standard error of its log.

    A slow minute slows all cells of its block, so each block's own speed is taken out. What is left
    only ever adds time, so cells are compared by their faster half, and then all scaled alike.
    """
    logs = np.log([cell.samples_ms for cell in cells])
    levelled = logs - np.median(logs - np.median(logs, axis=1, keepdims=True), axis=0)
    fast = np.sort(levelled, axis=1)[:, : (logs.shape[1] + 1) // 2].mean(axis=1)
    # Half of the differences between two normal samples are within 0.954 standard deviations.
    apart = np.abs(levelled - np.roll(levelled, 1, axis=1))
    error = float(np.median(apart) / 0.954 / np.sqrt(logs.shape[1]))
    return np.exp(fast + np.median(logs - fast[:, None])), error


def _pooled(times: np.ndarray, error: float, work: Sequence[dict[str, float]]) -> np.ndarray:
    """Draws each time towards one fit to all, as far as noise can explain how they differ from it.

    Alone, a noisy cell makes its program look a tenth cheaper or dearer than its neighbours.
    """
    kinds = sorted(set().union(*work))
    relative = np.array([[one.get(kind, 0) for kind in kinds] for one in work]) / times[:, None]
    prices, _, rank, _ = np.linalg.lstsq(relative, np.ones(len(times)), rcond=None)
    if not error or len(times) < 2 * rank:
        return times
    pulls = relative @ prices - 1
    share = error**2 / max(pulls @ pulls / (len(times) - rank), error**2)
    most = _MOST_PULL * error
    pooled: np.ndarray = times * (1 + np.clip(share * pulls, -most, most))
    return pooled


def _plane(points: list[tuple[Cell, float]]) -> Cost:
    (full, full_ms), *others = points
    row_ms = token_ms = 0.0
    for cell, ms in others:
        if cell.rows == full.rows:
            token_ms = max(0.0, (ms - full_ms) / (cell.tokens - full.tokens))
    for cell, ms in others:
        if cell.rows < full.rows:
            saved = full_ms - ms - token_ms * (full.tokens - cell.tokens)
            row_ms = max(0.0, saved / (full.rows - cell.rows))
    # Noise may tilt the plane until it dips below zero, and no program is free.
    token_ms = min(token_ms, full_ms / max(2 * full.tokens, 1))
    row_ms = min(row_ms, (full_ms - token_ms * full.tokens) / full.rows)
    base_ms = full_ms - row_ms * full.rows - token_ms * full.tokens
    cells = [cell for cell, _ in points]
    reach, least_rows = max(cell.tokens for cell in cells), min(cell.rows for cell in cells)
    return Cost(base_ms, row_ms, token_ms, reach, least_rows)


def residuals(costs: dict[str, Cost], timed: list[tuple[Shape, float]]) -> list[float]:
    errors = np.log([ms / costs[name].ms(rows, tokens) for (name, rows, tokens), ms in timed])
    found: list[float] = (errors - np.median(errors)).round(4).tolist()
    return found
