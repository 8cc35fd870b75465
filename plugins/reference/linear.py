"""A matrix product, with an optional norm before it and an ending after it."""

import numpy as np
import torch
from torch import Tensor

from plugins.records import Ending


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain


def linear(
    rows: np.ndarray,
    count: int,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    ending: Ending,
    bias: Tensor | None,
    gain: Tensor | None,
    eps: float,
    every: int,
) -> None:
    for row in range(count):
        source = (row + 1) * every - 1
        if rows[source]["slot"] < 0:
            continue
        # A BLAS may choose its order of summation by address, so every row gets a fresh one.
        vector = x[source].clone() if gain is None else rms_norm(x[source].clone(), gain, eps)
        product = weight @ vector if bias is None else weight @ vector + bias
        if ending == Ending.SWIGLU:
            gate, up = product.chunk(2)
            out[row] = torch.nn.functional.silu(gate) * up
        else:
            out[row] = out[row] + product if ending == Ending.ADD else product
