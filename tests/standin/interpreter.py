"""Runs a launch in Triton's interpreter, with bf16 put right and every access checked."""

import importlib
import itertools

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from tests.standin import memory

_TYPES = {"i32": tl.int32, "fp32": tl.float32, "fp16": tl.float16, "bf16": tl.bfloat16}
_backwards = itertools.cycle([False, True, True])
_reversed = False


def run(kernel, grid, values):
    """Programs go forwards in some launches and backwards in others: a GPU promises no order."""
    global _reversed
    _reversed = next(_backwards)
    module, name = kernel["function"].split(".")
    function = getattr(importlib.import_module(f"plugins.cuda.{module}"), name)
    passed = [name for name in function.arg_names if name in kernel["types"]]
    arguments = {
        name: _argument(kernel["types"][name], value)
        for name, value in zip(passed, values, strict=True)
    }
    with np.errstate(all="ignore"):
        function[grid](**arguments, **kernel["constants"])


def _argument(spelled, value):
    if not spelled.startswith("*"):
        return value
    pointer = tl.pointer_type(_TYPES[spelled[1:]])
    return tl.tensor(TensorHandle(np.array([value], np.uint64), pointer), pointer)


def _around(name):
    def install(wrapper):
        original = getattr(InterpreterBuilder, name)
        setattr(InterpreterBuilder, name, lambda *arguments: wrapper(original, *arguments))

    return install


def _floats(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return handle.data.view(ml_dtypes.bfloat16).astype(np.float32)
    return handle.data


def _convert(original, builder, source, to, *rounding):
    # The interpreter holds bf16 as integers, and truncates where a GPU rounds to nearest.
    if to.scalar == tl.bfloat16:
        return TensorHandle(_floats(source).astype(ml_dtypes.bfloat16).view(np.uint16), to.scalar)
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_floats(source), tl.float32)
    return original(builder, source, to, *rounding)


_around("cast_impl")(_convert)


@_around("binary_op")
def _binary(original, builder, left, right, operation):
    assert left.dtype.scalar != tl.bfloat16, "the interpreter would do this on the bits"
    result = original(builder, left, right, operation)
    # It labels a comparison with its operands' type, and later broadcasts it as that type.
    return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


@_around("create_dot")
def _dot(original, builder, a, b, total, *options):
    # In fp64, so that the host's BLAS does not make the result depend on the tile's shape.
    product = _floats(a).astype(np.float64) @ _floats(b).astype(np.float64)
    return TensorHandle((product + total.data).astype(np.float32), total.dtype.scalar)


def _check(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    size = pointers.get_element_ty().primitive_bitwidth // 8
    assert memory.device.holds(addresses, addresses + size), "a kernel went out of bounds"


@_around("create_masked_load")
def _load(original, builder, pointers, mask, *rest):
    _check(pointers, mask)
    return original(builder, pointers, mask, *rest)


@_around("create_masked_store")
def _store(original, builder, pointers, value, mask, *rest):
    _check(pointers, mask)
    return original(builder, pointers, value, mask, *rest)


@_around("create_atomic_rmw")
def _atomic(original, builder, operation, pointers, value, mask, *rest):
    _check(pointers, mask)
    return original(builder, operation, pointers, value, mask, *rest)


@_around("set_grid_idx")
def _order(original, builder, *index):
    if _reversed:
        index = [size - 1 - at for at, size in zip(index, builder.grid_dim, strict=True)]
    original(builder, *index)


def _call_without_patching(function, *arguments, **named):
    # The interpreter patches the whole language again for each call of one jit function by another,
    # which is most of its time. The launch has done that already.
    if function.fn.__module__.startswith("plugins."):
        return function.rewrite()(*arguments, **named)
    return _call(function, *arguments, **named)


_call, InterpretedFunction.__call__ = InterpretedFunction.__call__, _call_without_patching
# Overflow checks triple the cost of integer arithmetic, and the compiled kernels have none.
object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
