"""Decides what each lane emits and advances its request; then reports logprobs, where asked."""

import triton
import triton.language as tl

from plugins import records
from plugins.cuda.noise import log_probability, uniform
from plugins.cuda.overlap import follow
from plugins.cuda.sample import FINDINGS, RAW_TOP, first_best
from plugins.cuda.words import (
    DRAW,
    LANE,
    LOGPROB,
    MOVE,
    PURPOSE,
    REQUEST,
    RESULT,
    ROW,
    STATUS,
    load_float,
    store_float,
)


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values.to(tl.int32), 0), 0)


@triton.jit
def _store_move(
    move: tl.tensor, slot: tl.tensor, start: tl.tensor, end: tl.tensor, branch: tl.tensor
) -> None:
    tl.store(move + MOVE.slot, slot)
    tl.store(move + MOVE.position, start)
    tl.store(move + MOVE.branch, branch)
    tl.store(move + MOVE.count, end - start)


@triton.jit
def verify(
    lanes: tl.tensor,
    requests: tl.tensor,
    rows: tl.tensor,
    scores: tl.tensor,
    draws: tl.tensor,
    draft_scores: tl.tensor,
    draft_draws: tl.tensor,
    counts: tl.tensor,
    moves: tl.tensor,
    draft_moves: tl.tensor,
    results: tl.tensor,
    k: tl.tensor,
    VOCAB: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: lanes. Every place is judged at once, and the first that ends the run is found."""
    follow(OVERLAP)
    index = tl.program_id(0)
    lane, result = lanes + index * LANE.words, results + index * RESULT.words
    slot = tl.load(lane + LANE.slot)
    tl.store(result + RESULT.slot, slot)
    if slot < 0:
        tl.store(moves + index * MOVE.words + MOVE.count, 0)
        if draft_moves is not None:
            tl.store(draft_moves + index * MOVE.words + MOVE.count, 0)
        return

    request, depth = requests + slot * REQUEST.words, tl.load(lane + LANE.depth)
    length, draft_length = (
        tl.load(request + REQUEST.length),
        tl.load(request + REQUEST.draft_length),
    )
    first, place = index * (k + 1), tl.arange(0, records.MAX_K + 1)
    row = first + tl.minimum(place, depth)  # places past the depth repeat the last row
    judged = place < depth
    own = tl.load(draws + row * DRAW.words + DRAW.token)
    proposed = tl.load(rows + (row + 1) * ROW.words + ROW.token, judged, 0)
    agreed = judged & (proposed == own)
    if draft_scores is not None:  # noqa: SIM102, as this test is settled at compile time
        if tl.load(lane + LANE.rejection) != 0:
            at = row * VOCAB + proposed
            p = tl.exp(log_probability(tl.load(scores + at), draws + row * DRAW.words))
            q = tl.exp(log_probability(tl.load(draft_scores + at), draft_draws + row * DRAW.words))
            agreed = judged & (uniform(request, PURPOSE.accept, length + place, place * 0) * q < p)
    token = tl.where(agreed, proposed, own)

    stop = tl.arange(0, records.MAX_STOPS)
    stops = tl.load(
        request + REQUEST.stops + stop, stop < tl.load(request + REQUEST.stop_count), -1
    )
    stopped = tl.max((token[:, None] == stops[None, :]).to(tl.int32), 1) != 0
    full = length + place + 1 >= tl.load(request + REQUEST.limit)
    statuses = tl.where(stopped, STATUS.stopped, tl.where(full, STATUS.length, STATUS.running))
    statuses = tl.where(
        tl.load(draws + row * DRAW.words + DRAW.broken) != 0, STATUS.broken, statuses
    )
    end = tl.min(tl.where(~agreed | (statuses != STATUS.running), place, records.MAX_K), 0)
    status = _pick(statuses, place == end)
    sound = status != STATUS.broken
    emitted = tl.where(sound, end + 1, 0)
    accepted = tl.where(sound, end + _pick(agreed, place == end), 0)

    target_length = tl.where(sound, length + accepted, length - 1)
    _store_move(moves + index * MOVE.words, slot, length - 1, target_length, first)
    if draft_moves is not None:
        steps = tl.load(lane + LANE.steps)
        kept = tl.where(sound & (steps > 0), length + tl.minimum(accepted, steps - 1), draft_length)
        _store_move(draft_moves + index * MOVE.words, slot, draft_length, kept, first)
        draft_length = kept

    tl.store(result + RESULT.generation, tl.load(request + REQUEST.generation))
    tl.store(result + RESULT.status, status)
    tl.store(result + RESULT.depth, depth)
    tl.store(result + RESULT.accepted, accepted)
    tl.store(result + RESULT.emitted, emitted)
    tl.store(result + RESULT.length, length + emitted)
    tl.store(result + RESULT.target_length, target_length)
    tl.store(result + RESULT.draft_length, draft_length)
    tl.store(result + RESULT.tokens + place, token)

    counted = (place < emitted) & (tl.load(request + REQUEST.penalised) != 0)
    tl.atomic_add(counts + slot * VOCAB + token, 2, counted, sem="relaxed")  # tokens may repeat
    previous = tl.where(end > 0, _pick(token, place == end - 1), tl.load(request + REQUEST.last))
    last, rounds = _pick(token, place == end), tl.load(request + REQUEST.rounds)
    tl.debug_barrier()  # every thread has read the request before one overwrites it
    tl.store(request + REQUEST.previous, previous, sound)
    tl.store(request + REQUEST.last, last, sound)
    tl.store(request + REQUEST.length, length + emitted)
    tl.store(request + REQUEST.draft_length, draft_length)
    tl.store(request + REQUEST.status, status)
    tl.store(request + REQUEST.rounds, rounds + 1)


@triton.jit
def report(
    requests: tl.tensor,
    results: tl.tensor,
    logits: tl.tensor,
    draws: tl.tensor,
    summaries: tl.tensor,
    logprobs: tl.tensor,
    k: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: the target's rows. Each alternative costs one block: the one with the best left."""
    follow(OVERLAP)
    row = tl.program_id(0)
    result, place = results + row // (k + 1) * RESULT.words, row % (k + 1)
    slot = tl.load(result + RESULT.slot)
    wanted = tl.load(requests + tl.maximum(slot, 0) * REQUEST.words + REQUEST.logprobs)
    if (slot < 0) | (wanted < 0) | (place >= tl.load(result + RESULT.emitted)):
        return
    logits += row * VOCAB
    out, log_total = (
        logprobs + row * LOGPROB.words,
        load_float(draws + row * DRAW.words + DRAW.raw_log_total),
    )
    emitted = tl.load(logits + tl.load(result + RESULT.tokens + place))
    store_float(out + LOGPROB.logprob, emitted - log_total)

    blocks = tl.arange(0, SLOTS)
    summary = summaries + (row * FINDINGS + RAW_TOP) * SLOTS
    best_left = tl.load(summary + blocks, blocks * BLOCK < VOCAB, -float("inf"))
    last_value, last_token = tl.full((), float("inf"), tl.float32), tl.zeros((), tl.int32)
    for rank in range(wanted):
        _, block = first_best(best_left, blocks)
        token = block * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(logits + token, token < VOCAB, -float("inf"))
        x = tl.where(
            (x < last_value) | ((x == last_value) & (token > last_token)), x, -float("inf")
        )
        last_value, last_token = first_best(x, token)
        tl.store(out + LOGPROB.top_tokens + rank, last_token)
        store_float(out + LOGPROB.top_logprobs + rank, last_value - log_total)
        runner_up = tl.max(tl.where(token == last_token, -float("inf"), x), 0)
        best_left = tl.where(blocks == block, runner_up, best_left)
