"""How work is cut into programs. What decides the order of a sum depends on shapes alone."""

from typing import NamedTuple

from graphs.models.weights import Weight

TILE = 64  # outputs of a matrix product that are stored, and normed, together
TALLEST, WIDEST = 128, 256  # rows and outputs to one of its programs
PARTS_BYTES = 256 << 20  # of scratch, for attention's splits. A pass that needs more fills the GPU
SHARE_WORDS = 10  # of a record in `plugins/cuda/shares.py`
ROPE_HEADS = 8
PAIRS = 16  # of rows and one expert, to a program of its product
GROUPS = 32  # maxima that each block of the vocabulary offers to the search for a cut
FINDINGS = 6  # numbers in a block's summary
LEAST_TUNED = 1 << 18  # weights; a smaller matrix costs one launch, however it is tiled

_PROGRAMS = 264  # two for each SM of the largest GPUs, which is what saturates their memory
_LEAST_SPAN = 512  # a shorter split spends its time filling the pipeline
_PREFETCHED_BYTES = 16 << 20  # of a matrix: more would push what came first out of L2


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Product(NamedTuple):
    columns: int  # tiles of outputs
    splits: int  # decides the bits, as does `span`
    span: int
    ahead: int  # inputs that a program prefetches


def product(weight: Weight) -> Product:
    outputs, inputs = weight.shape
    columns = ceil_div(outputs, TILE)
    most = max(1, min(8, _PROGRAMS // columns, inputs // _LEAST_SPAN))
    span = ceil_div(inputs, 128 * most) * 128
    ahead = min(span, span * _PREFETCHED_BYTES // weight.nbytes // 128 * 128)
    return Product(columns, ceil_div(inputs, span), span, ahead)


def pair_tiles(pairs: int, experts: int) -> int:
    """The most that any routing needs. Each expert opens a tile with its first pair."""
    touched = min(pairs, experts)
    return touched + (pairs - touched) // PAIRS


class Attending(NamedTuple):
    queries: int  # to a program
    block: int  # positions to a step; decides the bits, as do `queries` and `warps`
    warps: int
    stages: int


def attending(padded_dim: int, arch: str, plain: bool) -> Attending:
    """The widest step that spills no registers. All but `plain` causal fp16 needs more of them."""
    if padded_dim > 128:  # two sums of 64 such queries would not fit
        return Attending(16, 8192 // padded_dim, 8, 3)
    if padded_dim < 128:
        return Attending(64, 64 if plain or arch == "sm_90" else 32, 4, 3)
    if arch == "sm_90":
        return Attending(64, 64, 4, 3) if plain else Attending(64, 32, 4, 4)
    # Without warpgroup products, keys and values pass through registers too.
    return Attending(64, 32, 8, 3)


def query_tiles(rows: int, lanes: int, height: int) -> int:
    """The most that these rows can need, however `lanes` share them."""
    lanes = min(lanes, rows)  # each opens a tile with its first row
    return lanes + (rows - lanes) // height


def shares(across: int) -> int:
    """How many fill the GPU, if each takes so many programs. It never changes the bits."""
    return max(1, min(64, _PROGRAMS // across))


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
