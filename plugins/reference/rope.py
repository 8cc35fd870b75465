"""Rotates queries and keys, and writes keys and values to the branch."""

import numpy as np
import torch
from torch import Tensor

from plugins.reference.linear import rms_norm


def rope(
    rows: np.ndarray,
    count: int,
    qkv: Tensor,
    table: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    layer: int,
    query: Tensor | None,
    branch: Tensor | None,
    value_norm: bool,
) -> None:
    heads = 0 if query is None else query.shape[1]
    kv_heads, head_dim = 0 if branch is None else branch.shape[3], table.shape[1]
    for row in np.flatnonzero(rows["slot"][:count] >= 0):
        position, entry = rows[row][["position", "entry"]].item()
        projected = qkv[row].clone().view(-1, head_dim)[: heads + 2 * kv_heads]
        queries, keys, values = torch.split(projected, [heads, kv_heads, kv_heads])
        if query_norm is not None and key_norm is not None:
            queries, keys = rms_norm(queries, query_norm, eps), rms_norm(keys, key_norm, eps)
        if query is not None:
            query[row] = _rotate(queries, table[position])
        if branch is not None:
            values = rms_norm(values, 1.0, eps) if value_norm else values
            both = torch.stack([_rotate(keys, table[position]), values])
            if branch.itemsize == 1:  # fp8 saturates
                both = both.clamp(torch.finfo(branch.dtype).min, torch.finfo(branch.dtype).max)
            branch[layer, entry] = both


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (left, right), (cos, sin) = x.chunk(2, dim=-1), angles.chunk(2)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], dim=-1)
