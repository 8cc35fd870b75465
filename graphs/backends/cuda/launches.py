"""What a derived set stores in place of CUDA graphs, which cannot be saved."""

import msgspec

KERNELS_FILE, LAUNCHES_FILE = "kernels.json", "launches.json"
OVERLAP = "overlap"  # the one site that is no launch's: whether launches may overlap
LIBRARY = "cublas"  # the one choice that need not keep the bits


class Kernel(msgspec.Struct, frozen=True):
    """One specialisation of a Triton function."""

    function: str  # "module.name" under plugins.cuda
    types: dict[str, str]  # of the run-time arguments, as Triton spells them
    constants: dict[str, bool | int | float | str | None]
    warps: int
    stages: int
    warpgroups: bool = True  # whether sm_90's warpgroup products may be used, or sm_100's own
    resident: int = 1  # programs that must fit in an SM's registers together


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
    toolkit: int  # the major version of CUDA that assembled it


class Launch(msgspec.Struct, frozen=True, array_like=True):
    kernel: str  # the key of a kernel, and the name of its cubin
    grid: tuple[int, int, int]
    arguments: dict[str, str | int]  # a string names the memory whose address is passed
    site: str | None = None  # launches of one site are tuned together
    waits: bool = False  # whether it must not start before the launch ahead of it has ended


class Choice(msgspec.Struct, frozen=True):
    """Another kernel for a site's launches. It takes the same arguments, or some of them."""

    kernel: str
    rows: int | None = None  # to a program of a product
    matrix: tuple[int, int] | None = None  # its shape, if cuBLAS is to multiply first
    tiles: int = 1  # of outputs, to a program
    alone: bool = False  # whether one program sums all the splits

    def applied_to(self, launch: Launch) -> Launch:
        x, y, z = launch.grid
        if self.rows:
            x = -(-int(launch.arguments["count"]) // self.rows)
        return Launch(
            self.kernel, (x, -(-y // self.tiles), 1 if self.alone else z), launch.arguments
        )


class Launches(msgspec.Struct, frozen=True):
    programs: dict[str, list[Launch]]
    sites: dict[str, dict[str, Choice]]  # the first choice of each is its launches' own
    overlaps: bool  # whether the kernels were compiled for dependent launch
    scratch: dict[str, int]  # bytes of the memory that only these kernels use; it starts as zeros


class Scratch(msgspec.Struct, frozen=True):
    """The one field of `Launches` that a plan of memory needs, which is far quicker to read."""

    scratch: dict[str, int]
