"""The CUDA driver, through cuda-python: errors as exceptions, and the one GPU that we use."""

import functools
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from graphs.backends import has_nvidia_gpu
from graphs.errors import UserError


class CudaError(UserError):
    pass


class Gpu(NamedTuple):
    name: str
    arch: str
    handle: Any


def call(name: str, *arguments: Any) -> Any:
    """Calls a driver function, and returns what it gives beside its status."""
    status, *values = getattr(cu, name)(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise CudaError(f"the CUDA driver refused {name}: {status.name}")
    return values[0] if len(values) == 1 else values


@functools.cache
def find_gpu() -> Gpu | None:
    """The first visible GPU. Looking creates no context, so it costs no device memory."""
    if not has_nvidia_gpu():
        return None
    call("cuInit", 0)
    handle, attribute = call("cuDeviceGet", 0), cu.CUdevice_attribute
    major = call(
        "cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle
    )
    minor = call(
        "cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle
    )
    name = call("cuDeviceGetName", 128, handle).partition(b"\0")[0].decode()
    return Gpu(name, f"sm_{major}{minor}", handle)


@functools.cache
def _context() -> Any:
    gpu = find_gpu()
    assert gpu is not None
    return call("cuDevicePrimaryCtxRetain", gpu.handle)


def use_gpu() -> None:
    """Makes the primary context current on this thread. CuPy allocates in that same one."""
    call("cuCtxSetCurrent", _context())


def free_memory() -> int:
    use_gpu()
    return int(call("cuMemGetInfo")[0])
