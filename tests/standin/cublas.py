"""The five cuBLAS functions that we call, with its column-major meaning of their arguments."""

import ctypes
from functools import partial

import ml_dtypes
import numpy as np

from tests.standin import driver, memory

_TYPES = {0: np.dtype(np.float32), 14: np.dtype(ml_dtypes.bfloat16)}


def _matrix(pointer, type, leading, rows, columns):
    dtype = _TYPES[type]
    size = ((columns - 1) * leading + rows) * dtype.itemsize
    assert leading >= rows and memory.device.holds(pointer.value, pointer.value + size)
    raw = (ctypes.c_char * size).from_address(pointer.value)
    return np.ndarray((rows, columns), dtype, raw, strides=np.array([1, leading]) * dtype.itemsize)


def _multiply(a, b, c):
    c[:] = a.astype(np.float32) @ b.astype(np.float32)


class Library:
    def __init__(self):
        self._stream, self._has_workspace, self._warm = None, False, set()

    def cublasCreate_v2(self, handle):
        return int(driver.capturing())

    def cublasSetStream_v2(self, handle, stream):
        self._stream, self._has_workspace = stream.value, False  # as the real one resets it

    def cublasSetWorkspace_v2(self, handle, address, size):
        self._has_workspace = memory.device.holds(address.value, address.value + size.value)

    def cublasGemmEx(self, handle, turn_a, turn_b, m, n, k, alpha, *rest):
        a, b, beta, c = rest[0:3], rest[3:6], rest[6], rest[7:10]
        assert (turn_a, turn_b, alpha._obj.value, beta._obj.value) == (1, 0, 1, 0)
        assert self._has_workspace and ((m, n, k) in self._warm or not driver.capturing())
        self._warm.add((m, n, k))
        operands = _matrix(*a, k, m).T, _matrix(*b, k, n), _matrix(*c, m, n)
        driver.enqueue(self._stream, partial(_multiply, *operands))

    def cublasDestroy_v2(self, handle):
        pass
