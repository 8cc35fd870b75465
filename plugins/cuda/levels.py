"""Reads quantised matrices, in the layout that `graphs/backends/cuda/packing.py` gives them.

A matrix is a run of blocks, each of TILE outputs by 128 inputs, and each in one piece of memory.

    levels   [TILE, inputs to a group] halfwords. Halfword j holds input j of each of the block's
             groups, the first in its low bits: two bytes, or four nibbles that are each plus 8
    scales   [pairs of groups, TILE] words of two fp16: an asynchronous copy takes no less
"""

import triton
import triton.language as tl

BLOCK = tl.constexpr(128)
TILE = tl.constexpr(64)


@triton.constexpr_function
def group_size(format: str) -> int:
    return 32 if format == "int4" else 64


@triton.constexpr_function
def _to_bf16(format: str, group: int) -> str:
    """PTX that turns two halfwords into two levels. Each is exact, and none needs a conversion.

    Under the bits 0x4300, up to seven bits are the bf16 128 + those bits. An fp8's exponent only
    lacks bf16's bias, and its level is a 256th of it.
    """
    steps = {
        "int4": f"""shr.b32 a, $1, {4 * group}; lop3.b32 a, a, 0x000F000F, 0x43004300, 0xEA;
            mov.b32 b, 0x3F803F80; mov.b32 c, 0xC308C308; fma.rn.bf16x2 $0, a, b, c;""",
        "int8": f"""shr.b32 c, $1, {8 * group}; lop3.b32 a, c, 0x007F007F, 0x43004300, 0xEA;
            lop3.b32 c, c, 0x00800080, 0xC300C300, 0xEA; mov.b32 b, 0x3F803F80;
            fma.rn.bf16x2 $0, a, b, c;""",
        "fp8": f"""shl.b32 c, $1, {8 - 8 * group}; and.b32 b, c, 0x80008000; shr.b32 a, c, 4;
            lop3.b32 a, a, 0x07F007F0, b, 0xEA; mov.b32 b, 0x77807780; mov.b32 c, 0x80008000;
            fma.rn.bf16x2 $0, a, b, c;""",
    }
    return "{ .reg .b32 a, b, c; " + " ".join(steps[format].split()) + " }"


@triton.jit
def load_block(
    weight: tl.tensor, block: tl.tensor, lane: tl.tensor, within: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    return tl.load(weight + (block * TILE + lane) * group_size(FORMAT) + within)


@triton.jit
def group_levels(words: tl.tensor, FORMAT: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(_to_bf16(FORMAT, GROUP), "=r,r", [words], tl.bfloat16, True, 2)


@triton.jit
def group_scales(
    scales: tl.tensor, block: tl.tensor, group: tl.tensor, lane: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    PAIRS: tl.constexpr = BLOCK // group_size(FORMAT) // 2
    pair = tl.load(scales + (block * PAIRS + group // 2) * TILE + lane)
    return (pair >> (group % 2 * 16)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
