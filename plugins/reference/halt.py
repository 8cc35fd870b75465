"""Ends a lane's drafting once the drafter is too unsure of its chain."""

import numpy as np
from torch import Tensor


def halt(
    batch: int,
    step: int,
    sampled: np.ndarray | None,
    budget: Tensor,
    surprisal: Tensor,
    scores: Tensor,
    draft_sampled: np.ndarray,
    lanes: np.ndarray,
    rows: np.ndarray,
) -> None:
    for index in np.flatnonzero(draft_sampled["slot"][:batch] >= 0) if budget[0] > 0 else ():
        lane = lanes[index]
        own = -scores[lane["sample"] + step].log_softmax(0)[draft_sampled[index]["token"]]
        surprisal[index] = own + (surprisal[index] if step else 0)
        if surprisal[index] > budget[0]:
            draft_sampled[index]["slot"] = -1
            changed = _shorten(lane, step + 1, rows)
            if sampled is not None:
                sampled[lane["sample"] :][: len(changed)] = changed


def _shorten(lane: np.void, depth: int, rows: np.ndarray) -> np.ndarray:
    """Returns the rows that the lane had."""
    own = rows[lane["row"] :][: 1 + lane["depth"] + lane["leaves"]]
    lane["depth"], lane["steps"], lane["leaves"] = depth, depth, min(lane["leaves"], depth)
    leaves, padding = np.split(own[1 + depth :], [lane["leaves"]])
    leaves[:] = own[1 : 1 + len(leaves)]
    leaves["entry"] = leaves["row"] = lane["row"] + 1 + depth + np.arange(len(leaves))
    padding["slot"] = -1
    return own
