"""Decides what each lane emits, and advances its request."""

import numpy as np
from torch import Tensor

from plugins.records import Purpose, Status
from plugins.reference.noise import uniform
from plugins.reference.sample import probabilities


def verify(
    batch: int,
    k: int,
    draft_scores: Tensor | None,
    draft_draws: np.ndarray | None,
    draft_moves: np.ndarray | None,
    logits: Tensor,
    scores: Tensor,
    draws: np.ndarray,
    moves: np.ndarray,
    rows: np.ndarray,
    lanes: np.ndarray,
    requests: np.ndarray,
    counts: Tensor,
    results: np.ndarray,
    logprobs: np.ndarray,
) -> None:
    def accepts(row: int, request: np.void, rejection: bool) -> bool:
        token, position = rows[row + 1]["token"], rows[row + 1]["position"]
        if not rejection:
            return bool(token == draws[row]["token"])
        assert draft_scores is not None and draft_draws is not None
        p = probabilities(scores[row], draws[row])[token]
        q = probabilities(draft_scores[row], draft_draws[row])[token]
        return bool(float(uniform(request, Purpose.ACCEPT, position, 0)) * q < p)

    results["slot"][:batch] = lanes["slot"][:batch]
    moves["count"][:batch] = 0
    if draft_moves is not None:
        draft_moves["count"][:batch] = 0
    for lane in np.flatnonzero(lanes["slot"][:batch] >= 0):
        slot, depth, steps, rejection, _ = lanes[lane].item()
        request, first = requests[slot], int(lane) * (k + 1)
        length, draft_length = int(request["length"]), int(request["draft_length"])
        tokens: list[int] = []
        accepted, status = 0, Status.RUNNING
        while status == Status.RUNNING and accepted == len(tokens):
            row = first + accepted
            if draws[row]["broken"]:
                tokens, accepted, status = [], 0, Status.BROKEN
                break
            agreed = accepted < depth and accepts(row, request, rejection)
            tokens.append(rows[row + 1]["token"] if agreed else draws[row]["token"])
            accepted += agreed
            status = _status(request, tokens[-1], length + len(tokens))

        target_length = length + accepted if tokens else length - 1
        moves[lane] = (slot, length - 1, first, target_length - (length - 1))
        if draft_moves is not None and steps and tokens:
            kept = length + min(accepted, steps - 1)
            draft_moves[lane] = (slot, draft_length, first, kept - draft_length)
            draft_length = kept
        for place, token in enumerate(tokens):
            request["previous"], request["last"] = request["last"], token
            if request["penalised"]:
                counts[slot, token] += 2
            if request["logprobs"] >= 0:
                _report(logits[first + place], token, request["logprobs"], logprobs[first + place])
        request["length"], request["draft_length"] = length + len(tokens), draft_length
        request["status"], request["rounds"] = status, request["rounds"] + 1

        lengths = (request["length"], target_length, draft_length)
        outcome = (request["generation"], status, depth, accepted, len(tokens))
        results[lane] = (slot, *outcome, *lengths, 0)
        results[lane]["tokens"][: len(tokens)] = tokens


def _status(request: np.void, token: int, length: int) -> Status:
    if token in request["stops"][: request["stop_count"]]:
        return Status.STOPPED
    return Status.LENGTH if length >= request["limit"] else Status.RUNNING


def _report(logits: Tensor, token: int, count: int, out: np.void) -> None:
    logprobs = logits.clone().log_softmax(0)
    best = logits.argsort(descending=True, stable=True)[:count]
    out["logprob"] = float(logprobs[token])
    out["top_tokens"][:count], out["top_logprobs"][:count] = best.numpy(), logprobs[best].numpy()
