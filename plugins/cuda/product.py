"""The main loops of a matrix product: one program's split of one tile, as [rows, outputs].

The weights are the tall operand and the rows the short one, since tensor cores take 64 by 16 but
not 16 by 64.
"""

import triton
import triton.language as tl

from plugins.cuda.levels import BLOCK, group_levels, group_scales, group_size


@triton.jit
def multiply_floats(
    weights: tl.tensor,  # where each output's weights begin
    weight_mask: tl.tensor,
    inputs: tl.tensor,
    input_mask: tl.tensor,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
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
def multiply_levels(
    weight: tl.tensor,
    scales: tl.tensor,
    inputs: tl.tensor,
    input_mask: tl.tensor,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Levels are exact in bf16, and each group's sum is scaled in fp32, so no weight is rounded."""
    GROUP: tl.constexpr = group_size(weight)
    BLOCKS: tl.constexpr = (INPUTS + BLOCK - 1) // BLOCK
    lane, within = tl.arange(0, TILE), tl.arange(0, GROUP)
    total = tl.zeros((TILE, inputs.shape[0]), tl.float32)
    # Naming the stages here makes Triton pipeline the scales too, though they feed no product.
    for step in tl.range(SPAN // STEP, num_stages=STAGES):
        for part in tl.static_range(STEP // BLOCK):
            block = (tl.program_id(2) * SPAN + step * STEP) // BLOCK + part
            # Past the end, the last block meets zeros.
            stored = block if INPUTS % SPAN == 0 else tl.minimum(block, BLOCKS - 1)
            at = (tl.program_id(1) * BLOCKS + stored).to(tl.int64)
            for group in tl.static_range(BLOCK // GROUP):
                index = block * BLOCK + group * GROUP + within
                x_mask = input_mask[None, :]
                if INPUTS % SPAN != 0:
                    x_mask = x_mask & (index < INPUTS)[:, None]
                x = tl.load(inputs[None, :] + index[:, None], x_mask, 0.0)
                w = group_levels(weight, at, group, lane[:, None], within[None, :], TILE)
                scale = group_scales(scales, at, group, lane, GROUP, TILE)
                total = tl.fma(tl.dot(w, x), scale[:, None], total)
    return tl.trans(total)
