"""Reads int8 and int4 matrices, in the layout that `graphs/backends/cuda/packing.py` gives them.

A matrix is a run of blocks, each of TILE outputs by 128 inputs, and each in one piece of memory.

    int8     [2 groups, TILE, 64] bytes
    int4     [TILE, 32] halfwords. Nibble g of halfword j is input j of group g, plus 8
    scales   [pairs of groups, TILE] words of two fp16: an asynchronous copy takes no less
"""

import triton
import triton.language as tl

BLOCK = tl.constexpr(128)


@triton.constexpr_function
def group_size(weight: tl.tensor) -> int:
    return 64 if weight.dtype.element_ty.primitive_bitwidth == 8 else 32


@triton.jit
def group_levels(
    weight: tl.tensor,
    block: tl.tensor,
    group: tl.tensor,
    lane: tl.tensor,
    within: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    if group_size(weight) == 64:
        levels = tl.load(weight + (block * 2 + group) * (TILE * 64) + lane * 64 + within)
        levels = levels.to(tl.bfloat16)
    else:
        words = tl.load(weight + block * (TILE * 32) + lane * 32 + within)
        # With these bits above it, a nibble is the bf16 128 + nibble: no conversion is needed.
        raised = (((words >> (4 * group)) & 15) | 0x4300).to(tl.int16)
        levels = raised.to(tl.bfloat16, bitcast=True) - 136
    return levels


@triton.jit
def group_scales(
    scales: tl.tensor,
    block: tl.tensor,
    group: tl.tensor,
    lane: tl.tensor,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    pair = tl.load(scales + (block * (BLOCK // GROUP // 2) + group // 2) * TILE + lane)
    return (pair >> (group % 2 * 16)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
