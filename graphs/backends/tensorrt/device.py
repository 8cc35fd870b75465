"""A loaded TensorRT back end: the cuda device, with each graph captured from an engine."""

from collections import ChainMap
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from graphs.backends import Recipe
from graphs.backends.cuda.device import CudaDevice
from graphs.backends.cuda.launches import Launch, Launches
from graphs.backends.tensorrt import products
from graphs.errors import UserError
from plugins.tensorrt.plugin import registered


class TensorRtDevice(CudaDevice):
    def __init__(self, recipe: Recipe, pages: int, variant: str) -> None:
        self._trt = products.load(recipe.target)
        self._owned: list[Any] = []  # each needs those before it, so they are freed backwards
        self._capturing = False
        self._failure: Exception | None = None
        super().__init__(recipe, pages, variant)

    def close(self) -> None:
        super().close()
        registered(self._trt).launcher = None
        while self._owned:
            self._owned.pop()

    def _recorders(self, recipe: Recipe, launches: Launches) -> dict[str, Callable[[], None]]:
        trt = self._trt
        registered(trt).launcher = self._launch_for_plugin
        runtime = self._own(trt.Runtime(self._own(trt.Logger(trt.Logger.ERROR), "log")), "start")
        engines = {
            name: self._own(
                runtime.deserialize_cuda_engine((recipe.folder / f"{name}.engine").read_bytes()),
                f"load {name}",
            )
            for name in recipe.programs
        }
        # Programs run one at a time on one stream, so one arena serves them all.
        size = max(256, *(engine.device_memory_size_v2 for engine in engines.values()))
        arena = self._allocate("arena", size)
        for end in ("order.first", "order.last"):
            self._allocate(end, 4)

        contexts = {name: self._bind(name, engine, arena, size) for name, engine in engines.items()}
        for name, context in contexts.items():
            self._enqueue(name, context)  # TensorRT finishes setting up, which no capture allows
        self._transfers.wait()
        self._capturing = True
        return {name: partial(self._enqueue, name, context) for name, context in contexts.items()}

    def _own(self, thing: Any, doing: str) -> Any:
        self._require(thing is not None, doing)
        self._owned.append(thing)
        return thing

    def _require(self, succeeded: bool, doing: str) -> None:
        """TensorRT reports a failure by its result, and swallows what a plugin raises."""
        if self._failure is not None:
            raise self._failure
        if not succeeded:
            raise UserError(f"TensorRT could not {doing} (see its log above); try `--backend cuda`")

    def _bind(self, name: str, engine: Any, arena: int, size: int) -> Any:
        strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = self._own(engine.create_execution_context(strategy), f"prepare {name}")
        context.set_device_memory(arena, size)
        for index in range(engine.num_io_tensors):
            tensor = engine.get_tensor_name(index)
            bound = context.set_tensor_address(tensor, self._addresses[tensor])
            self._require(bound, f"bind {tensor}")
        return context

    def _enqueue(self, name: str, context: Any) -> None:
        self._require(context.execute_async_v3(int(self._stream)), f"enqueue {name}")

    def _launch_for_plugin(self, launches: msgspec.Raw, held: dict[str, int], stream: int) -> None:
        # Before capture there is no plan, so the kernels would read nonsense.
        if not self._capturing:
            return
        try:
            assert not any(address % 16 for address in held.values()), "unaligned activations"
            for launch in msgspec.json.decode(launches, type=list[Launch]):
                self._launch(launch, ChainMap(held, self._addresses), stream)
        except Exception as error:
            self._failure = error
            raise
