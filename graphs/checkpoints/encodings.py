"""The arithmetic that quantised formats share: packed integers, and narrow floats, with scales."""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from graphs.checkpoints.tensors import ALL, Shape, Tensor, count_rows
from graphs.errors import UserError
from graphs.models.quantize import FP8_UNIT, GROUPS, Format, Levels, exact_format, holds

Rows = Callable[[slice], np.ndarray]
_FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
_SCALE_ERROR = 1e-3  # twice what fp16 loses of a number within its range


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """Each row is a stream of unsigned numbers, lowest bit first."""
    raw = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = [(raw >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return np.stack(fields, axis=-1).reshape(len(raw), -1).astype(np.int16)
    stream = np.unpackbits(raw, axis=1, bitorder="little")
    whole = stream[:, : stream.shape[1] // bits * bits].reshape(len(raw), -1, bits)
    return np.packbits(whole, axis=-1, bitorder="little")[..., 0].astype(np.int16)


def require(tensor: Tensor, what: str, *shapes: Shape, kind: str | None = None) -> None:
    if kind not in (None, tensor.kind):
        raise UserError(f"its {what} is {tensor.kind} instead of {kind}")
    if shapes and tensor.shape not in shapes:
        raise UserError(f"its {what} has the shape {tensor.shape} instead of {shapes[0]}")


def _fit_fp16(scales: np.ndarray) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        lost = np.linalg.norm(scales - scales.astype(np.float16))
    return bool(lost <= _SCALE_ERROR * np.linalg.norm(scales))


class Grid:
    """Which weights of a matrix share a scale."""

    def __init__(self, shape: Shape, scales: Shape, sizes: Iterable[int]) -> None:
        """`sizes` are those of the groups and blocks that the config names."""
        self.shape = (count_rows(scales), scales[-1] if len(scales) > 1 else 1)
        self._rows, self._inputs, sizes = count_rows(shape), shape[-1], [*sizes]
        self.height = _extent(self._rows, self.shape[0], sizes)
        self.group = _extent(self._inputs, self.shape[1], sizes)

    def of_rows(self, table: np.ndarray, rows: slice) -> np.ndarray:
        """[rows, groups], from a table that has one entry for each scale."""
        places = np.arange(*rows.indices(self._rows)) // self.height
        return np.asarray(table.reshape(self.shape)[places])

    def spread(self, groups: np.ndarray) -> np.ndarray:
        return np.repeat(groups, self.group, axis=1)[:, : self._inputs]


def _extent(size: int, count: int, sizes: list[int]) -> int:
    fitting = [one for one in (size, 1, *sizes) if one > 0 and -(-size // one) == count]
    if not fitting:
        raise UserError(f"its {count} scales along {size} weights fit no size in the config")
    return min(fitting, key=lambda one: size % one > 0)


class Integers(Tensor):
    """(code - zero) times scale. Each table has a row for each output, or block of outputs."""

    def __init__(
        self,
        shape: Shape,
        bits: int,
        grid: Grid,
        codes: Rows,  # unsigned
        scales: Callable[[], np.ndarray],
        zeros: Rows | None = None,  # [rows, groups]; by default, the middle code
        order: Tensor | None = None,  # each input's group
    ) -> None:
        self.shape, self._bits, self._grid = shape, bits, grid
        self._codes, self._scales, self._zeros, self._order = codes, scales, zeros, order
        if order:
            require(order, "group index", shape[-1:], kind="I32")
            groups = order.floats(ALL)
            if not 0 <= groups.min() <= groups.max() < grid.shape[1]:
                raise UserError("its group index names a group that has no scale")
            if np.array_equal(groups, np.arange(len(groups)) // grid.group):
                self._order = None
        span = "by channel" if grid.group >= shape[-1] else f"in groups of {grid.group}"
        self.kind = f"{bits}-bit integers {span}{', reordered' if self._order else ''}"

    @functools.cached_property
    def _level_bits(self) -> int:
        """A zero point off the middle takes one bit more."""
        centred = self._zeros is None or (self._zeros(ALL) == 2 ** (self._bits - 1)).all()
        return self._bits + (not centred)

    @functools.cached_property
    def _scales_fit(self) -> bool:
        return _fit_fp16(self._scales().astype(np.float32))

    @property
    def format(self) -> Format:
        if not self._scales_fit:
            return "bf16"
        exact = exact_format(self._level_bits, self._grid.group, self.shape[-1])
        return exact if exact and not self._order else "int8"

    def _spread(self, groups: np.ndarray) -> np.ndarray:
        return groups[:, self._order.floats(ALL)] if self._order else self._grid.spread(groups)

    def _signed(self, rows: slice) -> np.ndarray:
        zeros = self._spread(self._zeros(rows)) if self._zeros else 2 ** (self._bits - 1)
        return np.asarray(self._codes(rows)[:, : self.shape[-1]] - zeros)

    def _row_scales(self, rows: slice) -> np.ndarray:
        return self._grid.of_rows(self._scales(), rows).astype(np.float32)

    def floats(self, rows: slice) -> np.ndarray:
        return np.asarray(self._signed(rows) * self._spread(self._row_scales(rows)), np.float32)

    def levels(self, rows: slice) -> Levels | None:
        if self._order or self._level_bits > 8:
            return None
        values = self._signed(rows).astype(np.int8)
        return Levels(values, self._row_scales(rows), self._grid.group, self._level_bits)


class NarrowFloats(Tensor):
    """Floats of eight bits, or of four and two to a byte, times scales and a common factor."""

    def __init__(
        self, values: Tensor, scales: Tensor, sizes: Iterable[int], factor: float = 1.0
    ) -> None:
        self._values, self._scales, self._factor = values, scales, np.float32(factor)
        self._packed = values.kind == "U8"
        if len(values.shape) < 2 or not (self._packed or values.kind.startswith("F8_")):
            raise UserError(f"it is {values.kind} {values.shape}, and no matrix of FP8 or FP4")
        self.shape = (*values.shape[:-1], values.shape[-1] * (1 + self._packed))
        self._grid = Grid(self.shape, scales.shape, sizes)
        self._exponents = scales.kind in ("U8", "F8_E8M0")
        self.kind = "FP8" if not self._packed else "MXFP4" if self._exponents else "NVFP4"

    def _row_scales(self, rows: slice) -> np.ndarray:
        scales = self._grid.of_rows(self._scales.floats(ALL), rows)
        if self._exponents:
            scales = np.ldexp(np.float32(1), scales.view(np.uint8).astype(np.int32) - 127)
        return np.asarray(scales.astype(np.float32) * self._factor)

    @functools.cached_property
    def _is_our_fp8(self) -> bool:
        if self._values.kind != "F8_E4M3" or not holds("fp8", 8, self._grid.group, self.shape[-1]):
            return False
        return _fit_fp16(FP8_UNIT * self._row_scales(ALL))

    @property
    def format(self) -> Format:
        return "fp8" if self._is_our_fp8 else "int8"

    def floats(self, rows: slice) -> np.ndarray:
        values = self._values.floats(rows)
        values = _FP4[unpack(values, 4)] if self._packed else values.astype(np.float32)
        return np.asarray(values * self._grid.spread(self._row_scales(rows)))

    def levels(self, rows: slice) -> Levels | None:
        if self._is_our_fp8:
            values, scales = self._values.floats(rows).view(np.uint8), self._row_scales(rows)
            return Levels(values, FP8_UNIT * scales, self._grid.group, 8, floats=True)
        return binary_levels(self.floats(rows)) if self.kind == "MXFP4" else None


def binary_levels(floats: np.ndarray) -> Levels:
    """Under scales that are powers of two, as MXFP4's are.

    Its largest number is 12 of its least steps, so int8 holds two of its groups in one exactly,
    unless their scales are more than 8 times apart. Then the smaller group is rounded.
    """
    group, inputs = GROUPS["int8"], floats.shape[1]
    groups = np.pad(floats, ((0, 0), (0, -inputs % group))).reshape(len(floats), -1, group)
    least = np.finfo(np.float16).smallest_subnormal
    scales = np.exp2(np.ceil(np.log2(np.maximum(np.abs(groups).max(axis=-1) / 127, least))))
    values = np.rint(groups / scales[..., None]).astype(np.int8).reshape(len(floats), -1)
    return Levels(values[:, :inputs], scales, group, 8)


def scalar(tensor: Tensor, what: str) -> float:
    require(tensor, what, (), (1,))
    if not 0 < (value := float(tensor.floats(ALL)[0])) < np.inf:
        raise UserError(f"its {what} is {value}")
    return value
