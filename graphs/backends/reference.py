"""The reference back end: plain torch, op by op. The oracle for the others."""

import importlib
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from graphs import host
from graphs.backends import Progress, Recipe, Tuning, no_tuning, without_drafts
from graphs.backends.host_memory import HostBuffers
from graphs.memory import all_weights, declare
from graphs.models.quantize import Format, dequantize
from graphs.program.ops import Op, op_name, operands

FORMATS: tuple[Format, ...] = ("bf16", "fp16", "fp32", "int8", "int4", "fp8")
DRAFT_FORMAT: Format | None = None
CHUNK_SIZES = (16, 64)
TOLERANCE: float | None = None
BASELINE: str | None = None

machine = host.processor
free_memory = host.free_memory
tune = no_tuning


def target(arch: str | None) -> str:
    return "torch"


def toolchain(target: str) -> str:
    return f"torch {torch.__version__}"


def derive(recipe: Recipe, progress: Progress) -> None:
    """The programs are all that the reference needs."""


def load(recipe: Recipe, pages: int, threads: int, tuning: Tuning) -> "ReferenceDevice":
    torch.set_num_threads(threads)
    return ReferenceDevice(recipe, pages)


class ReferenceDevice(HostBuffers):
    def __init__(self, recipe: Recipe, pages: int) -> None:
        super().__init__(declare(recipe.spec, pages))
        self._recipe = recipe
        self._weights = all_weights(recipe.spec)
        # Weights are widened to fp32 and kept, if all of them fit in half of the free memory.
        widened = sum(4 * int(np.prod(weight.shape)) for weight in self._weights.values())
        self._kept: dict[str, torch.Tensor] | None = {} if 2 * widened < free_memory() else None

    def replay(self, program: str) -> None:
        for op in self._recipe.programs[program]:
            self._bind(op)()

    def bandwidth(self) -> float:
        memory = torch.ones(1 << 26)
        start = time.perf_counter()
        memory.sum()
        return memory.nbytes / (time.perf_counter() - start)

    def unload_draft(self) -> None:
        super().unload_draft()
        self._kept = self._kept and without_drafts(self._kept)

    def close(self) -> None:
        super().close()
        self._kept = None

    def _bind(self, op: Op) -> Callable[[], None]:
        name = op_name(op)
        fields = {
            field: self._tensor(value) if isinstance(value, str) else value
            for field, value in operands(op).items()
        }
        return partial(
            getattr(importlib.import_module(f"plugins.reference.{name}"), name), **fields
        )

    def _tensor(self, name: str) -> torch.Tensor | np.ndarray:
        if name in self.arrays:
            array = self.arrays[name]
            if array.dtype.name == "float8_e4m3fn":  # which torch does not take from NumPy
                return torch.from_numpy(array.view(np.uint8)).view(torch.float8_e4m3fn)
            return array if array.dtype.names else torch.from_numpy(array)
        if self._kept is not None and name in self._kept:
            return self._kept[name]
        weight = self._weights[name]
        values = dequantize(self._recipe.weights(name), weight.format, weight.shape[-1])
        tensor = torch.from_numpy(values)
        if self._kept is not None:
            # torch's own allocation is always aligned alike, and so are the sums over it.
            tensor = self._kept[name] = tensor.clone()
        return tensor
