"""Lays out a round: who takes part, how deep, and in which rows."""

import numpy as np

from plugins.records import Status

PADDING = (-1, 0, 0, 0, 0)


def begin(
    batch: int,
    k: int,
    draft_rows: np.ndarray | None,
    plan: np.ndarray,
    requests: np.ndarray,
    lanes: np.ndarray,
    rows: np.ndarray,
) -> None:
    lanes[:batch] = PADDING
    rows[: batch * (k + 1)] = PADDING
    if draft_rows is not None:
        draft_rows[: 2 * batch] = PADDING
    for lane in range(batch):
        slot, hosted = plan[lane]["slot"], plan[lane]["hosted"]
        if slot < 0 or requests[slot]["status"] != Status.RUNNING:
            continue
        request = requests[slot]
        length, cached, branch = request["length"], request["draft_length"], lane * (k + 1)
        drafting = draft_rows is not None and not hosted and cached >= length - 2
        depth = min(plan[lane]["depth"], k, request["limit"] - length) if hosted or drafting else 0
        rejection = drafting and request["rejection"] and request["temperature"] > 0
        steps = max(depth, 1) if drafting else 0
        lanes[lane] = (slot, depth, steps, rejection, plan[lane]["masked"])

        drafts = plan[lane]["drafts"][:depth] if hosted else [0] * depth
        for place, token in enumerate([request["last"], *drafts]):
            rows[branch + place] = (slot, length - 1 + place, token, length - 1, branch)
        if draft_rows is not None and drafting:
            if cached == length - 2:
                draft_rows[2 * lane] = (slot, length - 2, request["previous"], cached, branch)
            draft_rows[2 * lane + 1] = (slot, length - 1, request["last"], cached, branch)
