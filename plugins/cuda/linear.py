"""A tensor-core matrix product, with the norm and the epilogue fused in.

A matrix with too few tiles to fill the GPU is split along its inputs, at points that depend on its
shape alone, and the splits are added in order. For few rows each split has a program, and the last
to finish adds them. For many rows one program may do them all, which gives the same bits.
"""

import triton
import triton.language as tl

from plugins.cuda.activation import gated, is_gated, swish
from plugins.cuda.arrival import arrives_last
from plugins.cuda.levels import BLOCK, TILE, group_size
from plugins.cuda.norm import inverse_rms, load_squares, ordered_sum
from plugins.cuda.overlap import follow, leave, prefetch
from plugins.cuda.product import multiply
from plugins.cuda.words import EPILOGUE, ROW


@triton.jit
def _prefetch_weights(
    weight: tl.tensor,
    scales: tl.tensor,
    weight_row: tl.tensor,
    exists: tl.tensor,
    ahead: tl.tensor,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """The first `ahead` inputs of this program's weights."""
    first = tl.program_id(2) * SPAN
    inputs = tl.where(tl.program_id(0) == 0, tl.minimum(tl.minimum(ahead, SPAN), INPUTS - first), 0)
    BYTES: tl.constexpr = weight.dtype.element_ty.primitive_bitwidth // 8
    thread = tl.arange(0, 2 * TILE)  # one request each; a smaller tensor would be asked for twice
    if scales is not None:
        LEVELS: tl.constexpr = TILE * group_size(FORMAT)
        SCALES: tl.constexpr = TILE * BLOCK // group_size(FORMAT) // 2
        block = (tl.program_id(1) * tl.cdiv(INPUTS, BLOCK) + first // BLOCK + thread).to(tl.int64)
        prefetch(weight + block * LEVELS, tl.where(thread * BLOCK < inputs, LEVELS * BYTES, 0))
        prefetch(scales + block * SCALES, tl.where(thread * BLOCK < inputs, SCALES * 4, 0))
    elif INPUTS % 16 == 0:
        half = tl.arange(0, 2)[None, :] * (inputs // 2)
        starts = weight + weight_row.to(tl.int64)[:, None] * INPUTS + first + half
        prefetch(starts, tl.where(exists[:, None], inputs // 2 * BYTES, 0))


@triton.jit
def _outputs(
    lane: tl.tensor, OUTPUTS: tl.constexpr, END: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each column's output, its row of the matrix, and whether it has one."""
    if is_gated(END):
        # Each gate sits beside its partner, so one accumulator serves both.
        output = lane // 2
        weight_row = output + lane % 2 * OUTPUTS
    else:
        output = lane
        weight_row = output
    return output, weight_row, output < OUTPUTS


@triton.jit
def _tile_of(y: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    HALF: tl.constexpr = y.shape[1] // 2
    if y.shape[1] == TILE:
        tile = y
    else:
        left, right = tl.split(tl.permute(tl.reshape(y, (y.shape[0], 2, HALF)), (0, 2, 1)))
        tile = _tile_of(left if INDEX < HALF // TILE else right, INDEX % (HALF // TILE))
    return tile


@triton.jit
def linear(
    rows: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,  # None if cuBLAS has already left the product in `partials`
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    squares: tl.tensor,  # read if there is an EPS, written if there is a `next_norm`
    next_norm: tl.tensor,
    next_x: tl.tensor,
    partials: tl.tensor,  # [rows, SPLITS, outputs in whole programs]
    arrivals: tl.tensor,
    count: tl.tensor,
    sparse: tl.tensor,  # whether whole tiles of padding are likely
    ahead: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,  # the width of `out`
    END: tl.constexpr,
    LIMIT: tl.constexpr,
    SCALE: tl.constexpr,
    EPS: tl.constexpr,
    SQUARES: tl.constexpr,
    SPLITS: tl.constexpr,  # programs that share a tile
    SPANS: tl.constexpr,  # that each of them sums
    SPAN: tl.constexpr,  # inputs
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,  # columns to a program, in whole tiles
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    FORMAT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: rows, columns, splits. Programs that share weights start together."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    counted = row < count
    # Not a constant, so that both kinds of program get their bits from one cubin.
    if sparse != 0:
        slots = tl.load(rows + row * ROW.words + ROW.slot, counted, -1, cache_modifier=".cg")
        if tl.max(slots, 0) < 0:
            leave(OVERLAP)
            return
    COLUMNS: tl.constexpr = OUTPUTS * (2 if is_gated(END) else 1)
    lane = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    output, weight_row, exists = _outputs(lane, OUTPUTS, END)
    if OVERLAP and weight is not None and WIDTH == TILE:
        _prefetch_weights(weight, scales, weight_row, exists, ahead, INPUTS, SPAN, FORMAT)
    follow(OVERLAP)

    # What the epilogue needs is asked for now, if registers allow, and arrives during the product.
    # So that no load waits for another, padding is multiplied too. Rows never mix.
    EARLY: tl.constexpr = ROWS <= 16 and WIDTH == TILE
    ADDS: tl.constexpr = EPILOGUE.add == END or EPILOGUE.add_silu == END
    if EARLY:
        slot = tl.load(rows + row * ROW.words + ROW.slot, counted, -1)
    if EARLY and EPS is not None:
        sums = load_squares(squares, row, counted, INPUTS, TILE, SQUARES)
    if EARLY and ADDS:
        at = row[:, None] * OUTPUTS + output[None, :]
        residual = tl.load(out + at, counted[:, None] & exists[None, :], 0.0)
    if EARLY and next_norm is not None:
        norm = tl.load(next_norm + output, exists, 0.0)

    if weight is None:
        at = row[:, None] * COLUMNS + weight_row[None, :]
        product = tl.load(partials + at, counted[:, None] & exists[None, :], 0.0)
    else:
        source = weight_row if scales is None else tl.minimum(lane, COLUMNS - 1) // TILE
        inputs, first = x + row * INPUTS, tl.program_id(2) * SPAN
        product = multiply(
            weight,
            scales,
            source,
            exists,
            inputs,
            counted,
            first,
            INPUTS,
            SPAN,
            SPANS,
            STEP,
            STAGES,
            FORMAT,
        )
    if not EARLY:
        slot = tl.load(rows + row * ROW.words + ROW.slot, counted, -1)
    live = slot >= 0

    PADDED: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH * WIDTH
    if SPLITS > 1:
        parts = partials + row[:, None] * (SPLITS * PADDED)
        tl.store(parts + tl.program_id(2) * PADDED + lane[None, :], product, live[:, None])
        counter = arrivals + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        if not arrives_last(counter, SPLITS):
            return
    if EPS is not None:
        if not EARLY:
            sums = load_squares(squares, row, counted, INPUTS, TILE, SQUARES)
        inverse = inverse_rms(sums, INPUTS, EPS)[:, None]

    # A tile at a time, or its temporaries would not fit beside a wide accumulator.
    for index in tl.static_range(WIDTH // TILE):
        tile = tl.program_id(1) * (WIDTH // TILE) + index
        lane = tile * TILE + tl.arange(0, TILE)
        output, weight_row, exists = _outputs(lane, OUTPUTS, END)
        if SPLITS > 1:
            y = tl.load(parts + lane[None, :], live[:, None], 0.0, cache_modifier=".cg")
            for split in tl.static_range(1, SPLITS):
                at = split * PADDED + lane[None, :]
                y += tl.load(parts + at, live[:, None], 0.0, cache_modifier=".cg")
        else:
            y = _tile_of(product, index)
        if EPS is not None:
            y *= inverse
        if bias is not None:
            y += tl.load(bias + weight_row, exists, 0.0)[None, :]
        if SCALE != 1:
            y *= SCALE

        if is_gated(END):
            column = (tile * (TILE // 2) + tl.arange(0, TILE // 2))[None, :]
            result, mask = gated(y, END, LIMIT), live[:, None] & (column < OUTPUTS)
            tl.store(out + row[:, None] * OUTPUTS + column, result.to(out.dtype.element_ty), mask)
        else:
            at, mask = row[:, None] * OUTPUTS + output[None, :], live[:, None] & exists[None, :]
            if EPILOGUE.add_silu == END:
                y = swish(y, y)
            if EPILOGUE.softcap == END:
                y = LIMIT - 2 * LIMIT / (tl.exp(y * (2 / LIMIT)) + 1)
            if ADDS:
                y += residual if EARLY else tl.load(out + at, mask, 0.0)
            if next_norm is not None:
                if not EARLY:
                    norm = tl.load(next_norm + output, exists, 0.0)
                tl.store(next_x + at, (y * norm[None, :]).to(next_x.dtype.element_ty), mask)
                summed = live & (tile * TILE < OUTPUTS)
                tl.store(squares + row * SQUARES + tile, ordered_sum(y * y, TILE), summed)
            if ADDS:
                # A small tile may be held by several warps at once; all must have read it by now.
                tl.debug_barrier()
            tl.store(out + at, y, mask)
