"""The rows that an op runs over, and the ops that every part of a pass has."""

from functools import partial
from typing import NamedTuple

from graphs.program.ops import Gather, Linear, Norm


class Rows(NamedTuple):
    """The leading rows of a buffer of row records."""

    name: str
    size: int


def linear(rows: Rows, weight: str, bias: bool) -> partial[Linear]:
    name = f"{weight}_bias" if bias else None
    return partial(Linear, rows=rows.name, count=rows.size, weight=weight, bias=name)


def gather(rows: Rows, x: str, out: str) -> Gather:
    return Gather(rows=rows.name, count=rows.size, x=x, out=out)


def rms_norm(
    rows: Rows, eps: float, x: str, out: str, weight: str | None, reader: str | None = None
) -> Norm:
    return Norm(rows=rows.name, count=rows.size, x=x, out=out, norm=weight, eps=eps, reader=reader)
