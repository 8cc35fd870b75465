"""A tensor-core matrix product for few rows, with the norm and the ending fused in.

The weights are the tall operand and the rows the short one, since tensor cores take 64 by 16 but
not 16 by 64. A matrix with too few tiles to fill the GPU is split along its inputs, at points that
depend on its shape alone, and the last program to finish a tile adds the splits in order.
"""

import triton
import triton.language as tl

from plugins.cuda.arrival import arrives_last
from plugins.cuda.norm import inverse_rms, ordered_sum
from plugins.cuda.words import ENDING, ROW


@triton.jit
def _multiply(
    weights: tl.tensor,
    weight_mask: tl.tensor,
    inputs: tl.tensor,
    input_mask: tl.tensor,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """This program's split of the product, as [rows, outputs]."""
    index = tl.program_id(2) * SPAN + tl.arange(0, STEP)
    total = tl.zeros((weights.shape[0], inputs.shape[0]), tl.float32)
    for _ in range(SPAN // STEP):
        w_mask, x_mask = weight_mask[:, None], input_mask[None, :]
        if INPUTS % SPAN != 0:
            w_mask, x_mask = w_mask & (index < INPUTS)[None, :], x_mask & (index < INPUTS)[:, None]
        w = tl.load(weights[:, None] + index[None, :], w_mask, 0.0)
        x = tl.load(inputs[None, :] + index[:, None], x_mask, 0.0)
        total = tl.dot(w.to(x.dtype), x, total, input_precision=PRECISION)
        index += STEP
    return tl.trans(total)


@triton.jit
def linear(
    rows: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    squares: tl.tensor,  # read if there is an EPS, written by the ADD ending
    next_gain: tl.tensor,
    next_x: tl.tensor,
    partials: tl.tensor,  # [tiles, SPLITS, ROWS, TILE]
    arrivals: tl.tensor,
    count: tl.tensor,
    every: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,  # the width of `out`
    END: tl.constexpr,
    EPS: tl.constexpr,
    SQUARES: tl.constexpr,
    SPLITS: tl.constexpr,
    SPAN: tl.constexpr,  # inputs to a split
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Grid: row tiles, output tiles, splits. Programs that share weights start together."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    source, counted = (row + 1) * every - 1, row < count
    tile, lane = tl.program_id(1), tl.arange(0, TILE)
    if ENDING.swiglu == END:
        # Each gate sits beside its partner, so one accumulator serves both.
        output = tile * (TILE // 2) + lane // 2
        weight_row = output + lane % 2 * OUTPUTS
    else:
        output = tile * TILE + lane
        weight_row = output
    exists = output < OUTPUTS

    # Padding is multiplied too, so that the first loads wait for nothing. Rows never mix.
    weights = weight + weight_row.to(tl.int64) * INPUTS
    y = _multiply(weights, exists, x + source * INPUTS, counted, INPUTS, SPAN, STEP, PRECISION)
    live = tl.load(rows + source * ROW.words + ROW.slot, counted, -1) >= 0

    if SPLITS > 1:
        shared = tl.program_id(0) * tl.num_programs(1) + tile
        parts = (
            partials + (shared * SPLITS * ROWS + tl.arange(0, ROWS)[:, None]) * TILE + lane[None, :]
        )
        tl.store(parts + tl.program_id(2) * (ROWS * TILE), y, live[:, None])
        if not arrives_last(arrivals + shared, SPLITS):
            return
        y = tl.load(parts, live[:, None], 0.0, cache_modifier=".cg")
        for split in tl.static_range(1, SPLITS):
            y += tl.load(parts + split * (ROWS * TILE), live[:, None], 0.0, cache_modifier=".cg")

    if EPS is not None:
        y *= inverse_rms(squares, source, live, INPUTS, EPS, TILE, SQUARES)[:, None]
    if bias is not None:
        y += tl.load(bias + weight_row, exists, 0.0)[None, :]

    if ENDING.swiglu == END:
        gate, up = tl.split(tl.reshape(y, (ROWS, TILE // 2, 2)))
        column = (tile * (TILE // 2) + tl.arange(0, TILE // 2))[None, :]
        gated = (gate / (1 + tl.exp(-gate)) * up).to(out.dtype.element_ty)
        tl.store(out + row[:, None] * OUTPUTS + column, gated, live[:, None] & (column < OUTPUTS))
    else:
        at, mask = row[:, None] * OUTPUTS + output[None, :], live[:, None] & exists[None, :]
        if ENDING.add == END:
            y += tl.load(out + at, mask, 0.0)
            gained = y * tl.load(next_gain + output, exists, 0.0)[None, :]
            tl.store(next_x + at, gained.to(next_x.dtype.element_ty), mask)
            tl.store(squares + row * SQUARES + tile, ordered_sum(y * y, TILE), live)
            # A small tile may be held by several warps at once; all must have read it by now.
            tl.debug_barrier()
        tl.store(out + at, y, mask)
