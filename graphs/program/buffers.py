"""The buffers that belong to no model: each one's shape, its type and who writes it.

All programs share one set, sized for the largest of them.
"""

import math
from typing import NamedTuple

import numpy as np

from graphs.program.buckets import Bucket
from plugins import records
from plugins.records import PAGE

FLOAT, INT = np.dtype(np.float32), np.dtype(np.int32)

# By slot, what a head keeps of its last row. No other activation outlives its launch.
CARRY = "draft.carry"


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def shared_buffers(widest: Bucket, vocab: int, table_width: int) -> dict[str, Buffer]:
    slots, decoding = widest.batch, widest.rows - widest.prompt
    return {
        # Written by the host for each launch.
        "plan": Buffer((slots,), records.PLAN),
        "pieces": Buffer((slots,), records.PIECE),
        "prompt": Buffer((widest.rows + slots,), INT),
        "masks": Buffer((decoding, -(-vocab // 32)), INT),  # a set bit allows a token
        # Written by the host when a request is loaded or grows.
        "page_table": Buffer((slots, table_width), INT),  # serves every pool
        "bias": Buffer((slots, vocab), FLOAT),
        # Loaded by the host, advanced by verify.
        "requests": Buffer((slots,), records.REQUEST),
        "counts": Buffer((slots, vocab), INT),  # 2 * times in the output + 1 if in the prompt
        # Written by begin.
        "lanes": Buffer((slots,), records.LANE),
        # Written by verify and report, for the host.
        "results": Buffer((slots,), records.RESULT),
        "logprobs": Buffer((widest.samples,), records.LOGPROB),
    }
