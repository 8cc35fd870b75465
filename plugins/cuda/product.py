"""The main loop of a matrix product: one program's spans of inputs, as [rows, outputs]."""

import triton
import triton.language as tl

from plugins.cuda.levels import BLOCK, TILE, group_levels, group_scales, group_size, load_block


@triton.jit
def _add_floats(
    total: tl.tensor,
    weights: tl.tensor,
    weight_mask: tl.tensor,
    inputs: tl.tensor,
    input_mask: tl.tensor,
    index: tl.tensor,
    within: tl.tensor,  # None if no index is past the end
    TALL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    w_mask, x_mask = weight_mask[:, None], input_mask[:, None]
    if within is not None:
        w_mask, x_mask = w_mask & within[None, :], x_mask & within[None, :]
    x = tl.load(inputs[:, None] + index[None, :], x_mask, 0.0)
    w = tl.load(weights[:, None] + index[None, :], w_mask, 0.0).to(x.dtype)
    if TALL:
        total = tl.dot(x, tl.trans(w), total, input_precision=PRECISION)
    else:
        total = tl.dot(w, tl.trans(x), total, input_precision=PRECISION)
    return total


@triton.jit
def _add_levels(
    total: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    first_block: tl.tensor,  # of each output's tile
    inputs: tl.tensor,
    input_mask: tl.tensor,
    block: tl.tensor,
    INPUTS: tl.constexpr,
    RAGGED: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Levels are exact in bf16, and each group's sum is scaled in fp32, so no weight is rounded."""
    GROUP: tl.constexpr = group_size(FORMAT)
    lane, within = tl.arange(0, total.shape[0]) % TILE, tl.arange(0, GROUP)
    # Past the end, the last block meets zeros.
    at = first_block + (tl.minimum(block, (INPUTS - 1) // BLOCK) if RAGGED else block)
    words = load_block(weight, at[:, None], lane[:, None], within[None, :], FORMAT)
    for group in tl.static_range(BLOCK // GROUP):
        index, x_mask = block * BLOCK + group * GROUP + within, input_mask[None, :]
        if RAGGED:
            x_mask = x_mask & (index < INPUTS)[:, None]
        x = tl.load(inputs[None, :] + index[:, None], x_mask, 0.0)
        scale = group_scales(scales, at, group, lane, FORMAT)
        total = tl.fma(tl.dot(group_levels(words, FORMAT, group), x), scale[:, None], total)
    return total


@triton.jit
def multiply(
    weight: tl.tensor,
    scales: tl.tensor,
    weight_row: tl.tensor,  # of each output; for a quantised matrix, the tile that it is in
    weight_mask: tl.tensor,
    inputs: tl.tensor,  # where each row's begin
    input_mask: tl.tensor,
    first: tl.tensor,  # input
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS: tl.constexpr,  # each is summed by itself, and they are added in order
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Tensor cores take 64 by 16 but not 16 by 64, so unless rows are many the weights go first."""
    ROWS: tl.constexpr = inputs.shape[0]
    WIDTH: tl.constexpr = weight_row.shape[0]
    TALL: tl.constexpr = scales is None and ROWS >= 64 and FORMAT != "fp32"  # its passes would swap
    RAGGED: tl.constexpr = INPUTS % SPAN != 0
    PRECISION: tl.constexpr = "tf32x3" if FORMAT == "fp32" else "tf32"
    part = tl.zeros((ROWS, WIDTH) if TALL else (WIDTH, ROWS), tl.float32)
    total = part
    weights = weight + weight_row.to(tl.int64) * INPUTS
    blocks = weight_row.to(tl.int64) * ((INPUTS + BLOCK - 1) // BLOCK)
    # Naming the stages here makes Triton pipeline the scales too, though they feed no product.
    for step in tl.range(SPANS * SPAN // STEP, num_stages=STAGES):
        start = first + step * STEP
        if scales is None:
            index = start + tl.arange(0, STEP)
            within = index < INPUTS if RAGGED else None
            part = _add_floats(
                part, weights, weight_mask, inputs, input_mask, index, within, TALL, PRECISION
            )
        else:
            for some in tl.static_range(STEP // BLOCK):
                block = first // BLOCK + step * (STEP // BLOCK) + some
                part = _add_levels(
                    part, weight, scales, blocks, inputs, input_mask, block, INPUTS, RAGGED, FORMAT
                )
        if SPANS > 1:  # noqa: SIM102, as this test is settled at compile time and the next is not
            if (step + 1) % (SPAN // STEP) == 0:
                total += part
                part = tl.zeros(part.shape, tl.float32)
    result = total if SPANS > 1 else part
    return result if TALL else tl.trans(result)
