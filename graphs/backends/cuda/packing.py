"""Reorders quantised matrices into the blocks that `plugins/cuda/levels.py` describes."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from graphs import host
from graphs.backends import Progress, Recipe
from graphs.backends.cuda.tiling import TILE, ceil_div
from graphs.memory import all_weights
from graphs.models.quantize import GROUPS, Stored
from graphs.models.weights import Weight
from graphs.spec import Spec

BLOCK = 128  # inputs
_FOLDER = "packed"
_MOST_PACKERS = 8  # each holds a few copies of its matrix


def scales_of(name: str) -> str:
    return f"{name}.scales"


def padding_bytes(spec: Spec) -> int:
    """What whole blocks take beyond the stored weights."""
    total = 0
    for weight in all_weights(spec).values():
        if weight.format in GROUPS:
            outputs, inputs = weight.one_expert.shape
            blocks = weight.experts * ceil_div(outputs, TILE) * ceil_div(inputs, BLOCK)
            levels = 2 * GROUPS[weight.format]  # bytes
            total += blocks * TILE * (levels + 2 * BLOCK // GROUPS[weight.format]) - weight.nbytes
    return total


def write_packed(recipe: Recipe, progress: Progress) -> None:
    """Float matrices are used as they are stored, so the derived set holds no copy of them."""
    weights = {n: w for n, w in all_weights(recipe.spec).items() if w.format in GROUPS}

    def write(name: str) -> None:
        (recipe.folder / _FOLDER).mkdir(exist_ok=True)
        packed = pack(weights[name], recipe.weights(name))
        for part, array in zip((name, scales_of(name)), packed, strict=True):
            (recipe.folder / _FOLDER / part).write_bytes(array.data)

    with ThreadPoolExecutor(min(host.default_threads(), _MOST_PACKERS)) as packers:
        for done, _ in enumerate(packers.map(write, weights), start=1):
            progress("Packing weights", done, len(weights))


def device_weights(recipe: Recipe) -> Iterator[tuple[str, np.ndarray]]:
    """The name and the contents of every piece of memory that holds weights."""
    for name, weight in all_weights(recipe.spec).items():
        if weight.format not in GROUPS:
            yield name, recipe.weights(name).values
            continue
        for part in (name, scales_of(name)):
            yield part, np.memmap(recipe.folder / _FOLDER / part, np.uint8, "r")


def pack(weight: Weight, stored: Stored) -> tuple[np.ndarray, np.ndarray]:
    assert stored.scales is not None
    groups = BLOCK // GROUPS[weight.format]
    pairs = _blocks(stored.scales, groups, weight).view(np.uint32)
    if weight.format != "int4":
        low, high = np.split(_blocks(stored.values, BLOCK, weight).view(np.uint8), 2, axis=-1)
        values = np.left_shift(high, 8, dtype=np.uint16) | low
    else:
        stacked = _blocks(stored.values, BLOCK // 2, weight).reshape(-1, groups, 16)
        a, b, c, d = stacked.swapaxes(0, 1)
        # Byte j of a group holds its inputs 2j and 2j + 1, which go to two halfwords.
        even = [(a & 15) | (b << 4), (c & 15) | (d << 4)]
        odd = [(a >> 4) | (b & 0xF0), (c >> 4) | (d & 0xF0)]
        values = np.stack(even + odd, axis=-1)
    return np.ascontiguousarray(values), np.ascontiguousarray(pairs.swapaxes(-1, -2))


def _blocks(rows: np.ndarray, width: int, weight: Weight) -> np.ndarray:
    """[tiles, blocks, TILE, width], padded with zeros. Each gate goes beside its partner."""
    halves = rows.reshape(weight.experts, 2 if weight.gated else 1, -1, rows.shape[1])
    each = halves.swapaxes(1, 2).reshape(weight.experts, -1, rows.shape[1])
    padded = np.pad(each, ((0, 0), (0, -each.shape[1] % TILE), (0, -rows.shape[1] % width)))
    tiles = padded.reshape(-1, TILE, padded.shape[2] // width, width)
    return np.ascontiguousarray(tiles.swapaxes(1, 2))
