"""The compiler's child process: one kernel in, one checked cubin out, a line at a time."""

import functools
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from graphs.backends import kernel_hash
from graphs.backends.child import attach_to_parent
from graphs.backends.cuda.launches import Compiled, Kernel
from graphs.host import cache_folder

_TENSOR_MEMORY_COLUMNS = 512  # of sm_100; Triton checks this only in its own launcher


class AbiError(Exception):
    pass


@functools.cache
def find_toolkit(arch: str) -> int:
    """Triton brings its assemblers, so its version decides which GPUs it knows."""
    assembler = get_ptxas(int(arch.removeprefix("sm_")))
    usage = subprocess.run([assembler.path, "--help"], capture_output=True, text=True).stdout
    known = sorted({int(number) for number in re.findall(r"'sm_(\d+)a?'", usage)})
    if known and arch not in (f"sm_{number}" for number in known):
        listed = ", ".join(f"sm_{number}" for number in known if number >= 80)
        raise LookupError(
            f"version {triton.__version__} knows {listed}. For a newer GPU, run "
            "`pip install --upgrade triton`; or use `--backend cpu`"
        )
    return int(assembler.version.partition(".")[0])


def compile_kernel(kernel: Kernel, arch: str, path: Path) -> Compiled:
    toolkit = find_toolkit(arch)
    module, name = kernel.function.split(".")
    function = getattr(importlib.import_module(f"plugins.cuda.{module}"), name)
    names: list[str] = function.arg_names
    assert {*names} == {*kernel.types, *kernel.constants}, f"the arguments of {name} differ"
    signature = {name: kernel.types.get(name, "constexpr") for name in names}
    # Without this promise, which the device asserts, Triton makes no wide or asynchronous loads.
    aligned = {(i,): [["tt.divisibility", 16]] for i, n in enumerate(names) if "*" in signature[n]}
    threads = 32 * kernel.warps
    os.environ["DISABLE_MMA_V3"] = os.environ["DISABLE_MMA_V5"] = str(int(not kernel.warpgroups))
    built = triton.compile(
        ASTSource(function, signature, kernel.constants, aligned),
        target=GPUTarget("cuda", int(arch.removeprefix("sm_")), 32),
        options={
            "num_warps": kernel.warps,
            "num_stages": kernel.stages,
            # A fused multiply-add in one place and not another would break bit equality.
            "enable_fp_fusion": False,
            # Left to itself, the assembler spills a few registers to reach a round number.
            "maxnreg": min(255, 65536 // (threads * kernel.resident)),
        },
    )
    path.write_bytes(built.asm["cubin"])

    metadata, parameters = built.metadata, [name for name in names if name in kernel.types]
    if metadata.global_scratch_size or getattr(metadata, "profile_scratch_size", 0):
        raise AbiError("the kernel wants scratch memory, which we do not pass")
    if (getattr(metadata, "tmem_size", 0) or 0) > _TENSOR_MEMORY_COLUMNS:
        raise AbiError("the kernel wants more tensor memory than an SM has")
    disabled = not re.search("wgmma|tcgen05", built.asm["ptx"])
    assert kernel.warpgroups or disabled, "DISABLE_MMA_V3 or DISABLE_MMA_V5 has no effect"
    extra = check_abi(built.asm["ptx"], [kernel.types[name] for name in parameters], threads)
    resources = metadata.shared, *_resources(path)
    return Compiled(kernel, metadata.name, parameters, extra, threads, *resources, toolkit)


def check_abi(ptx: str, types: list[str], threads: int) -> int:
    """Triton promises no launch ABI, so it is read off the PTX. Returns the trailing pointers."""
    entry = re.search(r"\.entry\s+\w+\s*\((.*?)\)", ptx, re.DOTALL)
    found = [int(bits) for bits in re.findall(r"\.param\s+\.[usb](\d+)", entry[1])] if entry else []
    ours = [64 if type.startswith("*") else 32 for type in types]
    extra = found[len(ours) :]
    if not entry or entry[1].count(".param") != len(found) or found[: len(ours)] != ours:
        raise AbiError(f"the kernel takes parameters of {found} bits, and we pass {ours}")
    if extra not in ([], [64], [64, 64]):
        raise AbiError(f"the kernel takes further parameters that we do not know: {extra}")
    block = re.search(r"\.reqntid\s+(\d+)", ptx)
    if not block or int(block[1]) != threads or ".reqnctapercluster" in ptx:
        raise AbiError(f"the kernel is not one plain block of {threads} threads")
    return len(extra)


def _resources(cubin: Path) -> tuple[int, int]:
    """Registers a thread, and bytes of stack: our kernels use a stack only to spill."""
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(cubin)]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.search(r"REG:(\d+) STACK:(\d+)", report)
    assert found, report
    return int(found[1]), int(found[2])


def main() -> None:
    replies = attach_to_parent()
    # Triton's cache does not see the record layouts, so each version of them gets its own.
    os.environ["TRITON_CACHE_DIR"] = str(cache_folder() / "triton" / kernel_hash("cuda")[:16])
    for line in sys.stdin.buffer:
        arch, asked = sys.argv[1], msgspec.json.decode(line, type=tuple[Kernel, str] | None)
        try:
            reply = compile_kernel(asked[0], arch, Path(asked[1])) if asked else find_toolkit(arch)
        except Exception as error:  # the parent shows it; a traceback would bury it
            sys.exit(f"{error}\n{error.__cause__ or ''}")
        replies.write(msgspec.json.encode(reply) + b"\n")


if __name__ == "__main__":
    main()
