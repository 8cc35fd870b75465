"""Looks up each row's token, and readies it for the first norm."""

import triton
import triton.language as tl

from plugins.cuda.levels import BLOCK, group_levels, group_scales, group_size, load_block
from plugins.cuda.norm import store_residual
from plugins.cuda.overlap import follow
from plugins.cuda.words import ROW


@triton.jit
def embed(
    rows: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    next_norm: tl.tensor,
    next_x: tl.tensor,
    squares: tl.tensor,
    FORMAT: tl.constexpr,
    SCALE: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE: tl.constexpr,
    SQUARES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: rows."""
    follow(OVERLAP)
    row = tl.program_id(0)
    if tl.load(rows + row * ROW.words + ROW.slot) < 0:
        return
    token = tl.load(rows + row * ROW.words + ROW.token).to(tl.int64)
    column = tl.arange(0, SQUARES)[:, None] * TILE + tl.arange(0, TILE)[None, :]
    inside = column < HIDDEN
    if scales is None:
        x = tl.load(table + token * HIDDEN + column, inside, 0.0).to(tl.float32)
    else:
        GROUP: tl.constexpr = group_size(FORMAT)
        held = tl.where(inside, column, 0)
        block = token // TILE * tl.cdiv(HIDDEN, BLOCK) + held // BLOCK
        group, lane = held % BLOCK // GROUP, token % TILE
        words = load_block(table, block, lane, held % GROUP, FORMAT) >> (group * (GROUP // 8))
        x = group_levels(words.to(tl.int16), FORMAT, 0).to(tl.float32)
        x = tl.where(inside, x * group_scales(scales, block, group, lane, FORMAT), 0.0)
    if SCALE != 1:
        x *= SCALE
    store_residual(x, out, next_norm, next_x, squares, HIDDEN)
