"""Compiles kernels to cubins, in child processes: they run side by side, and need no GPU."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import msgspec

from graphs import host
from graphs.backends import Progress
from graphs.backends.cuda.launches import Compiled, Kernel
from graphs.errors import UserError

_MOST_PROCESSES = 16
_WORTH_A_PROCESS = 6  # kernels: importing Triton takes as long as compiling a few


def compile_all(
    kernels: dict[str, Kernel], arch: str, folder: Path, progress: Progress
) -> dict[str, Compiled]:
    """Writes `KEY.cubin` into `folder` for each kernel."""
    stage, compiled = f"Compiling kernels for {arch}", dict[str, Compiled]()
    progress(stage, 0, len(kernels))
    count = min(host.default_threads(), _MOST_PROCESSES, -(-len(kernels) // _WORTH_A_PROCESS))
    idle: SimpleQueue[_Child] = SimpleQueue()

    def compile_one(key: str) -> Compiled:
        child = idle.get()
        try:
            return child.compile(kernels[key], folder / f"{key}.cubin")
        finally:
            idle.put(child)

    # The children close first, so that an interrupted build does not wait for their work.
    with ThreadPoolExecutor(count) as pool, contextlib.ExitStack() as children:
        for _ in range(count):
            idle.put(children.enter_context(contextlib.closing(_Child(arch))))
        for key, result in zip(kernels, pool.map(compile_one, kernels), strict=True):
            compiled[key] = result
            progress(stage, len(compiled), len(kernels))
    return compiled


@functools.cache
def find_toolkit(arch: str) -> int:
    """The major version of CUDA with which Triton assembles for `arch`, if it can at all."""
    with contextlib.closing(_Child(arch)) as child:
        return msgspec.json.decode(child.ask(None, "our kernels"), type=int)


class _Child:
    def __init__(self, arch: str) -> None:
        environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115, as `close` does it
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "graphs.backends.cuda.cubins", arch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            bufsize=0,
        )
        self._arch = arch

    def compile(self, kernel: Kernel, path: Path) -> Compiled:
        return msgspec.json.decode(self.ask((kernel, str(path)), kernel.function), type=Compiled)

    def ask(self, request: tuple[Kernel, str] | None, subject: str) -> bytes:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode(request) + b"\n")
        if reply := self._process.stdout.readline():
            return bytes(reply)
        self._log.seek(0)
        reason = self._log.read().decode(errors="replace").strip()[-1500:]
        raise UserError(f"Triton could not compile {subject} for {self._arch}:\n{reason}")

    def close(self) -> None:
        with self._process, self._log:
            self._process.kill()
