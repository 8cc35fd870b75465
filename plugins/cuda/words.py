"""The shared records and enums, as kernels address them: `record + REQUEST.length`."""

from enum import IntEnum
from types import ModuleType

import numpy as np
import triton
import triton.language as tl

from plugins import records


def _names(values: dict[str, int]) -> ModuleType:
    # A module is the one kind of namespace that Triton lets a kernel reach into.
    names = ModuleType("names")
    vars(names).update(values)
    return names


def _record(layout: np.dtype) -> ModuleType:
    return _names({**records.word_offsets(layout), "words": layout.itemsize // 4})


def record_of(fields: str) -> ModuleType:
    """One that only kernels use."""
    return _record(np.dtype([(name, np.int32) for name in fields.split()]))


def _enum(members: type[IntEnum]) -> ModuleType:
    return _names(
        {**{member.name.lower(): int(member) for member in members}, "count": len(members)}
    )


REQUEST, PLAN, PIECE, LANE, ROW, DRAW, MOVE, RESULT, LOGPROB = (
    _record(records.RECORDS[name])
    for name in ("request", "plan", "piece", "lane", "row", "draw", "move", "result", "logprob")
)
STATUS, TASK = _enum(records.Status), _enum(records.Task)
PURPOSE, EPILOGUE = _enum(records.Purpose), _enum(records.Epilogue)


@triton.jit
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def store_float(word: tl.tensor, value: tl.tensor) -> None:
    tl.store(word, value.to(tl.int32, bitcast=True))


@triton.jit
def store_row(
    record: tl.tensor,
    slot: tl.tensor,
    lane: tl.tensor,
    position: tl.tensor,
    token: tl.tensor,
    cached: tl.tensor,
    entry: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    back: tl.tensor = 0,
) -> None:
    """Its parent is the entry before its own, or for a leaf before the sibling that lies `back`."""
    tl.store(record + ROW.slot, slot, mask)
    tl.store(record + ROW.lane, lane, mask)
    tl.store(record + ROW.position, position, mask)
    tl.store(record + ROW.token, token, mask)
    tl.store(record + ROW.cached, cached, mask)
    tl.store(record + ROW.entry, entry, mask)
    tl.store(record + ROW.parent, tl.where(position > cached, entry - back - 1, -1), mask)
    tl.store(record + ROW.row, row, mask)


@triton.jit
def store_move(move: tl.tensor, slot: tl.tensor, position: tl.tensor, mask: tl.tensor) -> None:
    tl.store(move + MOVE.slot, slot, mask)
    tl.store(move + MOVE.position, position, mask)
