"""The CPU back end: a tape of native calls, replayed by one call on resident threads."""

import os
import time

from graphs import host
from graphs.backends import Progress, Recipe, Tuning, is_drafts, no_tuning, without_drafts
from graphs.backends.cpu_packing import Packed, share_or_pack
from graphs.backends.host_memory import HostBuffers, allocate
from graphs.errors import UserError
from graphs.memory import all_weights, declare
from graphs.models.quantize import Format
from graphs.program.ops import Program, op_name, operands
from plugins.cpu import _native

FORMATS: tuple[Format, ...] = ("bf16", "fp16", "fp32", "int8", "int4")
DRAFT_FORMAT: Format | None = "int8"
CHUNK_SIZES = (16, 64)
TOLERANCE: float | None = None
BASELINE: str | None = None

_READ_PATTERNS = ((1, 8192), (1, 0), (2, 0), (4, 0))  # streams a thread, and bytes prefetched

machine = host.processor
free_memory = host.free_memory
tune = no_tuning


def target(arch: str | None) -> str:
    usable = _native.isas()
    chosen = os.environ.get("DRAFTGRAPH_ISA") or usable[0]
    if chosen not in usable:
        raise UserError(f"DRAFTGRAPH_ISA is {chosen!r}, but this processor has {', '.join(usable)}")
    return chosen


def toolchain(target: str) -> str:
    return "native"


def derive(recipe: Recipe, progress: Progress) -> None:
    """Nothing: packing the source takes about as long as reading a packed copy would."""


def load(recipe: Recipe, pages: int, threads: int, tuning: Tuning) -> "CpuDevice":
    return CpuDevice(recipe, pages, threads)


class CpuDevice(HostBuffers):
    def __init__(self, recipe: Recipe, pages: int, threads: int) -> None:
        super().__init__(declare(recipe.spec, pages))
        weights, bits = all_weights(recipe.spec), recipe.spec.activation_bits
        # The draft's get memory of their own, so that it can be freed.
        drafts = {name: weights.pop(name) for name in [*weights] if is_drafts(name)}
        self._packed = share_or_pack(weights, recipe.weights, bits, threads)
        self._packed_draft = share_or_pack(drafts, recipe.weights, bits, threads)
        self._tensors = self._packed.tensors | self._packed_draft.tensors
        self._tensors |= {
            name: _native.Tensor(array.ctypes.data, array.shape)
            for name, array in self.arrays.items()
        }
        self._tapes = {
            name: self._record(program, _native.Tape(recipe.target, threads))
            for name, program in recipe.programs.items()
        }
        self._workers = _native.Workers(threads)

    def _record(self, program: Program, tape: _native.Tape) -> _native.Tape:
        for op in program:
            fields = {
                field: self._tensors[value] if isinstance(value, str) else value
                for field, value in operands(op).items()
            }
            tape.add(op_name(op), fields)
        return tape

    def replay(self, program: str) -> None:
        self._workers.replay(self._tapes[program])

    def bandwidth(self) -> float:
        # The weights themselves are the fairest thing to read, unless they fit in a cache.
        memory = self._packed.memory
        if len(memory) < 1 << 29:
            memory = allocate(1 << 29)
            memory[:] = 1

        def seconds(streams: int, ahead: int) -> float:
            start = time.perf_counter()
            self._workers.stream(memory, streams, ahead)
            return time.perf_counter() - start

        return len(memory) / min(seconds(*pattern) for pattern in _READ_PATTERNS)

    def unload_draft(self) -> None:
        self._tapes, self._tensors = without_drafts(self._tapes), without_drafts(self._tensors)
        self._packed_draft = Packed(allocate(0), {})
        super().unload_draft()

    def close(self) -> None:
        # Tapes hold bare addresses, so they must not outlive the memory.
        self._tapes, self._tensors = {}, {}
        super().close()
        del self._workers, self._packed, self._packed_draft
