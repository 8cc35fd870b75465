"""Sizes what a build was not told, so that it fills its GPU and no more."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from graphs.memory import all_weights, declare, pool_bytes, working_bytes
from graphs.program.buffers import pages_for
from graphs.spec import Spec

_CONTEXTS = (32768, 16384, 8192, 4096, 2048)
_SLOTS_AND_PIECES = ((256, 4096), (128, 4096), (64, 2048), (32, 2048), (16, 1024), (8, 256))
_SHORT_PIECES = (128, 1024)
_USABLE = 0.9  # of the card: a display and the driver take some
_SCRATCH_BYTES = 512 << 20  # what the kernels take, beyond a copy of the logits
_SLOT_TOKENS = 512  # a slot is not worth its buffers unless the pool has this much for it


class Sizes(NamedTuple):
    batches: tuple[int, ...]
    chunk_sizes: tuple[int, ...]
    context: int


def _sizes(context: int, slots: int, piece: int) -> Sizes:
    batches = tuple(1 << power for power in range(slots.bit_length()))
    return Sizes(batches, (*(one for one in _SHORT_PIECES if one < piece), piece), context)


LARGEST = _sizes(_CONTEXTS[0], *_SLOTS_AND_PIECES[0])


def fit(make: Callable[[Sizes], Spec], memory: int) -> Spec:
    """The longest context that fits, and beside that the most slots; or else the smallest."""
    for context, (slots, piece) in itertools.product(_CONTEXTS, _SLOTS_AND_PIECES):
        spec = make(_sizes(context, slots, piece))
        if _bytes(spec) <= _USABLE * memory:
            break
    return spec


def _bytes(spec: Spec) -> int:
    weights = sum(weight.nbytes for weight in all_weights(spec).values())
    scratch = declare(spec, 0)["target.logits"].nbytes + _SCRATCH_BYTES
    pages = pages_for(max(spec.max_context, spec.slots * _SLOT_TOKENS))
    return weights + working_bytes(spec) + scratch + pool_bytes(spec, pages)
