"""What each program costs now: the profile, corrected by how the rounds really go.

A round's log time over its prediction is a sum: a level that all programs share, a skew of its
family (the draft model's rounds, or those with host drafts), and a skew of its own. A Kalman filter
tracks them. A machine that is slower all over moves the level, which changes no choice. A profile
that ranks wrongly shows as a skew, which does. One program alone cannot tell the two apart, so
after a jump the filter asks for plain rounds.
"""

import math

import numpy as np

from engine.control.decisions import Action, Drift, Observation
from graphs.bundle.surface import LEAST_NOISE, Cost, Surface
from graphs.errors import UserError
from graphs.program.buckets import Bucket, Chunk, Role
from graphs.spec import Spec

DEFAULT_GAP_ROUNDS = 12  # the default bound on a stream's gap, in plain rounds of one request
MARGIN = 0.25  # an upper bound lies this many standard deviations up, as against a plain round
NOTICEABLE = 0.18  # a level or a skew, as a logarithm, from which it is reported
_WINDOW = 8  # rounds that are taken in together, a program at a time
_LEVEL_WANDER = 0.015**2  # a round
_SKEW_MEMORY = 4000  # rounds over which a skew that is not seen again returns to the profile's
_JUMP = 3.0  # standard deviations
_CONTRASTS = 3  # plain rounds that are asked for after a jump
_CONTRAST_EVERY = 256  # rounds, at least, in case a skew crept in too slowly to be a jump
_LEVEL, _PLAIN, _HOSTED, _DRAFTED = range(4)  # places in the state; each bucket's own follow


class Costs:
    def __init__(self, spec: Spec, surface: Surface) -> None:
        self._spec = spec
        self.planes: dict[Bucket, Cost] = {b: surface.costs[b.name] for b in spec.buckets}
        self.buckets = {b[:3]: b for b in spec.buckets if not b.tree}
        self.fit = spec.fitter()
        self._chunks = {chunk: surface.costs[chunk.name] for chunk in spec.chunks}
        self._envelope = max(surface.envelope(), 1 + 2 * LEAST_NOISE)
        self._noise = surface.noise**2
        self._places = {
            bucket: (_DRAFTED if bucket.drafted else _HOSTED if bucket.k else _PLAIN, own)
            for own, bucket in enumerate(spec.buckets, start=_DRAFTED + 1)
        }
        skew = min(max(surface.noise, 0.02), 0.08) ** 2
        # Plain rounds are the yardstick, so their family has no skew.
        self._prior = np.array([0.3**2, 0, skew / 4, skew / 4] + [skew] * len(spec.buckets))
        self._state, self._covariance = np.zeros(len(self._prior)), np.diag(self._prior)
        self._logs: list[float] = self._state.tolist()
        self._scales: dict[Bucket, tuple[float, float]] = {}  # as those stand
        self._window: list[tuple[Bucket, float]] = []
        self._surprises = [0.0] * (_DRAFTED + 1)  # each family's last, if it was beyond belief
        self._last_family = _PLAIN
        self._contrasts = self._since_plain = self._unfaded = 0

    @property
    def wants_contrast(self) -> bool:
        """Whether a plain round now would tell the level from the last program's skew."""
        due = self._contrasts > 0 or self._since_plain > _CONTRAST_EVERY
        return due and self._since_plain >= 2

    def scale(self, bucket: Bucket) -> tuple[float, float]:
        """What to multiply the bucket's plane by: at the mean, and at the upper bound."""
        if (known := self._scales.get(bucket)) is None:
            (family, own), logs = self._places[bucket], self._logs
            mean = math.exp(logs[_LEVEL] + logs[family] + logs[own])
            known = self._scales[bucket] = (mean, mean * (1 + MARGIN * self._doubt(bucket)))
        return known

    def plain_ms(self, seen: Observation, requests: int) -> float:
        """What a round at K=0 would have taken in this one's place."""
        if not seen.bucket.k:
            return seen.ms or 0.0
        plain = self.buckets[seen.bucket.batch, 0, False]
        return self.planes[plain].ms(requests, seen.tokens) * self.scale(plain)[0]

    def catch_up_ms(self, tokens: int, start: int) -> float:
        """Of the draft's prefill."""
        if self._spec.followed:
            return 0.0
        widest = Chunk("draft", self._spec.chunk_sizes[-1])
        whole, rest = divmod(tokens, widest.size)
        ms = whole * self._chunks[widest].ms(widest.size, start + tokens // 2)
        if rest:
            ms += self._chunks[self._spec.chunk_for("draft", rest)].ms(rest, start + tokens - rest)
        return ms * math.exp(self._logs[_LEVEL])

    def prefill_ms(self, role: Role, start: int, beside: int, rows: int) -> float:
        """What `rows` add to a step, 19 times in 20, if they share a launch with `beside` rows."""
        ms = self._chunks[self._spec.chunk_for(role, rows)].ms(rows + beside, start)
        if beside:
            lanes = min(beside, self._spec.slots)
            ms = max(ms - self.planes[self.fit(lanes, beside - lanes, 0)].ms(beside, 0), 0.0)
        return ms * math.exp(self._logs[_LEVEL]) * self._envelope

    def longest_round_ms(self, action: Action, requests: int, tokens: int) -> float:
        """At most, 19 times in 20."""
        bucket = self._spec.bucket_for(requests, action.k)
        bucket = bucket._replace(drafted=action.on_device)
        # If no lane goes as deep as K, the round may be a shallower tree, and have more rows.
        trees = (bucket._replace(k=k, tree=True) for k in self._spec.trees if k <= action.k)
        ms = max(
            self.planes[one].ms(requests * one.rows // one.batch, tokens) * self.scale(one)[0]
            for one in (bucket, *(trees if action.tree else ()))
            if one in self.planes
        )
        return (ms + action.wait_ms) * self._envelope

    def fits(self, ms: float, limit_ms: float) -> bool:
        return ms * self._envelope <= limit_ms

    def gap_ms(self, asked: float | None) -> float:
        """The bound on a stream's gap. It must hold a full plain round and the smallest chunk."""
        spec, size = self._spec, self._spec.chunk_sizes[0]
        full_ms = self.planes[spec.bucket_for(spec.slots, 0)].ms(spec.slots, 0)
        least = (full_ms + self._chunks[Chunk("target", size)].ms(size, 0)) * self._envelope
        if asked is None:
            alone_ms = self.planes[spec.bucket_for(1, 0)].ms(1, 0)
            return max(DEFAULT_GAP_ROUNDS * alone_ms, 1.5 * least)
        if asked < least:
            raise UserError(
                f"--max-gap cannot be under {math.ceil(least)} ms here, which a round and a chunk "
                f"of {size} tokens may take; raise it, or build with a smaller --prefill or --batch"
            )
        return asked

    def observe(self, seen: Observation) -> None:
        if (plane := self.planes.get(bucket := seen.bucket)) is None:
            return  # its time went mostly to prompts
        self._since_plain = self._since_plain + 1 if bucket.k else 0
        if not seen.ms or seen.ms < 0 or seen.tokens > plane.reach:
            return
        self._window.append((bucket, math.log(seen.ms / plane.ms(seen.rows, seen.tokens))))
        if len(self._window) == _WINDOW or (self._contrasts and not bucket.k):
            errors: dict[Bucket, list[float]] = {}
            for bucket, error in self._window:
                errors.setdefault(bucket, []).append(error)
            self._window = []
            for bucket, found in errors.items():
                self._take_in(bucket, sum(found) / len(found), len(found))
            self._logs = self._state.tolist()
            self._scales.clear()

    def drift(self) -> Drift:
        misranked = {}
        for bucket, places in self._places.items():
            contrast = np.zeros(len(self._state))
            contrast[list(places)] += 1
            contrast[list(self._places[Bucket(bucket.batch, 0, False)])] -= 1
            skew, variance = contrast @ self._state, contrast @ self._covariance @ contrast
            if abs(skew) > NOTICEABLE and skew**2 > 4 * variance:
                misranked[bucket.name] = round(math.exp(skew), 3)
        level = self._logs[_LEVEL]
        ratio = round(math.exp(level), 3)
        if misranked or abs(level) < NOTICEABLE:
            return Drift("misranked" if misranked else "steady", ratio, misranked)
        return Drift("slower" if level > 0 else "faster", ratio, {})

    def _doubt(self, bucket: Bucket) -> float:
        """The standard deviation of its log time over that of the plain round of its batch."""
        (family, own), at = self._places[bucket], self._covariance.item
        plain = self._places[self.buckets[bucket.batch, 0, False]][1]
        apart = at(family, family) + at(own, own) + at(plain, plain)
        together = at(family, own) - at(family, plain) - at(own, plain)
        return math.sqrt(max(apart + 2 * together, 0.0))

    def _take_in(self, bucket: Bucket, error: float, run: int) -> None:
        (family, own), state = self._places[bucket], self._state
        surprise = error - state.item(_LEVEL) - state.item(family) - state.item(own)
        self._fade(run)
        self._covariance[_LEVEL, _LEVEL] += _LEVEL_WANDER * run
        if family == _PLAIN:
            self._contrasts = max(0, self._contrasts - 1)
        column, variance = self._spread(family, own, run)
        if surprise**2 > _JUMP**2 * variance:
            # Once is a hiccup. Twice running is a change.
            again, self._surprises[family] = surprise * self._surprises[family] > 0, surprise
            if not again:
                self._contrasts += family == _PLAIN != self._last_family
                return
            self._open_up(family, own, surprise)
            column, variance = self._spread(family, own, run)
        else:
            # The noise is learnt too: a machine may be calmer or wilder than when it was profiled.
            self._noise = max(self._noise * (0.98 + 0.02 * surprise**2 / variance), LEAST_NOISE**2)
        self._surprises[family], self._last_family = 0.0, family
        gain = column / variance
        self._state += gain * surprise
        self._covariance -= np.dot(gain[:, None], column[None])

    def _spread(self, family: int, own: int, run: int) -> tuple[np.ndarray, float]:
        """The state's covariance with a run's mean, and that mean's variance."""
        column = self._covariance[_LEVEL] + self._covariance[family] + self._covariance[own]
        return column, column.item(_LEVEL) + column.item(family) + column.item(
            own
        ) + self._noise / run

    def _open_up(self, family: int, own: int, jump: float) -> None:
        """Adds variance to all that could have jumped. Most often it was the machine."""
        covariance, suspect = self._covariance, family if family != _PLAIN else self._last_family
        covariance[_LEVEL, _LEVEL] += jump**2
        if suspect != _PLAIN:
            covariance[suspect, suspect] += jump**2 / 8
            covariance[own, own] += jump**2 / 32 * (family != _PLAIN)
            self._contrasts = _CONTRASTS

    def _fade(self, rounds: int) -> None:
        """Skews return to the profile, so a program that once ran badly is tried again in time."""
        self._unfaded += rounds
        if self._unfaded >= _SKEW_MEMORY / 64:
            kept = np.full(len(self._state), math.exp(-self._unfaded / _SKEW_MEMORY))
            kept[_LEVEL], self._unfaded = 1, 0
            self._state *= kept
            self._covariance *= np.outer(kept, kept)
            self._covariance += np.diag((1 - kept**2) * self._prior)
