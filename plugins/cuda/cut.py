"""Finds the least score that min-p, top-k and top-p keep, with no sort.

A threshold is built bit by bit, which takes 32 sums over the scores searched. So the search runs
first over the maxima of small groups, which bound the threshold from below; then the few scores
above that bound are collected in one pass, and searched exactly.
"""

import triton
import triton.language as tl

from plugins.cuda.words import REQUEST, load_float

LOWEST = tl.constexpr(-3.4028234663852886e38)  # keeps every score but minus infinity


@triton.jit
def _weigh(x: tl.tensor, top: tl.tensor, by_mass: tl.tensor) -> tl.tensor:
    return tl.where(by_mass, tl.exp(x - top), 1.0)


@triton.jit
def _load_tile(
    values: tl.tensor, start: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    at = start + tl.arange(0, TILE)
    return tl.load(values + at, at < count, -float("inf"), cache_modifier=".cg")


@triton.jit
def _weight_above(
    values: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    cut: tl.tensor,
    top: tl.tensor,
    by_mass: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """For each place of a tile, the weight of the values from `start` that are at least `cut`."""
    weight = tl.zeros((TILE,), tl.float32)
    for tile in range(start, count, TILE):
        x = _load_tile(values, tile, count, TILE)
        weight += tl.where(x >= cut, _weigh(x, top, by_mass), 0.0)
    return weight


@triton.jit
def _from_key(key: tl.tensor) -> tl.tensor:
    """The float that has this rank among all floats, the key being read as unsigned."""
    return tl.where(key < 0, key & 0x7FFFFFFF, ~key).to(tl.float32, bitcast=True)


@triton.jit
def _threshold(
    values: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    goal: tl.tensor,
    top: tl.tensor,
    by_mass: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The greatest t such that the values at or above t weigh `goal`, but at least `floor`."""
    x = _load_tile(values, 0, count, TILE)  # nearly always all of them, and held in registers
    weights = _weigh(x, top, by_mass)
    key = tl.zeros((), tl.int32)
    for bit in range(32):
        trial = key | (tl.full((), 1, tl.int32) << (31 - bit))
        cut = _from_key(trial)
        rest = _weight_above(values, TILE, count, cut, top, by_mass, TILE)
        enough = tl.sum(tl.where(x >= cut, weights, 0.0) + rest, 0) >= goal
        key = tl.where(enough | (cut <= floor), trial, key)
    return tl.maximum(_from_key(key), floor)


@triton.jit
def _collect(
    scores: tl.tensor, floor: tl.tensor, kept: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Copies the scores at or above `floor` to `kept`, in order, and returns their number."""
    count = tl.zeros((), tl.int32)
    ahead = _load_tile(scores, 0, VOCAB, TILE)
    for start in range(0, VOCAB, TILE):
        x, ahead = ahead, _load_tile(scores, start + TILE, VOCAB, TILE)
        chosen = (x >= floor).to(tl.int32)
        found = tl.sum(chosen, 0)
        if found > 0:
            tl.store(kept + count + tl.cumsum(chosen, 0) - 1, x, chosen != 0)
            count += found
    tl.debug_barrier()  # other threads read them next
    return count


@triton.jit
def find_cut(
    request: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    kept: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,  # the sum of exp(score - top) over the whole row
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The cut, and the mass at or above it."""
    min_p, top_p = load_float(request + REQUEST.min_p), load_float(request + REQUEST.top_p)
    top_k = tl.load(request + REQUEST.top_k).to(tl.float32)
    cut = tl.where(min_p > 0, top + tl.log(min_p), LOWEST)
    if (min_p > 0) | (top_k > 0) | (top_p < 1):
        floor = cut
        if (top_k > 0) | (min_p == 0):
            # A little more than top-p needs, so that rounding cannot put the bound too high.
            goal = tl.where(top_k > 0, top_k, top_p * mass * 1.001)
            floor = _threshold(maxima, GROUPS, cut, goal, top, top_k == 0, TILE)
        count = _collect(scores, floor, kept, VOCAB, TILE)
        cut = floor
        if top_k > 0:
            cut = _threshold(kept, count, cut, top_k, top, top_k == 0, TILE)
        if (top_k > 0) | (min_p > 0):
            mass = tl.sum(_weight_above(kept, 0, count, cut, top, True, TILE), 0)
        if top_p < 1:
            # The top token weighs 1, so any goal up to 1 keeps it and nothing else.
            cut = _threshold(kept, count, cut, tl.maximum(top_p * mass, 0.5), top, True, TILE)
            mass = tl.sum(_weight_above(kept, 0, count, cut, top, True, TILE), 0)
    return cut, mass
