"""Deals a pass's attention out to programs, once for all the layers that attend alike.

A *tile* is up to HEIGHT neighbouring rows of one lane; a leaf is one by itself. A *share* is some
of a tile's splits of positions. Shares are sized from the lengths that this pass has, so one long
request is spread over the GPU, and many short ones are not cut at all.
"""

import triton
import triton.language as tl

from plugins import records
from plugins.cuda.overlap import follow
from plugins.cuda.words import ROW, record_of

# `shares` is a record whose first word counts the others. The first five are of the tile's last
# row. `split` is the share's first, and `size` the most that any of the tile's shares has. If it
# has several, they leave [splits, rows] of results in the scratch, from `parts` on.
SHARE = record_of("slot position cached entry parent row height split size parts")


@triton.jit
def reach(
    position: tl.tensor,
    cached: tl.tensor,
    entry: tl.tensor,
    parent: tl.tensor,
    height: tl.tensor,
    WHOLE: tl.constexpr,  # whether a row sees its whole block
    SEEN: tl.constexpr,  # a sliding window's positions, or None
    ANCHORED: tl.constexpr,
    FIRST_SPLIT: tl.constexpr,  # whether the first split is seen all the same
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The first and last positions in a tile's windows, and how many splits it skips and reads."""
    last = position + parent - entry if WHOLE else position
    first = position * 0
    if SEEN is not None:
        first = tl.maximum((cached if ANCHORED else position + 1 - height) + 1 - SEEN, 0)
    skipped = tl.maximum(first // records.SPLIT - (1 if FIRST_SPLIT else 0), 0)
    return first, last, skipped, last // records.SPLIT + 1 - skipped


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _field(rows: tl.tensor, row: tl.tensor, count: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    return tl.load(rows + row * ROW.words + WORD, (row >= 0) & (row < count), -1)


@triton.jit
def _continues(rows: tl.tensor, row: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether each row is the next of the same chain as the one before it."""
    same = _field(rows, row, count, ROW.slot) == _field(rows, row - 1, count, ROW.slot)
    return same & (_field(rows, row, count, ROW.parent) >= _field(rows, row, count, ROW.entry) - 1)


@triton.jit
def _tiles(
    rows: tl.tensor,
    row: tl.tensor,
    count: tl.tensor,
    chain: tl.tensor,  # where the chain began that the row before these is in
    HEIGHT: tl.constexpr,
    WHOLE: tl.constexpr,
    SEEN: tl.constexpr,
    ANCHORED: tl.constexpr,
    FIRST_SPLIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The height and splits of the tile that each row ends, if any; and the next `chain`."""
    began = tl.associative_scan(tl.where(_continues(rows, row, count), chain, row), 0, _larger)
    height = (row - began) % HEIGHT + 1
    ends = (height == HEIGHT) | ~_continues(rows, row + 1, count)
    _, _, _, splits = reach(
        _field(rows, row, count, ROW.position),
        _field(rows, row, count, ROW.cached),
        _field(rows, row, count, ROW.entry),
        _field(rows, row, count, ROW.parent),
        height,
        WHOLE,
        SEEN,
        ANCHORED,
        FIRST_SPLIT,
    )
    live = _field(rows, row, count, ROW.slot) >= 0
    return height, tl.where(live & ends, splits, 0), tl.max(began, 0)


@triton.jit
def share_out(
    rows: tl.tensor,
    shares: tl.tensor,
    count: tl.tensor,
    wanted: tl.tensor,  # shares, which would fill the GPU. There are at most so many extra
    room: tl.tensor,  # in the scratch, for the results of so many splits of a row
    HEIGHT: tl.constexpr,
    WHOLE: tl.constexpr,
    SEEN: tl.constexpr,
    ANCHORED: tl.constexpr,
    FIRST_SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: one."""
    follow(OVERLAP)
    work, chain = count * 0, count * 0
    for start in range(0, count, BLOCK):
        row = start + tl.arange(0, BLOCK)
        height, splits, chain = _tiles(
            rows, row, count, chain, HEIGHT, WHOLE, SEEN, ANCHORED, FIRST_SPLIT
        )
        work += tl.sum(splits, 0)

    dealt, taken, chain = count * 0, count * 0, count * 0
    for start in range(0, count, BLOCK):
        row = start + tl.arange(0, BLOCK)
        height, splits, chain = _tiles(
            rows, row, count, chain, HEIGHT, WHOLE, SEEN, ANCHORED, FIRST_SPLIT
        )
        size = tl.maximum(tl.cdiv(work, wanted), 1)
        needs = tl.where(splits > size, splits * height, 0)
        parts = taken + tl.cumsum(needs, 0) - needs
        size = tl.where(parts + needs <= room, size, tl.maximum(splits, 1))
        sharers = tl.cdiv(splits, size)
        first = shares + (1 + dealt + tl.cumsum(sharers, 0) - sharers) * SHARE.words
        slot, cached = _field(rows, row, count, ROW.slot), _field(rows, row, count, ROW.cached)
        entry, parent = _field(rows, row, count, ROW.entry), _field(rows, row, count, ROW.parent)
        position = _field(rows, row, count, ROW.position)
        for sharer in range(tl.max(sharers, 0)):
            share, exists = first + sharer * SHARE.words, sharer < sharers
            tl.store(share + SHARE.slot, slot, exists)
            tl.store(share + SHARE.position, position, exists)
            tl.store(share + SHARE.cached, cached, exists)
            tl.store(share + SHARE.entry, entry, exists)
            tl.store(share + SHARE.parent, parent, exists)
            tl.store(share + SHARE.row, row, exists)
            tl.store(share + SHARE.height, height, exists)
            tl.store(share + SHARE.split, sharer * size, exists)
            tl.store(share + SHARE.size, size, exists)
            tl.store(share + SHARE.parts, parts, exists)
        dealt += tl.sum(sharers, 0)
        taken += tl.sum(needs, 0)
    tl.store(shares, dealt)
