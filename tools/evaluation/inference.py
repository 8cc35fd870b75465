"""The studentised bootstrap over paired blocks, and Holm's correction.

With ten blocks or so the plain percentile interval is too narrow, and a gate built on it passes
more often than its level allows. Dividing each resample by its own standard error mends that.
"""

import functools
from collections.abc import Sequence

import numpy as np

DRAWS = 19_999
_LEAST_ERROR = 1e-9  # a resample may hold one block alone


class Bootstrap:
    """Of the mean of one paired difference for each block."""

    def __init__(self, differences: np.ndarray) -> None:
        count = len(differences)
        self.mean = float(differences.mean())
        self._error = max(float(differences.std(ddof=1) / np.sqrt(count)), _LEAST_ERROR)
        centred, shares = differences - self.mean, _resamples(count)
        means = shares @ centred
        variances = (shares @ centred**2 - means**2) / (count - 1)
        self._pivots = np.sort(means / np.sqrt(variances.clip(_LEAST_ERROR**2)))

    def p_above(self, margin: float) -> float:
        """Against the hypothesis that the true mean is the margin or less."""
        as_high = DRAWS - np.searchsorted(self._pivots, (self.mean - margin) / self._error)
        return float(1 + as_high) / (DRAWS + 1)

    def lower_bound(self, level: float) -> float:
        """It is above a margin just when `p_above` that margin is within the level."""
        allowed = int(level * (DRAWS + 1) + 1e-9)
        return self.mean - self._error * float(self._pivots[-allowed]) if allowed else -np.inf

    def upper_bound(self, level: float) -> float:
        allowed = int(level * (DRAWS + 1) + 1e-9)
        return self.mean - self._error * float(self._pivots[allowed - 1]) if allowed else np.inf


@functools.lru_cache(maxsize=1)
def _resamples(count: int) -> np.ndarray:
    """[draw, block]: each block's share. Seeded, so that one set of blocks has one verdict."""
    return np.random.default_rng(0).multinomial(count, [1 / count] * count, DRAWS) / count


def holm(p_values: Sequence[float], level: float) -> list[tuple[float, float]]:
    """For each hypothesis, its adjusted p-value and the level that the procedure held it to."""
    found, adjusted, standing = {}, 0.0, len(p_values)
    for rank, index in enumerate(np.argsort(p_values, kind="stable").tolist()):
        adjusted = min(1.0, max(adjusted, p_values[index] * (len(p_values) - rank)))
        found[index] = (adjusted, level / standing)
        standing -= adjusted <= level
    return [found[index] for index in range(len(p_values))]
