"""The fixed-size records that host and device exchange.

Every field is one 32-bit word, so a kernel addresses it as `record * words + offset`.
`cpu/records.h` mirrors these layouts, and `cuda/words.py` derives its offsets from them.

A request keeps a *slot* for its whole life, takes a *lane* of the batch for one round, and has
one *row* for each token of a forward pass. A slot of -1 marks padding everywhere.
"""

from enum import IntEnum

import numpy as np

PAGE = 16  # positions in a KV page
MAX_K = 15
MAX_STOPS = 32
MAX_LOGPROBS = 20
# Attention restarts its softmax at multiples of this position, whoever computes which part.
SPLIT = 256


class Status(IntEnum):
    RUNNING = 0
    STOPPED = 1  # emitted a stop token
    LENGTH = 2  # reached its limit
    BROKEN = 3  # the target gave a non-finite logit, or its mask allowed nothing


class Purpose(IntEnum):
    """What a random number is for. No two purposes share noise."""

    TOKEN = 0  # the target's own choice; a coupled draft uses it too
    DRAFT = 1
    ACCEPT = 2
    REDRAW = 3


class Ending(IntEnum):
    """What a linear op does with its product."""

    STORE = 0
    ADD = 1  # onto the residual stream
    SWIGLU = 2  # silu(first half) * second half


_INT, _UINT, _FLOAT = np.int32, np.uint32, np.float32

# One per slot. The host writes it whole to (re)load a request; verify advances the first six.
REQUEST = np.dtype(
    [
        ("length", _INT),  # prompt and output; the target's pages hold one fewer
        ("draft_length", _INT),  # positions in the draft's pages
        ("previous", _INT),  # the token before `last`
        ("last", _INT),  # the frontier token
        ("status", _INT),
        ("rounds", _INT),  # keeps a discarded draft's noise from being used again
        ("generation", _INT),
        ("limit", _INT),  # the greatest length
        ("min_length", _INT),  # stop tokens are banned at positions below this
        ("seed_low", _UINT),
        ("seed_high", _UINT),
        ("choice", _INT),
        ("rejection", _INT),  # 1 for the rejection verifier, 0 for the coupled one
        ("temperature", _FLOAT),  # 0 is greedy
        ("top_k", _INT),  # 0 is off
        ("top_p", _FLOAT),
        ("min_p", _FLOAT),
        ("repetition", _FLOAT),
        ("frequency", _FLOAT),
        ("presence", _FLOAT),
        ("penalised", _INT),  # whether this slot's `counts` are in use
        ("biased", _INT),  # whether this slot's `bias` is in use
        ("logprobs", _INT),  # how many alternatives to report; -1 for no logprobs at all
        ("stop_count", _INT),
        ("stops", _INT, (MAX_STOPS,)),
    ]
)

# One per lane: all that the host says about a round.
PLAN = np.dtype(
    [
        ("slot", _INT),
        ("depth", _INT),
        ("hosted", _INT),  # 1 if `drafts` stand in for the draft model
        ("masked", _INT),  # 1 if the lane's rows of `masks` apply
        ("drafts", _INT, (MAX_K,)),
    ]
)

# One per lane: the plan, as `begin` found it feasible.
LANE = np.dtype(
    [
        ("slot", _INT),
        ("depth", _INT),
        ("steps", _INT),  # forward passes of the draft model
        ("rejection", _INT),
        ("masked", _INT),
    ]
)

# One per token of a forward pass. The rows of a lane are neighbours, in position order.
ROW = np.dtype(
    [
        ("slot", _INT),
        ("position", _INT),
        ("token", _INT),
        ("cached", _INT),  # positions below this are in pages, the rest in the branch
        ("branch", _INT),  # where in the branch position `cached` lies
    ]
)

# One per sampled row.
DRAW = np.dtype(
    [
        ("token", _INT),
        ("broken", _INT),
        ("cut", _FLOAT),  # the filters keep scores at or above this
        ("log_total", _FLOAT),  # log of the sum of exp(score) over what they keep
        ("raw_log_total", _FLOAT),  # the same over the untouched logits
    ]
)

# One per lane and model: a run of the branch that the commit copies into pages.
MOVE = np.dtype([("slot", _INT), ("position", _INT), ("branch", _INT), ("count", _INT)])

# One per lane: all that the device says about a round.
RESULT = np.dtype(
    [
        ("slot", _INT),
        ("generation", _INT),
        ("status", _INT),
        ("depth", _INT),
        ("accepted", _INT),  # drafts among the emitted tokens
        ("emitted", _INT),
        ("length", _INT),
        ("target_length", _INT),
        ("draft_length", _INT),
        ("tokens", _INT, (MAX_K + 1,)),
    ]
)

# One per emitted token of a request that asked for it.
LOGPROB = np.dtype(
    [
        ("logprob", _FLOAT),
        ("top_tokens", _INT, (MAX_LOGPROBS,)),
        ("top_logprobs", _FLOAT, (MAX_LOGPROBS,)),
    ]
)

RECORDS = {
    "request": REQUEST,
    "plan": PLAN,
    "lane": LANE,
    "row": ROW,
    "draw": DRAW,
    "move": MOVE,
    "result": RESULT,
    "logprob": LOGPROB,
}


def word_offsets(record: np.dtype) -> dict[str, int]:
    """Where each field of a record starts, in words."""
    return {name: field[1] // 4 for name, field in (record.fields or {}).items()}
