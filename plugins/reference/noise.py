"""Noise as a pure function of seed, choice, position, token and purpose (Philox4x32-10)."""

import numpy as np

from plugins.records import Purpose

_WORD = np.uint64(0xFFFFFFFF)


def philox(key: tuple[int, int], counter: tuple[np.ndarray | int, ...]) -> np.ndarray:
    """The first word of the block. Words are held in 64 bits so that products keep their top."""
    words: list[np.ndarray] = [np.asarray(word, np.uint64) for word in counter]
    c0, c1, c2, c3 = words
    k0, k1 = (np.uint64(word) for word in key)
    for _ in range(10):
        left, right = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1 = (right >> 32) ^ c1 ^ k0, right & _WORD
        c2, c3 = (left >> 32) ^ c3 ^ k1, left & _WORD
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return c0


def to_uniform(bits: np.ndarray) -> np.ndarray:
    """23 bits and a half are exact in fp32, so the result is never 0 or 1."""
    return np.asarray(((bits >> 9) + 0.5) * 2.0**-23, np.float32)


def uniform(
    request: np.void, purpose: Purpose, position: int, tokens: np.ndarray | int
) -> np.ndarray:
    # A token's own noise must not depend on how many rounds it took to get there.
    rounds = 0 if purpose == Purpose.TOKEN else int(request["rounds"])
    key = (int(request["seed_low"]), int(request["seed_high"]))
    stream = int(request["choice"]) * len(Purpose) + purpose
    return to_uniform(philox(key, (tokens, position, stream, rounds)))
