"""The stand-in's memory, and the little of CuPy through which the back end asks for it."""

import sys
import types
import weakref

import numpy as np

CAPACITY = 8 << 30


class Heap:
    def __init__(self):
        self.sizes = {}
        self._bounds = None

    def allocate(self, owner, size):
        # Fresh memory is all NaN or -1, and the slack keeps a near miss out of its neighbour.
        owner.bytes = np.full(size + 512, 0xFF, np.uint8)
        owner.ptr = owner.bytes.ctypes.data + -owner.bytes.ctypes.data % 256
        self.sizes[owner.ptr], self._bounds = size, None
        weakref.finalize(owner, self._free, owner.ptr)

    def _free(self, address):
        del self.sizes[address]
        self._bounds = None

    def _around(self, addresses):
        """The start and the end of the allocation at or before each address."""
        if self._bounds is None:
            starts = np.array([0, *sorted(self.sizes)], np.uint64)
            self._bounds = starts, np.array([a + self.sizes.get(a, 0) for a in starts.tolist()])
        starts, ends = self._bounds
        found = np.searchsorted(starts, addresses, side="right") - 1
        return starts[found], ends[found]

    def holds(self, first, end):
        """Whether each range of addresses lies within one allocation."""
        return bool(np.all(end <= self._around(first)[1]))

    def allocations(self, addresses):
        return set(np.unique(self._around(addresses)[0]).tolist())

    @property
    def used(self):
        return sum(self.sizes.values())


device, pinned = Heap(), Heap()


class CUDARuntimeError(RuntimeError):
    pass


def install_cupy(is_capturing):
    def allocator(heap):
        class Allocation:
            def __init__(self, size):
                if is_capturing():
                    raise CUDARuntimeError("cudaErrorStreamCaptureUnsupported")
                if heap.used + size > CAPACITY:
                    raise CUDARuntimeError("cudaErrorMemoryAllocation: out of memory")
                heap.allocate(self, size)

        return Allocation

    cupy = sys.modules["cupy"] = types.ModuleType("cupy")
    cupy.cuda = types.SimpleNamespace(
        Memory=allocator(device),
        alloc_pinned_memory=allocator(pinned),
        runtime=types.SimpleNamespace(CUDARuntimeError=CUDARuntimeError),
    )
