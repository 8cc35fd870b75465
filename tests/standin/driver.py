"""The driver's functions, stricter than the real ones: what is undefined there is an error here.

Work is queued, and done only when the host waits. So a missing wait reads stale bytes, and a
pinned buffer that is rewritten too early sends the wrong ones.
"""

import ctypes
import itertools
import os
import traceback
from collections import Counter
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import partial

import numpy as np

from tests.standin import interpreter, memory
from tests.standin.cubin import Cubin, image_at

INVALID_VALUE, INVALID_CONTEXT, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 1, 201, 900, 901
PROGRAMMATIC_SERIALIZATION = 6
MOST_SHARED_BYTES = 99 << 10  # of sm_89, the least of any card that we support
Handle, Out = c_void_p, POINTER(c_void_p)

calls = Counter()
objects = {}
_handles = itertools.count(0x1000)
_functions = {}
_state = {"context": None, "capture": None}


class Stream:
    def __init__(self):
        self.queue = []


class Event:
    stream = None

    def __call__(self):
        """Its place in a queue."""


class Function:
    def __init__(self, cubin):
        self.cubin, self.shared_limit = cubin, 48 << 10
        self.ir, self.shared_bytes = cubin.find_source()


class Graph(list):
    pass


class Executable(list):
    pass


def _new(thing):
    handle = next(_handles)
    objects[handle] = thing
    return handle


def _get(handle, kind):
    assert isinstance(objects.get(handle), kind), f"not a live {kind.__name__}"
    return objects[handle]


def api(*types, context=True, in_capture=False):
    def register(function):
        def guarded(*arguments):
            calls[function.__name__] += 1
            if context and _state["context"] is None:
                return INVALID_CONTEXT
            if _state["capture"] and not in_capture:
                return CAPTURE_UNSUPPORTED
            try:
                return function(*arguments) or 0
            except Exception:
                traceback.print_exc()
                return INVALID_VALUE

        _functions[function.__name__.encode()] = ctypes.CFUNCTYPE(c_int, *types)(guarded)
        return function

    return register


@api(c_uint, context=False)
def cuInit(flags):
    assert flags == 0


@api(POINTER(c_int), c_int, context=False)
def cuDeviceGet(out, ordinal):
    assert ordinal == 0
    out[0] = 0


@api(POINTER(c_int), c_int, c_int, context=False)
def cuDeviceGetAttribute(out, attribute, device):
    major, minor = divmod(int(os.environ.get("STANDIN_SM", 89)), 10)
    out[0] = {75: major, 76: minor}[attribute]


@api(c_void_p, c_int, c_int, context=False)
def cuDeviceGetName(out, size, device):
    name = b"Stand-in (no GPU)\0"[:size]
    ctypes.memmove(out, name, len(name))


@api(Out, c_int, context=False)
def cuDevicePrimaryCtxRetain(out, device):
    out[0] = _new("context")


@api(Handle, context=False)
def cuCtxSetCurrent(context):
    _state["context"] = _get(context, str)


@api(POINTER(c_size_t), POINTER(c_size_t))
def cuMemGetInfo(free, total):
    free[0], total[0] = memory.capacity() - memory.device.used, memory.capacity()


@api(POINTER(c_size_t), c_int, context=False)
def cuDeviceTotalMem(total, device):
    total[0] = memory.capacity()


@api(Out, c_uint)
def cuStreamCreate(out, flags):
    out[0] = _new(Stream())


@api(Handle)
def cuStreamDestroy(stream):
    assert not _get(stream, Stream).queue, "work was still queued"
    del objects[stream]


@api(Handle)
def cuStreamSynchronize(stream):
    queue = _get(stream, Stream).queue
    work, queue[:] = queue[:], []
    for run in work:
        run()


@api(Out, c_uint)
def cuEventCreate(out, flags):
    out[0] = _new(Event())


@api(Handle)
def cuEventDestroy(event):
    _get(event, Event)
    del objects[event]


@api(Handle, Handle)
def cuEventRecord(event, stream):
    event, stream = _get(event, Event), _get(stream, Stream)
    event.stream = stream
    stream.queue[:] = [*(work for work in stream.queue if work is not event), event]


@api(Handle)
def cuEventSynchronize(event):
    """Does the work before the event, and none of what was queued after it."""
    queue = _get(event, Event).stream.queue
    while objects[event] in queue:
        queue.pop(0)()


def _copy(to, to_heap, source, source_heap, size, stream):
    def check():
        assert to_heap.holds(to, to + size), "the destination is pageable, freed or too small"
        assert source_heap.holds(source, source + size), (
            "the source is pageable, freed or too small"
        )

    check()
    _get(stream, Stream).queue += [check, partial(ctypes.memmove, to, source, size)]


@api(c_uint64, c_uint64, c_size_t, Handle)
def cuMemcpyHtoDAsync(to, source, size, stream):
    _copy(to, memory.device, source, memory.pinned, size, stream)


@api(c_uint64, c_uint64, c_size_t, Handle)
def cuMemcpyDtoHAsync(to, source, size, stream):
    _copy(to, memory.pinned, source, memory.device, size, stream)


@api(c_uint64, c_uint64, c_size_t, Handle)
def cuMemcpyDtoDAsync(to, source, size, stream):
    _copy(to, memory.device, source, memory.device, size, stream)


@api(c_uint64, ctypes.c_ubyte, c_size_t, Handle)
def cuMemsetD8Async(to, value, size, stream):
    assert memory.device.holds(to, to + size)
    _get(stream, Stream).queue.append(partial(ctypes.memset, to, value, size))


@api(Out, c_void_p)
def cuModuleLoadData(out, image):
    out[0] = _new(Cubin(image_at(image)))


@api(Handle)
def cuModuleUnload(module):
    _get(module, Cubin)
    del objects[module]


@api(Out, Handle, c_char_p)
def cuModuleGetFunction(out, module, name):
    assert name.decode() == _get(module, Cubin).entry
    out[0] = _new(Function(objects[module]))


@api(Handle, c_int, c_int)
def cuFuncSetAttribute(function, attribute, value):
    assert attribute == 8 and value <= MOST_SHARED_BYTES
    _get(function, Function).shared_limit = value


@api(Handle, c_int)
def cuStreamBeginCapture(stream, mode):
    _state["capture"] = (_get(stream, Stream), Graph())


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", Handle),
        ("attributes", POINTER(c_int * 18)),  # an id, padding, and a union of 64 bytes
        ("attribute_count", c_uint),
    )


@api(POINTER(Config), Handle, Out, c_void_p, in_capture=True)
def cuLaunchKernelEx(config, function, at, extra):
    if "invalidated" in _state:
        return CAPTURE_INVALIDATED
    config = config.contents
    (x, y, z), shared, stream = config.grid, config.shared, config.stream
    attributes = [config.attributes[i][0:3:2] for i in range(config.attribute_count)]
    assert attributes in ([], [[PROGRAMMATIC_SERIALIZATION, 1]])
    if _state["capture"]:
        assert _state["capture"][0] is _get(stream, Stream)
    else:
        assert os.environ.get("STANDIN_CAPTURE"), "a kernel was launched outside a graph"
    assert extra is None
    function = _get(function, Function)
    assert 0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16, "the grid is out of range"
    assert tuple(config.block) == function.cubin.block, "the block is not the cubin's"
    assert function.shared_bytes <= shared <= function.shared_limit, "shared memory"

    # Read now, by the cubin's own sizes: a graph keeps values, not the places they came from.
    sizes, (kernel, types) = function.cubin.parameter_sizes, interpreter.translated(function.ir)
    values = [
        np.int32(c_int.from_address(at[i]).value)
        if size == 4
        else np.int64(c_uint64.from_address(at[i]).value)
        for i, size in enumerate(sizes)
    ]
    assert not any(values[len(types) :]), "Triton's scratch pointers must be null"
    for index, (type, value) in enumerate(zip(types, values, strict=False)):
        assert value.itemsize == (8 if "ptr" in type else 4), f"argument {index} has the wrong size"
        if "ptr" in type:
            held = memory.device.holds(value, value + 1)
            assert held and value % 16 == 0, f"argument {index} is no address"
    if attributes:
        before = _state["capture"][1][-1:]
        assert before and before[0].func is interpreter.run, "only a kernel can be overlapped"
    launch = kernel, (x, y, z), values[: len(types)], bool(attributes)
    enqueue(stream, partial(interpreter.run, *launch))
    return None


def capturing():
    return bool(_state["capture"])


def enqueue(stream, work):
    """Onto a stream, or into the graph that it is capturing."""
    stream, (captured, graph) = _get(stream, Stream), _state["capture"] or (None, None)
    (graph if stream is captured else stream.queue).append(work)


def invalidate_capture():
    """As a call does that a capture forbids: all else fails until the capture is ended."""
    _state["invalidated"] = True


@api(Handle, Out, in_capture=True)
def cuStreamEndCapture(stream, out):
    (captured, graph), _state["capture"] = _state["capture"], None
    assert captured is _get(stream, Stream)
    if _state.pop("invalidated", False):
        return CAPTURE_INVALIDATED
    out[0] = _new(graph)
    return None


@api(Out, Handle, c_uint64)
def cuGraphInstantiateWithFlags(out, graph, flags):
    out[0] = _new(Executable(_get(graph, Graph)))


@api(Handle)
def cuGraphDestroy(graph):
    _get(graph, Graph)
    del objects[graph]


@api(Handle)
def cuGraphExecDestroy(executable):
    _get(executable, Executable)
    del objects[executable]


@api(Handle, Handle)
def cuGraphUpload(executable, stream):
    _get(executable, Executable), _get(stream, Stream)


@api(Handle, Handle)
def cuGraphLaunch(executable, stream):
    _get(stream, Stream).queue += _get(executable, Executable)


@ctypes.CFUNCTYPE(c_void_p, c_char_p)
def _lookup(name):
    return ctypes.cast(_functions[name], c_void_p).value if name in _functions else None


def install():
    slot = c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "lookup")
    slot.value = ctypes.cast(_lookup, c_void_p).value
    memory.install_cupy(capturing)
