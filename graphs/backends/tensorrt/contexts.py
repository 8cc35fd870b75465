"""Makes execution contexts. TensorRT-RTX compiles an engine's kernels then, so those are cached."""

import contextlib
from pathlib import Path
from typing import Any

from graphs.storage import write_whole


class Contexts:
    def __init__(self, trt: Any, cache_path: Path) -> None:
        self._trt, self._path = trt, cache_path
        self._stored = cache_path.read_bytes() if cache_path.exists() else b""
        self._cache: Any = None
        self._configs: list[Any] = []  # they must outlive their contexts

    def create(self, engine: Any) -> Any:
        config = engine.create_runtime_config()
        self._configs.append(config)
        allocation = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        config.set_execution_context_allocation_strategy(allocation)
        if hasattr(config, "create_runtime_cache"):
            # By default it starts on a slow kernel, which a capture would keep for good.
            eager = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
            if self._cache is None:
                self._cache = config.create_runtime_cache()
                if self._stored:
                    self._cache.deserialize(self._stored)  # it refuses one that does not fit
            config.set_runtime_cache(self._cache)
        return engine.create_execution_context(config)

    def save(self) -> None:
        if self._cache is not None and (found := bytes(self._cache.serialize())) != self._stored:
            with contextlib.suppress(OSError):  # without it a start is only slower
                write_whole(self._path, found)
