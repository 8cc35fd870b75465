"""A pytest plugin that puts another process in the native module's place.

`$REPLAYER` is the command that starts replayer.cpp, under an emulator if it needs one. Buffers
come from a file that both processes map, so the tests and the back end run unchanged.
"""

import itertools
import mmap
import os
import shlex
import subprocess
import sys
import tempfile

import numpy as np

import plugins.cpu
from graphs.backends import host_memory
from plugins.cpu._native import pack, packed_bytes  # noqa: F401, as all sets share one layout

_SIZE = 4 << 30  # sparse, and never reused
_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
_file.truncate(_SIZE)
_memory, _used = np.frombuffer(mmap.mmap(_file.fileno(), _SIZE), np.uint8), 0
_command = [*shlex.split(os.environ["REPLAYER"]), _file.name]
_replayer = subprocess.Popen(_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
_isas, _numbers = _replayer.stdout.readline().split(), itertools.count()
assert os.environ["REPLAYER_ISA"] in _isas, f"the replayer offers only {_isas}"


def _allocate(size):
    global _used
    start, _used = _used, _used + size + -size % 64
    assert _used <= _SIZE
    return _memory[start : start + size]


def _send(*words):
    print(*words, file=_replayer.stdin, flush=True)


def isas():
    return _isas


def Tensor(address, shape, format="-"):
    offset = address - _memory.ctypes.data
    assert 0 <= offset <= _used, "the replayer sees only what host_memory.allocate gave"
    return ["tensor", offset, len(shape), *shape, format]


class Tape:
    def __init__(self, isa, threads):
        self.number = next(_numbers)
        _send("tape", self.number, isa, threads)

    def add(self, op, fields):
        _send("add", self.number, op, len(fields))
        for name, value in fields.items():
            if value is None:
                _send(name, "none")
            else:
                _send(name, *(value if isinstance(value, list) else ["number", float(value)]))


class Workers:
    def __init__(self, threads):
        self.threads = threads

    def replay(self, tape):
        _send("replay", tape.number, self.threads)
        assert _replayer.stdout.readline() == "done\n", "the replayer died"


def pytest_unconfigure():
    _replayer.communicate()
    _file.close()


host_memory.allocate = _allocate
sys.modules["plugins.cpu._native"] = plugins.cpu._native = sys.modules[__name__]
