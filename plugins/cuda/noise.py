"""Noise as a pure function of seed, choice, position, token and purpose, and what it draws from."""

import triton
import triton.language as tl

from plugins.cuda.words import DRAW, PURPOSE, REQUEST, load_float


@triton.jit
def uniform(
    request: tl.tensor, purpose: tl.tensor, position: tl.tensor, token: tl.tensor
) -> tl.tensor:
    """Strictly inside (0, 1): 23 bits and a half are exact in fp32."""
    low = tl.load(request + REQUEST.seed_low).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(request + REQUEST.seed_high).to(tl.uint32, bitcast=True).to(tl.uint64)
    stream = tl.load(request + REQUEST.choice) * PURPOSE.count + purpose
    rounds = tl.where(purpose == PURPOSE.token, 0, tl.load(request + REQUEST.rounds))
    zero = token * 0 + position * 0  # Philox wants its four counters in one shape
    bits, _, _, _ = tl.philox(
        (high << 32) | low, token + zero, position + zero, stream + zero, rounds + zero
    )
    return ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)


@triton.jit
def log_probability(score: tl.tensor, draw: tl.tensor) -> tl.tensor:
    """Of a token, under the filtered distribution of its row."""
    kept = (score >= load_float(draw + DRAW.cut)) & (score > -float("inf"))
    return tl.where(kept, score - load_float(draw + DRAW.log_total), -float("inf"))
