"""Measures what storing a checkpoint's tensors in our formats did to them."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from graphs.checkpoints.lora import Merged
from graphs.checkpoints.tensors import Tensor
from graphs.models.quantize import Format, Stored, dequantize


@dataclass
class _Tally:
    names: set[str] = field(default_factory=set)
    size: float = 0.0  # these three are sums of squares
    error: float = 0.0
    change: float = 0.0  # an adapter's

    def outcome(self) -> str:
        count = f"{len(self.names)} tensor{'s' * (len(self.names) > 1)}"
        if not self.error:
            return f"{count}: exact"
        text = f"{count}: adds {_share(self.error, self.size)} error"
        if self.change:
            text += f", beside the adapter's change of {_share(self.change, self.size)}"
        return text


class Conversions:
    def __init__(self) -> None:
        self._tallies: dict[tuple[str, Format], _Tally] = defaultdict(_Tally)
        self._lock = threading.Lock()  # layers are converted side by side

    def add(
        self, name: str, tensor: Tensor, rows: slice, exact: np.ndarray, ours: Stored, to: Format
    ) -> None:
        size, error = _squares(exact), _squares(dequantize(ours, to, exact.shape[-1]) - exact)
        change = _squares(tensor.change(rows)) if isinstance(tensor, Merged) else 0.0
        with self._lock:
            tally = self._tallies[tensor.kind, to]
            tally.names.add(name)
            tally.size += size
            tally.error += error
            tally.change += change

    def lines(self) -> list[str]:
        """An error is the root of its mean square, over that of the weights."""
        tallies = self._tallies.items()
        return sorted(f"{kind} as {to}, {one.outcome()}" for (kind, to), one in tallies)


def _squares(values: np.ndarray) -> float:
    return float(np.square(values, dtype=np.float64).sum())


def _share(part: float, whole: float) -> str:
    percent = 100 * (part / whole) ** 0.5
    return f"{np.format_float_positional(percent, 2, fractional=False, trim='-')}%"
