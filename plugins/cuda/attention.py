"""Split-KV attention over a request's pages and then its branch.

A program takes one KV head of a share (see `shares.py`); its queries are the tile's rows times the
grouped heads. The softmax restarts at every split of absolute position, and splits are merged left
to right: as it goes, by a program that has them all, or else by the last sharer to finish. Both
are this one cubin and the same arithmetic, so the bits agree.
"""

import triton
import triton.language as tl

from plugins import records
from plugins.cuda.arrival import arrives_last
from plugins.cuda.overlap import leave, prefetch, release, wait
from plugins.cuda.shares import SHARE, reach

# Stands in for minus infinity as a running maximum, so that no difference is ever a NaN.
FLOOR = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in powers of two


@triton.jit
def _nothing(QUERIES: tl.constexpr, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A softmax so far: its greatest scores, its totals, and its weighted sums of values."""
    top, total = tl.full((QUERIES,), FLOOR, tl.float32), tl.zeros((QUERIES,), tl.float32)
    return top, total, tl.zeros((QUERIES, DIM), tl.float32)


@triton.jit
def _merge(
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    part_top: tl.tensor,
    part_total: tl.tensor,
    part_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A part that a query cannot see has the factor 0, and leaves the other's exactly 1."""
    new_top = tl.maximum(top, part_top)
    old, new = tl.exp2(top - new_top), tl.exp2(part_top - new_top)
    return new_top, total * old + part_total * new, sums * old[:, None] + part_sums * new[:, None]


@triton.jit
def _real(step: tl.tensor, gap: tl.tensor, FIRST_SPLIT: tl.constexpr) -> tl.tensor:
    return step + (tl.where(step < records.SPLIT, 0, gap) if FIRST_SPLIT else gap)


@triton.jit
def _pages(pages: tl.tensor, block: tl.tensor, cached: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Of each position in a block. Asked like this, a thread sees which of them are the same."""
    first = tl.arange(0, BLOCK) // records.PAGE
    return tl.load(pages + block // records.PAGE + first, first * records.PAGE < cached - block, 0)


@triton.jit
def _attend(
    q: tl.tensor,
    first: tl.tensor,  # that each query sees, or None; `position` is the last
    position: tl.tensor,
    start: tl.tensor,  # this and `end` do not count the `gap`
    end: tl.tensor,
    gap: tl.tensor,  # positions that no query sees
    last: tl.tensor,
    common: tl.tensor,  # no query's `position` is less
    cached: tl.tensor,
    pages: tl.tensor,
    in_page: tl.tensor,  # this layer's and head's keys in page 0
    in_branch: tl.tensor,  # where this head's key would be, if the branch began at position 0
    back: tl.tensor,  # how much further on the entry of `last` lies, if that is a leaf
    PAGE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    FIRST_SPLIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One loop for all the splits, so that its pipeline never drains."""
    SCALE: tl.constexpr = LOG2_E / DIM**0.5
    ENTRY_STRIDE: tl.constexpr = 2 * KV_HEADS * DIM
    lane, dim = tl.arange(0, BLOCK), tl.arange(0, q.shape[1])[None, :]
    whole_top, whole_total, whole_sums = _nothing(q.shape[0], q.shape[1])
    top, total, sums = _nothing(q.shape[0], q.shape[1])
    page = _pages(pages, _real(start, gap, FIRST_SPLIT), cached, BLOCK)
    for step in range(start, end, BLOCK):
        block = _real(step, gap, FIRST_SPLIT)
        paged = lane < cached - block
        # Past the last position all may be garbage, so that one is read again, and weighs nothing.
        entry = tl.where(lane < last - block, lane, last - block + back)
        keys = tl.where(
            paged,
            in_page + lane % records.PAGE * DIM + page.to(tl.int64) * PAGE_STRIDE,  # past 2^31
            in_branch + block.to(tl.int64) * ENTRY_STRIDE + entry.to(tl.int64) * ENTRY_STRIDE,
        )
        keys = tl.multiple_of(keys, 16)  # true of both sides, but Triton loses it in the choice
        values = keys + tl.where(paged, records.PAGE * KV_HEADS * DIM, KV_HEADS * DIM)
        k = tl.load(keys[:, None] + dim, dim < DIM, 0.0).to(tl.float16)
        v = tl.load(values[:, None] + dim, dim < DIM, 0.0)
        # A step ahead by hand, which leaves all of the pipeline's stages to the keys and values.
        page = _pages(pages, _real(step + BLOCK, gap, FIRST_SPLIT), cached, BLOCK)

        scores = tl.dot(q, tl.trans(k))
        # Only here is the last step's product known to have ended.
        if step % records.SPLIT == 0:
            whole_top, whole_total, whole_sums = _merge(
                whole_top, whole_total, whole_sums, top, total, sums
            )
            top, total, sums = _nothing(q.shape[0], q.shape[1])
        if first is not None or block + BLOCK > common + 1:
            column = (block + tl.arange(0, BLOCK))[None, :]
            seen = column <= position[:, None]
            if first is not None:
                seen &= (column >= first[:, None]) | (FIRST_SPLIT and block < records.SPLIT)
            scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(tl.fma(scores, SCALE, -new_top[:, None]))
        fade = tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        sums = tl.dot(weights.to(tl.float16), v.to(tl.float16), sums * fade[:, None])
    top, total, sums = _merge(whole_top, whole_total, whole_sums, top, total, sums)
    return top, total, sums


@triton.jit
def _prefetch_split(
    pages: tl.tensor,
    split: tl.tensor,
    cached: tl.tensor,
    in_page: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
) -> None:
    """The keys and values in the pages of one split."""
    PAGES: tl.constexpr = records.SPLIT // records.PAGE
    BYTES: tl.constexpr = HEAD_STRIDE * in_page.dtype.element_ty.primitive_bitwidth // 8
    thread = tl.arange(0, 256)  # one request each; a smaller tensor would be asked for many times
    number = split * PAGES + thread // 16
    wanted = (thread % 8 == 0) & (number * records.PAGE < cached)
    page = tl.load(pages + number, wanted, 0).to(tl.int64)
    starts = in_page + page * PAGE_STRIDE + thread // 8 % 2 * (KV_HEADS * HEAD_STRIDE)
    prefetch(starts, tl.where(wanted, BYTES, 0))


@triton.jit
def _queries(
    own: tl.tensor,
    end: tl.tensor,
    height: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of some of this program's: how many rows before the last, which row and head, and if any."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    ACROSS: tl.constexpr = (GROUP + QUERIES - 1) // QUERIES
    HELD: tl.constexpr = GROUP if GROUP < QUERIES else QUERIES  # heads of each row
    behind, head = height - 1 - own // HELD, tl.program_id(0) % ACROSS * QUERIES + own % HELD
    number = (end - behind) * HEADS + tl.program_id(0) // ACROSS * GROUP + head
    return behind, number, (behind >= 0) & (head < GROUP)


@triton.jit
def _finish(
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    number: tl.tensor,
    live: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + number % HEADS, live, 0.0) * LOG2_E - top)
    dim = tl.arange(0, sums.shape[1])[None, :]
    result = (sums * (1 / total)[:, None]).to(out.dtype.element_ty)
    tl.store(out + number[:, None] * DIM + dim, result, live[:, None] & (dim < DIM))


@triton.jit
def attention(
    shares: tl.tensor,
    query: tl.tensor,
    pool: tl.tensor,
    branch: tl.tensor,
    page_table: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,  # [splits and rows, HEADS]: the sums, the top, the total and two unused
    arrivals: tl.tensor,
    layer: tl.tensor,
    layer_entry: tl.tensor,  # the layer's first in the branch
    LAYERS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    FIRST_PAGE: tl.constexpr,  # in a row of the table
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
    SEEN: tl.constexpr,
    ANCHORED: tl.constexpr,
    FIRST_SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: KV heads times the programs that one row needs, shares."""
    # Little is read here, so the product that comes next may fetch its weights from the start.
    release(OVERLAP)
    # From the last, as a prompt's later rows take longest.
    index = tl.load(shares, cache_modifier=".cg") - tl.program_id(1)
    if index < 1:
        leave(OVERLAP)
        return
    share = shares + index * SHARE.words
    slot = tl.load(share + SHARE.slot, cache_modifier=".cg")
    own_last = tl.load(share + SHARE.position, cache_modifier=".cg")
    cached = tl.load(share + SHARE.cached, cache_modifier=".cg")
    entry = tl.load(share + SHARE.entry, cache_modifier=".cg")
    parent = tl.load(share + SHARE.parent, cache_modifier=".cg")
    end = tl.load(share + SHARE.row, cache_modifier=".cg")
    height = tl.load(share + SHARE.height, cache_modifier=".cg")
    split = tl.load(share + SHARE.split, cache_modifier=".cg")
    size = tl.load(share + SHARE.size, cache_modifier=".cg")
    parts = tl.load(share + SHARE.parts, cache_modifier=".cg")
    earliest, last, skipped, splits = reach(
        own_last, cached, entry, parent, height, WHOLE, SEEN, ANCHORED, FIRST_SPLIT
    )
    back = tl.where(parent < 0, 0, tl.maximum(entry - 1 - parent, 0))
    entry += last - own_last

    behind, number, live = _queries(tl.arange(0, QUERIES), end, height, HEADS, KV_HEADS, QUERIES)
    position = last + 0 * behind if WHOLE else last - behind
    first = None
    if SEEN is not None:
        first = (cached + 0 * behind if ANCHORED else own_last - behind) + 1 - SEEN
    kv_head = tl.program_id(0) // ((HEADS // KV_HEADS + QUERIES - 1) // QUERIES)
    pages = page_table + slot * TABLE_WIDTH + FIRST_PAGE
    HEAD_STRIDE: tl.constexpr = records.PAGE * DIM
    in_page = pool + (layer * 2 * KV_HEADS + kv_head) * HEAD_STRIDE
    in_branch = (
        branch + ((layer_entry + entry - back - last).to(tl.int64) * (2 * KV_HEADS) + kv_head) * DIM
    )
    PAGE_STRIDE: tl.constexpr = LAYERS * 2 * KV_HEADS * HEAD_STRIDE
    if OVERLAP:
        _prefetch_split(pages, split + skipped, cached, in_page, PAGE_STRIDE, KV_HEADS, HEAD_STRIDE)
    wait(OVERLAP)

    dim = tl.arange(0, PADDED_DIM)[None, :]
    q = tl.load(query + number[:, None] * DIM + dim, live[:, None] & (dim < DIM), 0.0)
    PART: tl.constexpr = PADDED_DIM + 4
    partials += (parts + height - 1 - end) * (HEADS * PART)  # as if it began with row 0
    alone, gap = size >= splits, skipped * records.SPLIT
    lowest = 0 if FIRST_SPLIT else (earliest - gap) // BLOCK * BLOCK
    stride = tl.where(alone, splits, 1)
    for run in range(split, tl.minimum(split + size, splits), stride):
        top, total, sums = _attend(
            q,
            first,
            position,
            tl.maximum(run * records.SPLIT, lowest),
            tl.minimum((run + stride) * records.SPLIT, last + 1 - gap),
            gap,
            last,
            last if WHOLE else last + 1 - height,
            cached,
            pages,
            in_page,
            in_branch,
            back,
            PAGE_STRIDE,
            KV_HEADS,
            DIM,
            BLOCK,
            FIRST_SPLIT,
        )
        # Plus a zero that the compiler cannot see, or it would keep all addresses in registers.
        own = tl.arange(0, QUERIES) + (run >> 30)
        _, number, live = _queries(own, end, height, HEADS, KV_HEADS, QUERIES)
        if alone:
            _finish(top, total, sums, number, live, sinks, out, HEADS, DIM)
        else:
            part = partials + (run * height * HEADS + number) * PART
            tl.store(part[:, None] + dim, sums, live[:, None])
            tl.store(part + PADDED_DIM, top, live)
            tl.store(part + PADDED_DIM + 1, total, live)
    if alone:
        return
    counter = arrivals + (index - split // size) * tl.num_programs(0) + tl.program_id(0)
    if arrives_last(counter, tl.cdiv(splits, size)):
        _merge_parts(partials, sinks, out, end, height, splits, HEADS, KV_HEADS, DIM, PART, QUERIES)


@triton.jit
def _merge_parts(
    partials: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    end: tl.tensor,
    height: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PART: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Few queries at a time, which leaves registers for several parts to be on their way."""
    PADDED_DIM: tl.constexpr = PART - 4
    dim = tl.arange(0, PADDED_DIM)[None, :]
    for some in range(0, tl.minimum(height * (HEADS // KV_HEADS), QUERIES), 16):
        _, number, live = _queries(some + tl.arange(0, 16), end, height, HEADS, KV_HEADS, QUERIES)
        top, total, sums = _nothing(16, PADDED_DIM)
        for split in tl.range(splits, num_stages=1, loop_unroll_factor=4):
            part = partials + (split * height * HEADS + number) * PART
            top, total, sums = _merge(
                top,
                total,
                sums,
                tl.load(part + PADDED_DIM, live, 0.0, cache_modifier=".cg"),
                tl.load(part + PADDED_DIM + 1, live, 1.0, cache_modifier=".cg"),
                tl.load(part[:, None] + dim, live[:, None], 0.0, cache_modifier=".cg"),
            )
        _finish(top, total, sums, number, live, sinks, out, HEADS, DIM)
