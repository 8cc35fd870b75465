"""A loaded CUDA back end: memory, one stream, and a captured graph for each program."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np
from cuda.bindings import driver as cu

from graphs.backends import Recipe
from graphs.backends.cuda.driver import CudaError, call, use_gpu
from graphs.backends.cuda.launches import KERNELS_FILE, Compiled, Launch, Launches, launches_file
from graphs.backends.cuda.memory import Memory
from graphs.backends.cuda.transfers import Transfers
from graphs.buffers import declare
from graphs.weights import all_weights

_DEFAULT_SHARED_BYTES = 48 << 10  # a kernel must ask for more


class CudaDevice:
    queues = True

    def __init__(self, recipe: Recipe, pages: int, variant: str) -> None:
        use_gpu()
        self._memory = Memory()
        self._stream = call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self._modules: list[Any] = []
        self._functions: dict[str, tuple[Any, Compiled]] = {}
        self._graphs: dict[str, Any] = {}
        self._addresses: dict[str, int] = {}
        self._buffers = declare(recipe.spec, pages)
        fetched = max(self._buffers[name].nbytes for name in ("results", "logprobs"))
        self._transfers = Transfers(self._memory, self._stream, fetched)
        try:
            self._load(recipe, variant)
        except BaseException:
            self.close()
            raise

    def write(self, buffer: str, data: np.ndarray, at: int = 0) -> None:
        declared, offset = self._buffers[buffer], at * data.itemsize
        assert data.dtype == declared.dtype and offset + data.nbytes <= declared.nbytes
        self._transfers.upload(self._addresses[buffer] + offset, data)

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
        size, copies, memory = 1 << 28, 8, Memory()
        source, destination = memory.on_device(size), memory.on_device(size)
        for count in (1, copies):  # the first pass only wakes the clocks
            start = time.perf_counter()
            for _ in range(count):
                call("cuMemcpyDtoDAsync", destination, source, size, self._stream)
            self._transfers.wait()
        seconds = time.perf_counter() - start
        memory.free()
        return 2 * size * copies / seconds

    def close(self) -> None:
        # After a kernel's fault every call fails, and that first error is the one worth seeing.
        with contextlib.suppress(CudaError):
            self._transfers.close()
            for graph in self._graphs.values():
                call("cuGraphExecDestroy", graph)
            for module in self._modules:
                call("cuModuleUnload", module)
            call("cuStreamDestroy", self._stream)
        self._graphs, self._modules = {}, []
        self._memory.free()

    def _allocate(self, name: str, size: int) -> int:
        address = self._addresses[name] = self._memory.on_device(size)
        assert address % 16 == 0, "the kernels were compiled for aligned pointers"
        return address

    def _load(self, recipe: Recipe, variant: str) -> None:
        folder = recipe.folder
        launches = msgspec.json.decode(
            (folder / launches_file(variant)).read_bytes(), type=Launches
        )
        kernels = msgspec.json.decode(
            (folder / KERNELS_FILE).read_bytes(), type=dict[str, Compiled]
        )
        for name, weight in all_weights(recipe.spec).items():
            self._transfers.upload(self._allocate(name, weight.nbytes), recipe.weights(name).values)
        sizes = {name: buffer.nbytes for name, buffer in self._buffers.items()}
        for name, size in (launches.scratch | sizes).items():
            call("cuMemsetD8Async", self._allocate(name, size), 0, size, self._stream)

        used = {launch.kernel for program in launches.programs.values() for launch in program}
        for key in sorted(used):
            function = self._load_kernel((folder / f"{key}.cubin").read_bytes(), kernels[key])
            self._functions[key] = (function, kernels[key])
        for name, record in self._recorders(recipe, launches).items():
            self._graphs[name] = self._capture(record)
            call("cuGraphUpload", self._graphs[name], self._stream)  # or the first replay would
        self._transfers.wait()

    def _recorders(self, recipe: Recipe, launches: Launches) -> dict[str, Callable[[], None]]:
        """For each program, a function that puts its work on the stream."""

        def record(program: list[Launch]) -> None:
            for launch in program:
                self._launch(launch, self._addresses, self._stream)

        return {name: partial(record, program) for name, program in launches.programs.items()}

    def _load_kernel(self, cubin: bytes, compiled: Compiled) -> Any:
        self._modules.append(call("cuModuleLoadData", cubin))
        function = call("cuModuleGetFunction", self._modules[-1], compiled.entry.encode())
        if compiled.shared_bytes > _DEFAULT_SHARED_BYTES:
            attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", function, attribute, compiled.shared_bytes)
        return function

    def _capture(self, record: Callable[[], None]) -> Any:
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", self._stream, mode)
        try:
            record()
        except BaseException:
            cu.cuStreamEndCapture(self._stream)  # its own error would hide the launch's
            raise
        graph = call("cuStreamEndCapture", self._stream)
        executable = call("cuGraphInstantiate", graph, 0)
        call("cuGraphDestroy", graph)
        return executable

    def _launch(self, launch: Launch, addresses: Mapping[str, int], stream: Any) -> None:
        function, compiled = self._functions[launch.kernel]
        arguments = [launch.arguments[name] for name in compiled.parameters]
        values = [addresses[a] if isinstance(a, str) else a for a in arguments]
        types = [ctypes.c_void_p if isinstance(a, str) else ctypes.c_int32 for a in arguments]
        nulls = compiled.null_pointers
        parameters = ((*values, *[0] * nulls), (*types, *[ctypes.c_void_p] * nulls))
        block, shared = (compiled.threads, 1, 1), compiled.shared_bytes
        call("cuLaunchKernel", function, *launch.grid, *block, shared, stream, parameters, 0)
