"""How work is cut into programs. What decides the order of a sum depends on shapes alone."""

from typing import NamedTuple

from graphs.weights import Weight

TILE = 64  # outputs to a program of a matrix product
QUERIES = 16  # to a program of attention
ROPE_HEADS = 8
GROUPS = 32  # maxima that each block of the vocabulary offers to the search for a cut
FINDINGS = 6  # numbers in a block's summary

_PROGRAMS = 264  # two for each SM of the largest GPUs, which is what saturates their memory
_LEAST_SPAN = 512  # a shorter split spends its time filling the pipeline


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Product(NamedTuple):
    columns: int  # tiles of outputs
    splits: int  # decides the bits, as does `span`
    span: int
    rows: int
    step: int
    stages: int


def product(weight: Weight, tall: bool) -> Product:
    outputs, inputs = weight.shape
    columns = ceil_div(outputs, TILE)
    most = max(1, min(8, _PROGRAMS // columns, inputs // _LEAST_SPAN))
    span = ceil_div(inputs, 128 * most) * 128
    # All of these stay within the 99 KB of shared memory that GeForce cards give a program.
    step = (128 if weight.format == "bf16" else 64) // (2 if tall else 1)
    return Product(columns, ceil_div(inputs, span), span, 64 if tall else 16, step, stages=4)


def attention_sharers(programs: int, splits: int) -> int:
    """How many programs share each query tile's splits. It never changes the bits."""
    return max(1, min(splits, 32, 2 * _PROGRAMS // programs))


class Blocks(NamedTuple):
    size: int
    number: int
    slots: int  # the number, rounded up to a power of two
    search_tile: int


def vocabulary(vocab: int) -> Blocks:
    padded = max(2 * GROUPS, power_of_two(vocab))
    size = min(2048, padded)
    count = ceil_div(vocab, size)
    return Blocks(size, count, power_of_two(count), min(4096, padded))
