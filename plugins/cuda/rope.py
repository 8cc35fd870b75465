"""Rotates queries and keys, and writes keys and values to the branch."""

import triton
import triton.language as tl

from plugins.cuda.overlap import follow
from plugins.cuda.words import ROW


@triton.jit
def _norm_weights(
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    is_query: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    return tl.where(
        is_query, tl.load(query_norm + index, mask, 0.0), tl.load(key_norm + index, mask, 0.0)
    )


@triton.jit
def rope(
    rows: tl.tensor,
    qkv: tl.tensor,
    table: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    query: tl.tensor,
    branch: tl.tensor,
    layer_entry: tl.tensor,  # the layer's first in the branch
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    STRIDE: tl.constexpr,  # of `qkv`
    VALUE_NORM: tl.constexpr,
    EPS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: rows, blocks of heads. Query, key and value heads are counted as one run."""
    follow(OVERLAP)
    row = tl.program_id(0)
    record = rows + row * ROW.words
    if tl.load(record + ROW.slot) < 0:
        return
    position = tl.load(record + ROW.position)
    head = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    index = tl.arange(0, PADDED_DIM // 2)[None, :]
    within = index < DIM // 2
    inside = (head < HEADS + 2 * KV_HEADS) & within
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    source = qkv + row * STRIDE + head * DIM + index
    raw_left, raw_right = tl.load(source, inside, 0.0), tl.load(source + DIM // 2, inside, 0.0)
    left, right = raw_left, raw_right
    if query_norm is not None or VALUE_NORM:
        scale = tl.rsqrt(tl.sum(left * left + right * right, 1) / DIM + EPS)[:, None]
    if VALUE_NORM:
        raw_left, raw_right = left * scale, right * scale
    if query_norm is not None:
        left = left * scale * _norm_weights(query_norm, key_norm, is_query, index, within)
        right = (
            right * scale * _norm_weights(query_norm, key_norm, is_query, index + DIM // 2, within)
        )
    cos = tl.load(table + position * DIM + index, within, 0.0)
    sin = tl.load(table + position * DIM + DIM // 2 + index, within, 0.0)
    new_left = tl.where(is_value, raw_left, left * cos - right * sin)
    new_right = tl.where(is_value, raw_right, right * cos + left * sin)

    if query is not None:
        to_query = query + (row * HEADS + head) * DIM + index
        tl.store(to_query, new_left.to(tl.float16), inside & is_query)
        tl.store(to_query + DIM // 2, new_right.to(tl.float16), inside & is_query)
    if branch is not None:
        at = layer_entry + tl.load(record + ROW.entry)
        to_branch = branch + (at.to(tl.int64) * (2 * KV_HEADS) + head - HEADS) * DIM + index
        tl.store(to_branch, new_left.to(branch.dtype.element_ty), inside & ~is_query)
        tl.store(to_branch + DIM // 2, new_right.to(branch.dtype.element_ty), inside & ~is_query)
