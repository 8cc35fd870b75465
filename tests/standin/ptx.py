"""Runs the inline PTX that turns pairs of halfwords into pairs of bf16."""

import functools

import ml_dtypes
import numpy as np


def _halves(word):
    return np.stack([word & 0xFFFF, word >> 16]).astype(np.uint16).view(ml_dtypes.bfloat16)


def _fma(a, b, c):
    a, b, c = (_halves(one).astype(np.float64) for one in (a, b, c))
    low, high = (a * b + c).astype(ml_dtypes.bfloat16).view(np.uint16).astype(np.uint32)
    return low | high << 16


def _lop3(a, b, c, table):
    bits = (int(table[0]) >> index & 1 for index in range(8))
    terms = ((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8))
    return functools.reduce(np.bitwise_or, (t for bit, t in zip(bits, terms, strict=True) if bit))


_STEPS = {"mov.b32": np.copy, "and.b32": np.bitwise_and, "lop3.b32": _lop3, "fma.rn.bf16x2": _fma}
_STEPS |= {"shl.b32": np.left_shift, "shr.b32": np.right_shift}


@functools.cache
def _table(text):
    """The result for every halfword, which must not depend on its half or on its neighbour."""
    low = np.arange(1 << 16, dtype=np.uint32)
    high = np.random.default_rng(0).permutation(low)
    registers = {"$1": low | high << 16}
    for step in text.strip("{ ;}").split(";")[1:]:
        name, to, *given = step.replace(",", " ").split()
        values = (registers[x] if x in registers else np.full_like(low, int(x, 0)) for x in given)
        registers[to] = _STEPS[name](*values)
    first, second = _halves(registers["$0"])
    assert (first[high].view(np.uint16) == second.view(np.uint16)).all()
    return first


def on_halfwords(text, words):
    return _table(text)[words.view(np.uint16)]
