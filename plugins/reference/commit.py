"""Copies kept rows from the branch into pages."""

import numpy as np
from torch import Tensor

from plugins.records import PAGE


def commit(
    batch: int, width: int, moves: np.ndarray, branch: Tensor, pool: Tensor, page_table: Tensor
) -> None:
    for slot, start, first, count in moves[:batch].tolist():
        assert count <= width
        for index in range(count):
            page, place = divmod(start + index, PAGE)
            pool[page_table[slot, page], :, :, :, place] = branch[:, first + index]
