"""What a derived set stores in place of CUDA graphs, which cannot be saved."""

import msgspec

KERNELS_FILE = "kernels.json"


def launches_file(variant: str) -> str:
    return f"launches-{variant}.json"


class Kernel(msgspec.Struct, frozen=True):
    """One specialisation of a Triton function."""

    function: str  # "module.name" under plugins.cuda
    types: dict[str, str]  # of the run-time arguments, as Triton spells them
    constants: dict[str, bool | int | float | str | None]
    warps: int
    stages: int
    warpgroups: bool = True  # whether sm_90's warpgroup products may be used


class Compiled(msgspec.Struct, frozen=True):
    """A kernel, and how to launch its cubin."""

    kernel: Kernel
    entry: str
    parameters: list[str]  # in the order of the call
    null_pointers: int  # Triton's own scratch arguments, which follow them
    threads: int
    shared_bytes: int
    registers: int
    spilled_bytes: int


class Launch(msgspec.Struct, frozen=True, array_like=True):
    kernel: str  # the key of a kernel, and the name of its cubin
    grid: tuple[int, int, int]
    arguments: dict[str, str | int]  # a string names the memory whose address is passed


class Launches(msgspec.Struct, frozen=True):
    programs: dict[str, list[Launch]]
    scratch: dict[str, int]  # bytes of the memory that only these kernels use; it starts as zeros
