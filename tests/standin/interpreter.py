"""Runs a launch, one program after another, with every access to memory checked."""

import functools
import itertools
import types

import numpy as np

from tests.standin import memory, ptx, ttir
from tests.standin.operations import garbage, whole
from tests.standin.overlap import Overlap

_LOWEST = 4096  # no address is lower
_ATOMICS = {"add": np.add, "fadd": np.add, "max": np.maximum, "min": np.minimum}
overlap = Overlap()
_backwards = itertools.cycle([False, True, True])
_program, _programs = [0, 0, 0], [0, 0, 0]


@functools.cache
def translated(ir):
    hardware = {"load": _load, "store": _store, "atomic": _atomic, "assembly": _assembly}
    return ttir.translate(ir, hardware | {"program": _program, "programs": _programs})


def run(function, grid, arguments, overlaps):
    """Programs go forwards in some launches and backwards in others: a GPU promises no order."""
    step = -1 if next(_backwards) else 1
    _programs[:] = np.array(grid, np.int32)
    overlap.start_launch(overlaps)
    with np.errstate(all="ignore"):
        for _program[:] in itertools.product(*(np.arange(n, dtype=np.int32)[::step] for n in grid)):
            overlap.start_program()
            function(*arguments)
    overlap.end_launch()


@functools.cache
def _all_memory(type):
    """This process's whole address space as one array, and the size of an element."""
    size = np.dtype(type).itemsize
    layout = {"data": (_LOWEST, False), "shape": ((1 << 48) // size,), "typestr": f"<u{size}"}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout)).view(type), size


def _reach(type, addresses, note):
    """All memory and the indices in it, once it is known that these addresses may be used."""
    array, size = _all_memory(type)
    assert not np.count_nonzero(addresses & (size - 1)), "a kernel used a misaligned address"
    note(memory.device.allocations(addresses, size))
    return array, (addresses - _LOWEST) // size


def _load(type, addresses, mask=np.True_, other=None):
    if (count := np.count_nonzero(mask)) == mask.size:
        array, at = _reach(type, addresses, overlap.load)
        return array[at]
    other = garbage(type) if other is None else other
    if not count:
        return other
    shape = np.broadcast(addresses, mask, other).shape
    values, mask = np.full(shape, other), whole(mask, shape)
    values[mask] = _load(type, whole(addresses, shape)[mask])
    return values


def _store(type, addresses, values, mask=np.True_):
    if not np.count_nonzero(mask):
        return
    if shape := np.broadcast(addresses, values, mask).shape:
        mask = whole(mask, shape)
        addresses, values = whole(addresses, shape)[mask], whole(values, shape)[mask]
    array, at = _reach(type, addresses, overlap.store)
    array[at] = values


def _atomic(operation, type, shape, address, value, mask=np.True_):
    if shape:  # in turn, as addresses may repeat
        each = zip(*(whole(one, shape).flat for one in (address, value, mask)), strict=True)
        return np.reshape([_atomic(operation, type, (), *one) for one in each], shape)
    old = _load(type, address, mask)
    _store(type, address, _ATOMICS[operation](old, value), mask)
    return old


def _assembly(text, *arguments):
    if "bf16x2" in text:
        return ptx.on_halfwords(text, *arguments)
    if "griddepcontrol.wait" in text:
        overlap.wait()
    elif "griddepcontrol.launch_dependents" in text:
        overlap.release()
    else:
        assert "prefetch" in text
        starts, sizes = np.broadcast_arrays(*arguments)
        starts, sizes = starts[sizes > 0], sizes[sizes > 0]
        assert not np.any((starts | sizes) % 16), "a bulk prefetch must be aligned"
        assert memory.device.holds(starts, starts + sizes), "a prefetch went out of bounds"
    return None
