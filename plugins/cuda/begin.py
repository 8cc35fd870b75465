"""Lays out a round: who takes part, how deep, and in which rows."""

import triton
import triton.language as tl

from plugins import records
from plugins.cuda.overlap import follow
from plugins.cuda.words import LANE, PLAN, REQUEST, ROW, STATUS, load_float, store_row


@triton.jit
def begin(
    plan: tl.tensor,
    requests: tl.tensor,
    lanes: tl.tensor,
    rows: tl.tensor,
    draft_rows: tl.tensor,
    k: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: lanes."""
    follow(OVERLAP)
    lane = tl.program_id(0)
    plan += lane * PLAN.words
    slot = tl.load(plan + PLAN.slot)
    request = requests + tl.maximum(slot, 0) * REQUEST.words
    slot = tl.where(tl.load(request + REQUEST.status) == STATUS.running, slot, -1)
    length, last = tl.load(request + REQUEST.length), tl.load(request + REQUEST.last)
    cached = tl.load(request + REQUEST.draft_length)
    hosted = (slot >= 0) & (tl.load(plan + PLAN.hosted) != 0)
    drafting = (slot >= 0) & ~hosted & (cached >= length - 2) & (draft_rows is not None)
    budget = tl.minimum(k, tl.load(request + REQUEST.limit) - length)
    depth = tl.where(hosted | drafting, tl.minimum(tl.load(plan + PLAN.depth), budget), 0)
    sampled = load_float(request + REQUEST.temperature) > 0
    rejection = drafting & sampled & (tl.load(request + REQUEST.rejection) != 0)

    lanes += lane * LANE.words
    tl.store(lanes + LANE.slot, slot)
    tl.store(lanes + LANE.depth, depth)
    tl.store(lanes + LANE.steps, tl.where(drafting, tl.maximum(depth, 1), 0))
    tl.store(lanes + LANE.rejection, rejection.to(tl.int32))
    tl.store(lanes + LANE.masked, tl.load(plan + PLAN.masked))

    branch, place = lane * (k + 1), tl.arange(0, records.MAX_K + 1)
    drafts = tl.load(plan + PLAN.drafts - 1 + place, hosted & (place > 0) & (place <= depth), 0)
    store_row(
        rows + (branch + place) * ROW.words,
        tl.where(place <= depth, slot, -1),
        length - 1 + place,
        tl.where(place == 0, last, drafts),
        length - 1,
        branch,
        place <= k,
    )
    if draft_rows is not None:
        pair = tl.arange(0, 2)
        position = length - 2 + pair
        store_row(
            draft_rows + (2 * lane + pair) * ROW.words,
            tl.where(drafting & (position >= cached), slot, -1),
            position,
            tl.where(pair == 0, tl.load(request + REQUEST.previous), last),
            cached,
            branch,
            pair >= 0,
        )
