"""The product of a tile of pairs and their one expert. No pair's sum depends on the others."""

import triton
import triton.language as tl

from plugins.cuda.activation import gated, is_gated
from plugins.cuda.levels import TILE
from plugins.cuda.overlap import follow
from plugins.cuda.product import multiply


@triton.jit
def experts(
    members: tl.tensor,
    routes: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    FAN: tl.constexpr,  # pairs that read one row of `x`
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,  # the width of `out`
    END: tl.constexpr,
    LIMIT: tl.constexpr,
    SPAN: tl.constexpr,  # the inputs, in whole steps
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    FORMAT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: tiles of pairs, tiles of outputs. Programs that share weights start together."""
    follow(OVERLAP)
    first = tl.load(members + tl.program_id(0) * ROWS)
    if first < 0:
        return
    expert = tl.load(routes + first).to(tl.int64)
    pair = tl.load(members + tl.program_id(0) * ROWS + tl.arange(0, ROWS))
    live, tile, lane = pair >= 0, tl.program_id(1), tl.arange(0, TILE)
    HALVES: tl.constexpr = 2 if is_gated(END) else 1
    output = tile * (TILE // HALVES) + lane // HALVES
    weight_row = (expert * HALVES + lane % HALVES) * OUTPUTS + output
    inputs = x + tl.where(live, pair, 0) // FAN * INPUTS
    source = weight_row if scales is None else expert * tl.num_programs(1) + tile + lane // TILE
    y = multiply(
        weight,
        scales,
        source,
        output < OUTPUTS,
        inputs,
        live,
        0,
        INPUTS,
        SPAN,
        1,
        STEP,
        STAGES,
        FORMAT,
    )
    if bias is not None:
        y += tl.load(bias + weight_row, output < OUTPUTS, 0.0)[None, :]
    if is_gated(END):
        y = gated(y, END, LIMIT)
    column = (tile * (TILE // HALVES) + tl.arange(0, TILE // HALVES))[None, :]
    mask = live[:, None] & (column < OUTPUTS)
    tl.store(out + pair[:, None] * OUTPUTS + column, y.to(out.dtype.element_ty), mask)
