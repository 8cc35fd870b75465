"""Brings weights into memory, in the panels that `plugins/cpu/formats.h` describes and reads."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from graphs.backends.host_memory import allocate
from graphs.models.quantize import GROUPS, Stored, stored_bytes
from graphs.models.weights import Weight, WeightSource
from plugins.cpu import _native

_ALIGNMENT = 64


@dataclass(frozen=True)
class Packed:
    memory: np.ndarray  # one block, for the sake of huge pages
    tensors: dict[str, _native.Tensor]  # where each weight lies in it


_in_use = WeakValueDictionary[tuple[WeightSource, int, str], Packed]()


def share_or_pack(
    weights: dict[str, Weight], source: WeightSource, activation_bits: int, threads: int
) -> Packed:
    """Devices that are open together hold one copy, as do those of a forked child."""
    layout = str([(name, weight.shape, weight.format) for name, weight in weights.items()])
    if (packed := _in_use.get(key := (source, activation_bits, layout))) is None:
        packed = _in_use[key] = pack_all(weights, source, activation_bits, threads)
    return packed


def kernel_format(weight: Weight, activation_bits: int) -> str:
    """int8 has a layout for each width of activations."""
    return "w8a8" if (weight.format, activation_bits) == ("int8", 8) else weight.format


def pack_all(
    weights: dict[str, Weight], source: WeightSource, activation_bits: int, threads: int
) -> Packed:
    formats = {name: kernel_format(weight, activation_bits) for name, weight in weights.items()}
    places, end = {}, 0
    for name, weight in weights.items():
        start = end + -end % _ALIGNMENT
        places[name] = slice(start, end := start + _packed_bytes(weight, formats[name]))
    memory = allocate(end)
    with ThreadPoolExecutor(threads) as pool:
        jobs = [
            pool.submit(_pack, weight, formats[name], source(name), memory[places[name]])
            for name, weight in weights.items()
        ]
    for job in jobs:
        job.result()
    tensors = {
        name: _native.Tensor(memory.ctypes.data + places[name].start, weight.shape, formats[name])
        for name, weight in weights.items()
    }
    return Packed(memory, tensors)


def _row_bytes(weight: Weight) -> tuple[int, int]:
    """Of a stored row's values, and of its scales."""
    inputs = weight.shape[1]
    scales = 2 * -(-inputs // GROUPS[weight.format]) if weight.format in GROUPS else 0
    return stored_bytes((1, inputs), weight.format) - scales, scales


def _packed_bytes(weight: Weight, format: str) -> int:
    if not weight.matrix:
        return weight.nbytes
    rows, (values, _) = weight.shape[0], _row_bytes(weight)
    return _native.packed_bytes(format, rows, values, weight.experts, weight.gated)


def _pack(weight: Weight, format: str, stored: Stored, to: np.ndarray) -> None:
    if not weight.matrix:
        to[:] = _bytes(stored.values).reshape(-1)
        return
    # The reshaping checks every size, which the native code takes on trust.
    values, scales = (
        _bytes(part).reshape(weight.shape[0], size)
        for part, size in zip(stored, _row_bytes(weight), strict=True)
    )
    _native.pack(format, values, scales, weight.experts, weight.gated, to)


def _bytes(array: np.ndarray | None) -> np.ndarray:
    return np.ascontiguousarray(() if array is None else array).view(np.uint8)
