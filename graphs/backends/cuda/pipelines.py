"""The ways in which a program of a product may walk its inputs, for the tuner to choose among."""

from typing import NamedTuple

from graphs.backends.cuda import tiling
from graphs.backends.cuda.tiling import TILE
from graphs.models.quantize import GROUPS
from graphs.models.weights import Weight

_SHARED_KB = {"sm_80": 163, "sm_90": 227, "sm_100": 227}  # to a program
_LEAST_SHARED_KB = 99  # of GeForce cards
_MOST_SPLIT_SUMS = 64  # to a thread


class Pipeline(NamedTuple):
    """None should change the bits."""

    rows: int
    width: int
    step: int
    stages: int
    warps: int = 4
    alone: bool = False  # whether it sums all the splits, for which it needs a second accumulator
    resident: int = 1  # programs that must fit in an SM's registers together

    @property
    def name(self) -> str:
        name = f"{self.rows}x{self.width}-step{self.step}-stages{self.stages}-warps{self.warps}"
        return name + "-alone" * self.alone + f"-resident{self.resident}" * (self.resident > 1)


# By the most rows that they are for, the likeliest winner first.
_TALLEST = [
    Pipeline(128, 256, 64, 4, 8),
    Pipeline(128, 128, 64, 5, 8, alone=True),
    Pipeline(128, 128, 64, 3, 8, alone=True),
]
_BF16 = {
    8: [Pipeline(8, 64, 128, 6)],
    16: [],
    32: [Pipeline(32, 64, 128, 4)],
    64: [Pipeline(64, 64, 128, 3), Pipeline(64, 64, 64, 4)],
    128: [
        Pipeline(64, 64, 64, 4),
        Pipeline(64, 64, 128, 4, alone=True),
        Pipeline(128, 128, 64, 4, 8),
    ],
    256: [
        Pipeline(128, 256, 64, 4, 8),
        Pipeline(64, 128, 64, 4, alone=True),
        Pipeline(128, 64, 128, 4, 8, alone=True),
    ],
    512: [*_TALLEST[:2], Pipeline(64, 128, 64, 4, alone=True)],
    1536: _TALLEST,
    4096: _TALLEST,
}
_WIDER_FLOATS = {32: [], 4096: [Pipeline(64, 64, 64, 3)]}
_LEVELS = {
    8: [
        Pipeline(8, 64, 256, 4, 2),
        Pipeline(8, 64, 256, 3, resident=4),
        Pipeline(8, 64, 128, 4, resident=4),
    ],
    16: [Pipeline(16, 64, 256, 4)],
    32: [Pipeline(32, 64, 128, 4), Pipeline(32, 128, 128, 4, 8)],
    4096: [Pipeline(32, 128, 128, 3, 8), Pipeline(32, 64, 128, 4)],  # 64 rows would spill
}


def usual(weight: Weight) -> Pipeline:
    """The default. It is the same for every count of rows, so equal bits need no luck."""
    return Pipeline(16, TILE, 64 if weight.format in ("fp16", "fp32") else 128, 4)


def offered(weight: Weight, count: int, arch: str) -> tuple[int, list[Pipeline]]:
    """The most rows that they are for, and the choices, beginning with the default."""
    floats = _BF16 if weight.format == "bf16" else _WIDER_FLOATS
    table = _LEVELS if weight.format in GROUPS else floats
    height = min((rows for rows in table if rows >= count), default=max(table))
    if weight.shape[0] * weight.shape[1] < tiling.LEAST_TUNED:
        return height, [usual(weight)]
    product = tiling.product(weight)
    fitting = [
        one._replace(alone=one.alone and product.splits > 1)
        for one in table[height]
        if product.span % one.step == 0 and _fits(one, weight, arch)
    ]
    return height, [*dict.fromkeys([usual(weight), *fitting])]


def _fits(one: Pipeline, weight: Weight, arch: str) -> bool:
    """In registers, and in shared memory. Adding splits takes as many registers as summing one."""
    sums = one.rows * one.width // (32 * one.warps)
    if sums > _MOST_SPLIT_SUMS and tiling.product(weight).splits > 1:
        return False
    weights = one.width * weight.nbytes / (weight.shape[0] * weight.shape[1])
    inputs = one.rows * (4 if weight.format in ("fp16", "fp32") else 2)
    return (
        one.stages * one.step * (weights + inputs) <= _SHARED_KB.get(arch, _LEAST_SHARED_KB) << 10
    )
