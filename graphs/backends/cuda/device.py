"""A loaded CUDA back end: memory, one stream, and a captured graph for each program."""

import contextlib
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import msgspec
import numpy as np
from cuda.bindings import driver as cu

from graphs.backends import Recipe, Tuning, is_drafts
from graphs.backends.cuda.cublas import Cublas
from graphs.backends.cuda.driver import CudaError, call, free_memory, use_gpu
from graphs.backends.cuda.launcher import Launcher
from graphs.backends.cuda.launches import LAUNCHES_FILE, OVERLAP, Launch, Launches
from graphs.backends.cuda.memory import Memory
from graphs.backends.cuda.packing import device_weights
from graphs.backends.cuda.transfers import Transfers, upload_all
from graphs.memory import declare

Step = Callable[[], None]  # puts work on the stream


class CudaDevice:
    queues = True

    def __init__(self, recipe: Recipe, pages: int, tuning: Tuning) -> None:
        use_gpu()
        listing = (recipe.folder / LAUNCHES_FILE).read_bytes()
        self.launches = msgspec.json.decode(listing, type=Launches)
        self._launcher = Launcher(recipe.folder)
        self._memory = Memory()
        self._stream = call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self._cublas: Cublas | None = None
        self._warm_products: set[tuple[tuple[int, int], int]] = set()
        self._graphs: dict[str, Any] = {}
        self._addresses: dict[str, int] = {}
        self._buffers = declare(recipe.spec, pages)
        fetched = max(self._buffers[name].nbytes for name in ("results", "logprobs"))
        self._transfers = Transfers(self._memory, self._stream, fetched)
        try:
            self._load(recipe)
            self.retune(tuning, recipe.programs)
        except BaseException:
            self.close()
            raise

    def write(self, buffer: str, data: np.ndarray, at: int = 0) -> None:
        declared, offset = self._buffers[buffer], at * data.itemsize
        assert data.dtype == declared.dtype and offset + data.nbytes <= declared.nbytes
        self._transfers.upload(self._addresses[buffer] + offset, data)

    def copy(self, buffer: str, source: int, to: int) -> None:
        first, size = self._addresses[buffer], self._buffers[buffer].row_bytes
        call("cuMemcpyDtoDAsync", first + to * size, first + source * size, size, self._stream)

    def replay(self, program: str) -> None:
        call("cuGraphLaunch", self._graphs[program], self._stream)

    def read(self, buffer: str, rows: int, first: int = 0) -> np.ndarray:
        declared = self._buffers[buffer]
        assert first + rows <= declared.shape[0]
        source = self._addresses[buffer] + first * declared.row_bytes
        out = self._transfers.download(source, rows * declared.row_bytes)
        return out.view(declared.dtype).reshape(rows, *declared.shape[1:])

    def fetch(self, buffer: str, rows: int) -> Callable[[], np.ndarray]:
        declared = self._buffers[buffer]
        collect = self._transfers.fetch(self._addresses[buffer], rows * declared.row_bytes)
        return lambda: collect().view(declared.dtype)

    def bandwidth(self) -> float:
        """From copies within the device, counting the bytes read and the bytes written."""
        size, copies, memory = min(1 << 29, free_memory() // 4), 8, Memory()
        source, destination = memory.on_device(size), memory.on_device(size)
        for count in (1, copies):  # the first pass only wakes the clocks
            start = time.perf_counter()
            for _ in range(count):
                call("cuMemcpyDtoDAsync", destination, source, size, self._stream)
            self._transfers.wait()
        seconds = time.perf_counter() - start
        memory.free()
        return 2 * size * copies / seconds

    def retune(self, tuning: Tuning, programs: Iterable[str]) -> None:
        """Captures these programs afresh. Only a start and the tuner do it."""
        for name in programs:
            self._make_graph(name, tuning)
        self._transfers.wait()

    def unload_draft(self) -> None:
        self._transfers.wait()
        for name in list(filter(is_drafts, self._graphs)):
            call("cuGraphExecDestroy", self._graphs.pop(name))
        names = list(filter(is_drafts, self._addresses))
        self._memory.release({self._addresses.pop(name) for name in names})

    def close(self) -> None:
        # After a kernel's fault every call fails, and that first error is the one worth seeing.
        with contextlib.suppress(CudaError):
            self._transfers.close()
            for graph in self._graphs.values():
                call("cuGraphExecDestroy", graph)
            self._launcher.close()
            if self._cublas:
                self._cublas.close()
            call("cuStreamDestroy", self._stream)
        self._graphs, self._cublas = {}, None
        self._memory.free()

    def _allocate(self, name: str, size: int) -> int:
        address = self._addresses[name] = self._memory.on_device(size)
        assert address % 16 == 0, "the kernels were compiled for aligned pointers"
        return address

    def _load(self, recipe: Recipe) -> None:
        placed = ((self._allocate(name, one.nbytes), one) for name, one in device_weights(recipe))
        upload_all(placed, self._stream)
        sizes = {name: buffer.nbytes for name, buffer in self._buffers.items()}
        for name, size in (self.launches.scratch | sizes).items():
            call("cuMemsetD8Async", self._allocate(name, size), 0, size, self._stream)

    def _make_graph(self, program: str, tuning: Tuning) -> None:
        steps = self._steps(program, tuning)
        self._transfers.wait()
        if program in self._graphs:
            call("cuGraphExecDestroy", self._graphs.pop(program))
        self._graphs[program] = self._capture(steps)
        call("cuGraphUpload", self._graphs[program], self._stream)  # or the first replay would

    def _steps(self, program: str, tuning: Tuning) -> list[Step]:
        """A program's work, with all done that a capture would not allow."""
        steps: list[Step] = []
        overlapping = self.launches.overlaps and tuning.get(OVERLAP) == "on"
        for launch in self.launches.programs[program]:
            overlap = overlapping and bool(steps) and not launch.waits
            if launch.site and launch.site in tuning:
                choice = self.launches.sites[launch.site][tuning[launch.site]]
                launch = choice.applied_to(launch)
                if choice.matrix:
                    steps.append(self._library_product(launch, choice.matrix))
                    overlap = False  # cuBLAS may end in something that is no kernel
            self._launcher.load(launch.kernel)
            steps.append(
                partial(self._launcher.launch, launch, self._addresses, self._stream, overlap)
            )
        return steps

    def _library_product(self, launch: Launch, shape: tuple[int, int]) -> Step:
        self._cublas = self._cublas or Cublas(self._memory, self._stream)
        given = launch.arguments
        weight, x, out = (self._addresses[str(given[n])] for n in ("weight", "x", "partials"))
        count = int(given["count"])
        step = partial(self._cublas.multiply, weight, shape, x, count, out)
        if (shape, count) not in self._warm_products:
            self._warm_products.add((shape, count))
            step()  # it loads a kernel at its first use
        return step

    def _capture(self, steps: list[Step]) -> Any:
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", self._stream, mode)
        try:
            for step in steps:
                step()
        except BaseException:
            status, graph = cu.cuStreamEndCapture(self._stream)  # its error would hide the first
            if status == cu.CUresult.CUDA_SUCCESS:
                cu.cuGraphDestroy(graph)
            raise
        graph = call("cuStreamEndCapture", self._stream)
        executable = call("cuGraphInstantiate", graph, 0)
        call("cuGraphDestroy", graph)
        return executable
