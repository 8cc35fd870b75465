"""The weight formats: how a matrix is stored in each, and how it is read back."""

import importlib
from typing import Literal, NamedTuple

import numpy as np

Format = Literal["bf16", "fp16", "fp32", "int8", "int4", "fp8"]

_FLOATS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp8": "float8_e4m3fn"}
GROUPS = {"int8": 64, "int4": 32, "fp8": 64}  # inputs that share a scale
_BITS = {"bf16": 16, "fp16": 16, "fp32": 32, "int8": 8, "int4": 4, "fp8": 8}
FP8_LARGEST = 448
FP8_UNIT = 256  # a level is the value over this, which keeps its scale a normal fp16
_BLOCK = 1 << 18  # weights quantised at once: the temporaries then stay in cache


class Stored(NamedTuple):
    """A weight in its format. Integer rows are padded with zeros to whole groups."""

    values: np.ndarray  # int4 has two to a byte, the even input in the low bits, each plus 8
    scales: np.ndarray | None = None  # fp16 [outputs, groups]


class Levels(NamedTuple):
    """Rows that are already whole numbers times a scale."""

    values: np.ndarray  # int8 [outputs, inputs]
    scales: np.ndarray  # [outputs, groups]
    group: int  # inputs that share a scale. A row's last group may be short
    bits: int  # every value fits in so many, with its sign
    floats: bool = False  # whether the values are the bits of fp8 instead


def float_type(format: str) -> np.dtype:
    if format in ("bf16", "fp8"):
        # It gives NumPy the type. That takes over a second, and a server on a CPU never needs it.
        importlib.import_module("ml_dtypes")
    return np.dtype(_FLOATS[format])


def widest(formats: set[Format]) -> Format:
    """For tensors that are stacked in one matrix. Neither 16-bit float holds the other."""
    if "fp8" in formats and len(formats) > 1:
        formats = formats - {"fp8"} | {"int8"}
    return "fp32" if {"bf16", "fp16"} <= formats else max(formats, key=_BITS.__getitem__)


def stored_bytes(shape: tuple[int, ...], format: Format) -> int:
    outputs, inputs = int(np.prod(shape[:-1])), shape[-1]
    if format not in GROUPS:
        return outputs * inputs * _BITS[format] // 8
    groups = -(-inputs // GROUPS[format])
    return outputs * groups * (GROUPS[format] * _BITS[format] // 8 + 2)


def quantize(matrix: np.ndarray, format: Format) -> Stored:
    if format not in GROUPS:
        return Stored(np.ascontiguousarray(matrix, float_type(format)))
    step = max(1, _BLOCK // matrix.shape[1])
    convert = {"int8": _to_int8, "int4": _to_int4, "fp8": _to_fp8}[format]
    blocks = [
        convert(_grouped(matrix[start : start + step], GROUPS[format]))
        for start in range(0, len(matrix), step)
    ]
    values, scales = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
    return Stored(values.reshape(len(matrix), -1), scales)


def exact_format(bits: int, group: int, inputs: int) -> Format | None:
    """The narrowest that holds such levels as they are."""
    formats: tuple[Format, ...] = ("int4", "int8")
    return next((one for one in formats if holds(one, bits, group, inputs)), None)


def holds(format: Format, bits: int, group: int, inputs: int) -> bool:
    """Each of our groups must lie inside one of theirs."""
    if format not in GROUPS or bits > _BITS[format]:
        return False
    return group >= inputs or group % GROUPS[format] == 0


def copy_levels(levels: Levels, format: Format) -> Stored | None:
    """None if the format cannot hold them. Only a scale may be rounded, to fp16."""
    inputs = levels.values.shape[1]
    if levels.floats != (format == "fp8") or not holds(format, levels.bits, levels.group, inputs):
        return None
    values = np.pad(levels.values, ((0, 0), (0, -inputs % GROUPS[format])))
    theirs = np.arange(0, inputs, GROUPS[format]) // levels.group
    scales = np.ascontiguousarray(levels.scales[:, theirs], np.float16)
    return Stored(np.ascontiguousarray(_nibbles(values) if format == "int4" else values), scales)


def dequantize(stored: Stored, format: Format, inputs: int) -> np.ndarray:
    """The weight in fp32, exactly as kernels understand it."""
    values = stored.values
    if stored.scales is None:
        return values.astype(np.float32)
    if format == "int4":
        values = np.stack([values & 15, values >> 4], axis=-1).astype(np.int8) - 8
    elif format == "fp8":
        values = values.view(float_type(format)).astype(np.float32) / FP8_UNIT
    grouped = values.reshape(*stored.scales.shape, -1) * stored.scales.astype(np.float32)[..., None]
    return np.ascontiguousarray(grouped.reshape(len(values), -1)[:, :inputs])


def _grouped(rows: np.ndarray, group: int) -> np.ndarray:
    """A copy, which its converter overwrites."""
    if rows.dtype.name == "bfloat16":  # twice as fast as its own cast
        floats = np.left_shift(rows.view(np.uint16), 16, dtype=np.uint32, order="C").view(
            np.float32
        )
    else:
        floats = rows.astype(np.float32, order="C")
    if padding := -rows.shape[1] % group:
        floats = np.pad(floats, ((0, 0), (0, padding)))
    return floats.reshape(len(rows), -1, group)


def _of_each(reduction: np.ufunc, groups: np.ndarray) -> np.ndarray:
    """For runs this short, `reduceat` is much quicker than a reduction along an axis."""
    starts = np.arange(0, groups.size, groups.shape[-1])
    return reduction.reduceat(groups.reshape(-1), starts).reshape(groups.shape[:-1])


def _levels(groups: np.ndarray, scales: np.ndarray, low: int, high: int) -> np.ndarray:
    """Rounds against the scale as it is stored, so that the scale's own rounding costs nothing."""
    divisors = np.where(scales == 0, np.float32(1), scales.astype(np.float32))
    np.rint(np.divide(groups, divisors[..., None], out=groups), out=groups)
    # Between even bounds, only a scale so small that it has lost bits lets a level pass them.
    if low != -high or divisors.min() < np.finfo(np.float16).smallest_normal:
        np.clip(groups, low, high, out=groups)
    return groups.astype(np.int8)


def _to_int8(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Magnitudes are in the order of their bits, and integers are compared faster.
    largest = _of_each(np.maximum, np.abs(groups).view(np.int32)).view(np.float32)
    scales = (largest / 127).astype(np.float16)
    return _levels(groups, scales, -127, 127), scales


def _to_int4(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # There are eight negative levels and seven positive. A signed scale gives the longer side
    # to the group's largest weight.
    low, high = _of_each(np.minimum, groups), _of_each(np.maximum, groups)
    scales = (np.where(-low > high, low, high) / -8).astype(np.float16)
    return _nibbles(_levels(groups, scales, -8, 7)), scales


def _to_fp8(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scales = (np.abs(groups).max(axis=-1) * (FP8_UNIT / FP8_LARGEST)).astype(np.float16)
    divisors = np.where(scales == 0, np.float32(1), scales.astype(np.float32)) / FP8_UNIT
    values = np.clip(groups / divisors[..., None], -FP8_LARGEST, FP8_LARGEST)
    return values.astype(float_type("fp8")).view(np.uint8), scales


def _nibbles(levels: np.ndarray) -> np.ndarray:
    raised = (levels + 8).astype(np.uint8)
    return np.asarray(raised[..., 0::2] | (raised[..., 1::2] << 4))
